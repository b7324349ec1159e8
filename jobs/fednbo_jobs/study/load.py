"""From what the user typed to a study in which every name and value has been checked."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fednbo.data.readers import READERS
from fednbo.data.readers.base import Reader
from fednbo.errors import InputError, suggestion
from fednbo.evaluation.clients import BASE
from fednbo.models.base import Architecture, load_architecture
from fednbo.settings import Settings
from fednbo_jobs.study.audits import PlannedAudit, load_audits
from fednbo_jobs.study.federation import check_federation
from fednbo_jobs.study.file import Tables, changed, dotted, locate, parse_assignments, read_tables
from fednbo_jobs.study.models import check_architecture, check_losses
from fednbo_jobs.study.parts import Part, load_reader
from fednbo_jobs.study.policies import Policies, check_known, deployable, load_policies
from fednbo_jobs.study.schema import StudySettings

# Conditions are compared client by client, so they share the clients and how these are scored.
SHARED_BY_CONDITIONS = (
    "data",
    "roles",
    "metric",
    "selection",
    "selectors",
    "threads",
    "conditions",
    "audits",
)


class DataSource(Settings):
    """The keys of [data] that are not its reader's."""

    reader: str
    path: str | None = None
    mirror: str | None = None  # an address that serves the reader's downloads


@dataclass(frozen=True)
class Study:
    tables: Tables  # as written, with the command line's changes
    settings: StudySettings
    source: DataSource
    reader: Part[Reader]
    teacher: Part[Architecture]
    architectures: dict[str, Part[Architecture]]
    policies: Policies
    conditions: dict[str, "Study"]
    import_paths: tuple[str, ...] = ()
    audits: dict[str, PlannedAudit] = field(default_factory=dict)  # their variants are conditions

    def fetch_weights(self) -> None:
        """Done before any task starts, because compute nodes often have no network."""
        for study in (self, *self.conditions.values()):
            for part in (study.teacher, *study.architectures.values()):
                if encoder := part.value.encoder:
                    encoder.fetch()


def load_study(name: str, data: Path | None = None, assignments: Iterable[str] = ()) -> Study:
    """`name` is a file or a built-in study; `assignments` are KEY=VALUE."""
    path = locate(name)
    changes = parse_assignments(assignments) | ({"data.path": str(data)} if data else {})
    tables, home = changed(read_tables(path), changes), path.resolve().parent
    named = [(home / each).resolve() for each in StudySettings.parse(tables, name).import_paths]
    beside = [home] if path == Path(name) else []
    import_paths = tuple(dict.fromkeys(map(str, (*named, *beside, Path.cwd()))))
    sys.path.extend(folder for folder in import_paths if folder not in sys.path)
    study = replace(parse_study(tables, name), import_paths=import_paths)
    _check_models(study, name)
    return study


def _check_models(study: Study, file: str) -> None:
    class_count = len(study.reader.value.known_classes)
    checked: list[Part[Architecture]] = []
    for variant in (study, *study.conditions.values()):
        check_losses(variant.policies, class_count, file)
        students = {f"architectures.{name}": part for name, part in variant.architectures.items()}
        for key, part in ({"teacher": variant.teacher} | students).items():
            if part not in checked:
                check_architecture(part, class_count, f"{file}: {key}")
                checked.append(part)


def parse_study(tables: Tables, file: str) -> Study:
    settings = StudySettings.parse(tables, file)
    own = {key: value for key, value in settings.data.items() if key in DataSource.model_fields}
    source = DataSource.parse(own, file, "data")
    if not settings.roles.public and source.reader not in READERS:
        raise InputError(
            f"{file}: roles.public: 0 would put source clients' own rows in the handoff, which "
            "only a built-in study on published data may do. Make at least one client public."
        )
    options = {key: value for key, value in settings.data.items() if key not in own}
    architectures = {
        name: _architecture({"model": name} | table, settings, file, "architectures", name)
        for name, table in settings.architectures.items()
        if table is not False
    }
    if not architectures:
        raise InputError(f"{file}: architectures: name at least one.")
    policies = load_policies(settings.policies, settings.architectures, file)
    teacher = _architecture(settings.teacher, settings, file, "teacher")
    for unknown in set(settings.source_architectures) - settings.architectures.keys():
        hint = suggestion(unknown, settings.architectures)
        raise InputError(f"{file}: source_architectures: there is no '{unknown}'. {hint}")
    as_teacher = [name for name, part in architectures.items() if part == teacher]
    check_known(policies, {*as_teacher, *settings.source_architectures}, file)
    if (fixed := settings.selectors.fixed) and fixed not in deployable(policies):
        hint = suggestion(fixed, deployable(policies))
        raise InputError(f"{file}: selectors.fixed: '{fixed}' is no deployable policy. {hint}")
    check_federation(settings, policies, file)
    searching = [policy.name for policy in policies.values() if len(policy.grid) > 1]
    if searching and not settings.roles.development:
        raise InputError(
            f"{file}: policies.{searching[0]} has a search, which only development clients may "
            "decide. Set roles.development, or fix the values."
        )
    study = Study(
        tables,
        settings,
        source,
        Part(source.reader, load_reader(source.reader, options, file, "data")),
        teacher,
        architectures,
        policies,
        {name: _condition(tables, name, file) for name in settings.conditions},
    )
    federation, classes = settings.federation, len(study.reader.value.known_classes)
    if federation.continual:
        federation.continual.check(federation, classes)
    if federation.poison and classes:
        federation.poison.check_target(classes)
    audits = load_audits(study, file)
    audited = {
        condition: _variant(tables, variant.changes, f"{file}: audits.{name}")
        for name, audit in audits.items()
        for condition, variant in audit.variants.items()
        if variant.changes
    }
    return replace(study, conditions=study.conditions | audited, audits=audits)


def _architecture(
    table: dict[str, Any], study: StudySettings, file: str, *place: str
) -> Part[Architecture]:
    settings = dict(table)
    name = settings.pop("model", None)
    if not isinstance(name, str):
        raise InputError(f"{file}: {'.'.join(place)}.model: name a model, such as 'mlp'.")
    architecture = load_architecture(name, settings, file, *place)
    if study.text_encoder and "text_encoder" in type(architecture).model_fields.keys() - settings:
        architecture = architecture.replace(text_encoder=study.text_encoder)
    return Part(name, architecture)


def _condition(tables: Tables, name: str, file: str) -> Study:
    changes, place = dotted(tables["conditions"][name]), f"{file}: conditions.{name}"
    if name == BASE:
        raise InputError(f"{place}: '{BASE}' is the study itself. Rename the condition.")
    if fixed := {key.partition(".")[0] for key in changes}.intersection(SHARED_BY_CONDITIONS):
        raise InputError(f"{place}: a condition cannot change '{min(fixed)}'. Use another study.")
    return _variant(tables, changes, place)


def _variant(tables: Tables, changes: Tables, place: str) -> Study:
    alone: Tables = {"conditions": {}, "selectors": {}, "audits": {}}
    return parse_study(changed(tables | alone, changes), place)
