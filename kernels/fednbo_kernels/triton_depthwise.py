"""A depthwise convolution of channels-last images, for the many thousands of channels of a pack."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fednbo_kernels.triton_support import launch_options

TILES = (64, 64, 4), (16, 128, 2)  # pixels, channels and warps


@dataclass(frozen=True)
class Shape:
    """What a layer's kernels are compiled for. The counts of rows and channels are not part."""

    height: int
    width: int
    kernel_height: int
    kernel_width: int
    stride_height: int
    stride_width: int
    pad_height: int
    pad_width: int
    alignment: int  # divides the number of channels
    tile_pixels: int
    tile_channels: int

    @property
    def output_height(self) -> int:
        return (self.height + 2 * self.pad_height - self.kernel_height) // self.stride_height + 1

    @property
    def output_width(self) -> int:
        return (self.width + 2 * self.pad_width - self.kernel_width) // self.stride_width + 1

    @property
    def tile_taps(self) -> int:
        return 1 << (self.kernel_height * self.kernel_width - 1).bit_length()


class DepthwiseConvolution(torch.autograd.Function):
    """images [rows, members × channels, height, width], weight [members, channels, 1, ...]"""

    @staticmethod
    def forward(
        ctx: Any,
        images: Tensor,
        weight: Tensor,
        stride: tuple[int, int],
        padding: tuple[int, int],
        tile: tuple[int, int, int],
    ) -> Tensor:
        sizes = *images.shape[2:], *weight.shape[3:], *stride, *padding
        ctx.shape = shape = Shape(*[*sizes, math.gcd(8, images.shape[1]), *tile[:2]])
        ctx.options, ctx.weight_shape = launch_options(tile[2], 1), weight.shape
        pixels = images.movedim(1, 3).contiguous()
        kernels = weight.reshape(images.shape[1], -1).T.contiguous()
        maps = pixels.new_empty(
            len(pixels), shape.output_height, shape.output_width, pixels.shape[3]
        )
        _convolve(pixels, kernels, maps, False, shape, ctx.options)
        ctx.save_for_backward(pixels, kernels)
        return maps.movedim(3, 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (pixels, kernels), shape = ctx.saved_tensors, ctx.shape
        gradient = gradient.movedim(1, 3).contiguous()
        image_gradient = weight_gradient = None
        if ctx.needs_input_grad[0]:
            image_gradient = torch.empty_like(pixels)
            _convolve(gradient, kernels, image_gradient, True, shape, ctx.options)
            image_gradient = image_gradient.movedim(3, 1)
        if ctx.needs_input_grad[1]:
            weight_gradient, channel_count = kernels.new_empty(ctx.weight_shape), pixels.shape[3]
            with torch.cuda.device_of(pixels):
                weight_gradient_kernel[(triton.cdiv(channel_count, shape.tile_channels),)](
                    *(pixels, gradient, weight_gradient, channel_count // shape.alignment),
                    *(gradient.shape[:3].numel(), shape),
                    **ctx.options,
                )
        return image_gradient, weight_gradient, None, None, None


def _convolve(
    source: Tensor, kernels: Tensor, target: Tensor, is_transposed: bool, shape: Shape, options: Any
) -> None:
    pixel_count, channel_count = target.shape[:3].numel(), target.shape[3]
    tile_count = triton.cdiv(pixel_count, shape.tile_pixels)
    tile_count *= triton.cdiv(channel_count, shape.tile_channels)
    with torch.cuda.device_of(source):
        convolution_kernel[(tile_count,)](
            *(source, kernels, target, channel_count // shape.alignment, pixel_count),
            *(is_transposed, shape),
            **options,
        )


@triton.jit(do_not_specialize=["channel_groups", "pixels"])  # type: ignore[untyped-decorator]
def convolution_kernel(
    source: tl.tensor,  # the images, or if TRANSPOSED the output's gradient
    kernels: tl.tensor,  # [taps, channels]
    target: tl.tensor,  # [pixels, channels]
    channel_groups: tl.tensor,
    pixels: tl.tensor,
    TRANSPOSED: tl.constexpr,
    S: tl.constexpr,
) -> None:
    channels, pixel_tiles = (
        channel_groups * S.alignment,
        (pixels + S.tile_pixels - 1) // S.tile_pixels,
    )
    pixel = tl.program_id(0) % pixel_tiles * S.tile_pixels + tl.arange(0, S.tile_pixels)[:, None]
    channel = tl.program_id(0) // pixel_tiles * S.tile_channels
    channel += tl.arange(0, S.tile_channels)[None, :]
    HEIGHT: tl.constexpr = S.height if TRANSPOSED else S.output_height
    WIDTH: tl.constexpr = S.width if TRANSPOSED else S.output_width
    row, y, x = pixel // (HEIGHT * WIDTH), pixel // WIDTH % HEIGHT, pixel % WIDTH
    is_channel = channel < channels
    total = tl.full((S.tile_pixels, S.tile_channels), 0, tl.float32)
    for down in range(S.kernel_height):
        for right in tl.static_range(tl.constexpr(S.kernel_width)):
            if TRANSPOSED:
                v, u = y + S.pad_height - down, x + S.pad_width - right
                exists = (
                    (v >= 0) & (v % S.stride_height == 0) & (u >= 0) & (u % S.stride_width == 0)
                )
                v, u = v // S.stride_height, u // S.stride_width
                exists &= (v < S.output_height) & (u < S.output_width)
                origin = (row * S.output_height + v) * S.output_width + u
            else:
                origin, exists = _locate_pixel(row, y, x, down, right, S)
            offset = origin.to(tl.int64) * channels + channel
            values = tl.load(source + offset, exists & (pixel < pixels) & is_channel, other=0.0)
            tap = tl.load(
                kernels + (down * S.kernel_width + right) * channels + channel, is_channel
            )
            total += values.to(tl.float32) * tap.to(tl.float32)
    offset = pixel.to(tl.int64) * channels + channel
    tl.store(target + offset, total.to(target.dtype.element_ty), (pixel < pixels) & is_channel)


@triton.jit(do_not_specialize=["channel_groups", "pixels"])  # type: ignore[untyped-decorator]
def weight_gradient_kernel(
    images: tl.tensor,
    gradients: tl.tensor,  # [pixels, channels]
    results: tl.tensor,  # [channels, taps]
    channel_groups: tl.tensor,
    pixels: tl.tensor,
    S: tl.constexpr,
) -> None:
    TAPS: tl.constexpr = S.kernel_height * S.kernel_width
    channels, tap = channel_groups * S.alignment, tl.arange(0, S.tile_taps)[:, None]
    channel = tl.program_id(0) * S.tile_channels + tl.arange(0, S.tile_channels)[None, :]
    inside = (tap < TAPS) & (channel < channels)
    down, right = tap // S.kernel_width, tap % S.kernel_width
    total = tl.full((S.tile_taps, S.tile_channels), 0, tl.float32)
    for line in range(pixels // S.output_width):
        row, y = line // S.output_height, line % S.output_height
        for x in tl.range(0, S.output_width, loop_unroll_factor=4):
            origin, exists = _locate_pixel(row, y, x, down, right, S)
            values = tl.load(
                images + origin.to(tl.int64) * channels + channel, exists & inside, other=0.0
            )
            offset = (0 * tap + line * S.output_width + x).to(tl.int64) * channels + channel
            gradient = tl.load(gradients + offset, inside, other=0.0)
            total += values.to(tl.float32) * gradient.to(tl.float32)
    tl.store(results + channel * TAPS + tap, total.to(results.dtype.element_ty), inside)


@triton.jit  # type: ignore[untyped-decorator]
def _locate_pixel(
    row: tl.tensor, y: tl.tensor, x: tl.tensor, down: tl.tensor, right: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    """The input pixel that an output pixel reads through a tap, and whether it is not padding."""
    v, u = y * S.stride_height + down - S.pad_height, x * S.stride_width + right - S.pad_width
    return (row * S.height + v) * S.width + u, (v >= 0) & (v < S.height) & (u >= 0) & (u < S.width)
