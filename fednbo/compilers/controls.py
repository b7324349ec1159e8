"""Controls: each withholds or replaces one ingredient of compiling. None can be deployed."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Literal, Self

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import one_hot

from fednbo.compilers.base import Given, Method, Model, Need, as_trained
from fednbo.compilers.gradient import Local, PureDistillation
from fednbo.compilers.ridge import Ridge, head_inputs, replace_head
from fednbo.handoff.encodings import HARD_GAP
from fednbo.hashing import stream_seed
from fednbo.training import Anchors, Answered, Inputs, get_logits, take
from fednbo.training.copying import copy_with_dense_gradients
from fednbo.training.inputs import batches, count, placed
from fednbo.training.placement import resolve

_NEVER = -1e9  # the logit of a class that has no prototype; infinity would read as divergence
_ADAPTATION_ROWS = 128


class HardRidge(Ridge):
    """Ridge on the teacher's choices alone."""

    control = True

    def compile(self, given: Given) -> Iterable[Model]:
        def hard(part: Answered) -> Answered:
            return Answered(part.inputs, _chosen(part.responses))

        fit, validation = given.anchors.fit, given.anchors.validation
        anchors = Anchors(hard(fit), hard(validation) if validation else None, given.anchors.seed)
        return super().compile(replace(given, granted={Need.HANDOFF: anchors}))


class RidgeWithoutValidation(Ridge):
    """For audits that narrow the anchors: the validation anchors would make up for them."""

    control = True

    def compile(self, given: Given) -> Iterable[Model]:
        anchors = replace(given.anchors, validation=None)
        return super().compile(replace(given, granted={Need.HANDOFF: anchors}))


class SoftPrototypes(Method):
    """The nearest class mean of the anchors' frozen features, weighted by the responses."""

    needs = frozenset({Need.HANDOFF})
    per_client = False
    control = True

    def compile(self, given: Given) -> Iterable[Model]:
        parts = [part for part in (given.anchors.fit, given.anchors.validation) if part]
        features = torch.cat([head_inputs(given.model, p.inputs, given.engine) for p in parts])
        weights = torch.cat([part.responses for part in parts]).softmax(-1)
        yield nearest_prototype(given.model, parts[0].inputs, features, weights)


class SparseHandoff(Method):
    """Prototypes from the teacher's choices on the newcomer's own fit inputs, and no anchors."""

    needs = frozenset({Need.FIT_RESPONSES})
    per_client = True
    control = True

    def compile(self, given: Given) -> Iterable[Model]:
        for own in given.fit_responses:
            features = head_inputs(given.model, own.inputs, given.engine)
            yield nearest_prototype(given.model, own.inputs, features, _chosen(own.responses))


class PublicLabels(PureDistillation):
    """Pure KD's recipe on the anchors' true labels, which a real handoff never has."""

    needs = frozenset({Need.PUBLIC_LABELS})
    control = True

    temperature: PositiveFloat = 1.0  # at which the loss is cross-entropy

    @classmethod
    def compile_grid(cls, grid: Sequence[Self], given: Given) -> Iterator[tuple[int, int, Model]]:
        public, edge = given.public, len(given.public) - max(1, len(given.public) // 8)
        logits = HARD_GAP * one_hot(public.labels, len(given.schema.classes)).float()
        fit, validation = (
            Answered(take(public.inputs, rows), logits[rows])
            for rows in (slice(edge), slice(edge, None))
        )
        anchors = Anchors(fit, validation, stream_seed(given.seed, "anchors"))
        return PureDistillation.compile_grid(grid, replace(given, granted={Need.HANDOFF: anchors}))


class TargetOnly(Local):
    """Local training, then adaptation on the newcomer's unlabeled inputs. It sees no handoff."""

    needs = frozenset({Need.FIT_LABELS, Need.TARGET_INPUTS})
    control = True

    objective: Literal["entropy", "pseudo-label"] = "entropy"
    adaptation_steps: PositiveInt = 10
    adaptation_rate: PositiveFloat = 1e-4

    @classmethod
    def compile_grid(cls, grid: Sequence[Self], given: Given) -> Iterator[tuple[int, int, Model]]:
        """Points that differ only in their adaptation share a training."""
        for point, index, model in super().compile_grid(grid, given):
            module = copy_with_dense_gradients(as_trained(model).module())
            yield point, index, grid[point].adapted(module, given.unlabeled[index], given)

    def adapted(self, model: nn.Module, inputs: Inputs, given: Given) -> nn.Module:
        """Full-batch Adam in eval mode, so that nothing is random. Pseudo-labels stay fixed."""
        placement, classes = resolve(given.engine), len(given.schema.classes)
        model.to(placement.device, placement.master)
        parts = list(batches(placed(inputs, placement.device, placement.master), _ADAPTATION_ROWS))
        with torch.no_grad():
            guesses = [_chosen(get_logits(model(part)).reshape(-1, classes)) for part in parts]
        optimizer = torch.optim.Adam(model.parameters(), self.adaptation_rate)
        for _ in range(self.adaptation_steps):
            optimizer.zero_grad()
            for part, guess in zip(parts, guesses, strict=True):
                log_p = get_logits(model(part)).reshape(-1, classes).log_softmax(-1)
                target = log_p.exp() if self.objective == "entropy" else guess
                (-(target * log_p).sum() / count(inputs)).backward()
            optimizer.step()
        return model.cpu()


def nearest_prototype(
    model: nn.Module, example: Inputs, features: Tensor, weights: Tensor
) -> nn.Module:
    """A copy whose head picks the nearest weighted mean. `weights` is [rows, heads, classes]."""
    weights = weights.flatten(1).double()
    totals = weights.sum(0)
    prototypes = weights.T @ features.double() / totals.clamp_min(1e-30)[:, None]
    bias = torch.where(totals > 0, -prototypes.square().sum(1) / 2, _NEVER)
    return replace_head(model, example, prototypes, bias)


def _chosen(logits: Tensor) -> Tensor:
    return one_hot(logits.argmax(-1), logits.shape[-1]).to(logits.dtype)
