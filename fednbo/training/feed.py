"""The rows of each step. Draws are made in blocks, so that a step only gathers on the device."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fednbo.training.inputs import each, joined_on, placed
from fednbo.training.placement import Placement
from fednbo.training.spec import Anchors, Answered, Augmentation, Inputs, Recipe, Rows

BLOCK_STEPS = 64
ORDER_STREAM, AUGMENTATION_STREAM = range(2)


@dataclass(frozen=True)
class AnchorBatch:
    inputs: Inputs  # [anchors, ...]
    responses: Tensor  # [heads, classes, anchors]


class FitBatch(NamedTuple):
    """Each member's rows, padded by repeating its own, so that no member sees another's."""

    inputs: Inputs  # [members, fit, ...]
    labels: Tensor  # [members, heads, fit]
    weights: Tensor  # [members, heads, fit], zero in padding
    is_real: Tensor | None  # [members, fit], False in padding; None without padding


class Table:
    """The rows of several clients, end to end on the device.

    Unless `joined`, the inputs stay in one part a client: slower to gather, but never copied.
    """

    def __init__(
        self, clients: Sequence[Rows], balanced: bool, placement: Placement, joined: bool = True
    ) -> None:
        self.placement = placement
        self.sizes = [len(rows) for rows in clients]
        self.starts = [0, *accumulate(self.sizes)]
        parts = [rows.inputs for rows in clients]
        self.parts = (
            [joined_on(parts, *placement)] if joined else [placed(one, *placement) for one in parts]
        )
        labels = torch.cat([rows.labels for rows in clients])
        weights = torch.ones(labels.shape, dtype=placement.master)
        if balanced:
            weights /= torch.cat([class_sizes(rows.labels) for rows in clients])
        self.labels, self.weights = labels.to(placement.device), weights.to(placement.device)

    def gather(self, clients: Sequence[int], index: Tensor) -> Inputs:
        """The inputs at `index` [clients, rows], each line of which lies within its client."""
        if len(self.parts) == 1:
            return gather_rows(self.parts[0], index)
        within = index - index.new_tensor([self.starts[client] for client in clients])[:, None]

        def gathered(*parts: Tensor) -> Tensor:
            result = parts[0].new_empty(*index.shape, *parts[0].shape[1:])
            for part, picks, rows in zip(parts, within, result, strict=True):
                torch.index_select(part, 0, picks, out=rows)
            return result

        return each(gathered, *(self.parts[client] for client in clients))


class FitDraw(NamedTuple):
    """The small tensors that decide one step's `FitBatch`."""

    indices: Tensor  # [members, fit], into the table
    labels: Tensor
    weights: Tensor
    is_real: Tensor | None
    uniforms: Tensor | None


class AnchorDraw(NamedTuple):
    indices: Tensor
    responses: Tensor
    uniforms: Tensor | None


