"""Running steps as subprocesses, and writing the result of each as it ends."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.measurements import sample_utilisation, summarise_run
from benchmarks.steps import Step
from fednbo_jobs.executors.hardware import usable_cores

ROOT = Path(__file__).resolve().parents[1]
MAX_LOG_CHARACTERS = 100_000
POLL_INTERVAL_S = 0.05

Result = dict[str, Any]
"""Always has `status`: "passed", "failed", "timeout" or "skipped"."""


@dataclass
class Runner:
    """Runs steps. Each writes NAME.json and NAME.log into `output_directory`.

    Attributes:
        scratch_directory: Holds inputs, caches and run directories.
        gpu_uuid: The only GPU that the steps see, or None on a CPU.
        deadline: The value of `time.monotonic` at which all steps time out.
    """

    output_directory: Path
    scratch_directory: Path
    gpu_uuid: str | None
    deadline: float
    results: dict[str, Result] = field(default_factory=dict)
    _start_time: float = field(default_factory=time.monotonic)
    _is_cancelled: threading.Event = field(default_factory=threading.Event)

    def run_steps(self, steps: Sequence[Step], core_count: int) -> None:
        """Run the untimed `steps` in parallel on `core_count` cores, then the timed ones."""
        queued = [step for step in steps if not step.is_timed]
        running: dict[Future[None], Step] = {}
        with ThreadPoolExecutor(core_count) as pool:
            try:
                while queued or running:
                    unfinished = {step.name for step in (*queued, *running.values())}
                    for step in [s for s in queued if unfinished.isdisjoint(s.dependencies)]:
                        if sum(other.core_count for other in running.values()) < core_count:
                            queued.remove(step)
                            running[pool.submit(self._run_step, step)] = step
                    for future in wait(running, return_when=FIRST_COMPLETED).done:
                        del running[future]
                        future.result()
            except BaseException:
                self._is_cancelled.set()
                raise
        for step in steps:
            if step.is_timed:
                self._run_step(step)

    def has_passed_before(self, step_name: str) -> bool:
        """Whether the step has passed in an earlier check with this scratch directory."""
        return (self.scratch_directory / "passed" / step_name).exists()

    def write_text(self, file_name: str, text: str) -> None:
        """Write a result file, with placeholders for this machine's directories."""
        placeholders = {
            str(self.output_directory): "OUTPUT",
            str(self.scratch_directory): "SCRATCH",
            str(ROOT): ".",
            sys.prefix: "PREFIX",
            sys.base_prefix: "PREFIX",
            str(Path.home()): "~",
        }
        for directory in sorted(placeholders.keys() - {"/"}, key=len, reverse=True):
            text = text.replace(directory, placeholders[directory])
        (self.output_directory / file_name).write_text(text)

    def _run_step(self, step: Step) -> None:
        if missing := [name for name in step.required_modules if find_spec(name) is None]:
            result: Result = {"status": "skipped", "reason": f"{missing[0]} is not installed"}
        elif time.monotonic() >= self.deadline:
            result = {"status": "timeout", "reason": "the total timeout expired before it started"}
        else:
            result = self._run_command(step)
        self.results[step.name] = result
        self.write_text(f"{step.name}.json", json.dumps(result, indent=1) + "\n")
        marker = self.scratch_directory / "passed" / step.name
        marker.parent.mkdir(exist_ok=True)
        marker.unlink(missing_ok=True)
        if result["status"] == "passed":
            marker.touch()
        elapsed_s = time.monotonic() - self._start_time
        print(f"[{elapsed_s:4.0f} s] {step.name}: {result['status']}", file=sys.stderr, flush=True)

    def _run_command(self, step: Step) -> Result:
        # Every step starts with an empty FEDNBO_CACHE, so a study's time includes its data.
        directory = self.scratch_directory / "steps" / step.name
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(parents=True)
        arguments = [*step.arguments, *(["--out", f"{directory}/run"] if step.is_study else [])]
        start_unix_s, start = time.time(), time.monotonic()
        with (
            (directory / "log").open("w") as log,
            sample_utilisation(self.gpu_uuid if step.is_timed else None) as utilisation_pct,
        ):
            process = subprocess.Popen(
                [sys.executable, "-m", *arguments],
                cwd=ROOT,
                env=self._build_environment(directory),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            _restrict_affinity(process.pid, step.affinity_share)
            exit_code = self._wait_for_exit(process, min(start + step.timeout_s, self.deadline))
            wall_s = time.monotonic() - start
        output = (directory / "log").read_text(errors="replace")
        result: Result = {
            "status": {0: "passed", None: "timeout"}.get(exit_code, "failed"),
            "command": " ".join(["python", "-m", *arguments]),
            "exit_code": exit_code,
            "wall_s": round(wall_s, 1),
        }
        if utilisation_pct:
            result["gpu_busy_pct"] = round(fmean(utilisation_pct), 1)
            result["gpu_busy_pct_by_second"] = " ".join(map(str, utilisation_pct))
        if step.is_study:
            try:
                summary = summarise_run(directory / "run", start_unix_s)
            except Exception as error:  # a damaged run must not end the other steps
                result["reason"] = f"its run directory is unreadable: {error}"
                result["status"] = "failed" if exit_code == 0 else result["status"]
            else:
                result |= summary.facts
                output += summary.failure_logs
                if step.is_timed:
                    self.write_text(f"{step.name}-tasks.csv", summary.tasks_csv)
            shutil.rmtree(directory / "cache", ignore_errors=True)  # CelebA's has over 10 GB
        self.write_text(f"{step.name}.log", output[-MAX_LOG_CHARACTERS:])
        return result

    def _wait_for_exit(self, process: subprocess.Popen[bytes], deadline: float) -> int | None:
        """Return the exit code, or None after a timeout. Kills what is left of its group."""
        try:
            while process.poll() is None and time.monotonic() < deadline:
                if self._is_cancelled.wait(POLL_INTERVAL_S):
                    break
            return process.returncode
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def _build_environment(self, step_directory: Path) -> dict[str, str]:
        hf_home = self.scratch_directory / "huggingface"
        source_directories = [str(ROOT / name) for name in ("", "kernels", "jobs")]
        inherited = filter(None, [os.environ.get("PYTHONPATH")])
        return {
            **os.environ,
            "PYTHONPATH": os.pathsep.join([*source_directories, *inherited]),
            "PYTHONUNBUFFERED": "1",
            "CUDA_VISIBLE_DEVICES": self.gpu_uuid or "",
            "FEDNBO_CACHE": str(step_directory / "cache"),
            "HF_HOME": str(hf_home),
            "HF_HUB_CACHE": str(hf_home / "hub"),
            "HF_HUB_OFFLINE": "1",
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # JAX would reserve 75% of the GPU's memory
        }


def _restrict_affinity(process_id: int, core_share: float) -> None:
    if core_share < 1 and sys.platform == "linux":
        cores = sorted(os.sched_getaffinity(0))[: max(1, round(core_share * usable_cores()))]
        with suppress(ProcessLookupError):
            os.sched_setaffinity(process_id, cores)
