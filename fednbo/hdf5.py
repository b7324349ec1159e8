"""The HDF5 conventions that every stored format shares.

A file has the attributes `format` and `version`, a JSON `header`, and columns. A column is a
checksummed data set with rows first or, for text and encoded files, a group that holds all the
`bytes` and where each row `ends`.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from math import prod
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from fednbo.errors import InputError
from fednbo.files import check_version, publishing
from fednbo.schema import Array

CHUNK_BYTES = 1 << 16
BLOCK_ROWS = 256  # a chunk of small rows holds at least this many
# Scattered rows are read in slices, which is 30 times faster than by index.
MAX_SLICE_BYTES = 2 << 20
MAX_GAP_BYTES = CHUNK_BYTES  # reading across a longer gap costs more than another read


@contextmanager
def creating(path: Path, kind: str, version: int) -> Iterator[h5py.File]:
    """A killed HDF5 writer can leave a file that reads as zeros, so write a draft and rename."""
    # With a chunk cache, a full disk is met while a data set closes, and that crashes HDF5.
    with publishing(path) as draft, h5py.File(draft, "w", locking=False, rdcc_nbytes=0) as file:
        file.attrs["format"] = np.bytes_(f"fednbo-{kind}")
        file.attrs["version"] = version
        yield file


@contextmanager
def opening(path: Path, kind: str, version: int) -> Iterator[h5py.File]:
    if not path.is_file():
        raise InputError(f"{path} is not a file. Check the path.")
    try:
        with reading(path) as file:
            if not np.array_equal(file.attrs.get("format"), np.bytes_(f"fednbo-{kind}")):
                raise InputError(f"{path} is not a FedNBO {kind} file. Check the path.")
            check_version(path, int(file.attrs["version"]), version)
            yield file
    except (InputError, PermissionError):
        raise
    except (OSError, KeyError, ValueError, TypeError, RuntimeError) as error:
        raise damaged(path, kind, str(error).splitlines()[0]) from None


def reading(path: Path) -> h5py.File:
    """Published files never change, so readers take no lock; many file systems have none."""
    try:
        return h5py.File(path, "r", locking=False)
    except OSError as error:
        if "file locking" not in str(error):
            raise
    # The caller has it open too, and HDF5 wants one process's handles to agree on locking.
    return h5py.File(path, "r")


def damaged(path: Path, kind: str, cause: str) -> InputError:
    return InputError(
        f"{path} is damaged or not a FedNBO {kind} file ({cause}). Copy or make it again."
    )


def write_header(file: h5py.File, header: object) -> None:
    text = json.dumps(header, allow_nan=False).encode()
    file.create_dataset("header", data=np.frombuffer(text, np.uint8), fletcher32=True)


def read_header(file: h5py.File) -> Any:
    return json.loads(file["header"][()].tobytes())


def append(file: h5py.File, name: str, values: Array) -> None:
    """Add rows to a column, which the first call creates."""
    if values.dtype == object:
        rows = [row.encode() if isinstance(row, str) else row for row in values]
        start = len(file[name]["bytes"]) if name in file else 0
        append(file, f"{name}/bytes", np.frombuffer(b"".join(rows), np.uint8))
        append(file, f"{name}/ends", start + np.cumsum([len(row) for row in rows], dtype=np.int64))
        return
    row = values.shape[1:]
    if name not in file:
        per_chunk = max(1, CHUNK_BYTES // (values.itemsize * prod(row)))
        chunks = (min(per_chunk, max(len(values), BLOCK_ROWS)), *row)
        file.create_dataset(
            name, (0, *row), values.dtype, maxshape=(None, *row), chunks=chunks, fletcher32=True
        )
    column = file[name]
    start = len(column)
    column.resize(start + len(values), axis=0)
    column[start:] = values


def row_count(column: h5py.Dataset | h5py.Group) -> int:
    return len(column["ends"] if isinstance(column, h5py.Group) else column)


def read_slice(column: h5py.Dataset | h5py.Group, start: int, stop: int, *, text: bool) -> Array:
    if isinstance(column, h5py.Dataset):
        return np.asarray(column[start:stop])
    first = int(column["ends"][start - 1]) if start else 0
    edges = [0, *(column["ends"][start:stop] - first).tolist()]
    data = column["bytes"][first : first + edges[-1]].tobytes()
    rows = [data[begin:end] for begin, end in pairwise(edges)]
    return np.array([row.decode() for row in rows] if text else rows, dtype=object)


def read_rows(column: h5py.Dataset | h5py.Group, rows: Array, *, text: bool = False) -> Array:
    """Any rows, in the given order."""
    empty = read_slice(column, 0, 0, text=text)
    values = np.empty((len(rows), *empty.shape[1:]), empty.dtype)
    for positions, block in iterate_blocks(column, rows, text=text):
        values[positions] = block
    return values


def iterate_blocks(
    column: h5py.Dataset | h5py.Group, rows: Array, *, text: bool = False
) -> Iterator[tuple[Array, Array]]:
    """Read `rows` in slices of neighbours.

    Yields:
        Positions in `rows`, and the values of those rows.
    """
    if not len(rows):
        return
    if isinstance(column, h5py.Dataset):
        row_bytes = column.dtype.itemsize * prod(column.shape[1:])
    else:
        row_bytes = len(column["bytes"]) // len(column["ends"])
    order = np.argsort(rows)
    ascending = rows[order].astype(np.int64)
    is_boundary = (np.diff(ascending) - 1) * row_bytes > MAX_GAP_BYTES
    is_boundary |= np.diff(ascending * row_bytes // MAX_SLICE_BYTES) > 0
    for first, last in pairwise([0, *(np.flatnonzero(is_boundary) + 1).tolist(), len(rows)]):
        offsets = ascending[first:last] - ascending[first]
        start = int(ascending[first])
        block = read_slice(column, start, start + int(offsets[-1]) + 1, text=text)
        is_whole_block = len(offsets) == len(block) and np.diff(offsets).all()
        yield order[first:last], block if is_whole_block else block[offsets]
