"""Gathering the scores and the facts of a run for its report."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fednbo.data.population import Population
from fednbo.data.roles import NEWCOMERS
from fednbo.data.splits import Split
from fednbo.handoff import verify_handoff
from fednbo_jobs import report
from fednbo_jobs.report.costs import task_costs
from fednbo_jobs.report.packing import find_unpackable_models
from fednbo_jobs.tasks.auditing import SECTION
from fednbo_jobs.tasks.bank import BANK, HANDOFF
from fednbo_jobs.tasks.data import population_of
from fednbo_jobs.tasks.freezing import POLICY, SCORES
from fednbo_jobs.tasks.scoring import NOTES
from fednbo_jobs.tasks.selecting import SELECTIONS
from fednbo_jobs.worker import Context


def write_report(context: Context) -> None:
    settings, population = context.task.settings, population_of(context)
    study, schema = settings["study"], population.schema

    def paths(prefix: str, file: str) -> list[Path]:
        return [
            each.path / file for name, each in context.inputs.items() if name.startswith(prefix)
        ]

    def read(prefix: str, file: str) -> list[Any]:
        return [json.loads(path.read_text()) for path in paths(prefix, file)]

    def table(prefix: str, file: str) -> pd.DataFrame:
        return pd.concat(map(pd.read_parquet, paths(prefix, file)), ignore_index=True)

    [policy], notes = read("policy", POLICY), read("scores/", NOTES)
    handoff = context.inputs["handoff"].path / HANDOFF
    header = verify_handoff(handoff)
    by_banks = {name: why for bank in read("bank/", BANK) for name, why in bank["excluded"].items()}
    reuse = {entry["at"]: entry for note in notes for entry in note["reuse"]}
    facts = {
        "study": study["name"],
        **{key: study[key] for key in ("description", "metric", "seeds")},
        "notes": population.notes,
        "classes": list(schema.classes),
        "heads": list(schema.heads),
        **_roles(population),
        "excluded": population.excluded | by_banks,
        "anchors": {
            "fit": header.rows - header.validation_rows,
            "validation": header.validation_rows,
        },
        "handoff": {
            "input_bytes": header.payload_bytes("inputs"),
            "response_bytes": header.payload_bytes("responses"),
            "file_bytes": handoff.stat().st_size,
            "privacy": header.privacy and header.privacy.model_dump(),
        },
        "methods": settings["methods"],
        "recipes": policy["sealed"]["recipes"],
        "policy": {key: policy[key] for key in ("hash", "frozen_at")}
        | policy["sealed"]["decision"],
        "reuse": list(reuse.values()),
        "diverged": [entry for note in notes for entry in note["diverged"]],
        "unpackable_models": find_unpackable_models(context.folder.plan, context.folder.finished()),
        **task_costs(context.folder),
        "precision": settings["precision"],
        "settings": study,
    }
    scores, selections = table("scores/", SCORES), table("selections/", SELECTIONS)
    report.write(context.out, scores, facts, selections, read("audits/", SECTION))


def _roles(population: Population) -> dict[str, Any]:
    used = population.splits != Split.UNUSED
    roles = {
        role: {
            "clients": len(names),
            "rows": sum(int(used[population.store.clients[n]].sum()) for n in names),
        }
        for role, names in population.clients.items()
    }
    newcomers = sum(roles[role]["clients"] for role in NEWCOMERS)
    return {
        "roles": roles,
        "fit_labels": np.count_nonzero(population.splits == Split.FIT) / newcomers,
    }
