"""Our recipes: the same handoff, and much less of the teacher lost on the way."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Self

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from fednbo import progress
from fednbo.compilers.base import Given, Model
from fednbo.compilers.gradient import JointDistillation, Local, PureDistillation
from fednbo.training import Answered, Member, Recipe, Trained, resolve, train

PILOT_RATES = (3e-4, 2e-3, 1e-2)
PILOT_SHARE = 8  # a pilot takes an eighth of the steps
FEWEST_STEPS = 600  # with few anchors, an epoch is only a step or two


class Refined(PureDistillation):
    """Pure KD on jittered anchors, with a one-cycle rate. It uses no newcomer data."""

    rate: PositiveFloat | None = None  # type: ignore[assignment]  # the peak; by default piloted
    temperature: PositiveFloat = 4.0
    weight_decay: NonNegativeFloat = 0.1
    augment: NonNegativeFloat = 1.0

    def recipe(self, given: Given) -> Recipe:
        augmentation = given.layout.augmentation(self.augment) if given.layout else None
        return replace(super().recipe(given), schedule="one-cycle", augment_anchors=augmentation)

    def planned_steps(self, anchors: int) -> int:
        return self.steps or max(super().planned_steps(anchors), FEWEST_STEPS)

    @classmethod
    def compile_grid(cls, grid: Sequence[Self], given: Given) -> Iterator[tuple[int, int, Model]]:
        for point, method in enumerate(grid):
            settled = method if method.rate else method.replace(rate=method._pilot(given))
            for _, place, model in super().compile_grid([settled], given):
                yield point, place, model

    def _pilot(self, given: Given) -> float:
        """No one rate suits both a linear head and a pretrained block, so try a few, briefly.

        The distillation loss on the responses compares them, so this needs no labels.
        """
        recipe, anchors = self.build_recipe(given), given.anchors
        short = replace(recipe, steps=max(recipe.steps // PILOT_SHARE, 1), validate_every=None)
        members = [Member(str(rate), given.seed, rate, kd_weight=1.0) for rate in PILOT_RATES]
        with progress.listening(None):
            pilots = list(train(given.model, members, short, anchors, given.engine))
        judge = anchors.validation or anchors.fit
        return float(min(pilots, key=lambda pilot: self._divergence(pilot, judge)).name)

    def _divergence(self, model: Trained, anchors: Answered) -> float:
        device = resolve(model.engine).device
        responses = anchors.responses.to(device, torch.float32, copy=True)
        logits = model(anchors.inputs).to(device).reshape(responses.shape)
        return float(self.compute_distillation_loss(logits, responses).mean().nan_to_num(torch.inf))


class RefinedFit(JointDistillation):
    """A few steps of joint KD from the refined model, which a small anchor batch holds in place."""

    starts_from: str | None = "refined"
    rate: PositiveFloat = 1e-3
    kd_weight: NonNegativeFloat = 0.1
    steps: PositiveInt = 10
    anchor_batch: PositiveInt = 32


class LocalAugmented(Local):
    """Local training with the refined recipe's jitter and schedule, to keep the comparison fair."""

    augment: NonNegativeFloat = 1.0

    def recipe(self, given: Given) -> Recipe:
        augmentation = given.layout.augmentation(self.augment) if given.layout else None
        return replace(super().recipe(given), schedule="one-cycle", augment_fit=augmentation)
