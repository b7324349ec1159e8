"""The packed linear layer, with a gradient written by hand.

Autograd would copy to join the anchors with each member's rows, and would store a weight's
gradient that the optimiser can consume as it is computed.
"""

from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fednbo_kernels.adamw import adamw_step
from fednbo_kernels.layout import SplitRows
from fednbo_kernels.triton_support import triton_takes
from fednbo_kernels.tuning import run_fastest


class Layout(IntEnum):
    """The memory order of a tensor [members, rows, units]."""

    UNITS_LAST = 0  # [members, rows, units]
    ROWS_LAST = 1  # [members, units, rows]: with few units, it is rows that fill a vector
    FOLDED = 2  # [rows, members, units], as a grouped convolution reads channels-last images


class GradientFactors(NamedTuple):
    """A weight's gradient is the product of the output's gradient and the layer's inputs."""

    output_gradient: Tensor  # [members, anchors + fit, outputs]
    shared: Tensor | None  # [anchors, inputs]
    private: Tensor  # [members, fit, inputs]


class LinearOptions(NamedTuple):
    layout: Layout = Layout.UNITS_LAST  # of the output
    relu: bool = False
    # Between two layers, the second applies the ReLU's derivative to the gradient that it returns.
    input_is_rectified: bool = False
    gradient_is_masked: bool = False
    use_triton: bool = False
    # Updates the weight and the bias in the backward pass, which then returns neither gradient.
    update: Callable[[GradientFactors], None] | None = None


def apply_linear(
    x: SplitRows | Tensor, weight: Tensor, bias: Tensor | None, options: LinearOptions
) -> Tensor:
    """Return [members, rows, outputs].

    Args:
        x: [members, rows, inputs]; or [1, rows, inputs] that needs no gradient.
        weight: [members, outputs, inputs].
        bias: [members, outputs].
    """
    shared: Tensor | None = None
    if isinstance(x, SplitRows):
        shared, x = x.shared[0], x.private
    elif len(x) < len(weight):
        shared, x = x[0], x.new_empty(len(weight), 0, x.shape[2])
    output: Tensor = _Linear.apply(shared, x, weight, bias, options)
    return output


def get_layout(x: Tensor) -> Layout:
    if x.stride(1) == 1 and x.shape[2] > 1:
        return Layout.ROWS_LAST
    return Layout.FOLDED if x.stride(0) < x.stride(1) else Layout.UNITS_LAST


def allocate(like: Tensor, shape: Sequence[int], layout: Layout) -> Tensor:
    """Return an empty tensor of `shape`, which is [members, rows, units], in `layout`."""
    member_count, row_count, unit_count = shape
    strides = {
        Layout.UNITS_LAST: (row_count * unit_count, unit_count, 1),
        Layout.ROWS_LAST: (row_count * unit_count, 1, row_count),
        Layout.FOLDED: (unit_count, member_count * unit_count, 1),
    }
    return like.new_empty_strided(shape, strides[layout])


def compute_weight_gradient(factors: GradientFactors) -> Tensor:
    gradient, shared, private = factors.output_gradient.mT, factors.shared, factors.private
    if shared is None:
        return torch.bmm(gradient, private)
    anchor_count, input_count = shared.shape
    total = torch.mm(gradient.flatten(0, 1)[:, :anchor_count], shared)
    total = total.view(gradient.shape[0], -1, input_count)
    return total.baddbmm_(gradient[..., anchor_count:], private) if private.shape[1] else total


def update_by_sgd(
    factors: GradientFactors, weight: Tensor, bias: Tensor | None, rates: Tensor
) -> None:
    """One step of plain SGD that stores no gradient of the weight."""
    change = factors.output_gradient * -rates.view(-1, 1, 1)
    if factors.shared is None:
        weight.view(len(weight), change.shape[2], -1).baddbmm_(change.mT, factors.private)
    else:
        weight += compute_weight_gradient(factors._replace(output_gradient=change)).view_as(weight)
    if bias is not None:
        bias += change.sum(1)


