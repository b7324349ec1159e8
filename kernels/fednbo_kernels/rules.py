"""Packed forms of the calls for which `torch.vmap` is slow or has no rule.

A rule takes the context, the node, and then the call's arguments, in which every tensor is
[members or 1, ...]. It returns NotImplemented to leave the call to `torch.vmap`.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fednbo_kernels import attention, embedding, normalization, recurrent
from fednbo_kernels.convolution import Geometry, apply_convolution
from fednbo_kernels.dense import GradientFactors, Layout, LinearOptions, apply_linear
from fednbo_kernels.layout import (
    MAX_GRID_SIDE,
    SplitRows,
    expand_members,
    fold_members,
    invert_permutation,
    join_rows,
    sort_axes,
    unfold_members,
)
from fednbo_kernels.program import Node
from fednbo_kernels.randomness import RandomStreams

LayerUpdate = Callable[[Sequence[str], GradientFactors], None]
"""Updates a linear layer's weight and any bias, given by name, during the backward pass."""


@dataclass(frozen=True)
class Context:
    """What the calls of one forward pass share."""

    member_count: int
    dtype: torch.dtype  # of matrix products and convolutions
    streams: RandomStreams
    row_mask: Tensor | None = None  # [members, rows], False in padding; None without padding
    use_triton: bool = False
    update_layer: LayerUpdate | None = None


def _cast(context: Context, x: Any) -> Any:
    if isinstance(x, SplitRows):
        return SplitRows(x.shared.to(context.dtype), x.private.to(context.dtype))
    return x if x is None or x.dtype == context.dtype else x.to(context.dtype)


def _align_members(*tensors: Tensor | None) -> list[Any]:
    """Give all `tensors` as many members as the one with the most."""
    count = max(tensor.shape[0] for tensor in tensors if tensor is not None)
    return [None if tensor is None else expand_members(tensor, count) for tensor in tensors]


def _linear(
    context: Context, node: Node, x: Any, weight: Tensor, bias: Any, layout: Layout | None = None
) -> Tensor:
    x, weight, bias = (_cast(context, tensor) for tensor in (x, weight, bias))
    weight, bias = _align_members(weight, bias)
    if isinstance(x, SplitRows) and (len(weight) == 1 or x.private.ndim > 3):
        x = join_rows(x)
    if layout is None:
        is_narrow = weight.is_cpu and len(node.outputs[0].shape) == 2
        layout = Layout.ROWS_LAST if is_narrow or "is_logits" in node.options else Layout.UNITS_LAST
    is_learned = weight.requires_grad and (bias is None or bias.requires_grad)
    names = node.options.get("exclusive_names") if is_learned else None
    options = LinearOptions(
        layout,
        relu=node.options.get("relu", False),
        input_is_rectified=node.options.get("input_is_rectified", False),
        gradient_is_masked=node.options.get("gradient_is_masked", False),
        use_triton=context.use_triton,
        update=partial(context.update_layer, names) if context.update_layer and names else None,
    )
    if isinstance(x, SplitRows) or (x.ndim == 3 and len(x) <= len(weight)):
        return apply_linear(x, weight, bias, options)
    # Merge the leading axes in their memory order; a shared weight takes the members as rows too.
    first_axis = int(len(x) <= len(weight))
    order = [*range(first_axis), *sort_axes(x, range(first_axis, x.ndim - 1)), x.ndim - 1]
    x = x.permute(order)
    output = apply_linear(
        x.reshape(len(x) if first_axis else 1, -1, x.shape[-1]), weight, bias, options
    )
    leading = (len(output), *x.shape[1:-1]) if first_axis else x.shape[:-1]
    return output.reshape(*leading, -1).permute(invert_permutation(order))


def _convolution(
    context: Context, node: Node, x: Tensor, weight: Tensor, bias: Any, *settings: Any
) -> Any:
    stride, padding, dilation, is_transposed, _, groups = settings
    if is_transposed:
        return NotImplemented
    if node.options.get("is_pointwise"):
        layout = Layout.FOLDED if len(weight) > 1 else Layout.UNITS_LAST
        return _linear(context, node, x.movedim(2, -1), weight.flatten(2), bias, layout).movedim(
            -1, 2
        )
    x, weight, bias = (_cast(context, tensor) for tensor in (x, weight, bias))
    weight, bias = _align_members(weight, bias)
    geometry = Geometry(stride, padding, dilation, groups)
    epilogue = node.options["window"], node.options["relu"], context.use_triton
    if len(x) <= len(weight):
        return apply_convolution(x, weight, bias, geometry, *epilogue)
    output = apply_convolution(x.flatten(0, 1)[None], weight, bias, geometry, *epilogue)
    return output.squeeze(0).unflatten(0, x.shape[:2])


