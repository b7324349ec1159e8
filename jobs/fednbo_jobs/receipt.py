"""What a finished task leaves beside its output: what it wrote, from what, and at what cost."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from fednbo.engine_log import EngineRecord
from fednbo.files import read_record
from fednbo.hashing import digest, file_digest

RECEIPT, FORMAT_VERSION = "receipt.json", 1


@dataclass(frozen=True)
class Fingerprint:
    size: int
    modified_ns: int
    sha256: str

    @classmethod
    def of(cls, path: Path) -> Self:
        status = path.stat()
        return cls(status.st_size, status.st_mtime_ns, file_digest(path))

    def matches(self, path: Path, *, thorough: bool = False) -> bool:
        """A file whose size and time are unchanged is read again only if `thorough`."""
        if not path.is_file():
            return False
        status = path.stat()
        if status.st_size != self.size:
            return False
        untouched = status.st_mtime_ns == self.modified_ns
        return (untouched and not thorough) or file_digest(path) == self.sha256


@dataclass(frozen=True)
class Receipt:
    files: dict[str, Fingerprint]
    inputs: dict[str, str]  # key → content digest of each input as the task read it
    started: float  # Unix time
    seconds: float
    device: str
    engine_records: tuple[EngineRecord, ...] = ()  # pack sizes, kernels, graphs and fallbacks

    @property
    def content(self) -> str:
        """A digest of the output alone."""
        return digest({name: file.sha256 for name, file in self.files.items()})

    def write(self, folder: Path) -> None:
        stored = {"version": FORMAT_VERSION, **asdict(self)}
        if not self.engine_records:  # 0.1.0 rejects the key, and may share the prepared data
            del stored["engine_records"]
        (folder / RECEIPT).write_text(json.dumps(stored))

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """None if the task has not finished, or its receipt is damaged."""
        return read_record(folder / RECEIPT, FORMAT_VERSION, cls._from_json)

    @classmethod
    def _from_json(cls, stored: dict[str, Any]) -> Self:
        files = {name: Fingerprint(**file) for name, file in stored["files"].items()}
        records = tuple(EngineRecord(**record) for record in stored.get("engine_records", ()))
        return cls(**{**stored, "files": files, "engine_records": records})
