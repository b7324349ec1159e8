"""The newcomer's steps: compile a model from a handoff, and find out whether that helped."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from fednbo.api.newcomer import Newcomer
from fednbo.api.policies import Policies, methods_for
from fednbo.api.preprocess import Encode
from fednbo.api.saved import Predictor
from fednbo.compilers.base import classes_of
from fednbo.errors import InputError
from fednbo.evaluation import Metric, score
from fednbo.evaluation.clients import LOCAL
from fednbo.handoff import Handoff
from fednbo.models.base import Architecture
from fednbo.models.encoder import CPU
from fednbo.selection.verdict import Evidence, Verdict, judge
from fednbo.training import Engine, Rows, predict
from fednbo.training.seeding import seed_global_generators

DEFAULT_POLICIES = ("refined", "refined-fit")


@dataclass(frozen=True)
class Onboarded(Predictor):
    """The chosen `model`, which can also `predict` from raw inputs and `save` itself."""

    policy: str
    verdict: Verdict
    evidence: dict[str, Evidence]  # by policy; empty without selection labels


def compile[M: nn.Module](
    model: M,
    handoff: Handoff | str | Path,
    *,
    policy: str = "refined",
    modalities: str | Iterable[str] | None = None,
    encode: Encode | Architecture | None = None,
    teacher: str | None = None,
    seed: int = 0,
    engine: Engine | None = None,
    **settings: Any,
) -> M:
    """A copy of `model`, trained on the handoff alone and in eval mode.

    Args:
        model: Any module that gives one logit for each class. It is left as it was.
        handoff: A `Handoff`, or its file.
        policy: "refined", or the paper's "pure" or "ridge".
        modalities: Those that the model reads. By default, all.
        encode: Maps a batch of raw inputs (a tensor, a list of texts, or a dict of several) to
            the model's argument. By default they are scaled as the handoff says.
        teacher: Whose responses to learn from. By default, the handoff's first.
        seed: Fixes the order of batches, dropout and augmentation.
        engine: The device and precision. By default, a GPU if there is one.
        settings: The policy's own, such as `epochs` or `rate`.
    """
    methods = methods_for({policy: settings}, fit_rows=0)
    with _own_state(seed):
        newcomer = Newcomer.of(model, handoff, modalities, encode, teacher, seed, engine)
        return cast(M, _placed_like(model, newcomer.compile(methods, None)[policy]))


def onboard(
    model: nn.Module,
    handoff: Handoff | str | Path,
    *,
    fit: tuple[Any, Any] | None = None,
    selection: tuple[Any, Any] | None = None,
    policies: Policies | None = None,
    metric: Metric = "accuracy",
    modalities: str | Iterable[str] | None = None,
    encode: Encode | Architecture | None = None,
    teacher: str | None = None,
    seed: int = 0,
    engine: Engine | None = None,
) -> Onboarded:
    """Train the candidates, pick one on the selection labels, and say whether the handoff helped.

    Args:
        fit: (raw inputs, labels) to train on. Labels are class names or indices.
        selection: Other labelled rows, which only choose and test. Without them the first policy
            is returned untested, and the verdict is "unknown".
        policies: Names, or a dict of their settings; by default "refined" and "refined-fit".
            "local", training on `fit` alone, always competes and wins ties.
        metric: "accuracy" or "balanced_accuracy".

    The other arguments are those of `compile`.
    """
    if selection is not None and fit is None:
        raise InputError("Selection labels compare the handoff with local training. Pass fit too.")
    asked = _asked(policies, compare=selection is not None)
    with _own_state(seed):
        newcomer = Newcomer.of(model, handoff, modalities, encode, teacher, seed, engine)
        fit_rows = None if fit is None else newcomer.labelled(fit, "fit")
        held = None if selection is None else newcomer.labelled(selection, "selection")
        if held and fit_rows:
            _check_held_out(fit_rows, held, metric)
        methods = methods_for(asked, len(fit_rows or ()), metric == "balanced_accuracy")
        models = newcomer.compile(methods, fit_rows)
        verdict: Verdict = "unknown"
        policy, evidence = next(iter(asked)), dict[str, Evidence]()
        if held:
            logits = {name: predict(models[name], held.inputs, newcomer.engine) for name in asked}
            classes = {
                name: classes_of(own, newcomer.preprocess.schema) for name, own in logits.items()
            }
            policy, verdict, evidence = judge(classes, held.labels.numpy(), metric)
    chosen = _placed_like(model, models[policy])
    return Onboarded(chosen, newcomer.preprocess, newcomer.example, policy, verdict, evidence)


def _asked(policies: Policies | None, compare: bool) -> dict[str, Any]:
    names = [policies] if isinstance(policies, str) else policies or DEFAULT_POLICIES
    asked = dict(names) if isinstance(names, Mapping) else {name: {} for name in names}
    if compare:
        return asked | {LOCAL: asked.get(LOCAL, {})}
    first = next((name for name in asked if name != LOCAL), LOCAL)
    return {first: asked[first]} | {
        name: own for name, own in asked.items() if own and name != LOCAL
    }


def _check_held_out(fit: Rows, selection: Rows, metric: str) -> None:
    """Rows that were trained on would favour whichever candidate memorised them."""
    score(selection.labels.numpy(), selection.labels.numpy(), metric)
    trained, held = (_row_bytes(rows) for rows in (fit, selection))
    # Where few different rows exist, as with a handful of categories, repeats are natural.
    if len(held) > 0.9 * len(selection) and 2 * len(held & trained) > min(len(held), len(trained)):
        raise InputError(
            f"{len(held & trained)} of the selection rows are also fit rows, so they cannot judge "
            "the models. Split your labelled rows into two separate sets."
        )


def _row_bytes(rows: Rows) -> set[bytes]:
    tensors = rows.inputs.values() if isinstance(rows.inputs, dict) else [rows.inputs]
    flat = torch.cat([tensor.reshape(len(rows), -1).float() for tensor in tensors], dim=1)
    return {row.tobytes() for row in flat.numpy()}


def _placed_like(original: nn.Module, trained: nn.Module) -> nn.Module:
    return trained.to(next(original.parameters()).device)


@contextmanager
def _own_state(seed: int) -> Iterator[None]:
    """The engine keeps its own streams, but an encoder or a model may draw too."""
    with seed_global_generators(seed % 2**64, CPU), torch.inference_mode(False):
        yield
