"""Arguments that several commands take."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from fednbo_jobs.sources import Source
    from fednbo_jobs.study.load import Study

WHERE = "Where tasks run"

StudyName = Annotated[
    str,
    typer.Argument(
        metavar="STUDY", help="A TOML file, or a built-in study such as digits or mnist-writers."
    ),
]
RunPath = Annotated[Path, typer.Argument(metavar="DIR", help="The --out of a `fednbo run`.")]
Data = Annotated[
    Path | None,
    typer.Option(metavar="PATH", help="The data set's files, as downloaded."),
]
Assignments = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="Change a setting, as in anchors.count=512. Repeatable."
    ),
]
Out = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The run folder. By default runs/STUDY.")
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Check the study and show what would run.")]
Executor = Annotated[str, typer.Option(help="local, ray or slurm.", rich_help_panel=WHERE)]
Cluster = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="slurm: the cluster's settings.", rich_help_panel=WHERE),
]
Address = Annotated[
    str | None,
    typer.Option(help="ray: join this cluster and start none.", rich_help_panel=WHERE),
]
Workers = Annotated[
    int | None,
    typer.Option(
        help="Tasks at once. By default, one per core, of which a few share each GPU.",
        rich_help_panel=WHERE,
    ),
]
GpusPerTask = Annotated[
    float | None,
    typer.Option(help="ray: the share of a GPU that a task takes.", rich_help_panel=WHERE),
]
Wait = Annotated[
    bool,
    typer.Option("--wait", help="slurm: follow the jobs until they end.", rich_help_panel=WHERE),
]


def run_folder(study: str, out: Path | None) -> Path:
    return (out or Path("runs", Path(study).stem)).resolve()


def fetched(
    study: str, data: Path | None, assignments: list[str] | None, dry_run: bool
) -> tuple["Study", "Source"]:
    """The study and its data. Unless this is a dry run, all that it needs is downloaded."""
    from fednbo_jobs.sources import Source
    from fednbo_jobs.study.load import load_study

    loaded = load_study(study, data, assignments or ())
    source = Source.locate(loaded.reader.value, loaded.source.path)
    if not dry_run:
        loaded.fetch_weights()
        source.fetch(loaded.source.mirror)
    return loaded, source


HandoffPath = Annotated[
    Path, typer.Argument(metavar="HANDOFF", help="A file from `fednbo export`.")
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace --out if it exists.")]
EncodeName = Annotated[
    str | None,
    typer.Option(metavar="MODULE:FUNCTION", help="Maps raw inputs to what your model reads."),
]
