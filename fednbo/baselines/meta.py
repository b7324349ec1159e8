"""Compiling from a meta-trained bank, with the inputs, initial weights and batches of `pure`."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Self

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from fednbo import progress
from fednbo.baselines.adaptation import Learner, dual_loss, most_certain
from fednbo.baselines.meta_bank import ADAPTED, BASE, MetaBank
from fednbo.compilers.base import Given, Method, Model, Need, as_trained
from fednbo.compilers.gradient import PureDistillation
from fednbo.errors import InputError
from fednbo.training import Anchors, Answered, Inputs, Placement, Trained, Weights, resolve, take
from fednbo.training.feed import anchor_batches, place_anchors
from fednbo.training.inputs import placed
from fednbo_kernels.tracing import set_mode

CARRIED = "fedtta:"  # before the adapter's keys, which must not be mistaken for the model's


class MetaKd(PureDistillation):
    """`pure`, on the meta bank's base table."""

    needs = frozenset({Need.HANDOFF, Need.SOURCE_STAGE})

    source: MetaBank = MetaBank()

    @classmethod
    def compile_grid(cls, grid: Sequence[Self], given: Given) -> Iterator[tuple[int, int, Model]]:
        anchors = _answered_with(given.anchors, given.left_behind[BASE])
        granted = {**given.granted, Need.HANDOFF: anchors}
        return super().compile_grid(grid, replace(given, granted=granted))


class MetaDigest(MetaKd):
    """The dual loss on both tables, through the inner step. The adapter travels with the model."""

    temperature: PositiveFloat = 1.0
    inner_rate: NonNegativeFloat = 0.5
    base_weight: NonNegativeFloat = 1.0

    @model_validator(mode="after")
    def _check_default_loss(self) -> Self:
        has_option = self.distillation != "kl" or self.logit_standardization
        if has_option or self.overrides("compute_distillation_loss"):
            raise ValueError(
                "meta-digest has its own dual loss. Remove distillation, logit_standardization "
                "and any override of compute_distillation_loss, or use meta-kd."
            )
        return self

    @classmethod
    def compile_grid(cls, grid: Sequence[Self], given: Given) -> Iterator[tuple[int, int, Model]]:
        for point, method in enumerate(grid):
            with progress.part(point, len(grid)):
                weights = method._digest(given)
            yield point, 0, Trained(given.model, weights, engine=given.engine)

    def _digest(self, given: Given) -> Weights:
        recipe, placement = self.recipe(given), _full_precision(given)
        tables = torch.cat([given.left_behind[BASE], given.left_behind[ADAPTED]], dim=1)
        anchors = place_anchors(_answered_with(given.anchors, tables), placement)
        batch = min(self.anchor_batch, len(anchors.fit))
        learner = Learner(given.model, given.schema, batch, given.seed).to(*placement)
        optimizer = torch.optim.AdamW(
            learner.parameters(), self.rate, weight_decay=self.weight_decay, fused=True
        )
        lowest, kept = math.inf, None
        with learner.differentiable(given.stream("shared")):
            for step, rows in enumerate(anchor_batches(anchors, recipe, placement), start=1):
                optimizer.zero_grad()
                loss = self._loss(learner, rows.inputs, rows.responses.movedim(-1, 0))
                torch.autograd.backward(loss)
                optimizer.step()
                progress.report(step, recipe.steps)
                is_check = step % (recipe.validate_every or recipe.steps) == 0
                if anchors.validation and (is_check or step == recipe.steps):
                    found = self._validation_loss(learner, anchors.validation, batch)
                    if found < lowest:
                        lowest, kept = found, _weights(learner)
        return kept or _weights(learner)

    def _loss(self, learner: Learner, inputs: Inputs, tables: Tensor) -> Tensor:
        return dual_loss(
            learner, inputs, tables, self.inner_rate, self.base_weight, self.temperature
        )

    def _validation_loss(self, learner: Learner, anchors: Answered, batch: int) -> float:
        learner.eval()
        total = 0.0
        for start in range(0, len(anchors), batch):
            rows = slice(start, start + batch)
            tables = anchors.responses[rows]
            total += len(tables) * self._loss(learner, take(anchors.inputs, rows), tables).item()
        set_mode(learner.model, training=True)
        return total / len(anchors)


class MetaDual(Method):
    """Adapt a digested model to the newcomer's unlabeled inputs; entropy picks the step."""

    needs = frozenset({Need.TARGET_INPUTS})
    per_client = True

    starts_from: str | None = "meta-digest"
    rate: PositiveFloat = 0.1
    steps: NonNegativeInt = 20
    patience: PositiveInt = 5

    def compile(self, given: Given) -> Iterable[Model]:
        adapter = {
            key.removeprefix(CARRIED): tensor
            for key, tensor in given.carried.items()
            if key.startswith(CARRIED)
        }
        if not adapter:
            raise InputError(
                f"meta-dual starts from '{self.starts_from}', which trains no adaptation network. "
                "Set starts_from to a policy whose method is 'meta-digest'."
            )
        placement, start = _full_precision(given), given.model.state_dict()
        learner = Learner(given.model, given.schema, 1, given.seed).to(*placement)
        learner.adapter.load_state_dict(adapter)
        for done, (client, own) in enumerate(zip(given.clients, given.unlabeled, strict=True)):
            learner.model.load_state_dict(start)
            with learner.differentiable(given.stream(client)):
                inputs = placed(own, *placement)
                kept = most_certain(learner, inputs, self.rate, self.steps, self.patience)
            progress.report(done + 1, len(given.clients))
            yield Trained(given.model, kept.weights, client, kept.step, given.engine)

    def planned_steps(self, anchors: int) -> int:
        return max(self.steps, 1)


def _answered_with(anchors: Anchors, table: Tensor) -> Anchors:
    """The same inputs and batch order, with other responses."""
    edge, validation = len(anchors.fit), anchors.validation
    return Anchors(
        Answered(anchors.fit.inputs, table[:edge]),
        Answered(validation.inputs, table[edge:]) if validation else None,
        anchors.seed,
    )


def _full_precision(given: Given) -> Placement:
    """Half precision would round a small inner step away."""
    placement = resolve(given.engine)
    return Placement(placement.device, placement.master)


def _weights(learner: Learner) -> Weights:
    adapter = as_trained(learner.adapter).weights
    return as_trained(learner.model).weights | {CARRIED + key: adapter[key] for key in adapter}
