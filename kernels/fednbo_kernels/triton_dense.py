"""A packed linear layer in three kernels, none of which stores the weight's gradient.

Each tile of that gradient goes from the matrix units straight into the AdamW update.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from fednbo_kernels.dense import GradientFactors, Layout, allocate, arrange, get_layout
from fednbo_kernels.triton_adamw import descend
from fednbo_kernels.triton_support import launch_options, side

Tile = tuple[int, int, int, int, int]
"""The most rows, outputs and inputs in a tile, and its warps and pipeline stages."""

FORWARD_TILES = (64, 128, 64, 4, 3), (32, 64, 64, 4, 3), (128, 64, 64, 4, 3)
BACKWARD_TILES = (64, 64, 128, 4, 2), (32, 64, 64, 4, 2)
UPDATE_TILES = (32, 64, 64, 4, 2), (32, 32, 128, 4, 2), (64, 64, 64, 8, 2)

ROWS_LAST, FOLDED = tl.constexpr(Layout.ROWS_LAST.value), tl.constexpr(Layout.FOLDED.value)


@dataclass(frozen=True)
class Shape:
    """What a layer's kernels are compiled for. The counts of members and rows are not part."""

    inputs: int
    outputs: int
    input_layout: int
    output_layout: int
    tile_rows: int
    tile_outputs: int
    tile_inputs: int


def _plan_launch(
    input_count: int, output_count: int, input_layout: Layout, output_layout: Layout, tile: Tile
) -> tuple[Shape, dict[str, int]]:
    sides = tile[0], side(output_count, tile[1]), side(input_count, tile[2])
    shape = Shape(input_count, output_count, input_layout.value, output_layout.value, *sides)
    return shape, launch_options(*tile[3:])


def _arrange_inputs(shared: Tensor | None, private: Tensor) -> tuple[Tensor, Tensor, int, Layout]:
    """Return both parts with their units last, the anchor count, and the private layout."""
    layout = Layout.FOLDED if get_layout(private) is Layout.FOLDED else Layout.UNITS_LAST
    private = arrange(private, layout)
    # An absent part has no rows, so any address serves, and nothing compiles again.
    if shared is None:
        return private, private, 0, layout
    shared = shared.contiguous()
    return shared, private if private.shape[1] else shared, len(shared), layout


def forward(
    shared: Tensor | None,
    private: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    relu: bool,
    layout: Layout,
    tile: Tile,
) -> Tensor:
    """The layer's output [members, anchors + fit, outputs], from half-precision tensors."""
    members, output_count, input_count = weight.shape
    *parts, anchors, input_layout = _arrange_inputs(shared, private)
    rows = anchors + private.shape[1]
    shape, options = _plan_launch(input_count, output_count, input_layout, layout, tile)
    output = allocate(weight, (members, rows, output_count), layout)
    tile_count = triton.cdiv(rows, shape.tile_rows) * triton.cdiv(output_count, shape.tile_outputs)
    with torch.cuda.device_of(weight):
        forward_kernel[(members * tile_count,)](
            *(*parts, members, anchors, rows, weight.contiguous()),
            *(None if bias is None else bias.contiguous(), output, relu, shape),
            **options,
        )
    return output


def backward(
    gradient: Tensor, weight: Tensor, private: Tensor, is_rectified: bool, tile: Tile
) -> Tensor:
    """The gradient of the input `private`, through the ReLU that made it if `is_rectified`."""
    members, rows, input_count = private.shape
    input_layout, output_layout = get_layout(private), get_layout(gradient)
    shape, options = _plan_launch(input_count, weight.shape[1], input_layout, output_layout, tile)
    result = allocate(private, private.shape, input_layout)
    tile_count = triton.cdiv(rows, shape.tile_rows) * triton.cdiv(input_count, shape.tile_inputs)
    with torch.cuda.device_of(weight):
        backward_kernel[(members * tile_count,)](
            *(arrange(gradient, output_layout), weight.contiguous()),
            *(arrange(private, input_layout) if is_rectified else None, result),
            *(members, rows, shape),
            **options,
        )
    return result


