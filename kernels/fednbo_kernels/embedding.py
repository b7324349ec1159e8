"""Embeddings for a pack. An index past a member's table is an error, never another member's row."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

ENTRIES_PER_TOKEN = 48  # up to this table size, a matrix product beats scattering the gradient


def look_up_embeddings(indices: Tensor, weight: Tensor, padding_index: int | None) -> Tensor:
    """Return [members, ..., features] for indices [members or 1, ...].

    Args:
        weight: [members or 1, entries, features].
        padding_index: The entry that gets no gradient.
    """
    if len(weight) == 1:
        return functional.embedding(indices, weight.squeeze(0), padding_index)
    rows = _offset_indices(indices, weight)
    vectors = weight.flatten(0, 1).index_select(0, rows.flatten()).view(*rows.shape, -1)
    if padding_index is None:
        return vectors
    return torch.where((indices == padding_index).unsqueeze(-1), vectors.detach(), vectors)


def sum_embeddings(indices: Tensor, weight: Tensor, scale: float) -> Tensor:
    """Return `scale` × the sum of the embeddings of indices [members or 1, rows, tokens]."""
    total: Tensor = _EmbeddingSum.apply(indices, weight)
    return total * scale


def _offset_indices(indices: Tensor, weight: Tensor) -> Tensor:
    """Return indices into the members' joined tables; an invalid one stays invalid."""
    member_count, entry_count, _ = weight.shape
    total = member_count * entry_count
    starts = torch.arange(0, total, entry_count, device=weight.device)
    offset = indices + starts.view(-1, *[1] * (indices.ndim - 1))
    return offset.masked_fill_(indices.clamp(0, entry_count - 1) != indices, total)


class _EmbeddingSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, indices: Tensor, weight: Tensor) -> Tensor:
        ctx.entry_count = weight.shape[1]
        ctx.save_for_backward(indices)
        rows, table = _offset_indices(indices, weight), weight.detach().flatten(0, 1)
        sums = functional.embedding_bag(rows.flatten(0, 1), table, mode="sum")
        return sums.view(*rows.shape[:2], -1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        (indices,) = ctx.saved_tensors
        counts = gradient.new_zeros(*indices.shape[:2], ctx.entry_count)
        counts.scatter_add_(2, indices.long(), gradient.new_ones(()).expand(indices.shape))
        return None, counts.mT @ gradient
