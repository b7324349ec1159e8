"""Equivalent forms of the operators that are slow in a vmapped loss.

The engine's logits `[rows, heads, classes]` have rows last in memory. PyTorch's softmax would
copy them to classes last, where a few classes leave most of a vector idle, and every later
operator would then mix two layouts.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode


class FastLossOperators(TorchFunctionMode):
    """Inside this mode, results keep rows last in memory and `kl_div` needs no loop."""

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        replacement: Callable[..., Any] = _REPLACEMENTS.get(function, function)
        return replacement(*args, **kwargs or {})


def _apply_softmax(
    function: Callable[..., Tensor],
    input: Tensor,
    dim: int | None = None,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    if input.ndim < 2 or dim not in (-1, input.ndim - 1):
        return function(input, dim, *args, **kwargs)
    return function(input.movedim(0, -1), input.ndim - 2, *args, **kwargs).movedim(-1, 0)


def _store_rows_last(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    result = function(*args, **kwargs)
    return result.movedim(0, -1).contiguous().movedim(-1, 0) if result.ndim == 3 else result


def _compute_kl_div(input: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """vmap has no rule for `kl_div`, and would call it once for each member."""
    if args or kwargs.get("reduction") != "none" or kwargs.get("reduce") is not None:
        return functional.kl_div(input, target, *args, **kwargs)
    if kwargs.get("log_target"):
        return target.exp() * (target - input)
    return target.xlogy(target) - target * input


_REPLACEMENTS: dict[Callable[..., Any], Callable[..., Tensor]] = {
    functional.kl_div: _compute_kl_div,
    **{
        function: partial(_store_rows_last, function)
        for function in (functional.one_hot, Tensor.scatter)
    },
    **{
        getattr(owner, name): partial(_apply_softmax, getattr(owner, name))
        for owner in (Tensor, torch, functional)
        for name in ("softmax", "log_softmax")
    },
}
