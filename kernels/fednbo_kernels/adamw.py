"""AdamW for a whole pack, in place: each member has its own rate, step count and mask."""

from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor

from fednbo_kernels.triton_support import triton_takes

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8


def adamw_step(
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
    """One update, as `torch.optim.AdamW` makes it.

    Each sequence has one contiguous [members, ...] tensor per parameter. The rest are [members].

    weights, means, squares  the masters and both moments: float32, or float64
    gradients                any float type
    rates, steps             of the masters' type; `steps` counts this update, and is only read
    copies                   low-precision weights, rewritten from the new masters; or None
    active                   bool; nothing changes where it is False, whatever the gradient or step
    scales                   loss scales, by which the gradients are divided
    """
    state = weights, gradients, means, squares, rates, steps, weight_decay
    if rates.is_cpu and copies is None and active is None and scales is None:
        return _fused_on_cpu(*state)
    if triton_takes(rates):
        from fednbo_kernels.triton_adamw import triton_adamw

        return triton_adamw(*state, copies, active, scales)
    return reference_adamw(*state, copies, active, scales)


def reference_adamw(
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
    """`adamw_step` in PyTorch, on any device."""
    rate, step = rates[:, None], steps[:, None]
    for index, tensors in enumerate(zip(weights, gradients, means, squares, strict=True)):
        weight, gradient, mean, square = (tensor.view(len(rates), -1) for tensor in tensors)
        gradient = gradient.to(weight.dtype)
        if scales is not None:
            gradient = gradient / scales[:, None]
        new_mean = mean.lerp(gradient, 1 - BETA1)
        new_square = square * BETA2 + gradient.square() * (1 - BETA2)
        spread = (new_square / (1 - BETA2**step)).sqrt() + EPSILON
        new_weight = (
            weight * (1 - rate * weight_decay) - rate / (1 - BETA1**step) * new_mean / spread
        )
        for old, new in (weight, new_weight), (mean, new_mean), (square, new_square):
            old.copy_(new if active is None else new.where(active[:, None], old))
        if copies is not None and (copy := copies[index]) is not None:
            copy.copy_(weights[index])


def _fused_on_cpu(
    weights: Sequence[Tensor],
    gradients: Sequence[Tensor],
    means: Sequence[Tensor],
    squares: Sequence[Tensor],
    rates: Tensor,
    steps: Tensor,
    weight_decay: float,
) -> None:
    """PyTorch's one-pass kernel takes one rate, so it runs once per stretch of equal members."""
    start = 0
    for _, alike in groupby(zip(rates.tolist(), steps.tolist(), strict=True)):
        stop = start + len(list(alike))
        whole = stop - start == len(rates)
        weight, gradient, mean, square = (
            [tensor if whole else tensor[start:stop] for tensor in tensors]
            for tensors in (weights, gradients, means, squares)
        )
        torch._fused_adamw_(
            weight,
            gradient,
            mean,
            square,
            [],
            [steps[start].float()] * len(weight),
            lr=rates[start],  # a tensor, so that a replayed step follows a schedule
            beta1=BETA1,
            beta2=BETA2,
            weight_decay=weight_decay,
            eps=EPSILON,
            amsgrad=False,
            maximize=False,
        )
        start = stop
