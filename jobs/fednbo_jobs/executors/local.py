"""The local executor: a worker process on every core, of which a few share each GPU."""

import faulthandler
import gc
import multiprocessing
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import os
import signal
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from multiprocessing.connection import Connection, wait
from pathlib import Path

from fednbo_jobs.executors import hardware
from fednbo_jobs.executors.environment import environment
from fednbo_jobs.executors.pool import Lost, Outcome, run_on_pool
from fednbo_jobs.folder import RunFolder
from fednbo_jobs.graph import Plan, Task
from fednbo_jobs.worker import try_task

# Workers are forks of one clean server process, so torch is imported once and its memory shared.
FORKS = multiprocessing.get_context("forkserver")
# Ctrl-C and SLURM signal every process of a run; only the main one should answer.
GROUP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2)
SLOW_IMPORTS = ("timm", "transformers")  # optional packages that take seconds to import
IDLE_GPU_MEMORY_SHARE = 1 / 16  # of the card: what a worker may keep reserved between tasks


@dataclass(frozen=True)
class Local:
    workers: int | None = None

    def has_gpu(self) -> bool:
        return bool(hardware.visible_gpus())

    def describe(self, folder: RunFolder) -> str:
        slots = self._list_slots(folder.plan)
        gpus = [gpu for gpu in slots if gpu]
        groups = [f"{len(gpus)} worker(s) on GPU {', '.join(sorted(set(gpus)))}"] if gpus else []
        if cpu_count := slots.count(""):
            groups.append(f"{cpu_count} worker(s){' on the CPU' if gpus else ''}")
        return f"Local: {' and '.join(groups)}, {folder.plan.threads} thread(s) each."

    def run(self, folder: RunFolder) -> bool:
        slots = self._list_slots(folder.plan)
        run_on_pool(folder, lambda pending: process_pool(folder, pending, slots))
        return True

    def _list_slots(self, plan: Plan) -> list[str]:
        """The GPU of each worker, or "" for none."""
        gpus = hardware.visible_gpus()
        if self.workers:
            return [gpus[index % len(gpus)] if gpus else "" for index in range(self.workers)]
        worker_count = max(1, hardware.usable_cores() // plan.threads)
        if not (gpus and any(task.uses_gpu for task in plan.tasks.values())):
            return [""] * worker_count
        # While one worker reads or writes, another keeps the card busy.
        slots = gpus * max(1, min(hardware.count_workers_per_gpu(gpus), worker_count // len(gpus)))
        return slots + [""] * (worker_count - len(slots))


class _Worker:
    def __init__(self, folder: RunFolder, gpu: str, warms_up: bool = False) -> None:
        self.gpu = gpu
        self.pipe, far_end = FORKS.Pipe()
        variables = {**os.environ, "CUDA_VISIBLE_DEVICES": gpu} if gpu else dict(os.environ)
        modules = [name for name in SLOW_IMPORTS if name in sys.modules] if warms_up else None
        arguments = (far_end, folder.path, folder.plan.key, variables, modules)
        self.process = FORKS.Process(target=_serve, args=arguments)
        self.process.start()
        far_end.close()

    def end(self) -> str:
        """Kill it if it is alive, and say how it ended."""
        self.process.kill()
        self.process.join()
        self.pipe.close()
        code = self.process.exitcode or 0
        if code == -signal.SIGKILL:
            return "killed, perhaps for lack of memory"
        return f"exit status {code}" if code >= 0 else signal.Signals(-code).name


class _Processes:
    """Starts a worker only when there is a task for it, unless `start_gpu_workers` does.

    If some slots have a GPU and others have none, each kind runs only its own kind of task.
    """

    def __init__(self, folder: RunFolder, slots: Sequence[str]) -> None:
        self.folder = folder
        self.is_mixed = any(slots) and not all(slots)
        self.vacant = list(slots)
        self.idle: list[_Worker] = []
        self.busy: dict[_Worker, Task] = {}

    def start_gpu_workers(self, max_count: int) -> None:
        """Let them initialise CUDA while the first tasks prepare the data."""
        for gpu in [gpu for gpu in self.vacant if gpu][:max_count]:
            self.vacant.remove(gpu)
            self.idle.append(_Worker(self.folder, gpu, warms_up=True))

    def offer(self, task: Task) -> bool:
        free = [*(worker.gpu for worker in self.idle), *self.vacant]
        if not (free := [gpu for gpu in free if not self.is_mixed or bool(gpu) == task.uses_gpu]):
            return False
        busy_counts = Counter(worker.gpu for worker in self.busy)
        gpu = min(free, key=busy_counts.__getitem__)
        if worker := next((idle for idle in reversed(self.idle) if idle.gpu == gpu), None):
            self.idle.remove(worker)
        else:
            self.vacant.remove(gpu)
            worker = _Worker(self.folder, gpu)
        self.busy[worker] = task
        with suppress(ConnectionError):  # `wait` finds that it is dead
            worker.pipe.send(task.key)
        return True

    def wait(self, timeout_s: float) -> list[tuple[Task, Outcome]]:
        answered = wait([worker.pipe for worker in self.busy], timeout_s)
        ended: list[tuple[Task, Outcome]] = []
        for worker in [each for each in self.busy if each.pipe in answered]:
            try:
                outcome = worker.pipe.recv()
                self.idle.append(worker)
            except (EOFError, ConnectionError):
                outcome = Lost(worker.end())
                self.vacant.append(worker.gpu)
            ended.append((self.busy.pop(worker), outcome))
        return ended


@contextmanager
def process_pool(
    folder: RunFolder, pending: Sequence[Task], slots: Sequence[str]
) -> Iterator[_Processes]:
    """One worker for each slot, which names the worker's GPU or is empty."""
    _start_server({task.function.partition(":")[0] for task in pending})
    pool = _Processes(folder, slots)
    try:
        pool.start_gpu_workers(sum(task.uses_gpu for task in pending))
        yield pool
    finally:
        for worker in (*pool.idle, *pool.busy):
            worker.end()


def _start_server(modules: set[str]) -> None:
    FORKS.set_forkserver_preload([__name__, *sorted(modules)])
    # This process removes the semaphores of killed workers, and need not announce it. It starts
    # first, since starting it changes the signal mask.
    with environment({"PYTHONWARNINGS": "ignore"}):
        multiprocessing.resource_tracker.ensure_running()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, GROUP_SIGNALS)  # inherited by every worker
    temporary, tempfile.tempdir = tempfile.tempdir, hardware.socket_folder()
    try:
        multiprocessing.forkserver.ensure_running()
    finally:
        tempfile.tempdir = temporary
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _serve(
    pipe: Connection,
    path: Path,
    plan_key: str,
    variables: dict[str, str],
    warm_up_modules: list[str] | None,
) -> None:
    threading.Thread(target=_die_with_parent, daemon=True).start()
    faulthandler.enable()
    os.environ.clear()
    os.environ.update(variables)
    folder = RunFolder.open(path, plan_key)
    gc.freeze()  # or each full collection would traverse and copy all of the server's modules
    if warm_up_modules is not None:
        _warm_up_gpu(warm_up_modules)
    with suppress(EOFError, ConnectionError):
        while True:
            failure = try_task(folder, folder.plan.tasks[pipe.recv()])
            sys.stdout.flush()  # workers end by being killed
            pipe.send(failure)
            if failure is None:  # after a CUDA error, any further call may raise
                _release_gpu_memory()


def _warm_up_gpu(modules: Sequence[str]) -> None:
    """Create the CUDA context, load cuBLAS and cuDNN, and import `modules`."""
    if (torch := sys.modules.get("torch")) is None:
        return
    with suppress(Exception):  # the first task that needs them meets the error and reports it
        ones = torch.ones(1, 1, 8, 8, device="cuda")
        torch.conv2d(ones @ ones, ones)
        for name in (*modules, "triton"):
            import_module(name)


def _release_gpu_memory() -> None:
    """Return the allocator's cache to the card, which other workers share."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        total_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
        if torch.cuda.memory_reserved() > IDLE_GPU_MEMORY_SHARE * total_bytes:
            from fednbo.training.capture import release_graph_memory

            release_graph_memory()
            gc.collect()
            torch.cuda.empty_cache()


def _die_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
