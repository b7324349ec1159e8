"""`make gpu-check`: test and time FedNBO on this machine's GPU. See docs/gpu-check.md."""

import json
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean
from typing import Annotated

import torch
import typer

from benchmarks.runner import Result, Runner
from benchmarks.steps import Step, build_steps
from fednbo.errors import suggestion
from fednbo_jobs.executors.hardware import usable_cores
from fednbo_jobs.profiler.machine import describe
from fednbo_jobs.profiler.sensors import gpu_uuid

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
def check_gpu(
    step_names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[STEP]...", help="Run only these steps and their dependencies."),
    ] = None,
    out: Annotated[Path, typer.Option(help="Receives the results.")] = Path("runs/gpu-check"),
    scratch: Annotated[
        Path | None, typer.Option(help="Keep inputs and runs here, and reuse the inputs.")
    ] = None,
    miniature: Annotated[
        bool, typer.Option("--miniature", help="Tiny sizes, on the CPU if there is no GPU.")
    ] = False,
    timeout_s: Annotated[float, typer.Option(min=0, help="For all steps together.")] = 1800,
) -> None:
    """Run the GPU tests, a small study of each kind, both full-size studies and the profile."""
    start = time.monotonic()
    if not (miniature or torch.cuda.is_available()):
        raise typer.BadParameter("PyTorch finds no CUDA device. Use --miniature on a CPU.")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    with ExitStack() as stack:
        scratch = scratch or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        scratch = scratch.resolve() / ("miniature" if miniature else "full-size")
        runner = Runner(out.resolve(), scratch, gpu_uuid(device), start + timeout_s)
        steps = build_steps(scratch, runner.output_directory, is_miniature=miniature)
        steps = select_steps(steps, step_names or (), runner.has_passed_before)
        for directory in scratch, out:
            directory.mkdir(parents=True, exist_ok=True)
        runner.write_text("machine.json", json.dumps(describe(device), indent=1) + "\n")
        runner.run_steps(steps, usable_cores())
        results = {step.name: runner.results[step.name] for step in steps}
        table = format_table(results, time.monotonic() - start)
        runner.write_text("summary.md", table)
        print(table, end="", flush=True)
    has_failure = any(result["status"] in ("failed", "timeout") for result in results.values())
    raise typer.Exit(int(has_failure))


def select_steps(
    steps: Sequence[Step], names: Sequence[str], has_passed_before: Callable[[str], bool]
) -> list[Step]:
    """Return the named steps and their dependencies that have not passed before, or all steps.

    Raises:
        typer.BadParameter: A name is unknown.
    """
    known_names = [step.name for step in steps]
    if unknown := [name for name in names if name not in known_names]:
        hint = suggestion(unknown[0], known_names)
        raise typer.BadParameter(f"There is no step {unknown[0]!r}. {hint}")
    selected = set(names or known_names)
    for step in reversed(steps):  # a step is listed after its dependencies
        if step.name in selected:
            selected.update(name for name in step.dependencies if not has_passed_before(name))
    return [step for step in steps if step.name in selected]


def format_table(results: Mapping[str, Result], total_s: float) -> str:
    """Format `results` as Markdown, with the difference between bf16 and float32 if both ran."""
    lines = ["| Step | Status | Seconds | GPU busy % |", "|---|---|--:|--:|"]
    for name, result in results.items():
        status = ": ".join(result[key] for key in ("status", "reason") if key in result)
        cells = (name, status, result.get("wall_s", ""), result.get("gpu_busy_pct", ""))
        lines.append(f"| {' | '.join(map(str, cells))} |")
    lines.append("")
    scores = [results.get(f"precision-{name}", {}).get("score_pct") for name in ("bf16", "float32")]
    if scores[0] and scores[1]:
        bf16, float32 = fmean(scores[0].values()), fmean(scores[1].values())
        lines.append(
            f"Mean accuracy: {bf16:.2f}% in bf16 and {float32:.2f}% in float32 "
            f"({bf16 - float32:+.2f} points)."
        )
    return "\n".join([*lines, f"Total: {total_s:.0f} s.", ""])


if __name__ == "__main__":
    # The steps have their own process groups, so they are killed while this process unwinds.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    app()
