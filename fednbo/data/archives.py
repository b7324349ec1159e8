"""Reading a download in place, whether it is a folder, an archive or an archive inside another.

Nothing is unpacked under its own name, so no path or link in an archive can reach the disk.
"""

import bz2
import gzip
import io
import lzma
import os
import re
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from fnmatch import translate
from functools import lru_cache, partial
from pathlib import Path, PurePosixPath
from typing import IO, Any

from fednbo.data.readers.base import unreadable
from fednbo.errors import InputError
from fednbo.extras import require

Opener = Callable[[], IO[bytes]]

TARS: dict[str, Callable[..., Any]] = {
    ".tar": lambda stream: stream,
    ".tar.gz": gzip.open,
    ".tgz": gzip.open,
    ".tar.bz2": bz2.open,
    ".tar.xz": lzma.open,
}
MAX_DEPTH = 4  # an archive can be made to contain itself
MAX_READ_BYTES = 2 << 30
BLOCK_BYTES = 1 << 20
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError)


@dataclass(frozen=True)
class Entry:
    """One file. If it lies in a tar, it can be read only once, and before the walk moves on."""

    path: PurePosixPath  # in full, with archives as if they were folders; for messages too
    origin: Path  # the file on disk: itself, or the outermost archive
    opener: Opener

    def __str__(self) -> str:
        return str(self.path)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def is_loose(self) -> bool:
        return self.path == PurePosixPath(self.origin)

    def unreadable(self, expected: str, cause: object) -> InputError:
        """Blames the file that was downloaded, and names this one if it lies inside."""
        if self.is_loose:
            return unreadable(self.origin, expected, cause)
        return unreadable(self.origin, f"an archive with {expected}", f"{self.name}: {cause}")

    def read(self) -> bytes:
        with _blaming(self), self.opener() as stream:
            blocks = []
            while block := stream.read(BLOCK_BYTES):
                blocks.append(block)
                if len(blocks) * BLOCK_BYTES > MAX_READ_BYTES:
                    raise InputError(f"{self} is over 2 GiB. Check that it is the right data.")
        return b"".join(blocks)

    @contextmanager
    def on_disk(self) -> Iterator[Path]:
        """For readers that must seek: the file itself, or a temporary copy of it."""
        if self.is_loose:
            yield self.origin
            return
        with tempfile.TemporaryDirectory(prefix="fednbo-") as folder:
            copy = Path(folder, f"copy{self.path.suffix}")
            with _blaming(self), self.opener() as stream, copy.open("wb") as file:
                shutil.copyfileobj(stream, file, BLOCK_BYTES)
            yield copy


def files(root: Path, *patterns: str) -> list[Path]:
    """The files on disk that `walk` reads: those whose names match, then every archive."""
    matching, archives = [], []
    for directory, name in [(root.parent, root.name)] if root.is_file() else _tree(root):
        if _matches(name, patterns):
            matching.append(directory / name)
        elif _unpacker(name):
            archives.append(directory / name)
    return matching + archives


def walk(root: Path, *patterns: str) -> Iterator[Entry]:
    """Every file under `root` whose name matches a pattern, such as "*.wav", in a fixed order.

    Loose files come first. Of an archive that lies beside its unpacked copy, both are given.
    """
    for file in files(root, *patterns):
        yield from _expand(Entry(PurePosixPath(file), file, partial(_open, file)), patterns, 0)


def read_files(root: Path, *names: str) -> dict[str, tuple[str, bytes]]:
    """The place and content of the first file with each name. Absent names are left out."""
    found: dict[str, tuple[str, bytes]] = {}
    for entry in walk(root, *names):
        if entry.name not in found:
            found[entry.name] = str(entry), entry.read()
        if found.keys() >= set(names):
            break
    return found


def _tree(folder: Path) -> Iterator[tuple[Path, str]]:
    """Follows links, as data on a cluster is often linked in, but enters no folder twice."""
    seen = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not _is_litter(name))
        directory = Path(parent)
        yield from ((directory, name) for name in sorted(names) if not _is_litter(name))


def _open(file: Path) -> IO[bytes]:
    return file.open("rb")


def _is_litter(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return _compile_patterns(patterns).match(name) is not None


@lru_cache(maxsize=64)
def _compile_patterns(patterns: tuple[str, ...]) -> re.Pattern[str]:
    """One expression for all, since a directory may hold 200,000 names."""
    return re.compile("|".join(map(translate, patterns)) or "(?!)")


def _expand(entry: Entry, patterns: tuple[str, ...], depth: int) -> Iterator[Entry]:
    if _matches(entry.name, patterns):
        yield entry
    elif unpacker := _unpacker(entry.name):
        if depth == MAX_DEPTH:
            raise InputError(f"{entry} lies inside {depth} archives. Unpack the outer ones.")
        with _blaming(entry):
            for name, opener in unpacker(entry):
                parts = [part for part in name.split("/") if part not in ("", ".", "..")]
                if parts and not any(map(_is_litter, parts)):
                    member = Entry(entry.path.joinpath(*parts), entry.origin, opener)
                    yield from _expand(member, patterns, depth + 1)


def _unpacker(name: str) -> Callable[[Entry], Iterator[tuple[str, Opener]]] | None:
    name = name.lower()
    for suffix, decompress in TARS.items():
        if name.endswith(suffix):
            return partial(_tar, decompress)
    return _zip if name.endswith(".zip") else _rar if name.endswith(".rar") else None


def _zip(entry: Entry) -> Iterator[tuple[str, Opener]]:
    with entry.on_disk() as path, zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if not member.is_dir():
                yield member.filename, partial(_zip_member, archive, member)


def _zip_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> IO[bytes]:
    try:
        return archive.open(member)
    except RuntimeError as error:  # a password, or an unknown compression
        raise zipfile.BadZipFile(error) from None


def _tar(decompress: Callable[..., Any], entry: Entry) -> Iterator[tuple[str, Opener]]:
    with ExitStack() as stack:
        stream = stack.enter_context(decompress(stack.enter_context(entry.opener())))
        archive: Any = stack.enter_context(tarfile.open(fileobj=stream, mode="r|"))
        while member := archive.next():
            archive.members.clear()  # or it would remember every member
            if member.isfile():
                yield member.name, partial(archive.extractfile, member)
        while stream.read(BLOCK_BYTES):  # the compressor's checksum comes last
            pass


def _rar(entry: Entry) -> Iterator[tuple[str, Opener]]:
    try:
        libarchive = require("libarchive", "media")
    except (OSError, AttributeError):
        raise InputError(
            f"{entry}: reading RAR needs the system's libarchive. Install it, or unpack the file."
        ) from None

    def content(member: Any) -> IO[bytes]:
        try:
            return io.BytesIO(b"".join(member.get_blocks()))
        except libarchive.ArchiveError as error:
            raise OSError(error.msg) from None

    try:
        with entry.on_disk() as path, libarchive.file_reader(str(path)) as archive:
            for member in archive:
                if member.isfile:
                    yield member.pathname, partial(content, member)
    except libarchive.ArchiveError as error:
        raise OSError(error.msg) from None


@contextmanager
def _blaming(entry: Entry) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        if isinstance(error, OSError) and error.errno:  # of this machine, such as a full disk
            raise InputError(f"Cannot read {entry}: {error.strerror}.") from None
        raise unreadable(entry.origin, "a whole archive", f"{entry.name}: {error}") from None
