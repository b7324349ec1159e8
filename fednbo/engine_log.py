"""The logger of the engine's choices, and collecting its records. Imports no PyTorch."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

logger = logging.getLogger("fednbo.engine")

MAX_RECORD_COUNT = 200  # for each level, so that choices of kernels cannot displace a warning
MAX_MESSAGE_LENGTH = 500


@dataclass(frozen=True)
class EngineRecord:
    """One choice of the engine, such as a pack size, a kernel or a fallback."""

    level: str
    message: str
    unpackable_reason: str | None = None  # set if a model trains one member at a time


_shown_warnings: set[str] = set()


def _is_not_repeated(record: logging.LogRecord) -> bool:
    """Let each warning about a model that does not pack reach the handlers once per process."""
    if not hasattr(record, "unpackable_reason"):
        return True
    is_new = record.getMessage() not in _shown_warnings
    _shown_warnings.add(record.getMessage())
    return is_new


logger.addFilter(_is_not_repeated)


@contextmanager
def collect_engine_records() -> Iterator[list[EngineRecord]]:
    """Collect the distinct records of level INFO and above that are logged inside the block.

    Handlers receive what they otherwise would, except the warnings about models that do not pack,
    which the caller must report.

    Yields:
        A list that grows in the order of logging, by at most `MAX_RECORD_COUNT` for each level.
    """
    records: list[EngineRecord] = []
    previous_level, handler_level = logger.level, logger.getEffectiveLevel()

    def collect_record(record: logging.LogRecord) -> bool:
        reason = getattr(record, "unpackable_reason", None)
        entry = EngineRecord(record.levelname, record.getMessage()[:MAX_MESSAGE_LENGTH], reason)
        if (
            record.levelno >= logging.INFO
            and entry not in records
            and sum(other.level == entry.level for other in records) < MAX_RECORD_COUNT
        ):
            records.append(entry)
        return reason is None and record.levelno >= handler_level

    logger.filters.insert(0, collect_record)  # first, so that it also sees repeated warnings
    logger.setLevel(min(handler_level, logging.INFO))
    try:
        yield records
    finally:
        logger.setLevel(previous_level)
        logger.removeFilter(collect_record)
