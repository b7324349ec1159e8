"""What the tracer records in place of a call: a canonical form, or several simpler calls.

Each function takes the tracer, and then the arguments of the PyTorch function that it replaces.
It returns NotImplemented to have the call recorded as it is.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional

from fednbo_kernels import attention
from fednbo_kernels.normalization import apply_affine, normalize_batch
from fednbo_kernels.program import UnpackableError
from fednbo_kernels.recurrent import run_recurrent_layer

if TYPE_CHECKING:
    from fednbo_kernels.tracing import Tracer

SELU_LIMIT = -1.7580993408473766  # the value of SELU at minus infinity


def _expand_size(size: int | Sequence[int], axis_count: int) -> tuple[int, ...]:
    sizes = (size,) if isinstance(size, int) else tuple(size)
    return sizes * axis_count if len(sizes) == 1 else sizes


def _linear(tracer: "Tracer", input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if weight.ndim != 2 or input.ndim < 2 or (bias is not None and bias.ndim != 1):
        product = input @ weight.t()
        return product if bias is None else product + bias
    return tracer.record(functional.linear, input, weight, bias)


def _convolve(
    tracer: "Tracer",
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    if input.ndim != weight.ndim:
        return NotImplemented
    axis_count = weight.ndim - 2
    stride, dilation = _expand_size(stride, axis_count), _expand_size(dilation, axis_count)
    if padding == "same":
        totals = [step * (size - 1) for step, size in zip(dilation, weight.shape[2:], strict=True)]
        if any(total % 2 for total in totals):
            input = functional.pad(input, [n for total in totals[::-1] for n in (0, total % 2)])
        padding = [total // 2 for total in totals]
    padding = _expand_size(0 if padding == "valid" else padding, axis_count)
    geometry = stride, padding, dilation, False, (0,) * axis_count, groups
    return tracer.record(torch.convolution, input, weight, bias, *geometry)


def _max_pool2d(
    tracer: "Tracer",
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    window = [_expand_size(n, 2) for n in (kernel_size, stride or kernel_size, padding, dilation)]
    return tracer.record(torch.max_pool2d, input, *window, ceil_mode)


def _batch_norm(
    tracer: "Tracer",
    input: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    if training:
        tracer.mark_mutated(running_mean, running_var)  # PyTorch's kernel leaves their versions
        statistics = running_mean, running_var
        return tracer.record(normalize_batch, input, *statistics, weight, bias, momentum, eps)
    # With frozen parameters, a pack computes the scale and the shift only once.
    scale = (running_var + eps).rsqrt()
    scale = scale if weight is None else scale * weight
    shift = -running_mean * scale
    return tracer.record(apply_affine, input, scale, shift if bias is None else shift + bias)


def _embedding(
    tracer: "Tracer",
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    if max_norm is not None or scale_grad_by_freq:
        raise UnpackableError("an embedding has max_norm or scale_grad_by_freq")
    padding_index = None if padding_idx is None else padding_idx % len(weight)
    return tracer.record(functional.embedding, input, weight, padding_index)


def _embedding_bag(tracer: "Tracer", input: Tensor, weight: Tensor, **options: Any) -> Any:
    if input.ndim != 2 or options["mode"] == "max" or options["per_sample_weights"] is not None:
        return NotImplemented
    names = "padding_idx", "max_norm", "scale_grad_by_freq"
    vectors = _embedding(tracer, input, weight, **{name: options[name] for name in names})
    if options["padding_idx"] is None:
        return vectors.sum(1) if options["mode"] == "sum" else vectors.mean(1)
    is_token = (input != options["padding_idx"] % len(weight)).unsqueeze(2)
    total = (vectors * is_token).sum(1)
    return total if options["mode"] == "sum" else total / is_token.sum(1).clamp(min=1)


def _run_recurrent(cell: str, tracer: "Tracer", input: Tensor, state: Any, *arguments: Any) -> Any:
    if isinstance(arguments[1], Sequence):
        raise UnpackableError("it packs sequences by their lengths, which depend on the data")
    weights, has_biases, layer_count, dropout, training, bidirectional, batch_first = arguments
    x = input.transpose(0, 1) if batch_first else input
    states = state if cell == "lstm" else [state]
    direction_count, final_states = 1 + bidirectional, []
    weight_count = len(weights) // (layer_count * direction_count)
    for layer in range(layer_count):
        outputs = []
        for direction in range(direction_count):
            index = layer * direction_count + direction
            output, *final = tracer.record(
                run_recurrent_layer,
                x.flip(0) if direction else x,
                [tensor[index] for tensor in states],
                list(weights[index * weight_count : (index + 1) * weight_count]),
                has_biases,
                cell,
            )
            outputs.append(output.flip(0) if direction else output)
            final_states.append(final)
        x = torch.cat(outputs, 2) if bidirectional else outputs[0]
        x = _dropout(tracer, x, dropout, training and layer < layer_count - 1)
    stacked = [torch.stack(tensors) for tensors in zip(*final_states, strict=True)]
    return x.transpose(0, 1) if batch_first else x, *stacked


def _lstm_cell(
    tracer: "Tracer", input: Tensor, state: Any, *weights: Tensor | None
) -> tuple[Tensor, ...]:
    present = [weight for weight in weights if weight is not None]
    arguments = input[None], list(state), present, len(present) > 2, "lstm"
    return tuple(tracer.record(run_recurrent_layer, *arguments)[1:])


def _weight_norm(tracer: "Tracer", direction: Tensor, magnitude: Tensor, dim: int = 0) -> Tensor:
    axes = [axis for axis in range(direction.ndim) if axis != dim]  # -1 means all of them
    squares = direction.square()
    return direction * (magnitude * (squares.sum(axes, keepdim=True) if axes else squares).rsqrt())


def _index(tracer: "Tracer", input: Tensor, index: Any) -> Any:
    """A list of positions would be uploaded at every step, which a CUDA graph cannot do."""
    if not isinstance(index, tuple):
        return NotImplemented
    parts = [
        torch.tensor(part, device=input.device) if isinstance(part, list) and part else part
        for part in index
    ]
    return tracer.record(Tensor.__getitem__, input, tuple(parts))


def _dropout(
    tracer: "Tracer", input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    if not (training and p):
        return input
    return tracer.apply_dropout(input, p, inplace)


def _drop_channels(
    axis_count: int, tracer: "Tracer", input: Tensor, p: float, training: bool, inplace: bool
) -> Tensor:
    if not (training and p):
        return input
    # As in PyTorch: dropout2d always assumes a row axis, and the others only when there is one.
    leading_count = 2 if axis_count == 2 or input.ndim == axis_count + 2 else 1
    shape = *input.shape[:leading_count], *[1] * (input.ndim - leading_count)
    mask = tracer.apply_dropout(torch.ones(shape, dtype=input.dtype, device=input.device), p)
    return input.mul_(mask) if inplace else input * mask


def _alpha_dropout(tracer: "Tracer", input: Tensor, p: float, training: bool, inplace: bool) -> Any:
    if not (training and p):
        return input
    scale = ((1 - p) * (1 + p * SELU_LIMIT**2)) ** -0.5
    kept = input.masked_fill(tracer.draw_uniform(input.shape) < p, SELU_LIMIT)
    result = (kept - p * SELU_LIMIT) * scale
    return input.copy_(result) if inplace else result


def _draw(
    transform: Callable[[Tensor], Tensor], tracer: "Tracer", *size: Any, **options: Any
) -> Any:
    """`torch.rand` and its relatives. `size` may be a tensor to imitate."""
    if options.get("generator") or options.get("out") is not None:
        return NotImplemented
    first = size[0] if size else options["size"]
    shape = size if isinstance(first, int) else getattr(first, "shape", first)
    dtype = options.get("dtype") or getattr(first, "dtype", torch.get_default_dtype())
    return transform(tracer.draw_uniform(shape)).to(dtype)


def _bernoulli(tracer: "Tracer", input: Tensor, p: Any = None, generator: Any = None) -> Any:
    if generator:
        return NotImplemented
    return (tracer.draw_uniform(input.shape) < (input if p is None else p)).to(input.dtype)


def _fill_bernoulli(tracer: "Tracer", input: Tensor, p: Any = 0.5, generator: Any = None) -> Any:
    return NotImplemented if generator else input.copy_(_bernoulli(tracer, input, p))


def _fill_uniform(tracer: "Tracer", input: Tensor, *bounds: float, **options: Any) -> Any:
    if options or len(bounds) == 1:
        return NotImplemented
    low, high = bounds or (0, 1)
    return input.copy_(low + (high - low) * tracer.draw_uniform(input.shape))


def _fill_normal(
    tracer: "Tracer", input: Tensor, mean: float = 0, std: float = 1, generator: Any = None
) -> Any:
    if generator:
        return NotImplemented
    return input.copy_(mean + std * torch.special.ndtri(tracer.draw_uniform(input.shape)))


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    functional.linear: _linear,
    **dict.fromkeys((torch.conv1d, torch.conv2d, torch.conv3d), _convolve),
    **dict.fromkeys((functional.max_pool2d, torch.max_pool2d), _max_pool2d),
    functional.batch_norm: _batch_norm,
    functional.embedding: _embedding,
    functional.embedding_bag: _embedding_bag,
    functional.multi_head_attention_forward: attention.decompose_multi_head_attention,
    functional.scaled_dot_product_attention: attention.decompose_attention,
    **{
        getattr(torch, cell): partial(_run_recurrent, cell)
        for cell in ("gru", "lstm", "rnn_tanh", "rnn_relu")
    },
    torch._weight_norm: _weight_norm,
    torch.lstm_cell: _lstm_cell,
    Tensor.__getitem__: _index,
    functional.dropout: _dropout,
    torch.dropout: lambda tracer, input, p, train: _dropout(tracer, input, p, train),
    functional.dropout1d: partial(_drop_channels, 1),
    functional.dropout2d: partial(_drop_channels, 2),
    functional.dropout3d: partial(_drop_channels, 3),
    functional.alpha_dropout: _alpha_dropout,
    **dict.fromkeys((torch.rand, torch.rand_like), partial(_draw, lambda uniform: uniform)),
    **dict.fromkeys((torch.randn, torch.randn_like), partial(_draw, torch.special.ndtri)),
    **dict.fromkeys((torch.bernoulli, Tensor.bernoulli), _bernoulli),
    Tensor.bernoulli_: _fill_bernoulli,
    Tensor.uniform_: _fill_uniform,
    Tensor.normal_: _fill_normal,
}
