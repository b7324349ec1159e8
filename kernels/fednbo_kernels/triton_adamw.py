"""AdamW for a pack in one pass over memory, the low-precision copy included.

A wide pack's step is bound by this traffic: 28 bytes a weight with bf16 gradients and copies.
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from fednbo_kernels import adamw
from fednbo_kernels.triton_support import launch_options

BETA1, BETA2, EPSILON = map(tl.constexpr, (adamw.BETA1, adamw.BETA2, adamw.EPSILON))
LOG_BETA1, LOG_BETA2 = (tl.constexpr(math.log(beta)) for beta in (adamw.BETA1, adamw.BETA2))

# Four weights a thread: one 16-byte access to each float32 tensor, and no reshuffling between
# those and the half-precision ones.
BLOCK, WARPS = 1024, 8


def triton_adamw(
    weights: Sequence[Tensor],
    gradients: Sequence[Tensor],
    means: Sequence[Tensor],
    squares: Sequence[Tensor],
    rates: Tensor,
    steps: Tensor,
    weight_decay: float,
    copies: Sequence[Tensor | None] | None = None,
    active: Tensor | None = None,
    scales: Tensor | None = None,
) -> None:
    """`adamw_step` for float32 masters. Nothing is read back, so it can be captured in a graph."""
    members = len(rates)
    per_member = [t if t is None else t.contiguous() for t in (rates, steps, active, scales)]
    state = zip(weights, gradients, means, squares, strict=True)
    with torch.cuda.device_of(rates):
        for index, (weight, gradient, mean, square) in enumerate(state):
            copy = None if copies is None else copies[index]
            if not all(t is None or t.is_contiguous() for t in (weight, mean, square, copy)):
                raise ValueError("AdamW updates in place, so its tensors must be contiguous.")
            size = weight.numel() // members
            adamw_kernel[(members * triton.cdiv(size, BLOCK),)](
                weight,
                gradient.contiguous(),
                mean,
                square,
                copy,
                *per_member,
                size,
                float(weight_decay),
                BLOCK=BLOCK,
                **launch_options(WARPS),
            )


# `size` stays specialised: knowing that it is a multiple of 16 is what allows wide accesses.
@triton.jit(  # type: ignore[untyped-decorator]
    do_not_specialize_on_alignment=["rates", "steps", "active", "scales"]
)
def adamw_kernel(
    weights: tl.tensor,  # [members, size], as are the next four
    gradients: tl.tensor,
    means: tl.tensor,
    squares: tl.tensor,
    copies: tl.tensor,  # or None
    rates: tl.tensor,  # [members], as are the next three
    steps: tl.tensor,
    active: tl.tensor,  # or None
    scales: tl.tensor,  # or None
    size: tl.tensor,
    weight_decay: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    blocks = (size + BLOCK - 1) // BLOCK
    member = tl.program_id(0) // blocks
    index = (tl.program_id(0) % blocks) * BLOCK + tl.arange(0, BLOCK)
    place = member.to(tl.int64) * size + index  # a pack can hold more than 2³¹ weights
    inside = index < size

    gradient = tl.load(gradients + place, inside).to(tl.float32)
    if scales is not None:
        gradient *= 1 / tl.load(scales + member)
    if active is not None:
        inside = index < tl.where(tl.load(active + member) != 0, size, 0)
    rate, step = tl.load(rates + member), tl.load(steps + member)
    descend(weights, means, squares, copies, place, inside, gradient, rate, step, weight_decay)


@triton.jit  # type: ignore[untyped-decorator]
def descend(
    weights: tl.tensor,
    means: tl.tensor,
    squares: tl.tensor,
    copies: tl.tensor,
    place: tl.tensor,
    inside: tl.tensor,
    gradient: tl.tensor,
    rate: tl.tensor,
    step: tl.tensor,
    weight_decay: tl.tensor,
) -> None:
    """One member's update of the weights at `place`."""
    weight = tl.load(weights + place, inside)
    mean = tl.load(means + place, inside)
    square = tl.load(squares + place, inside)

    mean += (gradient - mean) * (1 - BETA1)
    square = square * BETA2 + gradient * gradient * (1 - BETA2)
    spread = tl.sqrt(square * (1 / _one_minus_exp(step * LOG_BETA2))) + EPSILON
    stride = rate / _one_minus_exp(step * LOG_BETA1)
    weight = weight * (1 - rate * weight_decay) - stride * mean / spread

    tl.store(weights + place, weight, inside)
    tl.store(means + place, mean, inside)
    tl.store(squares + place, square, inside)
    if copies is not None:
        tl.store(copies + place, weight.to(copies.dtype.element_ty), inside)


@triton.jit  # type: ignore[untyped-decorator]
def _one_minus_exp(x: tl.tensor) -> tl.tensor:
    """For x < 0. Near zero the subtraction would lose three digits, so a series takes over."""
    return tl.where(x > -0.1, -x * (1 + x / 2 * (1 + x / 3 * (1 + x / 4))), 1 - tl.exp(x))
