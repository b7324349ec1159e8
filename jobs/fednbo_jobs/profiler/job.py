"""A profile in this process, or as a job on a compute node."""

from functools import partial
from pathlib import Path

from fednbo_jobs.profiler.settings import Profile


def profile_and_show(settings: Profile, out: Path) -> None:
    from fednbo_jobs.profiler.precompile import precompile
    from fednbo_jobs.profiler.run import run_profile

    if "compile-only" in settings.parts:
        precompile(settings)
    if set(settings.parts) == {"compile-only"}:
        return
    run_profile(settings, out).show()
    print(f"Wrote {out}.")


def submit_profile(
    settings: Profile, out: Path, cluster: Path | None, *, wait: bool, dry_run: bool
) -> None:
    """The job starts in this directory, so relative paths keep their meaning."""
    from fednbo_jobs.executors.slurm.call import Call, wait_for
    from fednbo_jobs.executors.slurm.cluster import Cluster

    call = Call("profile", partial(profile_and_show, settings, out), Cluster.load(cluster), out)
    if dry_run:
        print(call.script())
        return
    _fetch_study(settings)
    job = call.submit()
    print(f"Job {job.id} runs the profile. Its tables will be in {job.log}", flush=True)
    if wait:
        wait_for(job)
        lines = job.log.read_text().splitlines()
        print("\n".join(line for line in lines if not line.startswith("submitit ")))


def _fetch_study(settings: Profile) -> None:
    """Compute nodes often have no network."""
    if settings.study is not None and not Path(settings.study, "plan.json").exists():
        from fednbo_jobs.sources import Source
        from fednbo_jobs.study.load import load_study

        study = load_study(settings.study, Path(settings.data) if settings.data else None)
        study.fetch_weights()
        Source.locate(study.reader.value, study.source.path).fetch(study.source.mirror)
