"""A pack's convolution, max pooling, bias and ReLU in one kernel, and two for its gradients.

cuDNN runs a grouped convolution of few channels one group at a time. Here each member's is a matrix
product of its patches, which are gathered on the fly, and the unpooled maps are never stored.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fednbo_kernels.triton_support import launch_options, side

# For the forward pass, the images' gradient and the kernels' gradient: the most pixels, patch
# values (or input channels) and outputs in a tile, and its warps and pipeline stages.
TILES = {
    "medium": ((128, 32, 64, 4, 2), (128, 64, 32, 4, 2), (32, 64, 64, 4, 2)),
    "small": ((64, 16, 64, 2, 1), (64, 32, 32, 2, 1), (64, 16, 32, 2, 1)),
    "deep": ((64, 64, 64, 4, 3), (64, 64, 32, 4, 3), (64, 64, 32, 4, 3)),
}
SHARE = 1024  # pooled pixels that one program adds up for the kernels' gradient


@dataclass(frozen=True)
class Shape:
    """What a layer's kernels are compiled for. The counts of members and rows are not part."""

    outputs: int
    channels: int
    kernel_height: int
    kernel_width: int
    height: int
    width: int
    pad_height: int
    pad_width: int
    pool: int
    tile_pixels: int = 0
    tile_patch: int = 0
    tile_outputs: int = 0

    @property
    def patch(self) -> int:
        """The values under a kernel, ordered by row, column and channel."""
        return self.kernel_height * self.kernel_width * self.channels

    @property
    def is_planar(self) -> bool:
        """With few channels, it is neighbouring pixels that fill a memory access."""
        return self.channels < 8

    @property
    def pooled_height(self) -> int:
        return (self.height + 2 * self.pad_height - self.kernel_height + 1) // self.pool

    @property
    def pooled_width(self) -> int:
        return (self.width + 2 * self.pad_width - self.kernel_width + 1) // self.pool

    def tiled(self, most: tuple[int, ...], patch: int) -> tuple["Shape", dict[str, int]]:
        sides = {"tile_patch": side(patch, most[1]), "tile_outputs": side(self.outputs, most[2])}
        return replace(self, tile_pixels=most[0], **sides), launch_options(*most[3:])


