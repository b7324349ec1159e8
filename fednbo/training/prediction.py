"""Predicting for many members at once, each on rows of its own."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fednbo.training.feed import gather_rows, upload_array
from fednbo.training.forward import LoopedForward, PackedForward, PackRows
from fednbo.training.inputs import count, joined_on, placed, take
from fednbo.training.outputs import call_model
from fednbo.training.placement import Placement, pack_size, resolve
from fednbo.training.seeding import seed_global_generators
from fednbo.training.spec import Inputs, Weights
from fednbo.training.trained import PREDICTION_ROWS, MemberWeights, Trained
from fednbo_kernels.packing import PROBE_ROWS, PackedModule
from fednbo_kernels.program import UnpackableError

ROW_MULTIPLE = 8  # pieces are padded to a multiple, so that few row counts need a trace


class _Piece(NamedTuple):
    """At most `PREDICTION_ROWS` consecutive rows of one member."""

    row_count: int
    member: int
    source_start: int  # in the joined inputs
    target_start: int  # in the joined logits


def predict_members(pairs: Iterable[tuple[Trained, Inputs]]) -> Iterator[Tensor]:
    """Yield each model's float32 CPU logits on its inputs, in order, as calling it would.

    Consecutive pairs are computed as a pack if their models come from one pack at one step, or
    are the same model. Only one such run of `pairs` is held at a time.
    """

    def get_source(pair: tuple[Trained, Inputs]) -> object:
        tensors = pair[0].tensors
        return tensors.snapshot if isinstance(tensors, MemberWeights) else pair[0]

    for _, group in groupby(pairs, get_source):
        models, inputs = zip(*group, strict=True)
        yield from _predict_group(models, inputs)


def _predict_group(models: Sequence[Trained], inputs: Sequence[Inputs]) -> Iterable[Tensor]:
    device, dtype = resolve(models[0].engine)
    placement = Placement(device, Placement(device, dtype).master)
    tensors, sample = models[0].tensors, max(inputs, key=count)
    forward: object = None
    changing: Weights = {}
    if len(models) > 1 and count(sample):
        if not isinstance(tensors, MemberWeights):
            forward = _pack_one_model(models[0], sample, placement)
        elif all(len(tensor) == 1 for tensor in tensors.snapshot.frozen.values()):
            snapshot, changing = tensors.snapshot, tensors.snapshot.changing
            forward = snapshot.network.bind(snapshot.frozen, training=False, exact=True)
        else:
            changing = tensors.snapshot.changing | tensors.snapshot.frozen
            forward = tensors.snapshot.network.bind({}, training=False, exact=True)
    if not isinstance(forward, PackedForward):
        return (model(rows) for model, rows in zip(models, inputs, strict=True))
    members = [getattr(model.tensors, "index", 0) for model in models]
    logits = _run_pieces(forward, changing, members, inputs, placement)
    shape = forward.module.probe.logits.shape[1:]
    return logits.view(-1, *shape).split_with_sizes([count(rows) for rows in inputs])


def _pack_one_model(model: Trained, sample: Inputs, placement: Placement) -> PackedForward | None:
    module = model.module().to(*placement)
    named = *module.named_parameters(), *module.named_buffers()
    frozen = {name: tensor.detach().clone()[None] for name, tensor in named}
    rows = placed(take(sample, slice(PROBE_ROWS)), *placement)
    try:
        with seed_global_generators(0, placement.device):
            packed = PackedModule(module, call_model, rows, training=False)
    except UnpackableError:
        return None
    if packed.probe.changed_buffers:
        return None
    return PackedForward(packed, LoopedForward(module, frozen, placement, False), use_triton=False)


@torch.no_grad()
def _run_pieces(
    forward: PackedForward,
    changing: Weights,
    members: Sequence[int],
    inputs: Sequence[Inputs],
    placement: Placement,
) -> Tensor:
    """Return the logits of all `inputs`, joined as [rows, outputs] on the CPU."""
    device, module = placement.device, forward.module
    distinct = {id(rows): rows for rows in inputs}  # the points of a search share a client's rows
    starts = dict(zip(distinct, accumulate(map(count, distinct.values()), initial=0), strict=False))
    table = joined_on(list(distinct.values()), *placement)
    pieces, total = [], 0
    for member, rows in zip(members, inputs, strict=True):
        for offset in range(0, count(rows), PREDICTION_ROWS):
            size = min(PREDICTION_ROWS, count(rows) - offset)
            pieces.append(_Piece(size, member, starts[id(rows)] + offset, total + offset))
        total += count(rows)
    # The last row takes the logits of padding.
    logits = torch.empty(total + 1, module.probe.logits.shape[1:].numel(), device=device)
    weight_count = sum(tensor.shape[1:].numel() for tensor in changing.values())
    pieces.sort(reverse=True)
    while pieces:
        width, limit = pieces[0].row_count, len(pieces)
        if module.tolerates_padding:
            width += -width % ROW_MULTIPLE
        else:
            limit = sum(piece.row_count == width for piece in pieces)
        activations = width * module.activations_per_row
        member_bytes = (weight_count + activations) * placement.dtype.itemsize
        size = pack_size(limit, member_bytes, activations, device)
        counts, indices, sources, targets = np.array(pieces[:size]).T[..., None]
        del pieces[:size]
        positions = np.arange(width)
        rows = gather_rows(table, upload_array(sources + positions % counts, device))
        selection = upload_array(indices[:, 0].copy(), device)
        tensors = {
            name: tensor.index_select(0, selection) if len(tensor) > 1 else tensor
            for name, tensor in changing.items()
        }
        is_real = upload_array(positions < counts, device)
        output = forward(tensors, PackRows(None, rows, is_real), selection.int())
        destinations = np.where(positions < counts, targets + positions, total)
        logits[upload_array(destinations, device)] = output.mT.float()
    return logits[:total].cpu()
