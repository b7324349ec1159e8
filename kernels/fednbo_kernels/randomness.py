"""Random numbers for a pack, in which a member's draws do not depend on the other members.

An element's 32 bits are the product of one odd key for each of its coordinates. A key is a hash of
the member's state, the draw's index in the forward pass, the axis and the coordinate. So the bits
do not depend on the tensor's size, layout or device, and cost one multiplication for each element.
"""

import struct
from collections.abc import Sequence
from functools import cache, reduce

import numpy as np
import torch
from torch import Tensor

from fednbo_kernels.layout import sort_axes
from fednbo_kernels.triton_support import triton_takes
from fednbo_kernels.tuning import run_fastest

STATE_INCREMENT = 0x61C88647  # added to each member's state after a forward pass
_MULTIPLIERS = 0x7FEB352D, 0x2C1B3C6D, 0x297A2D39


class RandomStreams:
    """The draws of one forward pass.

    Args:
        states: int32 [members], each a hash of the member's seed and step.
        use_triton: Let dropout use its Triton kernel where that is faster.
    """

    def __init__(self, states: Tensor, use_triton: bool = False) -> None:
        self._states, self._use_triton, self._draw_count = states, use_triton, 0

    def draw_uniform(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return [members, *shape], strictly between 0 and 1."""
        bits = reduce(torch.mul, self.draw_keys(shape))
        return ((bits >> 9).to(dtype) + (2**22 + 0.5)) * 2.0**-23

    def apply_dropout(self, x: Tensor, probability: float) -> Tensor:
        """Zero each element of x [members or 1, ...] with `probability`, and rescale the rest."""
        x = x.expand(len(self._states), *x.shape[1:])
        arguments = x, self.draw_keys(x.shape[1:]), probability
        if not (self._use_triton and x.ndim > 2 and x.numel() < 2**31 and triton_takes(x)):
            return apply_keyed_dropout(*arguments)
        from fednbo_kernels.triton_elementwise import apply_fused_dropout

        routes = {"library": apply_keyed_dropout, "triton": apply_fused_dropout}
        batch_shape = len(x), x.shape[1:-1].numel()
        return run_fastest("dropout", batch_shape, x.shape[-1:], routes, *arguments)

    def draw_keys(self, shape: Sequence[int]) -> list[Tensor]:
        """Return each axis's int32 keys, shaped to broadcast to [members, *shape]."""
        self._draw_count += 1
        sizes = tuple(shape) or (1,)
        keys = self._states[:, None] ^ _get_codes(self._draw_count, sizes, self._states.device)
        for multiplier in _MULTIPLIERS[:2]:
            keys *= multiplier
            keys ^= keys >> 15
        keys = keys.mul_(_MULTIPLIERS[2]).bitwise_or_(1)
        return [
            part.view(len(keys), *[-1 if other == axis else 1 for other in range(len(shape))])
            for axis, part in enumerate(keys.split_with_sizes(sizes, 1))
        ]


def compute_threshold(probability: float) -> int:
    """Return the int32 below which uniform bits fall with `probability`."""
    return min(round(probability * 2**32) - 2**31, 2**31 - 1)


def compute_dropout_scale(probability: float) -> float:
    return 1 / (1 - probability) if probability < 1 else 0.0


def apply_keyed_dropout(x: Tensor, keys: Sequence[Tensor], probability: float) -> Tensor:
    """Dropout of x [members, ...] by the `keys` of its axes."""
    # In the layout of `x`, with the innermost axis last, every pass below is vectorised.
    ordered = [keys[axis - 1] for axis in sort_axes(x, range(1, x.ndim))]
    *outer, innermost = ordered or keys
    mask = torch.empty_like(x, dtype=torch.int32)
    if outer:
        torch.mul(reduce(torch.mul, outer), innermost, out=mask)
    else:
        mask.copy_(innermost)
    mask.ge_(compute_threshold(probability))
    scale = compute_dropout_scale(probability)
    if x.dtype == torch.float32:  # multiplying by the scale's bits saves a conversion pass
        return x * mask.mul_(struct.unpack("i", struct.pack("f", scale))[0]).view(torch.float32)
    return x * mask.to(x.dtype) * scale


@cache  # never evicted, because a CUDA graph may hold the address
def _get_codes(draw_index: int, sizes: tuple[int, ...], device: torch.device) -> Tensor:
    """Fixed bits for each coordinate of each axis, whatever the axis's size."""
    parts = [np.random.PCG64([draw_index, axis]).random_raw(n) for axis, n in enumerate(sizes)]
    return torch.from_numpy(np.concatenate(parts).astype(np.int32)).to(device)
