"""What the GPU check measures: the card's utilisation, and the contents of a run directory."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import pandas as pd
import pynvml

from fednbo_jobs.folder import RunFolder

SAMPLE_INTERVAL_S = 0.1


@contextmanager
def sample_utilisation(gpu_uuid: str | None) -> Iterator[list[int]]:
    """Measure the share of time in which a kernel ran on the GPU, while the block runs.

    NVML's own sample buffer is too short for a study, so a thread polls the current value.

    Yields:
        A list that receives a percentage for each second when the block ends. It stays empty
        without a `gpu_uuid`, or if NVML cannot read the card.
    """
    samples_by_second: dict[int, list[int]] = defaultdict(list)
    is_finished = threading.Event()

    def poll_card() -> None:
        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            card, start = pynvml.nvmlDeviceGetHandleByUUID(gpu_uuid), time.monotonic()
            while not is_finished.wait(SAMPLE_INTERVAL_S):
                sample = pynvml.nvmlDeviceGetUtilizationRates(card).gpu
                samples_by_second[int(time.monotonic() - start)].append(sample)
            pynvml.nvmlShutdown()

    utilisation_pct: list[int] = []
    if gpu_uuid is None:
        yield utilisation_pct
        return
    thread = threading.Thread(target=poll_card)
    thread.start()
    try:
        yield utilisation_pct
    finally:
        is_finished.set()
        thread.join()
        utilisation_pct += [round(fmean(samples)) for samples in samples_by_second.values()]


@dataclass(frozen=True)
class RunSummary:
    """What is kept of a run directory.

    Attributes:
        facts: Time by stage, the engine's choices, and mean scores if the run has finished.
        tasks_csv: The start and duration of every finished task.
        failure_logs: The tracebacks of the tasks that failed.
    """

    facts: dict[str, Any]
    tasks_csv: str
    failure_logs: str


def summarise_run(run_directory: Path, start_unix_s: float) -> RunSummary:
    """Summarise a finished or unfinished run, with times counted from `start_unix_s`.

    Raises:
        InputError: `run_directory` has no plan.
    """
    run = RunFolder.open(run_directory)
    rows = []
    choices: Counter[str] = Counter()
    for key, receipt in run.finished().items():
        task, start_s = run.plan.tasks[key], receipt.started - start_unix_s
        times = (start_s, start_s + receipt.seconds, receipt.seconds)
        rows.append((task.stage, task.label, *times, task.compilations, receipt.device))
        choices.update(f"{record.level}: {record.message}" for record in receipt.engine_records)
    columns = ["stage", "task", "start_s", "end_s", "task_s", "compilations", "device"]
    tasks = pd.DataFrame(rows, columns=columns).sort_values("start_s")
    stages = tasks.groupby("stage", sort=False).agg(
        task_count=("task", "size"),
        task_s=("task_s", "sum"),
        longest_s=("task_s", "max"),
        start_s=("start_s", "min"),
        end_s=("end_s", "max"),
    )
    facts = {
        "compilations": int(tasks["compilations"].sum()),
        "stages": stages.round(1).to_dict("index"),
        "task_count_by_engine_choice": dict(sorted(choices.items())),
    }
    if (run_directory / "scores.csv").exists():
        scores = pd.read_csv(run_directory / "scores.csv").query("condition == 'base'")
        means = 100 * scores.groupby(["policy", "architecture"])["score"].mean()
        facts["score_pct"] = {", ".join(key): round(mean, 3) for key, mean in means.items()}
    logs = (log for task in run.plan.tasks.values() for log in run.work(task).glob("failure.log"))
    failure_logs = "".join(f"\n{log.read_text()}" for log in logs)
    return RunSummary(facts, tasks.round(2).to_csv(index=False), failure_logs)
