"""Attention in calls that a pack can execute, with dropout from the members' own streams."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional

from fednbo_kernels.layout import MAX_GRID_SIDE

if TYPE_CHECKING:
    from fednbo_kernels.tracing import Tracer

SHORT_AXIS = 32  # below this length, the library's softmax and attention are inefficient


def compute_softmax(x: Tensor, dim: int = -1) -> Tensor:
    """`torch.softmax`, with a short last axis moved away from the innermost position."""
    if x.is_cpu and x.ndim > 2 and dim in (-1, x.ndim - 1) and x.shape[-1] < SHORT_AXIS:
        return x.flatten(1, -2).mT.softmax(1).mT.view(x.shape)
    return x.softmax(dim)


def compute_attention_weights(
    query: Tensor,
    key: Tensor,
    mask: Tensor | None,
    scale: float,
    softmax: Callable[[Tensor, int], Tensor] = torch.softmax,
) -> Tensor:
    """Return [..., queries, keys]. A query for which the additive `mask` hides every key gets 0."""
    scores = (query * scale) @ key.mT
    if mask is None:
        return softmax(scores, -1)
    sees_nothing = mask.isneginf().all(-1, keepdim=True)
    return softmax(scores + mask.masked_fill(sees_nothing, 0), -1) * ~sees_nothing


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """One member's attention without dropout; `mask` is additive."""
    return functional.scaled_dot_product_attention(query, key, value, mask, scale=scale)


def attend_packed(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float
) -> Tensor:
    """`attend` for [members or 1, ..., positions, features], all with equally many axes."""
    if key.shape[-2] < SHORT_AXIS:
        return compute_attention_weights(query, key, mask, scale, compute_softmax) @ value
    tensors = [query, key, value] + ([] if mask is None else [mask.to(query.dtype)])
    leading = torch.broadcast_shapes(*(tensor.shape[:-2] for tensor in tensors))
    flat = [t.expand(*leading, -1, -1).reshape(-1, leading[-1], *t.shape[-2:]) for t in tensors]
    chunks = zip(
        *(tensor.split(max(1, MAX_GRID_SIDE // leading[-1])) for tensor in flat), strict=True
    )
    outputs = [attend(q, k, v, masks[0] if masks else None, scale) for q, k, v, *masks in chunks]
    output = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
    return output.reshape(*leading, *output.shape[-2:])


def _make_additive(is_hidden: Tensor, dtype: torch.dtype) -> Tensor:
    if is_hidden.is_floating_point():
        return is_hidden
    return torch.where(is_hidden, -math.inf, 0.0).to(dtype)


def decompose_attention(
    tracer: "Tracer",
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Replace `functional.scaled_dot_product_attention`."""
    if enable_gqa:
        key, value = (t.repeat_interleave(query.shape[-3] // t.shape[-3], -3) for t in (key, value))
    mask = attn_mask
    if is_causal:
        size = query.shape[-2], key.shape[-2]
        mask = torch.ones(size, dtype=torch.bool, device=query.device).tril()
    if mask is not None:
        mask = _make_additive(~mask if mask.dtype == torch.bool else mask, query.dtype)
        mask = mask.reshape(*[1] * (query.ndim - mask.ndim), *mask.shape)
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    if not dropout_p:
        return tracer.record(attend, query, key, value, mask, scale)
    return functional.dropout(compute_attention_weights(query, key, mask, scale), dropout_p) @ value


def decompose_multi_head_attention(
    tracer: "Tracer", query: Tensor, key: Tensor, value: Tensor, *settings: Any, **options: Any
) -> Any:
    """Replace `functional.multi_head_attention_forward`, as `nn.MultiheadAttention` calls it."""
    _, head_count, weight, bias, key_bias, _, add_zero, dropout, out_weight, out_bias = settings
    is_static = options["static_k"] is not None or options["static_v"] is not None
    if query.ndim != 3 or key_bias is not None or add_zero or is_static:
        return NotImplemented
    if query is key is value and not options["use_separate_proj_weight"]:
        projected = list(functional.linear(query, weight, bias).chunk(3, -1))
    else:
        weights = [options[f"{letter}_proj_weight"] for letter in "qkv"]
        weights = weights if options["use_separate_proj_weight"] else weight.chunk(3)
        biases = [None] * 3 if bias is None else bias.chunk(3)
        projected = list(map(functional.linear, (query, key, value), weights, biases))
    # From [positions, rows, features] to [rows, heads, positions, features].
    query, key, value = (t.unflatten(2, (head_count, -1)).permute(1, 2, 0, 3) for t in projected)

    mask = options["attn_mask"]
    if mask is not None:
        mask = _make_additive(mask, query.dtype)
        mask = mask.unflatten(0, (-1, head_count)) if mask.ndim == 3 else mask
    if options["key_padding_mask"] is not None:
        padding = _make_additive(options["key_padding_mask"], query.dtype)[:, None, None]
        mask = padding if mask is None else mask + padding
    dropout, probabilities = dropout if options["training"] else 0.0, None
    if options["need_weights"]:
        probabilities = compute_attention_weights(query, key, mask, query.shape[-1] ** -0.5)
        probabilities = functional.dropout(probabilities, dropout)
        output = probabilities @ value
        probabilities = probabilities.mean(1) if options["average_attn_weights"] else probabilities
    else:
        output = decompose_attention(tracer, query, key, value, mask, dropout)
    output = functional.linear(output.transpose(1, 2).flatten(2), out_weight, out_bias)
    return output.transpose(0, 1), probabilities
