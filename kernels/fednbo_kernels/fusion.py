"""Simplifying a program: dropping calls that change nothing, and merging calls into one."""

from collections.abc import Callable, Container
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fednbo_kernels.embedding import ENTRIES_PER_TOKEN
from fednbo_kernels.normalization import apply_affine
from fednbo_kernels.program import Node, Program, Value, map_leaves

RELU: set[Callable[..., Any]] = {torch.relu, functional.relu, Tensor.relu}
MEANS = {torch.mean, Tensor.mean}
COPIES = {Tensor.clone, torch.clone, Tensor.contiguous}
ACTIVATION_NAMES: dict[Callable[..., Any], str] = {
    **dict.fromkeys(RELU, "relu"),
    functional.silu: "silu",
    functional.hardswish: "hardswish",
}


def simplify_program(program: Program) -> None:
    """Rewrite `program` in place. Merged calls become the `options` of the first of them."""
    _remove_copies(program)
    _remove_unused_nodes(program)
    readers, absorbed = program.find_readers(), set[Node]()

    def find_reader(node: Node, functions: Container[object]) -> Node | None:
        """The only call that reads `node`'s output, if it is one of `functions`."""
        if len(readers.get(node.outputs[0], ())) != 1:
            return None
        [reader] = readers[node.outputs[0]]
        if not (reader and reader.outputs and reader.function in functions):
            return None
        values = node.outputs[0], reader.outputs[0]
        is_safe = reader.grad_enabled == node.grad_enabled and reader.inputs[0] is values[0]
        return reader if is_safe and not any(v.storage.is_mutated for v in values) else None

    def absorb(node: Node, functions: Container[object]) -> Node | None:
        if reader := find_reader(node, functions):
            node.outputs = reader.outputs
            absorbed.add(reader)
        return reader

    for node in program.nodes:
        if not node.outputs:
            continue
        if node.function is functional.linear:
            node.options["relu"] = bool(absorb(node, RELU))
            if node.options["relu"] and (reader := find_reader(node, {functional.linear})):
                node.options["gradient_is_masked"] = reader.options["input_is_rectified"] = True
        elif node.function is torch.convolution:
            node.options["unpooled"] = node.outputs[0]
            relu = absorb(node, RELU)
            pool = absorb(node, {torch.max_pool2d}) if len(node.outputs[0].shape) == 4 else None
            node.options["window"] = pool and pool.arguments[1:]
            node.options["relu"] = bool(relu or absorb(node, RELU))
            node.options["is_pointwise"] = not pool and _is_pointwise(node)
        elif node.function is functional.embedding:
            reader = find_reader(node, {*MEANS, torch.sum, Tensor.sum})
            if reader and _is_small_bag(node, reader):
                token_count = node.inputs[0].shape[-1]
                node.options["bag_scale"] = 1 / token_count if reader.function in MEANS else 1.0
                absorb(node, {reader.function})
        elif node.function is apply_affine and (reader := absorb(node, ACTIVATION_NAMES)):
            node.options["activation"] = ACTIVATION_NAMES[reader.function]
    program.nodes = [node for node in program.nodes if node not in absorbed]
    for node in program.nodes:
        if node.function is functional.linear or node.options.get("is_pointwise"):
            parameters = node.inputs[1:]
            if all(value.name and len(readers[value]) == 1 for value in parameters):
                node.options["exclusive_names"] = [value.name for value in parameters]
            if node.outputs[0] is program.logits:
                node.options["is_logits"] = True


def _is_small_bag(lookup: Node, reduction: Node) -> bool:
    """Whether `reduction` adds up each row's embeddings, from a table small enough to count."""
    indices, weight, padding_index = lookup.arguments
    axes = [*reduction.arguments[1:], *reduction.keywords.values()]
    is_bag = len(indices.shape) == 2 and axes in ([1], [-2]) and padding_index is None
    return is_bag and weight.shape[0] <= ENTRIES_PER_TOKEN * indices.shape[1]


def _is_pointwise(node: Node) -> bool:
    """Whether a convolution is a linear layer on each position."""
    _, weight, _, stride, padding, _, is_transposed, _, groups = node.arguments
    return {*weight.shape[2:], *stride, groups} == {1} and not (any(padding) or is_transposed)


def _remove_copies(program: Program) -> None:
    """A copy matters only if it or its source changes later. Layouts are the pack's own affair."""
    sources: dict[Value, Value] = {}

    def resolve(tree: Any) -> Any:
        return map_leaves(lambda value: sources.get(value, value), tree, Value)

    for node in program.nodes:
        node.arguments, node.keywords = resolve((node.arguments, node.keywords))
        if node.function is Tensor.to and node.keywords.keys() == {"memory_format"}:
            node.function = Tensor.clone if len(node.arguments) == 1 else Tensor.to
        if node.function in COPIES:
            source, output = node.inputs[0], node.outputs[0]
            node.function, node.arguments, node.keywords = Tensor.clone, (source,), {}
            is_stable = not (source.storage.is_mutated or output.storage.is_mutated)
            if is_stable and node.grad_enabled:
                sources[output] = source
    program.logits, program.assignments = resolve((program.logits, program.assignments))


def _remove_unused_nodes(program: Program) -> None:
    """Drop what the logits do not depend on, such as auxiliary heads and attention maps."""
    needed, kept = set(program.results), []
    for node in reversed(program.nodes):
        may_mutate = any(value.storage.is_mutated for value in node.inputs)
        if may_mutate or node.is_random or needed.intersection(node.outputs):
            needed.update(node.inputs)
            kept.append(node)
    program.nodes = kept[::-1]
