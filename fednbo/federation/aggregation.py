"""Reducing a round's updates to one, without reading the device.

Non-finite updates are masked, so their count is a device value and no shape depends on it.
Median and trimmed mean are Yin et al.'s (2018), and Krum is Blanchard et al.'s (2017).
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fednbo.federation.spec import Federation
from fednbo.training import Weights
from fednbo.training.pack import finite_members

# Clipping converts the updates to float64 in chunks. A CPU's chunks fit its cache; a GPU has a
# fixed number of them, so that kernel launches do not grow with the cohort.
CPU_CHUNK_CLIENTS = 8
GPU_CHUNK_COUNT = 4


def aggregate_updates(
    updates: Weights, shares: Tensor, learned: Sequence[str], settings: Federation
) -> tuple[Weights, Tensor | None]:
    """Apply `settings.aggregator` to the finite updates, and leave `updates` unchanged.

    Args:
        updates: Tensors of shape [clients, ...], by weight or buffer name.
        shares: [clients], the weights of the mean. A robust aggregator counts each client once.
        learned: The names in `updates` that are not buffers.
        settings: The aggregator and its parameters.

    Returns:
        The aggregate, which is zero if no update is finite, and the [clients] mask of finite
        updates. The mask is None if the host already knows that all are finite.
    """
    if settings.aggregator == "mean" and shares.is_cpu:
        # Masking takes three more passes over the updates, and a finite mean shows it is needless.
        fractions = shares / shares.sum()
        mean = {
            name: torch.tensordot(fractions, update, dims=1) for name, update in updates.items()
        }
        if _is_all_true_on_host(finite_members([tensor[None] for tensor in mean.values()])):
            return mean, None
    finite = finite_members(list(updates.values()))
    if settings.aggregator != "mean":
        return _aggregate_robustly(updates, finite, learned, settings), finite
    shares = shares * finite
    shares = (shares / shares.sum()).nan_to_num(0)
    return {
        name: torch.tensordot(shares, update.nan_to_num(0, 0, 0), dims=1)
        for name, update in updates.items()
    }, finite


def _aggregate_robustly(
    updates: Weights, finite: Tensor, learned: Sequence[str], settings: Federation
) -> Weights:
    """Buffers have another scale than weights, so they stay out of norms and take their median."""
    flat, finite_count = flattened(updates, learned), finite.sum()
    # A non-finite update counts as one of the tolerated faulty updates.
    faulty_count = (finite_count + (settings.tolerated(len(flat)) - len(flat))).clamp(min=0)
    if settings.aggregator == "median":
        aggregate = compute_median(flat, finite)
    elif settings.aggregator == "trimmed-mean":
        aggregate = compute_trimmed_mean(flat, finite, faulty_count)
    else:
        if not _is_all_true_on_host(finite):
            flat.masked_fill_(~finite[:, None], 0)
        if settings.aggregator == "krum":
            aggregate = select_krum_update(flat, finite, faulty_count)
        else:
            aggregate = compute_clipped_sum(flat, settings.clip) / finite_count.clamp(min=1)
    buffers = {
        name: compute_median(update, finite)
        for name, update in updates.items()
        if name not in learned
    }
    return buffers | unflattened(aggregate, {name: updates[name][0] for name in learned})


def compute_clipped_sum(updates: Tensor, clip: float) -> Tensor:
    """Sum `updates` [clients, weights], each scaled down to a norm of at most `clip`.

    A non-finite update adds nothing. The result is float64, since rounding after the scaling
    could carry an update past `clip`.
    """
    total = updates.new_zeros(updates.shape[1], dtype=torch.float64)
    chunk_count = math.ceil(len(updates) / CPU_CHUNK_CLIENTS) if updates.is_cpu else GPU_CHUNK_COUNT
    for chunk in updates.chunk(chunk_count):
        exact = chunk.to(torch.float64, copy=True)
        norms = exact.norm(dim=1)
        factors = (clip / norms).clamp(max=1)
        if not _is_all_true_on_host(finite := norms.isfinite()):
            factors = factors.where(finite, 0)
            exact.nan_to_num_(0, 0, 0)
        total += factors @ exact
    return total


def compute_trimmed_mean(updates: Tensor, finite: Tensor, trim_count: Tensor) -> Tensor:
    """Average each coordinate without its `trim_count` largest and smallest values.

    Args:
        updates: [clients, ...].
        finite: [clients], False for the updates to ignore.
        trim_count: An integer scalar on the device.
    """
    # Ignored updates sort last. Unlike infinity, the largest finite value times zero is zero.
    largest = updates.new_full((), torch.finfo(updates.dtype).max)
    ordered = updates.new_empty((*updates.shape[1:], len(updates)))
    torch.where(finite, updates.movedim(0, -1), largest, out=ordered)
    if ordered.is_cpu:  # NumPy's vectorised sort is many times faster than PyTorch's
        ordered.numpy().sort()
    else:
        ordered = ordered.sort().values
    ranks = torch.arange(len(updates), device=updates.device)
    is_kept = ((ranks >= trim_count) & (ranks < finite.sum() - trim_count)).to(updates.dtype)
    return ordered @ (is_kept / is_kept.sum().clamp(min=1))


def compute_median(updates: Tensor, finite: Tensor) -> Tensor:
    """Return each coordinate's median over the `updates` [clients, ...] that `finite` marks."""
    return compute_trimmed_mean(updates, finite, (finite.sum() - 1).clamp(min=0) // 2)


def select_krum_update(updates: Tensor, finite: Tensor, faulty_count: Tensor) -> Tensor:
    """Return the update closest to its n − `faulty_count` − 2 nearest neighbours.

    Args:
        updates: [clients, weights], with zeros in place of the updates to ignore.
        finite: [clients], True for the n updates that take part.
        faulty_count: An integer scalar on the device.
    """
    exact, finite_count = updates.double(), finite.sum()
    squares = torch.cdist(exact, exact).square().fill_diagonal_(0).masked_fill(~finite, math.inf)
    # Rank 0 is the update itself.
    rank_limit = (finite_count - faulty_count - 1).clamp(min=2).minimum(finite_count)
    is_neighbour = torch.arange(len(updates), device=updates.device) < rank_limit
    scores = squares.sort().values.where(is_neighbour, 0).sum(1).masked_fill(~finite, math.inf)
    return updates.index_select(0, scores.argmin(0, keepdim=True))[0]


def _is_all_true_on_host(mask: Tensor) -> bool:
    """Whether masking can be skipped. Always False on a GPU, where finding out would stall."""
    return mask.is_cpu and bool(mask.numpy().all())


def flattened(updates: Weights, names: Sequence[str]) -> Tensor:
    """[clients, weights]"""
    return torch.cat([updates[name].reshape(len(updates[name]), -1) for name in names], dim=1)


def unflattened(flat: Tensor, like: Weights) -> Weights:
    parts = flat.split([tensor.numel() for tensor in like.values()])
    return {
        name: part.view(tensor.shape).to(tensor.dtype)
        for (name, tensor), part in zip(like.items(), parts, strict=True)
    }
