from pathlib import Path
from typing import Annotated

import typer

from fednbo.errors import InputError
from fednbo_jobs.commands import options


def profile(
    study: Annotated[
        str | None,
        typer.Argument(metavar="STUDY", help="A study or a run folder, to time by stage."),
    ] = None,
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="Where throughput.csv, the plot and the rest go.")
    ] = Path("runs/profile"),
    part: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="Only stages, engines, sweep, cores, memory or gpu. compile-only fills the "
            "compilers' caches in parallel, and times nothing.",
        ),
    ] = None,
    workload: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="Only this workload, such as mlp-64 or gru, or the group default or held-out.",
        ),
    ] = None,
    engine: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Only fednbo, loop, vmap, compile or jax."),
    ] = None,
    device: Annotated[str, typer.Option(metavar="NAME", help="auto, cpu or cuda.")] = "auto",
    seconds: Annotated[float, typer.Option(help="The length of one timed turn.")] = 0.5,
    repeats: Annotated[int, typer.Option(help="Turns for each engine; the median counts.")] = 5,
    steps: Annotated[
        int | None,
        typer.Option(help="The steps of one timed training, instead of the workload's own."),
    ] = None,
    trace: Annotated[
        bool, typer.Option("--trace", help="Also save a torch.profiler trace of each workload.")
    ] = False,
    data: options.Data = None,
    executor: Annotated[
        str, typer.Option(help="local, or slurm for a compute node.", rich_help_panel=options.WHERE)
    ] = "local",
    cluster: options.Cluster = None,
    wait: options.Wait = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="slurm: show the job.", rich_help_panel=options.WHERE)
    ] = False,
) -> None:
    """Time training on this machine, and recommend settings.

    FedNBO runs beside a plain loop, torch.func.vmap, torch.compile and JAX.

    All parts take about ten minutes on two cores.

    --part, --workload and --engine shorten that, and each may be repeated.
    """
    from fednbo_jobs.profiler.settings import Profile

    given = {
        "study": study,
        "data": data and str(data),
        "parts": part or None,
        "workloads": workload or None,
        "engines": engine or None,
        "device": device,
        "seconds": seconds,
        "repeats": repeats,
        "steps": steps,
        "trace": trace,
    }
    settings = Profile.parse({k: v for k, v in given.items() if v is not None}, "fednbo profile")

    from fednbo_jobs.profiler.job import profile_and_show, submit_profile

    if executor == "slurm":
        submit_profile(settings, out, cluster, wait=wait, dry_run=dry_run)
    elif executor != "local":
        raise InputError(f"--executor: a profile runs on 'local' or 'slurm', not '{executor}'.")
    elif cluster or wait or dry_run:
        raise InputError("--cluster, --wait and --dry-run need --executor slurm. Add it.")
    else:
        profile_and_show(settings, out)
