"""A newcomer's model and a handoff, checked to fit together before anything trains."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from fednbo.api.arrays import as_labels, as_raw
from fednbo.api.modules import looks_up_tokens, reading
from fednbo.api.preprocess import Encode, Preprocess
from fednbo.compilers.augmentation import find_layout
from fednbo.compilers.base import Given, Method, Need, anchors_of, as_trained
from fednbo.errors import InputError
from fednbo.handoff import Handoff
from fednbo.models.base import Architecture
from fednbo.models.preparation import prepare_model
from fednbo.schema import Array, Raw, Schema
from fednbo.training import Anchors, Engine, Inputs, Rows, predict, resolve
from fednbo.training.model_checks import check_model_supported
from fednbo.training.seeding import seed_global_generators

CLIENT = "newcomer"
EXAMPLE_ROWS = 3
SCALED_BY = 10  # inputs this many times smaller than the anchors are not in their units


def opened(
    handoff: Handoff | str | Path, modalities: str | Iterable[str] | None
) -> tuple[Handoff, Schema]:
    """The handoff, and the schema of the modalities that a newcomer has."""
    handoff = handoff if isinstance(handoff, Handoff) else Handoff.load(handoff)
    names = [modalities] if isinstance(modalities, str) else modalities
    return handoff, handoff.schema.only(names or handoff.schema.modalities)


@dataclass(frozen=True)
class Newcomer:
    model: nn.Module  # a copy of the caller's, on the CPU
    handoff: Handoff
    preprocess: Preprocess
    teacher: str | None
    seed: int
    engine: Engine

    @classmethod
    def of(
        cls,
        model: nn.Module,
        handoff: Handoff | str | Path,
        modalities: str | Iterable[str] | None,
        encode: Encode | Architecture | None,
        teacher: str | None,
        seed: int,
        engine: Engine | None,
    ) -> Self:
        check_model_supported(model, allow_lazy=True)
        handoff, schema = opened(handoff, modalities)
        handoff.header.table(teacher, tuple(schema.modalities))
        preprocess = Preprocess(schema, encode, looks_up_tokens(model))
        newcomer = cls(model, handoff, preprocess, teacher, seed, engine or Engine())
        newcomer = replace(newcomer, model=prepare_model(model, newcomer.example, seed))
        newcomer._check_model()
        return newcomer

    def labelled(self, pair: Any, what: str) -> Rows:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise InputError(f"{what}: give the pair (inputs, labels).")
        raw = as_raw(pair[0], self.preprocess.schema, what)
        for name, values in raw.items():
            _check_unscaled(values, self.handoff.inputs[name], f"{what}: '{name}'")
        labels = as_labels(pair[1], self.preprocess.schema, len(next(iter(raw.values()))), what)
        return Rows(self.preprocess(raw), torch.from_numpy(labels))

    def compile(self, methods: Mapping[str, Method], fit: Rows | None) -> dict[str, nn.Module]:
        """Each method's trained copy. One that starts from another comes after it."""
        models: dict[str, nn.Module] = {}
        schema = self.preprocess.schema
        layout = find_layout(self._raw_example, schema, self.example)
        for name, method in methods.items():
            start = models[method.starts_from] if method.starts_from else self.model
            granted = {need: self._grant(need, fit) for need in method.needs}
            clients = [CLIENT] if method.per_client else []
            given = Given(start, schema, self.seed, self.engine, clients, granted, layout)
            # Its own stream, so that its result does not depend on which methods ran before it.
            with seed_global_generators(self.seed % 2**64, resolve(self.engine).device):
                [model] = method.compile(given)
            trained = as_trained(model)
            if trained.diverged:
                raise InputError(
                    f"Training '{name}' diverged. Lower its rate, or scale the inputs."
                )
            models[name] = trained.module()
        return models

    def _grant(self, need: Need, fit: Rows | None) -> object:
        if need == Need.HANDOFF:
            return self._anchors
        assert fit is not None
        return [fit if need == Need.FIT_LABELS else fit.inputs]

    @cached_property
    def _anchors(self) -> Anchors:
        responses = self.handoff.responses(self.teacher, self.preprocess.schema.modalities)
        inputs = self.preprocess(self.handoff.inputs)
        return anchors_of(self.handoff, inputs, torch.from_numpy(responses), self.seed)

    @cached_property
    def example(self) -> Inputs:
        return self.preprocess(self._raw_example)

    @property
    def _raw_example(self) -> Raw:
        return {name: rows[:EXAMPLE_ROWS] for name, rows in self.handoff.inputs.items()}

    def _check_model(self) -> None:
        schema, example = self.preprocess.schema, self.example
        if isinstance(example, dict):
            form = f"a dict of { {name: list(rows.shape[1:]) for name, rows in example.items()} }"
        else:
            form = f"rows of shape {list(example.shape[1:])}"
        remedy = f"It is given {form}: change its first layer, or pass `encode`."
        with reading("The model", remedy):
            logits = predict(self.model, example, Engine(device="cpu"))
        heads, classes = len(schema.heads), len(schema.classes)
        if logits.shape[1:] not in ((heads * classes,), (heads, classes)):
            wanted = f"{classes} classes" if heads == 1 else f"{heads} heads of {classes} classes"
            raise InputError(
                f"The model gives logits of shape {list(logits.shape[1:])} for a row, but the "
                f"handoff has {wanted}. Give its last layer {heads * classes} outputs."
            )
        if logits.min() >= 0 and torch.allclose(logits.sum(-1), torch.tensor(1.0), atol=1e-4):
            raise InputError("The model gives probabilities, not logits. Remove its last softmax.")


def _check_unscaled(values: Array, anchors: Array, what: str) -> None:
    """Pixels that were already divided by 255 would be divided again, and all look black."""
    if anchors.dtype == np.uint8 and values.dtype.kind == "f" and (values % 1).any():
        largest, usual = np.abs(values).max(), anchors.max()
        if largest < usual / SCALED_BY:
            raise InputError(
                f"{what} seems scaled already: it has fractions up to {largest:.3g}, and the "
                f"handoff has whole numbers up to {usual}. Give inputs in that raw form."
            )
