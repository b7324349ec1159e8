"""Running one task. Executors decide only where this happens."""

import errno
import os
import pkgutil
import shutil
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from threadpoolctl import threadpool_limits

from fednbo.engine_log import collect_engine_records
from fednbo.errors import InputError
from fednbo.files import flush
from fednbo.hashing import digest
from fednbo_jobs.attempt import Attempt, clear_killed
from fednbo_jobs.failure import Failure
from fednbo_jobs.folder import RunFolder
from fednbo_jobs.graph import Plan, Task
from fednbo_jobs.receipt import RECEIPT, Fingerprint, Receipt

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


@dataclass(frozen=True)
class Input:
    """A finished task's folder. `content` changes when its files do, so it is safe to cache on."""

    path: Path
    content: str


@dataclass(frozen=True)
class Context:
    """What a task's function is given."""

    folder: RunFolder
    task: Task
    inputs: dict[str, Input]
    out: Path  # an empty folder for its files
    work: Path  # for checkpoints: survives a kill, but not a change in the inputs' content


def run_task(folder: RunFolder, task: Task) -> None:
    """Make the task's output unless it is there. If it runs twice at once, the first stands."""
    inputs = {name: input_of(folder, folder.plan.tasks[key]) for name, key in task.inputs.items()}
    contents = {task.inputs[name]: each.content for name, each in inputs.items()}
    work = folder.work(task)
    if not _is_current(folder, task, contents):
        try:
            checkpoints = _tidy(work, contents)
            with Attempt.begin(work) as attempt:
                _compute(Context(folder, task, inputs, attempt.draft, checkpoints), contents)
                _publish(folder, task, attempt, contents)
        except Exception:
            # A twin that finished first has cleared the work folder under this one.
            if not _is_current(folder, task, contents):
                raise
    shutil.rmtree(work, ignore_errors=True)
    folder.show_results(task)


def try_task(folder: RunFolder, task: Task) -> Failure | None:
    """Run the task. A failure is returned, and recorded for `fednbo status`."""
    try:
        run_task(folder, task)
    except (Exception, SystemExit) as error:
        failure = Failure.of(error, folder.work(task))
        failure.write(folder.work(task))
        return failure
    return None


def input_of(folder: RunFolder, task: Task) -> Input:
    if receipt := folder.receipt(task):
        return Input(folder.output(task), receipt.content)
    raise InputError(
        f"{folder.output(task)} ({task.label}) is missing or damaged. "
        "Run the same command again to rebuild it."
    )


def _is_current(folder: RunFolder, task: Task, contents: dict[str, str]) -> bool:
    receipt = folder.receipt(task)
    return receipt is not None and receipt.inputs == contents


def _tidy(work: Path, contents: dict[str, str]) -> Path:
    """Clear what earlier attempts left, except checkpoints made from these very inputs."""
    checkpoints = work / f"checkpoints-{digest(contents)[:12]}"
    if work.exists():
        Failure.forget(work)
        clear_killed(work)
        for outdated in set(work.glob("checkpoints-*")) - {checkpoints}:
            shutil.rmtree(outdated, ignore_errors=True)
    checkpoints.mkdir(parents=True, exist_ok=True)
    return checkpoints


def load_function(plan: Plan, name: str) -> Callable[[Context], None]:
    """Import a task's function, with every library held to the plan's thread count."""
    sys.path.extend(path for path in plan.import_paths if path not in sys.path)
    _limit_threads(plan.threads)
    function: Callable[[Context], None] = pkgutil.resolve_name(name)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(plan.threads)
    return function


@lru_cache(maxsize=1)
def _limit_threads(threads: int) -> None:
    threadpool_limits(threads)  # for the libraries that are loaded
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(threads)))  # for those to come


def _compute(context: Context, contents: dict[str, str]) -> None:
    function = load_function(context.folder.plan, context.task.function)
    started, clock = time.time(), time.perf_counter()
    with collect_engine_records() as records:
        function(context)
    seconds = time.perf_counter() - clock
    device = _gpu_name() if context.task.uses_gpu else None
    files = {path.name: Fingerprint.of(path) for path in sorted(context.out.iterdir())}
    Receipt(files, contents, started, seconds, device or "cpu", tuple(records)).write(context.out)
    for name in (*files, RECEIPT):
        flush(context.out / name)


def _gpu_name() -> str | None:
    torch = sys.modules.get("torch")
    return torch.cuda.get_device_name() if torch and torch.cuda.is_initialized() else None


def _publish(folder: RunFolder, task: Task, attempt: Attempt, contents: dict[str, str]) -> None:
    if not attempt.pulse.exists():
        raise RuntimeError("another process cleared this task's draft while it was being written")
    output = folder.output(task)
    output.parent.mkdir(parents=True, exist_ok=True)
    try:
        attempt.draft.rename(output)  # refused if a folder with files in it has that name
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        if not _is_current(folder, task, contents):
            output.rename(attempt.path / "stale")
            attempt.draft.rename(output)
