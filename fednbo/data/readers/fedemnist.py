"""EMNIST's digits by writer, as TensorFlow Federated or LEAF releases them."""

import json
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain
from math import ceil
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from fednbo import progress
from fednbo.data import archives
from fednbo.data.archives import Entry
from fednbo.data.download import Download
from fednbo.data.readers.base import Reader
from fednbo.data.readers.digits import DIGITS
from fednbo.data.store import Client, Dataset
from fednbo.errors import InputError
from fednbo.hashing import hash_keys
from fednbo.schema import Array, Modality, Schema

RELEASE = Download(
    "https://storage.googleapis.com/tff-datasets-public/fed_emnist_digitsonly.tar.bz2",
    "sha256:55333deb8546765427c385710ca5e7301e16f4ed8b60c1dc5ae224b42bd5b14b",
)
TFF = ("fed_emnist*_train.h5", "fed_emnist*_test.h5")
LEAF = ("all_data_[0-9].json", "all_data_[0-9][0-9].json")  # not the samples made from them
SIDE, CHARACTERS, WRITERS = 28, 62, 3400
CHARACTER_LABELS = frozenset(range(CHARACTERS))
LEAF_QUERY_SHARE = 0.1  # about the share of TensorFlow Federated's test split
EXPECTED = "a FedEMNIST file"
MALFORMED = (OSError, ValueError, KeyError, TypeError, AttributeError)


class FedEmnist(Reader):
    known_classes = DIGITS
    downloads = (RELEASE,)
    source = f"{RELEASE.name}, its two HDF5 files, or LEAF's all_data_<k>.json files"

    def files(self, path: Path) -> list[Path]:
        return archives.files(path, *TFF, *LEAF)

    def read(self, path: Path) -> Dataset:
        notes: list[str] = []

        def clients() -> Iterator[Client]:
            entries = archives.walk(path, *TFF, *LEAF)
            if not (first := next(entries, None)):
                raise InputError(f"{path} has no FedEMNIST files. Give --data {self.source}.")
            if first.path.suffix == ".h5":
                yield from _tff(first, entries)
            else:
                notes.append("LEAF has no test split: a tenth of each writer's rows is the query.")
                yield from _leaf(chain([first], entries))

        image = Modality(
            kind="image", shape=(1, SIDE, SIDE), scale=(255,), description="0 is background"
        )
        return Dataset(Schema(modalities={"image": image}, classes=DIGITS), clients(), notes=notes)


def _tff(first: Entry, others: Iterator[Entry]) -> Iterator[Client]:
    release = first.name.rpartition("_")[0]
    names = train, test = f"{release}_train.h5", f"{release}_test.h5"
    with ExitStack() as stack:
        files: dict[str, tuple[Entry, Path]] = {}
        for entry in chain([first], others):
            if entry.name in names and entry.name not in files:
                files[entry.name] = entry, stack.enter_context(entry.on_disk())
            if len(files) == len(names):
                break
        else:
            lacking = test if train in files else train
            raise InputError(f"{first} has no {lacking} beside it. Give --data a folder with both.")
        splits = [_Split(*files[name], stack) for name in names]
        writers = sorted({writer for split in splits for writer in split.writers})
        for done, writer in enumerate(writers, 1):
            pixels, labels = zip(*(split.rows(writer) for split in splits), strict=True)
            query = np.repeat([False, True], list(map(len, labels)))
            yield _client(writer, np.concatenate(pixels), np.concatenate(labels), query)
            progress.report(done, len(writers))


class _Split:
    """One of the two HDF5 files."""

    def __init__(self, entry: Entry, path: Path, stack: ExitStack) -> None:
        self._entry = entry
        try:
            self._examples = stack.enter_context(h5py.File(path, "r", locking=False))["examples"]
            self.writers = set(self._examples.keys())
        except MALFORMED as error:
            raise entry.unreadable(EXPECTED, error) from None

    def rows(self, writer: str) -> tuple[Array, Array]:
        if writer not in self.writers:
            return _digits([], [])
        try:
            return _digits(self._read(f"{writer}/pixels"), self._read(f"{writer}/label"))
        except MALFORMED as error:
            raise self._entry.unreadable(EXPECTED, f"writer '{writer}': {error}") from None

    def _read(self, name: str) -> Array:
        """Through h5py's low-level interface, which opens a data set four times as fast."""
        dataset = h5py.h5d.open(self._examples.id, name.encode())
        values = np.empty(dataset.shape, dataset.dtype)
        dataset.read(h5py.h5s.ALL, h5py.h5s.ALL, values)
        return values


def _leaf(entries: Iterator[Entry]) -> Iterator[Client]:
    read, writers = set(), 0
    for entry in entries:
        if entry.path.suffix != ".json" or entry.name in read:
            continue
        read.add(entry.name)
        content = entry.read()
        try:
            table = json.loads(content, object_hook=_compact)["user_data"]
            found = [(writer, pixels, labels) for writer, (pixels, labels) in table.items()]
        except MALFORMED as error:
            raise entry.unreadable(EXPECTED, error) from None
        del content
        for writer, pixels, labels in found:
            ranks = hash_keys(np.arange(len(labels)), "query", writer).argsort().argsort()
            yield _client(writer, pixels, labels, ranks < ceil(LEAF_QUERY_SHARE * len(labels)))
        writers += len(found)
        progress.report(min(writers, WRITERS), WRITERS)


def _compact(table: dict[str, Any]) -> Any:
    """Writer by writer while parsing, since a whole file as Python floats takes a gigabyte."""
    return _digits(table["x"], table["y"]) if table.keys() >= {"x", "y"} else table


def _digits(pixels: Any, labels: Any) -> tuple[Array, Array]:
    """Both releases have a background of 1.0. Here it becomes 0, as in the other digit readers."""
    labels = np.asarray(labels)
    grey = np.asarray(pixels, np.float32).reshape(len(labels), 1, SIDE, SIDE)
    if labels.ndim != 1 or not set(labels.tolist()) <= CHARACTER_LABELS:
        raise ValueError(f"labels must be whole numbers from 0 to {CHARACTERS - 1}")
    if len(grey) and not (grey.min() >= 0 and grey.max() <= 1 and grey.mean() > 0.5):
        raise ValueError("pixels must lie between 0 for ink and 1 for the background")
    kept = labels < len(DIGITS)
    return np.rint(255 * (1 - grey)).astype(np.uint8)[kept], labels[kept].astype(np.int32)


def _client(writer: str, pixels: Array, labels: Array, query: Array) -> Client:
    return Client(writer, {"image": pixels}, labels[:, None], query=query)
