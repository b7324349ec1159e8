"""An encoder's results in HDF5 files, which every client and worker reads.

A result is found by a digest of its input, not by a row number. So the same files serve rows of
the store and of a handoff, and an input that has been changed can never get an old result.

Values are float32, or in version 2 bfloat16, whose bits are stored as uint16.
"""

import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from fednbo import hdf5
from fednbo.hashing import digest
from fednbo.schema import Array, Modality

KIND, VERSION = "features", 2
KEY_BYTES = 16

Encode = Callable[[Array, Modality], Array]


def write_features(path: Path, batches: Iterable[tuple[Array, Modality]], encode: Encode) -> None:
    """Store what `encode` gives as float32. Holds one batch in memory at a time."""
    encoded = ((values, modality, encode(values, modality)) for values, modality in batches)
    write_encoded_batches(path, encoded)


def write_encoded_batches(
    path: Path, batches: Iterable[tuple[Array, Modality, Array]], *, is_bfloat16: bool = False
) -> None:
    """Store features that are already computed.

    Args:
        batches: Inputs, their modality, and their features.
        is_bfloat16: The features are the bits of bfloat16 values, as uint16.
    """
    dtype, version = (np.uint16, VERSION) if is_bfloat16 else (np.float32, 1)
    with hdf5.creating(path, KIND, version) as file:
        file.create_group("keys")
        for values, modality, features in batches:
            table, keys = _table(modality), b"".join(_keys(values, modality))
            hdf5.append(file, f"keys/{table}", np.frombuffer(keys, np.uint8).reshape(-1, KEY_BYTES))
            hdf5.append(file, f"values/{table}", np.asarray(features, dtype))


class FeatureCache:
    """Files of one encoder. Only their keys are kept in memory."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._places: dict[bytes, tuple[Path, int]] = {}
        for path in paths:
            with hdf5.opening(path, KIND, VERSION) as file:
                for keys in file["keys"].values():
                    for row, key in enumerate(keys[()]):
                        self._places.setdefault(key.tobytes(), (path, row))

    def read(self, values: Array, modality: Modality, encode: Encode) -> Array:
        """The features of these rows. Those that no file holds come from `encode`."""
        wanted: dict[Path, list[tuple[int, int]]] = {}
        missing = []
        for place, key in enumerate(_keys(values, modality)):
            if key in self._places:
                path, row = self._places[key]
                wanted.setdefault(path, []).append((row, place))
            else:
                missing.append(place)
        if not wanted:
            return encode(values, modality)
        features = None
        for path, pairs in wanted.items():
            with hdf5.opening(path, KIND, VERSION) as file:
                column = file["values"][_table(modality)]
                if features is None:
                    features = np.empty((len(values), *column.shape[1:]), np.float32)
                rows, indices = np.transpose(pairs)
                for positions, block in hdf5.iterate_blocks(column, rows):
                    if block.dtype == np.uint16:  # bfloat16 is the upper half of a float32
                        block = np.left_shift(block, 16, dtype=np.uint32).view(np.float32)
                    features[indices[positions]] = block
        features = np.asarray(features)
        if missing:
            features[missing] = encode(values[missing], modality)
        return features


def _table(modality: Modality) -> str:
    return digest(modality.model_dump())[:16]


def _keys(values: Array, modality: Modality) -> list[bytes]:
    salt = f"{_table(modality)} {values.dtype}".encode()
    rows = (row.encode() if isinstance(row, str) else row for row in values)
    contents = (row if isinstance(row, bytes) else row.tobytes() for row in rows)
    return [hashlib.sha256(salt + content).digest()[:KEY_BYTES] for content in contents]
