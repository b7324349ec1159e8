"""What --dry-run shows of a plan: its tasks, and the models that cannot be packed."""

from collections.abc import Iterator
from functools import cache, partial

from rich import box
from rich.console import Console
from rich.table import Column, Table

from fednbo.data.readers.base import Reader
from fednbo.data.roles import assign
from fednbo.data.store import Store
from fednbo.engine_log import collect_engine_records
from fednbo.errors import InputError
from fednbo.evaluation.clients import BASE
from fednbo.models import ARCHITECTURES
from fednbo.models.base import Architecture
from fednbo.schema import Raw, Schema
from fednbo.training import find_unpackable_reason
from fednbo_jobs.folder import RunFolder
from fednbo_jobs.report.packing import (
    UnpackableModel,
    deduplicate_models,
    describe_unpackable_model,
    find_unpackable_models,
    name_model,
)
from fednbo_jobs.report.wording import printable
from fednbo_jobs.sources import Source
from fednbo_jobs.study.load import Study
from fednbo_jobs.tasks.data import STORE

EXAMPLE_ROW_COUNT = 2


def preview(folder: RunFolder) -> None:
    finished = folder.finished()
    counts = (Column(name, justify="right") for name in ("tasks", "to run", "compilations to run"))
    table = Table("stage", *counts, box=box.SIMPLE_HEAD)
    for stage, tasks in folder.plan.stages().items():
        left = [task for task in tasks if task.key not in finished]
        numbers = (len(tasks), len(left), sum(task.compilations for task in left))
        table.add_row(stage, *(f"{number:,}" for number in numbers))
    console = Console(markup=False, highlight=False)
    console.print(f"Nothing was run. The run folder would be {folder.path}.", soft_wrap=True)
    console.print(table)


def preview_packing(study: Study, source: Source, folder: RunFolder) -> None:
    """Name each model that cannot be packed, and each for which the check is impossible."""
    models, unchecked_notices = check_packing(study, source, folder)
    for line in (*map(describe_unpackable_model, models), *unchecked_notices):
        print(printable(line))


def check_packing(
    study: Study, source: Source, folder: RunFolder
) -> tuple[list[UnpackableModel], list[str]]:
    """Try the study's own models on example rows. Nothing is downloaded or written.

    Built-in models all pack, so a study that has no others reads no data.

    Returns:
        The models that cannot be packed, those in the receipts of `folder` included, and a
        sentence for each model that could not be checked.
    """
    load_example = cache(partial(_load_example, study, source, folder))
    models, unchecked_notices = find_unpackable_models(folder.plan, folder.finished()), []
    recorded = {(model["kind"], model["name"], model["condition"]) for model in models}
    for kind, name, condition, architecture in _iterate_custom_models(study):
        if (kind, name, condition) in recorded:
            continue
        try:
            if architecture.encoder:
                raise InputError("Its encoder's weights may have to be downloaded.")
            raw, schema, subsets = load_example()
            for subset in [tuple(schema.modalities)] if kind == "teacher" else subsets:
                inputs = architecture.encode(raw, schema.only(subset))
                module = architecture.initial(inputs, schema.outputs, 0)
                with collect_engine_records():  # or the engine's warning would repeat the reason
                    reason = find_unpackable_reason(module, inputs)
                if reason:
                    models.append(
                        UnpackableModel(kind=kind, name=name, condition=condition, reason=reason)
                    )
        except Exception as error:  # of the user's code too; the run reports it with a traceback
            cause = str(error) if isinstance(error, InputError) else f"It raised {error!r}."
            subject = name_model(kind, name, condition)
            unchecked_notices.append(f"{subject} could not be checked for packing. {cause}")
    return deduplicate_models(models), unchecked_notices


def _iterate_custom_models(study: Study) -> Iterator[tuple[str, str, str, Architecture]]:
    """Yield the kind, name, condition and architecture of each distinct model of the user's."""
    seen = []
    for condition, variant in ({BASE: study} | study.conditions).items():
        parts = [("architecture", name, part) for name, part in variant.architectures.items()]
        for kind, name, part in [("teacher", variant.teacher.name, variant.teacher), *parts]:
            if part.name not in ARCHITECTURES and (kind, name, part) not in seen:
                seen.append((kind, name, part))
                yield kind, name, condition, part.value


def _load_example(
    study: Study, source: Source, folder: RunFolder
) -> tuple[Raw, Schema, list[tuple[str, ...]]]:
    """Return example rows, their schema and the modality subsets to build models for.

    Prepared data gives the rows that a run uses. Without it, the reader stops at its first client.
    """
    [prepare_task, *_] = folder.plan.stages()["prepare"]
    if folder.receipt(prepare_task):
        store = Store.open(folder.output(prepare_task) / STORE)
        population = assign(store, study.settings.roles, study.settings.splits)
        raw = population.store.inputs(population.example, population.schema.modalities)
        return raw, population.schema, population.subsets
    reader = source.reader
    needs_files = source.downloaded and not all(
        (source.path / download.name).exists() for download in reader.downloads
    )
    if needs_files or type(reader).fetch is not Reader.fetch:
        raise InputError("The data is not prepared yet, and a dry run downloads nothing.")
    dataset = reader.read(source.path)
    client = next((client for client in dataset.clients if len(client.labels)), None)
    if client is None:
        raise InputError(f"{source.path} holds no rows.")
    raw = {name: values[:EXAMPLE_ROW_COUNT] for name, values in client.inputs.items()}
    return raw, dataset.schema, [tuple(dataset.schema.modalities)]