class FitFeed:
    """Batches for some of a table's clients, each in the order that its seed gives.

    Args:
        width: The rows of a padded batch.
        is_interchangeable: Let `make_batch` accept the draws of any feed of the same table, width
            and number of clients, as a CUDA graph that serves many cohorts needs.
    """

    def __init__(
        self,
        table: Table,
        clients: Sequence[int],
        seeds: Sequence[int],
        recipe: Recipe,
        width: int,
        is_interchangeable: bool = False,
    ) -> None:
        self._table, self._clients, self._step_count = table, clients, recipe.steps
        device = table.placement.device
        counts = [min(table.sizes[client], recipe.fit_batch) for client in clients]
        positions, limits = np.arange(width), np.array(counts)[:, None]
        self._wrapped_positions = positions % limits
        self._starts = np.array([table.starts[client] for client in clients])[:, None]
        has_padding = is_interchangeable or min(counts) < width
        self._is_real = upload_array(positions < limits, device) if has_padding else None
        self._orders = {
            member: _Order(table.sizes[client], recipe.fit_batch, seed)
            for member, (client, seed) in enumerate(zip(clients, seeds, strict=True))
            if table.sizes[client] > recipe.fit_batch
        }
        self._augmenter = _Augmenter(recipe.augment_fit, seeds, counts, width, device)
        self._fixed_draw = self._fixed_inputs = None
        if not (self._orders or is_interchangeable):  # every step reads the same rows
            self._fixed_draw = next(self._draw_rows(1))
            self._fixed_inputs = table.gather(clients, self._fixed_draw[0])

    def iterate_draws(self) -> Iterator[FitDraw]:
        for step_count in _blocks(self._step_count):
            fixed = self._fixed_draw
            block = self._draw_rows(step_count) if fixed is None else repeat(fixed, step_count)
            for rows, uniforms in zip(block, self._augmenter.draw(step_count), strict=True):
                yield FitDraw(*rows, self._is_real, uniforms)

    def make_batch(self, draw: FitDraw) -> FitBatch:
        inputs = self._fixed_inputs
        inputs = self._table.gather(self._clients, draw.indices) if inputs is None else inputs
        inputs = self._augmenter.apply(inputs, draw.uniforms)
        return FitBatch(inputs, draw.labels, draw.weights, draw.is_real)

    def _draw_rows(self, step_count: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        positions = self._wrapped_positions[None].repeat(step_count, 0)  # [steps, members, fit]
        for member, order in self._orders.items():
            positions[:, member] = _padded(order.take(step_count), positions.shape[2])
        indices = upload_array(positions + self._starts, self._table.placement.device)
        labels = self._table.labels[indices].mT.contiguous()
        weights = self._table.weights[indices].mT.contiguous()
        if self._is_real is not None:
            weights *= self._is_real[:, None]
        weights /= weights.sum(-1, keepdim=True) * weights.shape[-2]
        return zip(indices, labels, weights, strict=True)


class AnchorFeed:
    """Batches of `anchors`, which are already on the device. Every pack gets the same ones."""

    def __init__(self, anchors: Anchors, recipe: Recipe, device: torch.device) -> None:
        self._anchors, self._step_count, self._device = anchors.fit, recipe.steps, device
        row_count = min(len(anchors.fit), recipe.anchor_batch)
        self._order = _Order(len(anchors.fit), row_count, anchors.seed)
        self._augmenter = _Augmenter(
            recipe.augment_anchors, [anchors.seed], [row_count], row_count, device
        )

    def iterate_draws(self) -> Iterator[AnchorDraw]:
        for step_count in _blocks(self._step_count):
            indices = upload_array(self._order.take(step_count), self._device)
            responses = self._anchors.responses[indices].movedim(1, -1).contiguous()
            yield from map(AnchorDraw, indices, responses, self._augmenter.draw(step_count))

    def make_batch(self, draw: AnchorDraw) -> AnchorBatch:
        inputs = gather_rows(self._anchors.inputs, draw.indices)
        inputs = self._augmenter.apply(inputs, draw.uniforms, of_members=False)
        return AnchorBatch(inputs, draw.responses)


def anchor_batches(anchors: Anchors, recipe: Recipe, placement: Placement) -> Iterator[AnchorBatch]:
    feed = AnchorFeed(anchors, recipe, placement.device)
    return map(feed.make_batch, feed.iterate_draws())


def place_anchors(anchors: Anchors, placement: Placement) -> Anchors:
    def place(part: Answered) -> Answered:
        responses = part.responses.detach().to(placement.device, placement.master)
        return Answered(placed(part.inputs, *placement), responses)

    validation = place(anchors.validation) if anchors.validation else None
    return Anchors(place(anchors.fit), validation, anchors.seed)


class _Order:
    """Shuffled epochs of full batches; the rows left over wait for a later epoch."""

    def __init__(self, rows: int, batch: int, seed: int) -> None:
        self._rows, self._batch = rows, batch
        self._random = None if rows == batch else _stream(seed, ORDER_STREAM)
        self._ready = np.empty((0, batch), np.int64)

    def take(self, steps: int) -> NDArray[np.int64]:
        """[steps, batch]"""
        if self._random is None:
            return np.arange(self._rows)[None].repeat(steps, 0)
        per_epoch = self._rows // self._batch
        epochs = [
            self._random.permutation(self._rows)[: per_epoch * self._batch].reshape(per_epoch, -1)
            for _ in range(len(self._ready), steps, per_epoch)
        ]
        ready = np.concatenate([self._ready, *epochs])
        self._ready = ready[steps:]
        return ready[:steps]


class _Augmenter:
    """Applies an augmentation, if there is one, with each member's own random numbers."""

    def __init__(
        self,
        augmentation: Augmentation | None,
        seeds: Sequence[int],
        counts: Sequence[int],
        width: int,
        device: torch.device,
    ) -> None:
        self._augmentation, self._counts = augmentation, counts
        self._width, self._device = width, device
        self._streams = [_stream(seed, AUGMENTATION_STREAM) for seed in seeds if augmentation]

    def draw(self, steps: int) -> Sequence[Tensor | None]:
        """For each step, uniforms [members × rows, draws]."""
        if self._augmentation is None:
            return [None] * steps
        draws = [
            _padded(
                random.random((steps, count, self._augmentation.draws), np.float32), self._width
            )
            for random, count in zip(self._streams, self._counts, strict=True)
        ]
        return upload_array(np.concatenate(draws, 1), self._device).unbind()

    def apply(self, inputs: Inputs, uniforms: Tensor | None, of_members: bool = True) -> Inputs:
        if self._augmentation is None or uniforms is None:
            return inputs
        change = self._augmentation.apply

        def changed(tensor: Tensor) -> Tensor:
            rows = tensor.flatten(0, 1) if of_members else tensor
            if rows.is_floating_point():  # bf16 is too coarse for a sampling grid
                rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
                return change(rows, uniforms.to(rows.dtype)).to(tensor.dtype).reshape(tensor.shape)
            return change(rows, uniforms).reshape(tensor.shape)

        return each(changed, inputs)


def _stream(seed: int, purpose: int) -> np.random.Generator:
    return np.random.default_rng([purpose, seed % 2**64])


def _blocks(steps: int) -> list[int]:
    return [min(BLOCK_STEPS, steps - start) for start in range(0, steps, BLOCK_STEPS)]


def _padded(draws: NDArray[Any], width: int) -> NDArray[Any]:
    """Repeat the rows of [steps, rows, ...] until there are `width`."""
    return draws if draws.shape[1] == width else draws.take(np.arange(width), 1, mode="wrap")


def upload_array(array: NDArray[np.generic], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def gather_rows(inputs: Inputs, index: Tensor) -> Inputs:
    return each(
        lambda rows: rows.index_select(0, index.flatten()).unflatten(0, index.shape), inputs
    )


def class_sizes(labels: Tensor) -> Tensor:
    """For each label [rows, heads], how many rows share it."""
    return torch.stack([head.bincount()[head] for head in labels.T], 1)
