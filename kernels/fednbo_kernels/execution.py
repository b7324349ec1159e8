"""Executing a program for a pack: each call by its packed form, or else under `torch.vmap`."""

from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fednbo_kernels.layout import SplitRows, expand_members, join_rows
from fednbo_kernels.normalization import normalize_batch
from fednbo_kernels.program import Node, Program, Value, iterate_leaves, map_leaves
from fednbo_kernels.recurrent import run_recurrent_layer
from fednbo_kernels.rules import RESHAPES, RULES, TAKE_SPLIT_ROWS, Context
from fednbo_kernels.tracing import apply_autograd_function

PackedInputs = Mapping[str | None, SplitRows | Tensor]
"""Rows [members or 1, rows, ...] by modality; None is the key of a single tensor."""

_MATRIX_FUNCTIONS = {functional.linear, torch.convolution, run_recurrent_layer}


class Executable:
    """A program with its frozen tensors, from which some values are computed only once.

    Args:
        frozen: The parameters and buffers that no step changes, each [members or 1, ...].
    """

    def __init__(self, program: Program, frozen: Mapping[str, Tensor]) -> None:
        self._program = program
        self.reads_row_mask = any(node.function is normalize_batch for node in program.nodes)
        self._static: dict[Value, Any] = {v: t[None] for v, t in program.constants.items()}
        self._static |= {program.state[name]: tensor for name, tensor in frozen.items()}
        self._static_nodes, dynamic_nodes = list[Node](), list[Node]()
        static_values = set(self._static)
        for node in program.nodes:
            is_mutated = any(value.storage.is_mutated for value in node.inputs + node.outputs)
            if is_mutated or node.is_random or not static_values.issuperset(node.inputs):
                dynamic_nodes.append(node)
            else:
                static_values.update(node.outputs)
                self._static_nodes.append(node)
        last_readers = {value: node for node in dynamic_nodes for value in node.inputs}
        self._schedule = [
            (node, {v for v in node.inputs if last_readers[v] is node} - {*program.results})
            for node in dynamic_nodes
        ]

    def run(self, context: Context, changing: Mapping[str, Tensor], inputs: PackedInputs) -> Tensor:
        """Return logits [members, heads × classes, rows], and update the buffers in place.

        Args:
            changing: The other parameters and buffers, each [members, ...].
        """
        program, member_count = self._program, context.member_count
        with _enable_autocast(context, next(iterate_leaves(dict(inputs), Tensor)).device):
            while self._static_nodes:
                _run_node(context, self._static_nodes[0], self._static)
                del self._static_nodes[0]
            values = self._static | {program.state[name]: t for name, t in changing.items()}
            for name in program.assignments:  # the backward pass may need the old value
                values[program.state[name]] = changing[name].clone()
            for key, value in program.inputs.items():
                rows = inputs[key] if member_count > 1 else join_rows(inputs[key])
                values[value] = (
                    _materialize(rows, member_count) if value.storage.is_mutated else rows
                )
            for node, expired in self._schedule:
                _run_node(context, node, values)
                for value in expired:
                    del values[value]
        for name, value in program.assignments.items():
            changing[name].copy_(join_rows(values[value]).detach())
        return expand_members(join_rows(values[program.logits]), member_count).flatten(2).mT


def find_half_precision_values(program: Program) -> set[Value]:
    """Return the values that only matrix products read, and so need only their precision."""
    readers, values = program.find_readers(), set[Value]()
    sources = [*program.inputs.values(), *program.state.values()]
    for value in reversed(sources + [value for node in program.nodes for value in node.outputs]):
        if not value.storage.is_mutated and all(
            node is not None and _reads_in_half_precision(node, values)
            for node in readers.get(value, ())
        ):
            values.add(value)
    return values


def _reads_in_half_precision(node: Node, half_values: Collection[Value]) -> bool:
    moves_values = node.function in (
        *RESHAPES,
        Tensor.__getitem__,
        Tensor.transpose,
        Tensor.permute,
    )
    is_passed_on = moves_values and all(value in half_values for value in node.outputs)
    return (node.function in _MATRIX_FUNCTIONS and not node.is_full_precision) or is_passed_on


def _enable_autocast(context: Context, device: torch.device) -> AbstractContextManager[object]:
    if context.dtype.itemsize > 2:
        return nullcontext()
    return torch.autocast(
        "cpu" if device.type == "meta" else device.type, context.dtype, cache_enabled=False
    )


def _materialize(x: SplitRows | Tensor, member_count: int) -> Tensor:
    """Give each member memory of its own, for a value that is later changed in place."""
    return expand_members(join_rows(x), member_count).clone(memory_format=torch.contiguous_format)


