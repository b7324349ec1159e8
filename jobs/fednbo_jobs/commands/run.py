from enum import StrEnum
from typing import Annotated

import typer

from fednbo_jobs.commands import options


class Until(StrEnum):
    VALIDATION = "validation"
    TEST = "test"


def run(
    study: options.StudyName,
    data: options.Data = None,
    out: options.Out = None,
    assignments: options.Assignments = None,
    until: Annotated[
        Until, typer.Option(help="With validation, freeze the policy and touch no test client.")
    ] = Until.TEST,
    dry_run: options.DryRun = False,
    executor: options.Executor = "local",
    cluster: options.Cluster = None,
    address: options.Address = None,
    workers: options.Workers = None,
    gpus_per_task: options.GpusPerTask = None,
    wait: options.Wait = False,
) -> None:
    """Run a study: federate a teacher, hand it off, compile every newcomer, score and report.

    The same command resumes an unfinished run. After a change, only what depends on it runs again.
    """
    from fednbo_jobs.display import announce_unpackable_models, watch_unpackable_models
    from fednbo_jobs.executors import choose
    from fednbo_jobs.folder import RunFolder
    from fednbo_jobs.planning import plan_study
    from fednbo_jobs.planning.preview import check_packing, preview, preview_packing
    from fednbo_jobs.report import print_summary

    runner = choose(
        executor,
        cluster=cluster,
        address=address,
        workers=workers,
        gpus_per_task=gpus_per_task,
        wait=wait,
    )
    loaded, source = options.fetched(study, data, assignments, dry_run)
    plan = plan_study(loaded, source, has_gpu=runner.has_gpu(), test=until == Until.TEST)
    folder = RunFolder(options.run_folder(study, out), plan)
    if dry_run:
        preview(folder)
        preview_packing(loaded, source, folder)
        typer.echo(runner.describe(folder))
        return
    with watch_unpackable_models(folder):
        is_complete = runner.run(folder)
        if not is_complete:  # only submitted, so no receipt will arrive in time
            announce_unpackable_models(check_packing(loaded, source, folder)[0])
    if is_complete:
        print_summary(folder.path)
