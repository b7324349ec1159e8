"""Elementwise layers in one pass each way: frozen BatchNorm with its activation, and dropout."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fednbo_kernels.layout import invert_permutation, sort_axes
from fednbo_kernels.randomness import compute_dropout_scale, compute_threshold
from fednbo_kernels.triton_support import launch_options

BLOCK, WARPS = 2048, 8


def apply_fused_affine(x: Tensor, scale: Tensor, shift: Tensor, activation: str | None) -> Tensor:
    """`apply_packed_affine` for a `scale` and `shift` that are shared and need no gradient."""
    order = [*sort_axes(x, (0, 1, *range(3, x.ndim))), 2]
    output: Tensor = _Affine.apply(
        x.permute(order), scale.contiguous(), shift.contiguous(), activation
    )
    return output.permute(invert_permutation(order))


def apply_fused_dropout(x: Tensor, keys: Sequence[Tensor], probability: float) -> Tensor:
    """`apply_keyed_dropout` for x [members, ...] with at least two axes of its own."""
    order = [0, *sort_axes(x, range(1, x.ndim))]
    *outer, innermost = (keys[axis - 1].permute(order) for axis in order[1:])
    # Copies start at aligned addresses, which allows wide loads.
    factors = [
        t.clone(memory_format=torch.contiguous_format)
        for t in (reduce(torch.mul, outer), innermost)
    ]
    output: Tensor = _Dropout.apply(x.permute(order), *factors, probability)
    return output.permute(invert_permutation(order))


def _launch(kernel: Any, x: Tensor, *arguments: object) -> Tensor:
    x = x.contiguous()
    output, width = torch.empty_like(x), x.shape[-1]
    with torch.cuda.device_of(x):
        kernel[(triton.cdiv(x.numel(), BLOCK),)](
            x, output, x.numel() // width, *arguments, width, BLOCK, **launch_options(WARPS)
        )
    return output


class _Affine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, scale: Tensor, shift: Tensor, activation: str | None
    ) -> Tensor:
        x, ctx.activation = x.contiguous(), activation
        ctx.save_for_backward(x if activation else None, scale, shift)
        return _launch(affine_kernel, x, None, scale, shift, activation)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, scale, shift = ctx.saved_tensors
        gradient = gradient.contiguous()
        x = gradient if x is None else x
        return _launch(affine_kernel, x, gradient, scale, shift, ctx.activation), None, None, None


class _Dropout(torch.autograd.Function):
    """The backward pass computes the mask again, which is cheaper than storing it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, outer: Tensor, inner: Tensor, probability: float) -> Tensor:
        bounds = compute_threshold(probability), compute_dropout_scale(probability)
        ctx.arguments = outer, inner, x.shape[1:-1].numel(), *bounds
        return _launch(dropout_kernel, x, *ctx.arguments)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _launch(dropout_kernel, gradient, *ctx.arguments), None, None, None


@triton.jit(do_not_specialize=["lines"])  # type: ignore[untyped-decorator]
def affine_kernel(
    inputs: tl.tensor,  # [lines, CHANNELS], fewer than 2³¹ values
    results: tl.tensor,
    lines: tl.tensor,
    gradients: tl.tensor,  # of the output, for the backward pass; None for the forward pass
    scales: tl.tensor,
    shifts: tl.tensor,
    ACTIVATION: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside, scale = index < lines * CHANNELS, tl.load(scales + index % CHANNELS)
    x = tl.load(inputs + index, inside).to(tl.float32) * scale + tl.load(shifts + index % CHANNELS)
    if ACTIVATION == "relu":
        value, slope = tl.where(x < 0, 0.0, x), tl.where(x <= 0, 0.0, 1.0)
    elif ACTIVATION == "silu":
        gate = 1 / (1 + tl.exp(-x))
        value, slope = x * gate, gate * (1 + x * (1 - gate))
    elif ACTIVATION == "hardswish":
        value = x * tl.minimum(tl.maximum(x + 3, 0.0), 6.0) * (1 / 6)
        slope = tl.where(x <= -3, 0.0, tl.where(x < 3, x * (1 / 3) + 0.5, 1.0))
    else:
        value, slope = x, 1.0
    if gradients is not None:
        value = tl.load(gradients + index, inside).to(tl.float32) * slope * scale
    tl.store(results + index, value.to(results.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["lines", "member_lines", "threshold"])  # type: ignore[untyped-decorator]
def dropout_kernel(
    inputs: tl.tensor,  # [lines, WIDTH], fewer than 2³¹ values
    results: tl.tensor,
    lines: tl.tensor,
    outer_keys: tl.tensor,  # [lines]
    inner_keys: tl.tensor,  # [members, WIDTH]
    member_lines: tl.tensor,
    threshold: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside, line = index < lines * WIDTH, index // WIDTH
    inner = tl.load(inner_keys + line // member_lines * WIDTH + index % WIDTH, inside)
    is_kept = tl.load(outer_keys + line, inside) * inner >= threshold
    x = tl.load(inputs + index, inside).to(tl.float32) * tl.where(is_kept, scale, 0.0)
    tl.store(results + index, x.to(results.dtype.element_ty), inside)
