"""Feeding a task graph to long-lived workers, wherever they are."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from fednbo_jobs.display import Display
from fednbo_jobs.failure import Failure
from fednbo_jobs.folder import RunFolder
from fednbo_jobs.graph import Task

TRIES = 3  # a task that loses this many workers is probably what kills them
WAKE_EVERY_S = 0.2
GPU_SATURATING_MEMBERS = 64  # on a GPU, a step of fewer members takes about as long as of these


@dataclass(frozen=True)
class Lost:
    """A task's worker died under it."""

    how: str


Outcome = Failure | Lost | None


class Pool(Protocol):
    def offer(self, task: Task) -> bool:
        """Start the task if a worker is free."""

    def wait(self, timeout_s: float) -> list[tuple[Task, Outcome]]:
        """The tasks that have ended. Returns early when one does, or a worker becomes free."""


class Frontier:
    """The tasks whose needs are met, those with the most work behind them first.

    CPU tasks that train nothing go before all others: they are quick, and they find bad input.
    """

    def __init__(self, pending: Sequence[Task]) -> None:
        self.followers: dict[str, list[Task]] = defaultdict(list)
        self.unmet: Counter[str] = Counter()
        keys = {task.key for task in pending}
        for task in pending:
            for need in task.needs & keys:
                self.followers[need].append(task)
                self.unmet[task.key] += 1
        path: dict[str, int] = {}
        for task in reversed(pending):
            behind = max((path[each.key] for each in self.followers[task.key]), default=0)
            path[task.key] = 1 + _estimate_work(task) + behind
        self.rank = {
            task.key: (task.member_steps > 0 or task.uses_gpu, -path[task.key], index)
            for index, task in enumerate(pending)
        }
        # A heap for each value of `uses_gpu`, so that a task never waits behind the other kind.
        self.heaps: dict[bool, list[tuple[tuple[bool, int, int], Task]]] = {False: [], True: []}
        for task in pending:
            if not self.unmet[task.key]:
                self.put(task)

    @property
    def has_ready_task(self) -> bool:
        return any(self.heaps.values())

    def put(self, task: Task) -> None:
        heapq.heappush(self.heaps[task.uses_gpu], (self.rank[task.key], task))

    def hand_out(self, offer: Callable[[Task], bool]) -> list[Task]:
        """Offer tasks by rank, until one of each kind is refused. Returns the accepted tasks."""
        accepted = []
        heaps = list(self.heaps.values())
        while heaps := [heap for heap in heaps if heap]:
            heap = min(heaps, key=lambda heap: heap[0][0])
            if offer(heap[0][1]):
                accepted.append(heapq.heappop(heap)[1])
            else:
                heaps.remove(heap)
        return accepted

    def finish(self, task: Task) -> None:
        for follower in self.followers[task.key]:
            self.unmet[follower.key] -= 1
            if not self.unmet[follower.key]:
                self.put(follower)


def _estimate_work(task: Task) -> int:
    """Member-steps, with a GPU's small packs counted as the packs that take as long."""
    if not task.uses_gpu:
        return task.member_steps
    return task.member_steps * max(1, GPU_SATURATING_MEMBERS // max(task.compilations, 1))


def run_on_pool(
    folder: RunFolder, open_pool: Callable[[Sequence[Task]], AbstractContextManager[Pool]]
) -> None:
    """Finish the run, or stop at the first failure. A finished run opens no pool."""
    with folder.started() as pending:
        if pending:
            with open_pool(pending) as pool, Display(folder, pending) as display:
                drain(folder, pending, pool, display)


def drain(folder: RunFolder, tasks: Sequence[Task], pool: Pool, display: Display) -> None:
    """Run `tasks`, whose needs are either among them or finished."""
    frontier = Frontier(tasks)
    running: dict[str, Task] = {}
    losses: Counter[str] = Counter()
    while frontier.has_ready_task or running:
        running |= {task.key: task for task in frontier.hand_out(pool.offer)}
        display.update(running.values())
        for task, outcome in pool.wait(WAKE_EVERY_S):
            del running[task.key]
            if outcome is None:
                frontier.finish(task)
                display.finished(task)
            elif isinstance(outcome, Failure):
                raise outcome.error(task)
            else:
                losses[task.key] += 1
                if losses[task.key] == TRIES:
                    cause = f"it lost its worker {TRIES} times ({outcome.how})."
                    failure = Failure.of_crash(cause, folder, task)
                    failure.write(folder.work(task))
                    raise failure.error(task)
                display.note(f"'{task.label}' lost its worker ({outcome.how}); trying again.")
                frontier.put(task)