def update(
    factors: GradientFactors,
    states: Sequence[tuple[Tensor, ...]],
    rates: Tensor,
    steps: Tensor,
    weight_decay: float,
    tile: Tile,
) -> None:
    """`dense.update_by_adamw` in one kernel."""
    members, rows, output_count = factors.output_gradient.shape
    *parts, anchors, input_layout = _arrange_inputs(factors.shared, factors.private)
    layouts = input_layout, get_layout(factors.output_gradient)
    shape, options = _plan_launch(factors.private.shape[2], output_count, *layouts, tile)
    weights, biases = (*states, None)[:2]
    column_tiles = triton.cdiv(shape.inputs, shape.tile_inputs) + bool(biases)
    with torch.cuda.device_of(rates):
        update_kernel[(members * triton.cdiv(output_count, shape.tile_outputs) * column_tiles,)](
            *(*parts, members, anchors, rows, arrange(factors.output_gradient, layouts[1])),
            *(weights, biases, rates, steps, float(weight_decay), column_tiles, shape),
            **options,
        )


@triton.jit(do_not_specialize=["members", "anchors", "rows"])  # type: ignore[untyped-decorator]
def forward_kernel(
    shared: tl.tensor,
    private: tl.tensor,
    members: tl.tensor,
    anchors: tl.tensor,
    rows: tl.tensor,
    weights: tl.tensor,  # [members, outputs, inputs]
    biases: tl.tensor,  # [members, outputs], or None
    results: tl.tensor,
    RELU: tl.constexpr,
    S: tl.constexpr,
) -> None:
    member, row, output = _locate_tile(rows, S.tile_rows, S.outputs, S.tile_outputs)
    starts = _locate_rows(shared, private, members, anchors, rows, member, row, S)[:, None]
    row, output = row[:, None], output[None, :]
    units, is_row, is_output = member * S.outputs + output, row < rows, output < S.outputs
    total = tl.full((S.tile_rows, S.tile_outputs), 0, tl.float32)
    for first in range(0, S.inputs, S.tile_inputs):
        column = first + tl.arange(0, S.tile_inputs)
        x = tl.load(starts + column[None, :], is_row & (column[None, :] < S.inputs), other=0.0)
        inside = is_output & (column[:, None] < S.inputs)
        weight = tl.load(weights + units * S.inputs + column[:, None], inside, other=0.0)
        total = tl.dot(x, weight, total)
    if biases is not None:
        total += tl.load(biases + units, is_output).to(tl.float32)
    if RELU:
        total = tl.where(total < 0, 0.0, total)  # unlike a maximum, this keeps a NaN
    offset = _compute_offset(members, member, rows, row, output, S.outputs, S.output_layout)
    tl.store(results + offset, total.to(results.dtype.element_ty), is_row & is_output)


@triton.jit(do_not_specialize=["members", "rows"])  # type: ignore[untyped-decorator]
def backward_kernel(
    output_gradients: tl.tensor,
    weights: tl.tensor,
    rectified: tl.tensor,  # the layer's inputs if a ReLU made them, or None
    input_gradients: tl.tensor,
    members: tl.tensor,
    rows: tl.tensor,
    S: tl.constexpr,
) -> None:
    member, row, column = _locate_tile(rows, S.tile_rows, S.inputs, S.tile_inputs)
    row, column = row[:, None], column[None, :]
    total = tl.full((S.tile_rows, S.tile_inputs), 0, tl.float32)
    for first in range(0, S.outputs, S.tile_outputs):
        output = first + tl.arange(0, S.tile_outputs)
        gradient = _load_outputs(output_gradients, members, member, rows, row, output[None, :], S)
        weight_offset = (member * S.outputs + output[:, None]) * S.inputs + column
        is_weight = (output[:, None] < S.outputs) & (column < S.inputs)
        total = tl.dot(gradient, tl.load(weights + weight_offset, is_weight, other=0.0), total)
    offset = _compute_offset(members, member, rows, row, column, S.inputs, S.input_layout)
    inside = (row < rows) & (column < S.inputs)
    if rectified is not None:
        total = tl.where(tl.load(rectified + offset, inside).to(tl.float32) <= 0, 0.0, total)
    tl.store(input_gradients + offset, total.to(input_gradients.dtype.element_ty), inside)


