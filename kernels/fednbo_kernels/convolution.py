"""Packed convolutions and pooling: each member is a group, and images keep their channels last."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import functional

from fednbo_kernels.layout import expand_members, fold_members, unfold_members
from fednbo_kernels.triton_support import triton_takes
from fednbo_kernels.tuning import run_fastest

SMALL_PATCH = 32  # values under the kernel, up to which a matrix product beats a convolution
NARROW_KERNEL = 3  # the widest depthwise kernel for whose gradient oneDNN has a fast routine
FUSED_POOLS = range(1, 5)  # the kernels unroll a window, and keep an index into it in one byte
FUSED_CHANNELS = 64 * 64  # inputs × outputs, beyond which cuDNN should fill the matrix units

Window = tuple[Any, ...]
"""The arguments of `torch.max_pool2d`: size, stride, padding, dilation and ceil mode."""


class Geometry(NamedTuple):
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int


def apply_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    window: Window | None,
    relu: bool,
    use_triton: bool,
) -> Tensor:
    """A convolution, then max pooling if there is a `window`, then a ReLU if `relu`.

    Args:
        x: [members or 1, rows, channels, ...].
        weight: [members, outputs, channels / groups, *kernel].
        bias: [members, outputs].
    """
    library = partial(_convolve_by_library, geometry=geometry, window=window, relu=relu)
    routes: dict[str, Callable[..., Tensor]] = {"library": library}
    if use_triton and x.ndim == 5 and x.dtype.itemsize == 2 and triton_takes(x):
        routes |= _list_triton_routes(weight.shape, geometry, window, relu)
    if len(routes) == 1:
        return library(x, weight, bias)
    shape = *x.shape[2:], *weight.shape[1:], *geometry, window and window[0], x.requires_grad
    return run_fastest("convolution", (len(weight), x.shape[1]), shape, routes, x, weight, bias)


def _list_triton_routes(
    weight_shape: torch.Size, geometry: Geometry, window: Window | None, relu: bool
) -> dict[str, Callable[..., Tensor]]:
    from fednbo_kernels import triton_convolution, triton_depthwise

    def run_fused(tile: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        images = fold_members(expand_members(x, len(weight)))
        output = triton_convolution.FusedConvolution.apply(
            images, weight, bias, geometry.padding, pool, relu, tile
        )
        return unfold_members(output, len(weight))

    def run_depthwise(tile: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        images = fold_members(expand_members(x, len(weight)))
        output = triton_depthwise.DepthwiseConvolution.apply(
            images, weight, geometry.stride, geometry.padding, tile
        )
        return unfold_members(_apply_epilogue(output, bias, window, relu), len(weight))

    _, output_count, channel_count = weight_shape[:3]
    pool = window[0][0] if window else 1
    is_tiled = not window or window == ((pool, pool), (pool, pool), (0, 0), (1, 1), False)
    if geometry.dilation != (1, 1):
        return {}
    if channel_count == 1 and output_count == geometry.groups:
        return {
            f"triton depthwise {tile}": partial(run_depthwise, tile)
            for tile in triton_depthwise.TILES
        }
    is_plain = geometry.groups == 1 and geometry.stride == (1, 1)
    is_small = output_count * channel_count <= FUSED_CHANNELS and pool in FUSED_POOLS
    tiles = triton_convolution.TILES if is_plain and is_small and is_tiled else {}
    return {f"triton {tile}": partial(run_fused, tile) for tile in tiles}


def _convolve_by_library(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    window: Window | None,
    relu: bool,
) -> Tensor:
    member_count = len(weight)
    is_plain = geometry.groups == 1 and geometry.dilation == (1, 1)
    is_first = x.is_cpu and not x.requires_grad and weight.shape[2:].numel() <= SMALL_PATCH
    if window and is_plain and is_first:
        images = expand_members(x, member_count)
        output = _FirstBlock.apply(images, weight, bias, geometry, window, relu)
        return unfold_members(output, member_count)
    if geometry.groups > 1:
        x = expand_members(x, member_count)
    kernels = weight.flatten(0, 1)
    if kernels.ndim == 4:
        kernels = kernels.to(memory_format=torch.channels_last)
    offsets = None if bias is None or window else bias.flatten()
    stride, padding, dilation, groups = geometry
    # Rows that the members share meet every member's kernels in one ungrouped convolution.
    settings = stride, padding, dilation, False, (0,) * len(stride), groups * len(x)
    is_wide = kernels.ndim == 4 and kernels.shape[3] > NARROW_KERNEL and dilation == (1, 1)
    if x.is_cpu and is_wide and kernels.shape[:2] == (groups * len(x), 1):
        output = _WideDepthwise.apply(fold_members(x), kernels, offsets, settings)
    else:
        output = torch.convolution(fold_members(x), kernels, offsets, *settings)
    output = _apply_epilogue(output, bias if window else None, window, relu)
    return unfold_members(output, member_count)


def _apply_epilogue(x: Tensor, bias: Tensor | None, window: Window | None, relu: bool) -> Tensor:
    if window:
        return cast(Tensor, _Pool.apply(x, bias, window, relu))
    x = x if bias is None else x + bias.reshape(-1, 1, 1)
    return x.relu() if relu else x


class _WideDepthwise(torch.autograd.Function):
    """A depthwise convolution on a CPU, whose kernels' gradient is computed in narrow strips."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, kernels: Tensor, bias: Tensor | None, settings: Any) -> Tensor:
        ctx.settings = settings
        ctx.save_for_backward(x, kernels)
        return torch.convolution(x, kernels, bias, *settings)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, kernels), (stride, padding, *others) = ctx.saved_tensors, ctx.settings
        gradient = gradient.contiguous(memory_format=torch.channels_last)
        differentiate = torch.ops.aten.convolution_backward
        input_gradient = kernel_gradient = None
        if ctx.needs_input_grad[0]:
            input_gradient = differentiate(
                gradient, x, kernels, None, *ctx.settings, (True, False, False)
            )[0]
        if ctx.needs_input_grad[1]:
            strips, span = [], (gradient.shape[3] - 1) * stride[1]
            padded = functional.pad(x, (padding[1], padding[1]))
            for start in range(0, kernels.shape[3], NARROW_KERNEL):
                strip = kernels[..., start : start + NARROW_KERNEL]
                columns = padded[..., start : start + span + strip.shape[3]]
                settings = stride, (padding[0], 0), *others
                strips.append(
                    differentiate(gradient, columns, strip, None, *settings, (False, True, False))[
                        1
                    ]
                )
            kernel_gradient = torch.cat(strips, 3)
        bias_gradient = gradient.sum((0, 2, 3)) if ctx.needs_input_grad[2] else None
        return input_gradient, kernel_gradient, bias_gradient, None