def update_by_adamw(
    factors: GradientFactors,
    states: Sequence[tuple[Tensor, Tensor, Tensor, Tensor]],
    rates: Tensor,
    steps: Tensor,
    weight_decay: float,
) -> None:
    """`adamw_step` on a GPU, if faster without storing the weight's gradient.

    Args:
        states: For the weight and then any bias: the master, both moments, and the half copy.
    """
    from fednbo_kernels import triton_dense

    def run_library(*tensors: Any) -> Tensor:
        gradients = [compute_weight_gradient(factors)]
        gradients += [factors.output_gradient.sum(1) for _ in states[1:]]
        masters, means, squares, copies = zip(*states, strict=True)
        adamw_step(masters, gradients, means, squares, rates, steps, weight_decay, copies)
        return states[0][1]

    def run_fused(tile: triton_dense.Tile, *tensors: Any) -> Tensor:
        triton_dense.update(factors, states, rates, steps, weight_decay, tile)
        return states[0][1]

    routes = {"library": run_library}
    routes |= {f"triton {tile}": partial(run_fused, tile) for tile in triton_dense.UPDATE_TILES}
    gradient, mutated = factors.output_gradient, [tensor for state in states for tensor in state]
    shape = _describe(factors.shared, factors.private, gradient.shape[2], get_layout(gradient))
    run_fastest("linear update", gradient.shape[:2], shape, routes, gradient, mutated=mutated)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        shared: Tensor | None,
        private: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        options: LinearOptions,
    ) -> Tensor:
        arguments = shared, private, weight, bias, options.relu, options.layout
        ctx.options = options
        ctx.is_tuned = options.use_triton and weight.dtype.itemsize == 2 and triton_takes(weight)
        if ctx.is_tuned:
            from fednbo_kernels import triton_dense

            routes = _list_routes(_forward, triton_dense.forward, triton_dense.FORWARD_TILES)
            row_count = private.shape[1] + (0 if shared is None else len(shared))
            shape = _describe(shared, private, weight.shape[1], options.layout)
            output = run_fastest("linear", (len(weight), row_count), shape, routes, *arguments)
        else:
            output = _forward(*arguments)
        needs_mask = options.relu and not options.gradient_is_masked
        ctx.save_for_backward(shared, private, weight, output if needs_mask else None)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        shared, private, weight, rectified = ctx.saved_tensors
        _, needs_input, needs_weight, needs_bias, _ = ctx.needs_input_grad
        options: LinearOptions = ctx.options
        if rectified is not None:
            masked = allocate(gradient, gradient.shape, options.layout)
            gradient = _mask_gradient(gradient, rectified, masked)
        else:
            gradient = arrange(gradient, options.layout)
        input_gradient = None
        if needs_input:
            arguments = gradient, weight, private, options.input_is_rectified
            if ctx.is_tuned:
                from fednbo_kernels import triton_dense

                routes = _list_routes(_backward, triton_dense.backward, triton_dense.BACKWARD_TILES)
                shape = *_describe(None, private, weight.shape[1], options.layout), arguments[3]
                batch_shape = gradient.shape[:2]
                input_gradient = run_fastest("linear input", batch_shape, shape, routes, *arguments)
            else:
                input_gradient = _backward(*arguments)
        factors = GradientFactors(gradient, shared, private)
        if options.update:
            options.update(factors)
            return None, input_gradient, None, None, None
        weight_gradient = compute_weight_gradient(factors) if needs_weight else None
        return None, input_gradient, weight_gradient, gradient.sum(1) if needs_bias else None, None


def arrange(x: Tensor, layout: Layout) -> Tensor:
    """Return x [members, rows, units] densely in `layout`, copied only if it is not."""
    order = {Layout.UNITS_LAST: (0, 1, 2), Layout.ROWS_LAST: (0, 2, 1), Layout.FOLDED: (1, 0, 2)}
    is_dense = x.permute(order[layout]).is_contiguous()
    return x if is_dense else allocate(x, x.shape, layout).copy_(x)


def _list_routes(
    reference: Callable[..., Tensor], kernel: Callable[..., Tensor], tiles: Sequence[object]
) -> dict[str, Callable[..., Tensor]]:
    return {"library": reference} | {f"triton {tile}": partial(kernel, tile=tile) for tile in tiles}


def _describe(
    shared: Tensor | None, private: Tensor, output_count: int, layout: Layout
) -> tuple[object, ...]:
    source = get_layout(private).name if shared is None else "ANCHORS"
    return private.shape[2], output_count, source.lower(), layout.name.lower()


def _multiply(left: Tensor, right: Tensor, output: Tensor) -> Tensor:
    """Write the batched product into `output`, whichever of its axes is innermost."""
    if output.stride(2) == 1:
        torch.bmm(left, right, out=output)
    else:
        torch.bmm(right.mT, left.mT, out=output.mT)
    return output


def _forward(
    shared: Tensor | None,
    private: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    relu: bool,
    layout: Layout,
) -> Tensor:
    anchor_count, fit_count = 0 if shared is None else shared.shape[0], private.shape[1]
    output_count = weight.shape[1]
    output = allocate(weight, (len(weight), anchor_count + fit_count, output_count), layout)
    if shared is not None and layout is Layout.ROWS_LAST:  # one product for the whole pack
        torch.mm(weight.flatten(0, 1), shared.T, out=output.mT.flatten(0, 1)[:, :anchor_count])
    elif shared is not None:
        _multiply(shared.expand(len(weight), -1, -1), weight.mT, output[:, :anchor_count])
    is_wide = fit_count < output_count  # BLAS is faster with the longer side last
    if shared is None and not (is_wide and layout is Layout.ROWS_LAST):
        _multiply(private, weight.mT, output)
    elif fit_count:
        product = torch.bmm(private, weight.mT) if is_wide else torch.bmm(weight, private.mT).mT
        output[:, anchor_count:] = product
    if bias is not None:
        output += bias.unsqueeze(1)
    return output.relu_() if relu else output


def _backward(gradient: Tensor, weight: Tensor, private: Tensor, is_rectified: bool) -> Tensor:
    # Laid out like the input, which keeps the next operation vectorised.
    result = _multiply(gradient, weight, allocate(private, private.shape, get_layout(private)))
    return _mask_gradient(result, private, result) if is_rectified else result


def _mask_gradient(gradient: Tensor, rectified: Tensor, output: Tensor) -> Tensor:
    torch.ops.aten.threshold_backward.grad_input(gradient, rectified, 0, grad_input=output)
    return output
