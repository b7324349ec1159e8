"""A run's progress: a bar per stage on a terminal, and a few plain lines anywhere else."""

import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from fednbo_jobs.attempt import live_fraction
from fednbo_jobs.folder import RunFolder
from fednbo_jobs.graph import Task
from fednbo_jobs.receipt import Receipt
from fednbo_jobs.report.packing import (
    UnpackableModel,
    describe_unpackable_model,
    find_unpackable_models,
)
from fednbo_jobs.report.wording import printable

BARS_EVERY_S = 0.2
LINES_EVERY_S = 30.0

# The kind, name and reason of the models that the current command has named.
_announced_models: ContextVar[set[tuple[str, str, str]]] = ContextVar("announced_models")


@contextmanager
def watch_unpackable_models(folder: RunFolder) -> Iterator[None]:
    """Name each model that does not pack once, as soon as a receipt in `folder` shows it."""
    token = _announced_models.set(set())
    try:
        announce_unpackable_models(find_unpackable_models(folder.plan, folder.finished()))
        yield
        # Another process may have finished tasks that no `Display` here has seen.
        announce_unpackable_models(find_unpackable_models(folder.plan, folder.finished()))
    finally:
        _announced_models.reset(token)


def announce_unpackable_models(
    models: Iterable[UnpackableModel], write_line: Callable[[str], None] | None = None
) -> None:
    """Name those of `models` that this command has not named, by default on standard error."""
    announced = _announced_models.get()
    for model in models:
        if (key := (model["kind"], model["name"], model["reason"])) not in announced:
            announced.add(key)
            line = printable(describe_unpackable_model(model))
            if write_line:
                write_line(line)
            else:
                print(line, file=sys.stderr)


class Display:
    def __init__(self, folder: RunFolder, pending: Iterable[Task], *, whole: bool = True) -> None:
        """Counts are out of the `whole` plan, or else out of `pending` alone."""
        self.folder = folder
        self.console = Console(stderr=True)
        self.left = Counter(task.stage for task in pending)
        planned = Counter(task.stage for task in folder.plan.tasks.values())
        self.totals = planned if whole else self.left.copy()
        self.began = self.shown = time.monotonic()
        self.bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TextColumn("{task.fields[count]}", justify="right"),
            TimeElapsedColumn(),
            console=self.console,
            auto_refresh=False,
        )
        self.rows = {
            stage: self.bars.add_task(stage, total=total, start=False, count=self._count(stage))
            for stage, total in self.totals.items()
            if self.left[stage]
        }

    def __enter__(self) -> Self:
        if self.console.is_interactive:
            self.bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self.console.is_interactive:
            self._draw({})
            self.bars.stop()

    def finished(self, task: Task) -> None:
        is_announcing = _announced_models.get(None) is not None
        if is_announcing and (receipt := Receipt.read(self.folder.output(task))):
            models = find_unpackable_models(self.folder.plan, {task.key: receipt})
            announce_unpackable_models(models, self.note)
        self.left[task.stage] -= 1
        self.bars.start_task(self.rows[task.stage])
        if not self.left[task.stage] and not self.console.is_interactive:
            self._line(f"{task.stage}: {self._count(task.stage)} done")

    def note(self, message: str) -> None:
        self.console.print(message, markup=False, highlight=False, soft_wrap=True)

    def update(self, running: Iterable[Task]) -> None:
        """Show how far the running tasks are. Cheap to call often."""
        interval = BARS_EVERY_S if self.console.is_interactive else LINES_EVERY_S
        if time.monotonic() - self.shown < interval:
            return
        self.shown = time.monotonic()
        parts: dict[str, float] = {}
        for task in running:
            fraction = live_fraction(self.folder.work(task)) or 0
            parts[task.stage] = parts.get(task.stage, 0) + fraction
        if self.console.is_interactive:
            self._draw(parts)
            return
        for stage, part in parts.items():
            share = (self._done(stage) + part) / self.totals[stage]
            self._line(f"{stage}: {self._count(stage)} done, {share:.0%}")

    def _draw(self, parts: Mapping[str, float]) -> None:
        for stage, row in self.rows.items():
            if stage in parts:
                self.bars.start_task(row)
            # A running task never fills its share, since a full bar stops its clock.
            completed = self._done(stage) + 0.999 * parts.get(stage, 0)
            self.bars.update(row, completed=completed, count=self._count(stage))
        self.bars.refresh()

    def _line(self, text: str) -> None:
        self.note(f"[{time.monotonic() - self.began:5.0f} s] {text}")

    def _done(self, stage: str) -> int:
        return self.totals[stage] - self.left[stage]

    def _count(self, stage: str) -> str:
        return f"{self._done(stage):,}/{self.totals[stage]:,}"
