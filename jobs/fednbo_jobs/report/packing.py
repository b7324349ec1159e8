"""Which of a study's models train one member at a time, and the sentences that say so."""

from collections.abc import Iterable, Mapping
from typing import TypedDict

from fednbo.evaluation.clients import BASE
from fednbo_jobs.graph import Plan
from fednbo_jobs.receipt import Receipt
from fednbo_jobs.report.files import Summary


class UnpackableModel(TypedDict):
    """An entry of `unpackable_models` in summary.json."""

    kind: str  # "teacher" or "architecture"
    name: str
    condition: str
    reason: str


def find_unpackable_models(plan: Plan, receipts: Mapping[str, Receipt]) -> list[UnpackableModel]:
    """Return the distinct models that did not pack in the tasks with these `receipts`, by key."""
    models = []
    for key, receipt in receipts.items():
        task = plan.tasks[key]
        if task.stage == "bank" and "teacher" in task.settings:
            kind, name = "teacher", task.settings["teacher"]["name"]
        elif "architecture" in task.tags and "bank" not in task.inputs:
            kind, name = "architecture", task.tags["architecture"]
        else:  # a task that reads the bank runs two models, and a record could be of either
            continue
        condition = task.tags.get("condition", BASE)
        models += [
            UnpackableModel(kind=kind, name=name, condition=condition, reason=reason)
            for record in receipt.engine_records
            if (reason := record.unpackable_reason)
        ]
    return deduplicate_models(models)


def deduplicate_models(models: Iterable[UnpackableModel]) -> list[UnpackableModel]:
    """Keep one entry for each model and reason: the base condition's, or else the first."""
    distinct: dict[tuple[str, str, str], UnpackableModel] = {}
    for model in models:
        key = model["kind"], model["name"], model["reason"]
        if key not in distinct or model["condition"] == BASE:
            distinct[key] = model
    return list(distinct.values())


def name_model(kind: str, name: str, condition: str) -> str:
    """Return the subject of a sentence about a teacher or an architecture."""
    return f"The {kind} '{name}'" + ("" if condition == BASE else f" of condition '{condition}'")


def describe_unpackable_model(model: UnpackableModel) -> str:
    """Return a sentence that names `model` and the reason."""
    subject = name_model(model["kind"], model["name"], model["condition"])
    return f"{subject} cannot be packed, so it trains one client at a time: {model['reason']}."


def describe_newcomer_packing(summary: Summary) -> str:
    """Return how newcomers were trained, which decides what the time per arrival means."""
    unpackable_names = {
        model["name"]
        for model in summary.get("unpackable_models", ())  # absent before version 0.2
        if (model["kind"], model["condition"]) == ("architecture", BASE)
    }
    pack_size = summary["settings"].get("engine", {}).get("pack_size")
    if pack_size == 1 or unpackable_names >= summary["policy"]["deployed"].keys():
        return "Newcomers were trained one at a time."
    sentence = (
        "Newcomers were trained in packs where their model and method allow it, so one that "
        "arrives alone may take longer."
    )
    names = " or ".join(f"'{name}'" for name in sorted(unpackable_names))
    return f"{sentence} Those with {names} were trained one at a time." if names else sentence