def _run_node(context: Context, node: Node, values: dict[Value, Any]) -> None:
    def load_joined(value: Value) -> Tensor:
        values[value] = joined = join_rows(values[value])
        return joined

    load = values.__getitem__ if node.function in TAKE_SPLIT_ROWS else load_joined
    arguments, keywords = map_leaves(load, (node.arguments, node.keywords), Value)
    with ExitStack() as modes:
        if not node.grad_enabled:
            modes.enter_context(torch.no_grad())
        if node.is_full_precision and context.dtype.itemsize == 2:
            context = replace(context, dtype=torch.float32, update_layer=None)
            for device_type in "cpu", "cuda":
                modes.enter_context(torch.autocast(device_type, torch.float16, enabled=False))
        result: Any = NotImplemented
        if node.function in RULES and node.outputs:
            result = RULES[node.function](context, node, *arguments, **keywords)
        if result is NotImplemented:
            result = _run_mapped(node, {value: load_joined(value) for value in node.inputs})
    results: Any = [result] if isinstance(result, SplitRows) else iterate_leaves(result, Tensor)
    for value, tensor in zip(node.outputs, results, strict=False):
        is_changed_later = value.storage.is_mutated and not value.is_view
        values[value] = _materialize(tensor, context.member_count) if is_changed_later else tensor


def _run_mapped(node: Node, operands: dict[Value, Tensor]) -> list[Tensor]:
    """Make `node`'s own call for each member."""

    def call(*tensors: Tensor) -> list[Tensor]:
        load = dict(zip(operands, tensors, strict=True)).__getitem__
        arguments, keywords = map_leaves(load, (node.arguments, node.keywords), Value)
        result = node.function(*arguments, **keywords)
        return list(iterate_leaves(result if node.outputs else tensors[0], Tensor))

    if node.function is apply_autograd_function:
        tensors = [operands[value] for value in node.arguments if isinstance(value, Value)]
        return list(_MappedAutogradFunction.apply(node, *tensors))
    if getattr(node.function, "__self__", None) is vars(torch._C.TensorBase)["data"]:
        return [tensor.detach() for tensor in operands.values()]
    return _map_members(call, list(operands.values()))


def _map_members(function: Any, tensors: list[Tensor]) -> list[Tensor]:
    """Apply `function`, which returns a list of tensors, along the first axis of `tensors`."""
    axes = tuple(0 if len(tensor) > 1 else None for tensor in tensors)
    operands = [tensor if len(tensor) > 1 else tensor.squeeze(0) for tensor in tensors]
    if 0 in axes:
        return list(torch.vmap(function, axes)(*operands))
    return [tensor.unsqueeze(0) for tensor in function(*operands)]


class _MappedAutogradFunction(torch.autograd.Function):
    """A user's `autograd.Function`, both of whose passes run under vmap.

    Its context cannot leave vmap, so the backward pass repeats the forward pass to fill one.
    """

    @staticmethod
    def forward(ctx: Any, node: Node, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.node = node
        ctx.save_for_backward(*tensors)
        outputs = _map_members(lambda *inputs: _call_forward(node, inputs)[1], list(tensors))
        return tuple(output.clone() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        node, tensors = ctx.node, ctx.saved_tensors

        def differentiate(*operands: Tensor) -> list[Tensor]:
            inputs = operands[: len(tensors)]
            member_context, _ = _call_forward(node, inputs)
            result = node.arguments[0].backward(member_context, *operands[len(tensors) :])
            pairs = zip(
                node.arguments[1:], result if isinstance(result, tuple) else [result], strict=False
            )
            results = [gradient for argument, gradient in pairs if isinstance(argument, Value)]
            return [
                torch.zeros_like(x) if g is None else g
                for x, g in zip(inputs, results, strict=True)
            ]

        results = zip(
            _map_members(differentiate, [*tensors, *gradients]),
            ctx.needs_input_grad[1:],
            strict=True,
        )
        return None, *(gradient if is_needed else None for gradient, is_needed in results)


def _call_forward(node: Node, tensors: tuple[Tensor, ...]) -> tuple[Any, list[Tensor]]:
    function_class, *arguments = node.arguments
    remaining = iter(tensors)
    inputs = [next(remaining) if isinstance(value, Value) else value for value in arguments]
    ctx = SimpleNamespace(needs_input_grad=tuple(isinstance(value, Value) for value in arguments))
    ctx.save_for_backward = lambda *saved: setattr(ctx, "saved_tensors", saved)
    if function_class.setup_context is torch.autograd.Function.setup_context:
        output = function_class.forward(ctx, *inputs)
    else:
        output = function_class.forward(*inputs)
        function_class.setup_context(ctx, tuple(inputs), output)
    return ctx, list(iterate_leaves(output, Tensor))
