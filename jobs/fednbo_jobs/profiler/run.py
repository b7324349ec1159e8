"""One whole profile, from its settings to its files."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from fednbo.errors import InputError
from fednbo.training import Engine, resolve
from fednbo_jobs.executors.hardware import usable_cores
from fednbo_jobs.profiler import machine, scaling
from fednbo_jobs.profiler.engines import EngineFactory, release_device_memory
from fednbo_jobs.profiler.gpu import gpu_figures
from fednbo_jobs.profiler.results import ProfileResults, check_output_directory
from fednbo_jobs.profiler.settings import Part, Profile
from fednbo_jobs.profiler.stages import study_times
from fednbo_jobs.profiler.throughput import compare_engines, sweep_settings, write_trace


def run_profile(settings: Profile, out: Path) -> ProfileResults:
    """Measure the timed parts that `settings` names, and write the tables after each workload.

    Args:
        settings: What to measure.
        out: The output directory. An earlier profile there is replaced.

    Raises:
        InputError: `settings` needs a study and names none, or `out` holds other files.
    """
    if settings.study is None and (settings.data or settings.parts == ("stages",)):
        raise InputError("Stages and --data belong to a study. Name one, or a run folder.")
    device = resolve(Engine(device=settings.device)).device
    check_output_directory(out)
    start = time.monotonic()
    results = ProfileResults(settings, machine.describe(device))
    try:
        with _limit_to_one_thread():
            for _ in _measure_parts(results, device, out):
                results.write(out, time.monotonic() - start)
    except RuntimeError as error:
        if results.throughput:
            results.skipped.append(f"Stopped early: {error}")
            results.write(out, time.monotonic() - start)
            results.plot(out)
        raise
    results.write(out, time.monotonic() - start)
    results.plot(out)
    return results


def _measure_parts(results: ProfileResults, device: torch.device, out: Path) -> Iterator[None]:
    """Add to `results`, and yield after each measurement."""
    settings, start = results.settings, time.monotonic()

    def begin_part(part: Part, text: str, skip_reason: str | None = None) -> bool:
        if part in settings.parts and skip_reason:
            results.skipped.append(f"Not measured: {text} ({skip_reason}).")
        elif part in settings.parts:
            print(f"[{time.monotonic() - start:5.0f} s] {text}", file=sys.stderr, flush=True)
        return part in settings.parts and not skip_reason

    def iterate_factories(part: Part) -> Iterator[EngineFactory]:
        for workload in settings.list_workloads(part):
            release_device_memory()
            try:
                yield EngineFactory(workload, settings, device, report_once)
            except InputError as error:
                report_once(f"Not measured: {workload}. {error}")

    def report_once(message: str) -> None:
        if message not in results.skipped:
            results.skipped.append(message)

    if settings.study is not None and begin_part("stages", f"stages of {settings.study}"):
        results.stages = study_times(settings.study, settings.data, settings.device, out)
        yield
    if begin_part("engines", "the machine's limits"):
        results.limits = machine.measure_limits(device, settings.seconds / 5)
        for factory in iterate_factories("engines"):
            begin_part("engines", f"{factory.workload}: engines")
            results.throughput += compare_engines(factory, results.limits)
            yield
    for factory in iterate_factories("engines") if settings.trace else ():
        write_trace(factory, out / f"trace-{factory.workload}.json")
    for factory in iterate_factories("sweep") if "sweep" in settings.parts else ():
        begin_part("sweep", f"{factory.workload}: pack size and precision")
        results.sweep += sweep_settings(factory)
        yield
    if begin_part("cores", "two cores against one", None if usable_cores() > 1 else "one core"):
        results.figures += scaling.core_scaling(settings)
        yield
    if begin_part("memory", "peak memory", None if sys.platform == "linux" else "needs Linux"):
        results.figures += scaling.memory_growth()
        yield
    if begin_part("gpu", "GPU comparisons", None if device.type == "cuda" else "no GPU in use"):
        results.figures += gpu_figures(settings)


@contextmanager
def _limit_to_one_thread() -> Iterator[None]:
    """A run gives each worker one thread, so that is what is timed."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
