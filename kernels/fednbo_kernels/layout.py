"""How a pack's activations lie in memory.

Logically every tensor is [members, ...], with a first axis of size one if the members share it.
Strides are free: each packed form returns the layout that suits it, and elementwise calls keep it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

MAX_GRID_SIDE = 65535  # some CUDA kernels launch a block for each group or head on such an axis
PLANAR_CHANNELS = 8  # with fewer, it is neighbouring pixels that fill a memory access


class SplitRows(NamedTuple):
    """A pack's rows while the anchors still exist only once."""

    shared: Tensor  # [1, anchors, ...]
    private: Tensor  # [members, fit, ...]


def join_rows(x: SplitRows | Tensor) -> Tensor:
    """Return [members, anchors + fit, ...]."""
    if isinstance(x, Tensor):
        return x
    return torch.cat([expand_members(x.shared, len(x.private)), x.private], 1)


def expand_members(x: Tensor, member_count: int) -> Tensor:
    return x if x.shape[0] == member_count else x.expand(member_count, *x.shape[1:])


def fold_members(x: Tensor) -> Tensor:
    """From [members, rows, channels, ...] to [rows, members × channels, ...].

    Images with enough channels get them last in memory, without a copy if they already are.
    """
    if x.ndim > 4 and x.shape[2] >= PLANAR_CHANNELS:
        return x.movedim((0, 2), (-2, -1)).flatten(-2).contiguous().movedim(-1, 1)
    return x.transpose(0, 1).flatten(1, 2)


def unfold_members(x: Tensor, member_count: int) -> Tensor:
    """Invert `fold_members`, by views whose gradient returns in the layout of `x`."""
    if x.stride(1) == 1:
        return torch.unflatten(x.movedim(1, -1), -1, (member_count, -1)).movedim((-2, -1), (0, 2))
    return torch.unflatten(x, 1, (member_count, -1)).transpose(0, 1)


def sort_axes(x: Tensor, axes: Sequence[int]) -> list[int]:
    """Return `axes` from the outermost in memory to the innermost."""
    return sorted(axes, key=x.stride().__getitem__, reverse=True)


def invert_permutation(order: Sequence[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]