class FusedConvolution(torch.autograd.Function):
    """images [rows, members × channels, height, width], weight [members, outputs, channels, ...]

    The stride is one, and `pool` is the side of windows that do not overlap.
    """

    @staticmethod
    def forward(
        ctx: Any,
        images: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        padding: tuple[int, int],
        pool: int,
        relu: bool,
        tile_name: str,
    ) -> Tensor:
        members, ctx.tiles = len(weight), TILES[tile_name]
        ctx.shape = whole = Shape(*[*weight.shape[1:], *images.shape[2:], *padding, pool])
        layout = torch.contiguous_format if whole.is_planar else torch.channels_last
        images = images.contiguous(memory_format=layout)
        kernels = weight.permute(0, 3, 4, 2, 1).contiguous()
        size = len(images), whole.pooled_height, whole.pooled_width
        maps = images.new_empty(*size, members * whole.outputs)
        winners = torch.empty_like(maps, dtype=torch.int8)
        shape, options = whole.tiled(ctx.tiles[0], whole.patch)
        pixels = maps.shape[:3].numel()
        tiles = triton.cdiv(pixels, shape.tile_pixels)
        with torch.cuda.device_of(images):
            forward_kernel[members * tiles, triton.cdiv(shape.outputs, shape.tile_outputs)](
                *(images, kernels, None if bias is None else bias.contiguous(), maps, winners),
                *(members, pixels, relu, shape),
                **options,
            )
        ctx.save_for_backward(images, kernels, winners)
        return maps.movedim(3, 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        images, kernels, winners = ctx.saved_tensors
        needs_images, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        members, pooled = len(kernels), (gradient.movedim(1, 3).contiguous(), winners)
        of_images = of_weight = of_bias = None
        with torch.cuda.device_of(images):
            if needs_images:
                shape, options = ctx.shape.tiled(ctx.tiles[1], ctx.shape.channels)
                of_images, pixels = torch.empty_like(images), images[:, 0].numel()
                tiles = triton.cdiv(pixels, shape.tile_pixels)
                of_images_kernel[members * tiles, triton.cdiv(shape.channels, shape.tile_patch)](
                    *pooled, kernels, of_images, members, pixels, shape, **options
                )
            if needs_weight or needs_bias:
                shape, options = ctx.shape.tiled(ctx.tiles[2], ctx.shape.patch + 1)
                pixels = winners.shape[:3].numel()
                # One sum per share rather than atomic adds, whose order would differ between runs.
                size = triton.cdiv(pixels, SHARE), members, shape.patch + 1, shape.outputs
                sums = images.new_empty(size, dtype=torch.float32)
                parts = triton.cdiv(shape.patch + 1, shape.tile_patch)
                grid = size[0] * members * parts, triton.cdiv(shape.outputs, shape.tile_outputs)
                of_kernels_kernel[grid](
                    *pooled, images, sums, members, pixels, SHARE, parts, shape, **options
                )
                total = sums.sum(0).to(kernels.dtype)
                of_weight = total[:, :-1].view(kernels.shape).permute(0, 4, 3, 1, 2)
                of_bias = total[:, -1] if needs_bias else None
        return of_images, of_weight, of_bias, None, None, None, None


@triton.jit(do_not_specialize=["members", "pixels"])  # type: ignore[untyped-decorator]
def forward_kernel(
    images: tl.tensor,
    kernels: tl.tensor,  # [members, patch, outputs]
    biases: tl.tensor,  # [members, outputs], or None
    maps: tl.tensor,  # [pooled pixels, members, outputs]
    winners: tl.tensor,  # as maps: the maximum's place in its window, or -1 after a ReLU's zero
    members: tl.tensor,
    pixels: tl.tensor,
    RELU: tl.constexpr,
    S: tl.constexpr,
) -> None:
    member = tl.program_id(0) % members
    pixel = tl.program_id(0) // members * S.tile_pixels + tl.arange(0, S.tile_pixels)[:, None]
    output = tl.program_id(1) * S.tile_outputs + tl.arange(0, S.tile_outputs)[None, :]
    best = tl.full((S.tile_pixels, S.tile_outputs), float("-inf"), tl.float32)
    winner = tl.full((S.tile_pixels, S.tile_outputs), 0, tl.int32)
    for corner in range(S.pool * S.pool):
        total = tl.full((S.tile_pixels, S.tile_outputs), 0, tl.float32)
        for first in range(0, S.patch, S.tile_patch):
            value = first + tl.arange(0, S.tile_patch)
            patches = _patches(images, members, member, pixels, pixel, corner, value[None, :], S)
            at = (member.to(tl.int64) * S.patch + value[:, None]) * S.outputs + output
            known = (value[:, None] < S.patch) & (output < S.outputs)
            total = tl.dot(patches, tl.load(kernels + at, known, other=0.0), total)
        wins = (total > best) | (total != total)  # as in PyTorch: the first of equals, or a NaN
        best, winner = tl.where(wins, total, best), tl.where(wins, corner, winner)
    if biases is not None:
        best += tl.load(biases + member * S.outputs + output, output < S.outputs).to(tl.float32)
    if RELU:
        best, winner = tl.where(best <= 0, 0.0, best), tl.where(best <= 0, -1, winner)
    place = (pixel.to(tl.int64) * members + member) * S.outputs + output
    inside = (pixel < pixels) & (output < S.outputs)
    tl.store(maps + place, best.to(maps.dtype.element_ty), inside)
    tl.store(winners + place, winner.to(tl.int8), inside)


@triton.jit(do_not_specialize=["members", "pixels"])  # type: ignore[untyped-decorator]
def of_images_kernel(
    of_maps: tl.tensor,
    winners: tl.tensor,
    kernels: tl.tensor,
    of_images: tl.tensor,
    members: tl.tensor,
    pixels: tl.tensor,  # of the images
    S: tl.constexpr,
) -> None:
    member = tl.program_id(0) % members
    pixel = tl.program_id(0) // members * S.tile_pixels + tl.arange(0, S.tile_pixels)[:, None]
    channel = tl.program_id(1) * S.tile_patch + tl.arange(0, S.tile_patch)[None, :]
    row, y, x = pixel // (S.height * S.width), pixel // S.width % S.height, pixel % S.width
    total = tl.full((S.tile_pixels, S.tile_patch), 0, tl.float32)
    for first in range(0, S.outputs, S.tile_outputs):
        output = first + tl.arange(0, S.tile_outputs)
        for tap in range(S.kernel_height * S.kernel_width):
            # The unpooled pixel that read this one through `tap`.
            v, u = y + S.pad_height - tap // S.kernel_width, x + S.pad_width - tap % S.kernel_width
            exists = (v >= 0) & (v < S.pooled_height * S.pool) & (pixel < pixels)
            exists &= (u >= 0) & (u < S.pooled_width * S.pool)
            pooled = (row * S.pooled_height + v // S.pool) * S.pooled_width + u // S.pool
            gradient, winner = _pooled(
                of_maps, winners, members, member, pooled, exists, output[None, :], S
            )
            gradient = tl.where(winner == v % S.pool * S.pool + u % S.pool, gradient, 0.0)
            value = member.to(tl.int64) * S.patch + tap * S.channels + channel
            at = value * S.outputs + output[:, None]
            known = (channel < S.channels) & (output[:, None] < S.outputs)
            total = tl.dot(gradient, tl.load(kernels + at, known, other=0.0), total)
    place = _image_place(members, member, row, y, x, channel, S)
    inside = (pixel < pixels) & (channel < S.channels)
    tl.store(of_images + place, total.to(of_images.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["members", "pixels"])  # type: ignore[untyped-decorator]
def of_kernels_kernel(
    of_maps: tl.tensor,
    winners: tl.tensor,
    images: tl.tensor,
    sums: tl.tensor,  # [shares, members, patch + 1, outputs]: the bias is a weight on ones
    members: tl.tensor,
    pixels: tl.tensor,
    SHARE: tl.constexpr,
    PARTS: tl.constexpr,
    S: tl.constexpr,
) -> None:
    table = tl.program_id(0) // PARTS
    member, start = table % members, table // members * SHARE
    value = tl.program_id(0) % PARTS * S.tile_patch + tl.arange(0, S.tile_patch)
    output = tl.program_id(1) * S.tile_outputs + tl.arange(0, S.tile_outputs)[None, :]
    total = tl.full((S.tile_patch, S.tile_outputs), 0, tl.float32)
    for first in range(0, SHARE, S.tile_pixels):
        pixel = start + first + tl.arange(0, S.tile_pixels)[:, None]
        gradient, winner = _pooled(
            of_maps, winners, members, member, pixel, pixel < pixels, output, S
        )
        for corner in tl.static_range(S.pool * S.pool):
            patches = _patches(images, members, member, pixels, pixel, corner, value[None, :], S)
            patches = tl.where(value[None, :] == S.patch, 1.0, patches)
            total = tl.dot(tl.trans(patches), tl.where(winner == corner, gradient, 0.0), total)
    place = (table.to(tl.int64) * (S.patch + 1) + value[:, None]) * S.outputs + output
    tl.store(sums + place, total, (value[:, None] <= S.patch) & (output < S.outputs))


@triton.jit  # type: ignore[untyped-decorator]
def _patches(
    images: tl.tensor,
    members: tl.tensor,
    member: tl.tensor,
    pixels: tl.tensor,
    pixel: tl.tensor,
    corner: tl.tensor,
    value: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """[pooled pixels, values]: what lies under the kernel at one `corner` of each window."""
    row, tap = pixel // (S.pooled_height * S.pooled_width), value // S.channels
    y = pixel // S.pooled_width % S.pooled_height * S.pool + corner // S.pool - S.pad_height
    x = pixel % S.pooled_width * S.pool + corner % S.pool - S.pad_width
    down, right = tap // S.kernel_width, tap % S.kernel_width
    inside = (y + down >= 0) & (y + down < S.height) & (x + right >= 0) & (x + right < S.width)
    # Apart, so that each term is computed along one axis only.
    origin = images + _image_place(members, member, row, y, x, 0, S)
    offset = _image_place(members, 0, 0 * tap, down, right, value % S.channels, S)
    return tl.load(origin + offset, inside & (pixel < pixels) & (value < S.patch), other=0.0)


@triton.jit  # type: ignore[untyped-decorator]
def _image_place(
    members: tl.tensor,
    member: tl.tensor,
    row: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    channel: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    row = row.to(tl.int64)  # a pack can hold more than 2³¹ values
    if S.is_planar:
        place = (((row * members + member) * S.channels + channel) * S.height + y) * S.width + x
    else:
        place = (((row * S.height + y) * S.width + x) * members + member) * S.channels + channel
    return place


@triton.jit  # type: ignore[untyped-decorator]
def _pooled(
    of_maps: tl.tensor,
    winners: tl.tensor,
    members: tl.tensor,
    member: tl.tensor,
    pixel: tl.tensor,
    exists: tl.tensor,
    output: tl.tensor,
    S: tl.constexpr,
) -> tl.tuple:
    """The gradient at pooled pixels, and the corners that it goes to."""
    place = (pixel.to(tl.int64) * members + member) * S.outputs + output
    inside = exists & (output < S.outputs)
    return tl.load(of_maps + place, inside, other=0.0), tl.load(winners + place, inside, other=0)
