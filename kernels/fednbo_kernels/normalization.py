"""Batch normalisation for a pack: by the statistics of unpadded rows, or as a frozen affine map."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from fednbo_kernels.layout import expand_members, fold_members, unfold_members
from fednbo_kernels.triton_support import triton_takes
from fednbo_kernels.tuning import run_fastest

ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "relu": torch.relu_,
    "silu": functional.silu,
    "hardswish": functional.hardswish,
}


def apply_affine(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """One member's x [rows, channels, ...] × scale [channels] + shift [channels]."""
    return apply_packed_affine(x[None], scale[None], shift[None], None, False)[0]


def apply_packed_affine(
    x: Tensor, scale: Tensor, shift: Tensor, activation: str | None, use_triton: bool
) -> Tensor:
    """`apply_affine` with a leading member axis, and then one of `ACTIVATIONS`."""

    def run_library(x: Tensor) -> Tensor:
        shape = -1, 1, x.shape[2], *[1] * (x.ndim - 3)
        scaled = x * scale.to(x.dtype).view(shape)
        return ACTIVATIONS[activation](scaled.add_(shift.to(x.dtype).view(shape)))

    x = expand_members(x, max(len(x), len(scale), len(shift)))
    is_frozen = len(scale) == len(shift) == 1 and not (scale.requires_grad or shift.requires_grad)
    if not (use_triton and is_frozen and x.ndim == 5 and x.numel() < 2**31 and triton_takes(x)):
        return run_library(x)
    from fednbo_kernels.triton_elementwise import apply_fused_affine

    fused = partial(apply_fused_affine, scale=scale, shift=shift, activation=activation)
    routes: dict[str, Callable[..., Tensor]] = {"library": run_library, "triton": fused}
    return run_fastest(f"affine {activation}", x.shape[:2], x.shape[2:], routes, x)


def normalize_batch(
    x: Tensor,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
) -> Tensor:
    """One member's batch normalisation in training mode."""
    statistics = running_mean, running_variance
    return torch.batch_norm(x, weight, bias, *statistics, True, momentum, eps, True)


def normalize_packed_batch(
    x: Tensor,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
    row_mask: Tensor | None,
) -> Tensor:
    """`normalize_batch` for x [members, rows, channels, ...] and the others [members, channels].

    Args:
        row_mask: [members, rows], False in padding; None if there is no padding.
    """
    if row_mask is None:
        tensors = running_mean, running_variance, weight, bias
        mean, variance, scale, shift = (None if t is None else t.flatten() for t in tensors)
        folded = normalize_batch(fold_members(x), mean, variance, scale, shift, momentum, eps)
        return unfold_members(folded, len(x))
    values = x.to(torch.promote_types(x.dtype, torch.float32))
    positions = tuple(range(3, x.ndim))
    row_counts = row_mask.sum(1, keepdim=True).to(values.dtype)
    shares = (row_mask / row_counts).unsqueeze(2) / x.shape[3:].numel()

    def average(tensor: Tensor) -> Tensor:
        return ((tensor.sum(positions) if positions else tensor) * shares).sum(1)

    shape = len(x), 1, -1, *[1] * len(positions)
    mean = average(values)
    centered = values - mean.view(shape)
    variance = average(centered * centered)
    if running_mean is not None and running_variance is not None:
        counts = row_counts * x.shape[3:].numel()
        running_mean.lerp_(mean.detach(), momentum)
        running_variance.lerp_(variance.detach() * counts / (counts - 1).clamp(min=1), momentum)
    scale = (variance + eps).rsqrt()
    output = centered * (scale if weight is None else scale * weight).view(shape)
    return (output if bias is None else output.add_(bias.view(shape))).to(x.dtype)