def _affine(context: Context, node: Node, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    activation = node.options.get("activation")
    return normalization.apply_packed_affine(x, scale, shift, activation, context.use_triton)


def _batch_norm(context: Context, node: Node, x: Tensor, *arguments: Any) -> Tensor:
    *tensors, momentum, eps = arguments
    mask = context.row_mask
    if mask is not None and x.shape[1] != mask.shape[1]:  # the rows were merged with positions
        mask = mask.repeat_interleave(x.shape[1] // mask.shape[1], 1)
    x, mean, variance, weight, bias = _align_members(
        expand_members(x, context.member_count), *tensors
    )
    return normalization.normalize_packed_batch(
        x, mean, variance, weight, bias, momentum, eps, mask
    )


def _group_norm(
    context: Context, node: Node, x: Tensor, groups: int, weight: Any, bias: Any, eps: float
) -> Any:
    if groups * context.member_count > MAX_GRID_SIDE:
        return NotImplemented
    x, *affine = _align_members(x, weight, bias)
    scale, shift = (tensor if tensor is None else tensor.flatten().to(x.dtype) for tensor in affine)
    with torch.autocast(x.device.type, enabled=False) if x.is_cuda else nullcontext():
        output = torch.group_norm(fold_members(x), groups * len(x), scale, shift, eps)
    return unfold_members(output, len(x))


def _pool(
    axis_count: int, context: Context, node: Node, x: Tensor, *args: Any, **keywords: Any
) -> Any:
    if x.ndim != axis_count + 3 or len(node.outputs) > 1:
        return NotImplemented
    if node.outputs[0].shape[2:].numel() == 1 and "adaptive_avg" in node.function.__name__:
        return _mean(context, node, x, tuple(range(2, x.ndim - 1)), True)
    return unfold_members(node.function(fold_members(x), *args, **keywords), len(x))


def _mean(
    context: Context,
    node: Node,
    input: Tensor,
    dim: Any = None,
    keepdim: bool = False,
    **others: Any,
) -> Any:
    """The gradient of a sum is a view, while that of a mean is a copy in another layout."""
    if others or not (isinstance(dim, int) or dim) or input.ndim == 1:
        return NotImplemented
    axes = [axis % (input.ndim - 1) + 1 for axis in ([dim] if isinstance(dim, int) else dim)]
    if input.dtype == torch.float16:  # the sum could overflow
        return input.mean(axes, keepdim)
    total = input.sum(axes, keepdim, dtype=input.dtype)
    return total * (total.numel() / input.numel())


def _embedding(
    context: Context, node: Node, indices: Tensor, weight: Tensor, padding: Any
) -> Tensor:
    if "bag_scale" in node.options:
        return embedding.sum_embeddings(indices, weight, node.options["bag_scale"])
    return embedding.look_up_embeddings(indices, weight, padding)


def _recurrent(
    context: Context,
    node: Node,
    x: Tensor,
    states: list[Tensor],
    weights: list[Tensor],
    *settings: Any,
) -> tuple[Tensor, ...]:
    x, *tensors = _align_members(*(_cast(context, tensor) for tensor in (x, *states, *weights)))
    states, weights = tensors[: len(states)], tensors[len(states) :]
    return recurrent.run_packed_recurrent_layer(x, states, weights, *settings)


def _attention(context: Context, node: Node, *arguments: Any) -> Tensor:
    query, key, value = (_cast(context, tensor) for tensor in arguments[:3])
    return attention.attend_packed(query, key, value, *arguments[3:])


def _softmax(context: Context, node: Node, input: Tensor, dim: Any = None, **others: Any) -> Any:
    if others.get("dtype") or not isinstance(dim, int) or input.ndim == 1:
        return NotImplemented
    return attention.compute_softmax(input, dim % (input.ndim - 1) + 1)


def _reshape(context: Context, node: Node, input: Any, *arguments: Any, **keywords: Any) -> Any:
    """`view` too becomes `reshape`, since the pack's strides are not the ones that were traced."""
    source, output = node.inputs[0], node.outputs[0]
    if source.dtype != output.dtype:
        return NotImplemented
    if isinstance(input, SplitRows) and source.shape[:1] == output.shape[:1]:
        return SplitRows(*(part.reshape(*part.shape[:2], *output.shape[1:]) for part in input))
    input = join_rows(input)
    return input.reshape(input.shape[0], *output.shape)


def _index(context: Context, node: Node, x: Any, index: Any) -> Any:
    index = index if isinstance(index, tuple) else (index,)
    if not all(part is None or part is ... or type(part) in (int, slice) for part in index):
        return NotImplemented
    if isinstance(x, SplitRows) and index[:1] == (slice(None),):
        return SplitRows(*(part[:, *index] for part in x))
    return join_rows(x)[:, *index]


def _concatenate(context: Context, node: Node, tensors: Any, dim: int = 0, **others: Any) -> Any:
    """`torch.cat` would transpose the parts into the default layout."""
    if others or len({tensor.ndim for tensor in tensors}) > 1:
        return NotImplemented
    tensors = _align_members(*tensors)
    order = sort_axes(max(tensors, key=Tensor.numel), range(tensors[0].ndim))
    axis = order.index(dim % (tensors[0].ndim - 1) + 1)
    joined = torch.cat([tensor.permute(order) for tensor in tensors], axis)
    return joined.permute(invert_permutation(order))


def _elementwise(context: Context, node: Node, *arguments: Any, **keywords: Any) -> Any:
    """The member axis broadcasts like any other, so these need only equally many axes."""
    axis_count = len(node.outputs[0].shape) + 1 if node.outputs else 0
    if not axis_count or any(not value.shape for value in node.inputs):
        return NotImplemented  # a tensor without axes has its own rules of type promotion
    if any(isinstance(value, Tensor) for value in keywords.values()):
        return NotImplemented
    aligned = [
        x[:, *[None] * (axis_count - x.ndim)]
        if isinstance(x, Tensor) and x.ndim < axis_count
        else x
        for x in arguments
    ]
    return node.function(*aligned, **keywords)


def _get_functions(names: str, *namespaces: object) -> list[Any]:
    return [
        getattr(space, name)
        for name in names.split()
        for space in namespaces
        if hasattr(space, name)
    ]


_ELEMENTWISE_NAMES = (
    "add sub mul div neg relu sigmoid tanh gelu silu elu selu leaky_relu hardswish hardsigmoid "
    "hardtanh relu6 mish __rsub__"
)
_POOL_NAMES = "max_pool{0}d avg_pool{0}d adaptive_avg_pool{0}d adaptive_max_pool{0}d"
RESHAPES = _get_functions("view reshape flatten unflatten squeeze unsqueeze view_as", torch, Tensor)

RULES: dict[Any, Callable[..., Any]] = {
    functional.linear: _linear,
    torch.convolution: _convolution,
    normalization.apply_affine: _affine,
    normalization.normalize_batch: _batch_norm,
    functional.group_norm: _group_norm,
    functional.embedding: _embedding,
    recurrent.run_recurrent_layer: _recurrent,
    attention.attend: _attention,
    RandomStreams.apply_dropout: lambda context, node, *arguments: context.streams.apply_dropout(
        *arguments
    ),
    RandomStreams.draw_uniform: lambda context, node, *arguments: context.streams.draw_uniform(
        *arguments
    ),
    Tensor.__getitem__: _index,
    **dict.fromkeys(RESHAPES, _reshape),
    **dict.fromkeys(_get_functions("cat concat", torch), _concatenate),
    **dict.fromkeys(_get_functions("mean", torch, Tensor), _mean),
    **dict.fromkeys(_get_functions("softmax", torch, Tensor, functional), _softmax),
    **dict.fromkeys(_get_functions(_ELEMENTWISE_NAMES, torch, Tensor, functional), _elementwise),
    **{
        function: partial(_pool, axis_count)
        for axis_count in (1, 2, 3)
        for function in _get_functions(_POOL_NAMES.format(axis_count), torch, functional)
    },
}
TAKE_SPLIT_ROWS = {functional.linear, Tensor.__getitem__, *RESHAPES}
"""Calls whose first argument may be `SplitRows`."""
