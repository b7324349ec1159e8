"""Timing on a machine whose speed drifts: short turns in rotation, summarised by their median."""

import time
from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from statistics import median

import torch


@dataclass(frozen=True)
class Timing:
    """Seconds per call, one figure for each turn."""

    turns_s: list[float]
    calls: int  # in all turns together
    core_shares: list[float]  # this process's CPU time over the wall-clock time, for each turn

    @property
    def median_s(self) -> float:
        return median(self.turns_s)

    @property
    def spread(self) -> float:
        """The gap between the slowest and the fastest turn, as a fraction of the median."""
        return (max(self.turns_s) - min(self.turns_s)) / self.median_s


@dataclass(frozen=True)
class TrainingCall:
    """One whole training, ready to be timed."""

    train: Callable[[int], object]  # takes the step count
    member_count: int
    step_count: int

    def __call__(self) -> None:
        self.train(self.step_count)

    def compute_rate(self, timing: Timing) -> float:
        """Compute the member-steps per second from this call's `timing`."""
        return self.member_count * self.step_count / timing.median_s


def measure_seconds(call: Callable[[], object], device: torch.device, calls: int = 1) -> float:
    """Wall-clock seconds for `calls` calls, with the work they queued on a GPU."""
    _synchronize(device)
    start = time.perf_counter()
    for _ in range(calls):
        call()
    _synchronize(device)
    return time.perf_counter() - start


def interleave[Key: Hashable](
    functions: Mapping[Key, Callable[[], object]],
    device: torch.device,
    repeats: int,
    turn_s: float,
    during: Callable[[Key], AbstractContextManager[object]] = lambda key: nullcontext(),
) -> dict[Key, Timing]:
    """Give every function `repeats` turns of about `turn_s`, and never less than one call.

    The functions must be warmed up. `during(key)` is entered around each turn.
    """
    turns: dict[Key, list[float]] = {key: [] for key in functions}
    shares: dict[Key, list[float]] = {key: [] for key in functions}
    total = dict.fromkeys(functions, 0)
    for _ in range(repeats):
        for key, call in functions.items():
            seconds, calls, cpu_s = 0.0, 0, time.process_time()
            with during(key):
                while not calls or seconds + seconds / calls / 2 < turn_s:
                    # Bursts grow, so that short GPU calls are not each followed by a wait.
                    burst = max(1, calls // 4)
                    seconds += measure_seconds(call, device, burst)
                    calls += burst
            turns[key].append(seconds / calls)
            shares[key].append((time.process_time() - cpu_s) / seconds)
            total[key] += calls
    return {key: Timing(turns[key], total[key], shares[key]) for key in functions}


def calibrate_step_count(
    train: Callable[[int], object], device: torch.device, target_s: float, max_steps: int
) -> int:
    """Warm `train` up, and return the steps, up to `max_steps`, that take about `target_s`."""
    train(1)
    step_count = 1
    while True:
        elapsed_s = measure_seconds(partial(train, step_count), device)
        if elapsed_s >= target_s / 4 or step_count == max_steps:
            return max(1, min(max_steps, round(step_count * target_s / elapsed_s)))
        step_count = min(4 * step_count, max_steps)


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
