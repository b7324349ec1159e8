"""What more cores give and what more clients cost, measured in fresh worker processes."""

import multiprocessing
import re
from collections import deque
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import torch

from fednbo.training import Anchors, Engine, train
from fednbo_jobs.profiler.settings import Profile
from fednbo_jobs.profiler.timing import calibrate_step_count, interleave
from fednbo_jobs.profiler.workloads import (
    CPU,
    WORKLOADS,
    Trainer,
    build_fednbo_trainer,
    make_problem,
)

CLIENTS = 300, 3000
MEMORY_WORKLOAD = "mlp-pixel"
# Not getrusage: its peak survives exec, so a worker would report this process's.
PROCESS_STATUS = Path("/proc/self/status")


class Figure(NamedTuple):
    """A measurement that is not a throughput."""

    measure: str
    subject: str
    value: float
    unit: str


def core_scaling(settings: Profile) -> list[Figure]:
    """Two workers against one. As in a run, each is a process with one thread and its own work."""
    figures = []
    with ExitStack() as stack:
        workers = [stack.enter_context(_worker()) for _ in range(2)]

        def run(count: int, workload: str, steps: int) -> None:
            for job in [worker.submit(_train, workload, steps) for worker in workers[:count]]:
                job.result()

        for workload in settings.list_workloads("cores"):
            max_steps = WORKLOADS[workload].get_size(CPU, settings.steps).step_count
            steps = calibrate_step_count(
                partial(run, 2, workload), CPU, settings.seconds, max_steps
            )
            calls = {count: partial(run, count, workload, steps) for count in (1, 2)}
            timings = interleave(calls, CPU, settings.repeats, settings.seconds)
            gain = 2 * timings[1].median_s / timings[2].median_s
            figures.append(Figure("two cores against one", workload, gain, "×"))
    return figures


def memory_growth() -> list[Figure]:
    figures = []
    for clients in CLIENTS:
        with _worker() as worker:
            peak_mb = worker.submit(_peak_mb, clients).result()
        figures.append(Figure(f"peak memory, {clients:,} clients", MEMORY_WORKLOAD, peak_mb, "MB"))
    return figures


def _worker() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,))


def _train(workload: str, steps: int) -> None:
    _trainer(workload)(steps)


@cache
def _trainer(workload: str) -> Trainer:
    return build_fednbo_trainer(
        make_problem(workload, WORKLOADS[workload].cpu_size.member_count), Engine(device="cpu")
    )


def _peak_mb(clients: int) -> float:
    """Train all the clients in one call. They share a few sets of rows, so only training counts."""
    problem = make_problem(MEMORY_WORKLOAD, WORKLOADS[MEMORY_WORKLOAD].cpu_size.member_count)
    repeated = islice(cycle(problem.make_members()), clients)
    members = [replace(member, name=str(i), seed=i) for i, member in enumerate(repeated)]
    anchors = Anchors(problem.get_anchors(), None, seed=0)
    deque(
        train(problem.model, members, problem.make_recipe(2), anchors, Engine(device="cpu")),
        maxlen=0,
    )
    return int(re.findall(r"VmHWM:\s*(\d+) kB", PROCESS_STATUS.read_text())[0]) * 1024 / 1e6