class _Pool(torch.autograd.Function):
    """Pooling first: the bias and the ReLU commute with it, and then have fewer values to do."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, window: Window, relu: bool) -> Tensor:
        ctx.window, ctx.size = window, x.shape[2:]
        ctx.member_count = 0 if bias is None else len(bias)
        output, indices = _pool(x, window)
        if bias is not None:
            output += bias.reshape(-1, 1, 1)
        ctx.save_for_backward(output.relu_() if relu else None, indices)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rectified, indices = ctx.saved_tensors
        gradient, bias_gradient = _mask_gradient(gradient, rectified), None
        if ctx.member_count:
            bias_gradient = gradient.sum((0, 2, 3)).view(ctx.member_count, -1)
        return _unpool(gradient, indices, ctx.size, ctx.window), bias_gradient, None, None


class _FirstBlock(torch.autograd.Function):
    """On grey or colour images: patches times kernels, and then pooling. `x` gets no gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        geometry: Geometry,
        window: Window,
        relu: bool,
    ) -> Tensor:
        member_count, output_count = weight.shape[:2]
        kernels = weight.flatten(2)
        if bias is not None:  # as one more weight, on a row of ones, it costs no pass of its own
            kernels = torch.cat([kernels, bias.unsqueeze(2)], 2)
        patches = _extract_patches(x, weight.shape[3:], geometry, kernels.shape[2])
        ctx.window, ctx.size, ctx.shape = window, patches.shape[3:], weight.shape
        patches = patches.flatten(2)
        maps = x.new_empty(patches.shape[2], member_count, output_count)
        torch.bmm(patches.mT, kernels.mT, out=maps.transpose(0, 1))
        maps = maps.view(-1, *ctx.size, member_count * output_count).movedim(3, 1)
        output, indices = _pool(maps, window)
        ctx.save_for_backward(output.relu_() if relu else None, indices, patches)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rectified, indices, patches = ctx.saved_tensors
        maps = _unpool(_mask_gradient(gradient, rectified), indices, ctx.size, ctx.window)
        total = torch.bmm(patches, maps.movedim(1, 3).view(-1, *ctx.shape[:2]).transpose(0, 1))
        size = ctx.shape[2:].numel()
        bias_gradient = total[:, size] if ctx.needs_input_grad[2] else None
        return None, total[:, :size].mT.reshape(ctx.shape), bias_gradient, None, None, None


def _extract_patches(x: Tensor, kernel: torch.Size, geometry: Geometry, length: int) -> Tensor:
    """[members, length, rows, height, width]: the values under the kernel, and then ones."""
    x = functional.pad(x, [side for side in reversed(geometry.padding) for _ in range(2)])
    for axis, size, stride in zip((3, 4), kernel, geometry.stride, strict=True):
        x = x.unfold(axis, size, stride)
    windows = x.permute(0, 2, 5, 6, 1, 3, 4)
    patches, size = x.new_empty(len(x), length, *windows.shape[4:]), windows.shape[1:4].numel()
    patches[:, :size].view(windows.shape).copy_(windows)
    patches[:, size:].fill_(1)
    return patches


def _pool(x: Tensor, window: Window) -> tuple[Tensor, Tensor]:
    result: tuple[Tensor, Tensor] = torch.ops.aten.max_pool2d_with_indices(x, *window)
    return result


def _unpool(gradient: Tensor, indices: Tensor, size: torch.Size, window: Window) -> Tensor:
    row_count, channel_count = gradient.shape[:2]
    unpooled = gradient.new_empty(row_count, *size, channel_count).movedim(3, 1)
    torch.ops.aten.max_pool2d_with_indices_backward.grad_input(
        gradient, unpooled, *window, indices, grad_input=unpooled
    )
    return unpooled


def _mask_gradient(gradient: Tensor, rectified: Tensor | None) -> Tensor:
    gradient = gradient.contiguous(memory_format=torch.channels_last)
    if rectified is not None:
        gradient = torch.ops.aten.threshold_backward(gradient, rectified, 0)
    return gradient
