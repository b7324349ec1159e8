"""SGD for a whole pack, in place."""

from collections.abc import Sequence

import torch
from torch import Tensor


def sgd_step(
    weights: Sequence[Tensor],
    gradients: Sequence[Tensor],
    rates: Tensor,
    weight_decay: float,
    copies: Sequence[Tensor | None] | None = None,
    active: Tensor | None = None,
    scales: Tensor | None = None,
) -> None:
    """One update, as `torch.optim.SGD` makes it. The arguments are those of `adamw_step`."""
    rate = (rates if active is None else rates * active)[:, None]
    stride = rate if scales is None else rate / scales[:, None]
    for index, tensors in enumerate(zip(weights, gradients, strict=True)):
        weight, gradient = (tensor.view(len(rates), -1) for tensor in tensors)
        if active is not None:
            gradient = gradient.where(active[:, None], 0)
        if weight_decay:
            weight.mul_(1 - rate * weight_decay)
        weight.addcmul_(gradient, stride, value=-1)
        if copies is not None and (copy := copies[index]) is not None:
            copy.copy_(weights[index])


def accumulate_velocities(
    velocities: Sequence[Tensor],
    weights: Sequence[Tensor],
    gradients: Sequence[Tensor],
    momentum: float,
    clip: float,
    weight_decay: float,
    active: Tensor | None = None,
    scales: Tensor | None = None,
) -> None:
    """Clip each member's gradient and add it, with the decay, to what `sgd_step` then descends."""
    flat = [gradient.reshape(len(gradient), -1).to(weights[0].dtype) for gradient in gradients]
    if scales is not None:
        flat = [gradient / scales[:, None] for gradient in flat]
    norms = torch.stack([gradient.norm(dim=1) for gradient in flat]).norm(dim=0)
    shrink = (clip / (norms + 1e-6)).clamp(max=1)[:, None]
    for tensor, weight, gradient in zip(velocities, weights, flat, strict=True):
        velocity = tensor.view_as(gradient)
        new = velocity * momentum + gradient * shrink + weight_decay * weight.view_as(gradient)
        velocity.copy_(new if active is None else new.where(active[:, None], velocity))