@triton.jit(  # type: ignore[untyped-decorator]
    do_not_specialize=["members", "anchors", "rows"],
    do_not_specialize_on_alignment=["rates", "steps"],
)
def update_kernel(
    shared: tl.tensor,
    private: tl.tensor,
    members: tl.tensor,
    anchors: tl.tensor,
    rows: tl.tensor,
    output_gradients: tl.tensor,
    weights: tl.tuple,  # masters, means, squares and copies
    biases: tl.tuple,  # the same, or None
    rates: tl.tensor,
    steps: tl.tensor,
    weight_decay: tl.tensor,
    COLUMN_TILES: tl.constexpr,  # tiles of inputs, and one more for the bias
    S: tl.constexpr,
) -> None:
    member, output, column = _locate_tile(
        S.outputs, S.tile_outputs, COLUMN_TILES * S.tile_inputs, S.tile_inputs
    )
    rate, step = tl.load(rates + member), tl.load(steps + member)
    units, is_output, column = member * S.outputs + output, output < S.outputs, column[None, :]
    if tl.program_id(0) % COLUMN_TILES * S.tile_inputs < S.inputs:
        total = tl.full((S.tile_outputs, S.tile_inputs), 0, tl.float32)
        for first in range(0, rows, S.tile_rows):
            row = first + tl.arange(0, S.tile_rows)
            gradient = _load_outputs(
                output_gradients, members, member, rows, row[None, :], output[:, None], S
            )
            starts = _locate_rows(shared, private, members, anchors, rows, member, row, S)[:, None]
            x = tl.load(starts + column, (row[:, None] < rows) & (column < S.inputs), other=0.0)
            total = tl.dot(gradient, x, total)
        offset, inside = (
            units[:, None] * S.inputs + column,
            is_output[:, None] & (column < S.inputs),
        )
        descend(*weights, offset, inside, total, rate, step, weight_decay)
    elif biases is not None:
        sums = tl.full((S.tile_outputs, S.tile_rows), 0, tl.float32)
        for first in range(0, rows, S.tile_rows):
            tile_row = first + tl.arange(0, S.tile_rows)[None, :]
            sums += _load_outputs(
                output_gradients, members, member, rows, tile_row, output[:, None], S
            ).to(tl.float32)
        descend(*biases, units, is_output, tl.sum(sums, 1), rate, step, weight_decay)


@triton.jit  # type: ignore[untyped-decorator]
def _locate_tile(
    height: tl.tensor, TILE_HEIGHT: tl.constexpr, WIDTH: tl.constexpr, TILE_WIDTH: tl.constexpr
) -> tl.tuple:
    """This program's member, and its positions on both axes of that member's matrix."""
    column_tiles = (WIDTH + TILE_WIDTH - 1) // TILE_WIDTH
    row_tiles = (height + TILE_HEIGHT - 1) // TILE_HEIGHT
    band = tl.program_id(0) // column_tiles
    return (
        (band // row_tiles).to(tl.int64),  # a pack can hold more than 2³¹ values
        band % row_tiles * TILE_HEIGHT + tl.arange(0, TILE_HEIGHT),
        tl.program_id(0) % column_tiles * TILE_WIDTH + tl.arange(0, TILE_WIDTH),
    )


@triton.jit  # type: ignore[untyped-decorator]
def _locate_rows(
    shared: tl.tensor,  # [anchors, inputs]
    private: tl.tensor,  # [members, rows - anchors, inputs]
    members: tl.tensor,
    anchors: tl.tensor,
    rows: tl.tensor,
    member: tl.tensor,
    row: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    fit, fit_row = rows - anchors, row - anchors
    offset = _compute_offset(members, member, fit, fit_row, 0, S.inputs, S.input_layout)
    return tl.where(row < anchors, shared + row.to(tl.int64) * S.inputs, private + offset)


@triton.jit  # type: ignore[untyped-decorator]
def _compute_offset(
    members: tl.tensor,
    member: tl.tensor,
    rows: tl.tensor,
    row: tl.tensor,
    unit: tl.tensor,
    UNITS: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    if LAYOUT == ROWS_LAST:
        offset = (member * UNITS + unit) * rows + row
    elif LAYOUT == FOLDED:
        offset = (row.to(tl.int64) * members + member) * UNITS + unit
    else:
        offset = (member * rows + row) * UNITS + unit
    return offset


@triton.jit  # type: ignore[untyped-decorator]
def _load_outputs(
    values: tl.tensor,
    members: tl.tensor,
    member: tl.tensor,
    rows: tl.tensor,
    row: tl.tensor,
    output: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    offset = _compute_offset(members, member, rows, row, output, S.outputs, S.output_layout)
    return tl.load(values + offset, (row < rows) & (output < S.outputs), other=0.0)
