"""Filling the compilers' disk caches from parallel processes, ahead of a timed profile."""

import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch

from fednbo.errors import InputError
from fednbo.training import Engine, resolve
from fednbo_jobs.executors.hardware import usable_cores
from fednbo_jobs.profiler.alternatives import Layout
from fednbo_jobs.profiler.engines import (
    EngineFactory,
    list_layouts,
    release_device_memory,
    summarise_error,
)
from fednbo_jobs.profiler.settings import Profile
from fednbo_jobs.profiler.workloads import WORKLOADS, make_problem

GPU_BYTES_PER_WORKER = 5 << 30


class Compilation(NamedTuple):
    workload: str
    engine: str
    layouts: tuple[Layout, ...]  # the candidates; `compile` builds only vmap's fastest


def precompile(settings: Profile) -> None:
    """Run everything that the `engines` part compiles, without timing it, and log the progress.

    A compilation that fails is only logged: the timed run repeats it and records the reason.
    """
    device = resolve(Engine(device=settings.device)).device
    worker_count = usable_cores()
    if device.type == "cuda":
        worker_count = min(worker_count, torch.cuda.mem_get_info(device)[0] // GPU_BYTES_PER_WORKER)
    start, context = time.monotonic(), multiprocessing.get_context("spawn")
    with (
        TemporaryDirectory() as cache,
        ProcessPoolExecutor(max(worker_count, 1), context, _start_worker, (cache,)) as pool,
    ):
        futures = {
            pool.submit(_compile, settings, compilation): compilation
            for compilation in list_compilations(settings, device)
        }
        for future in as_completed(futures):
            error = future.exception()
            messages = [summarise_error(error)] if error else future.result()
            workload, engine, _ = futures[future]
            text = f"{workload}: {engine}: {'; '.join(messages) or 'compiled'}"
            print(f"[{time.monotonic() - start:5.0f} s] {text}", file=sys.stderr, flush=True)


def list_compilations(settings: Profile, device: torch.device) -> list[Compilation]:
    """List the units of work. Models with more parameter tensors compile slower and come first."""
    compilations, tensor_counts = [], {}
    for name in settings.list_workloads("compile-only"):
        workload = WORKLOADS[name]
        try:
            problem = make_problem(name, workload.get_size(device).member_count)
        except InputError:
            continue  # the timed run reports the missing package
        tensor_counts[name] = len(list(problem.model.parameters()))
        layouts = tuple(list_layouts(problem, device))
        # On a GPU any layout may win the timed search, and there are at most three.
        groups = [(layout,) for layout in layouts] if device.type == "cuda" else [layouts]
        for engine in workload.select_engines(settings.engines):
            if engine == "fednbo":
                compilations.append(Compilation(name, engine, layouts))
            elif engine in ("compile", "jax"):
                compilations += [Compilation(name, engine, group) for group in groups]
    return sorted(compilations, key=lambda compilation: -tensor_counts[compilation.workload])


def _start_worker(cache_directory: str) -> None:
    torch.set_num_threads(1)
    # FedNBO's own timings of its kernels are unreliable on a shared GPU, so they are discarded.
    os.environ["FEDNBO_CACHE"] = cache_directory
    # JAX's default allocator would keep the GPU memory of a worker's largest workload.
    os.environ.setdefault("XLA_PYTHON_CLIENT_ALLOCATOR", "platform")
    # By default every worker would start one more compiler process for each core.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(min(usable_cores(), 4)))


def _compile(settings: Profile, compilation: Compilation) -> list[str]:
    messages: list[str] = []
    device = resolve(Engine(device=settings.device)).device
    factory = EngineFactory(compilation.workload, settings, device, messages.append)
    factory.layouts = list(compilation.layouts)
    factory.prepare_call(compilation.engine)
    del factory
    release_device_memory()
    return messages
