"""One member's forward pass as a list of PyTorch calls, which a pack can execute."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor


class UnpackableError(Exception):
    """The module must train one member at a time. The message is the reason."""


@dataclass(eq=False)
class Storage:
    """What is known of the memory that a tensor shares with its views."""

    is_variable: bool = False  # depends on an input, a parameter or a random draw
    buffer_names: frozenset[str] = frozenset()  # the buffers that it depends on
    is_external: bool = False  # existed before the forward pass, and is not an input
    is_mutated: bool = False
    alias_count: int = 0


@dataclass(eq=False)
class Value:
    """A tensor of the forward pass. `shape` is one member's."""

    shape: torch.Size
    dtype: torch.dtype
    storage: Storage
    is_view: bool = False
    name: str | None = None  # of a parameter or buffer

    def __repr__(self) -> str:
        return f"{self.name or ''}{list(self.shape)}"


@dataclass(eq=False)
class Node:
    """One call. Its arguments hold a `Value` wherever the call had a tensor."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    outputs: list[Value]  # empty for a call that works in place
    grad_enabled: bool
    is_random: bool = False
    is_full_precision: bool = False  # the module has switched autocast off around it
    options: dict[str, Any] = field(default_factory=dict)  # what fusion tells the packed form

    @property
    def inputs(self) -> list[Value]:
        return list(iterate_leaves((self.arguments, self.keywords), Value))


@dataclass
class Program:
    """The forward pass for one number of rows, in training mode or in evaluation mode."""

    nodes: list[Node]
    inputs: dict[str | None, Value]  # by modality; None is the key of a single tensor
    state: dict[str, Value]  # parameters and buffers
    constants: dict[Value, Tensor]  # other tensors that existed before the forward pass
    logits: Value
    assignments: dict[str, Value]  # buffers that the forward pass replaces, and their new values
    inspected_buffers: frozenset[str]  # Python read these, so the program assumes their values

    @property
    def changed_buffers(self) -> set[str]:
        mutated = {name for name, value in self.state.items() if value.storage.is_mutated}
        return mutated | self.assignments.keys()

    @property
    def results(self) -> list[Value]:
        return [self.logits, *self.assignments.values()]

    def find_readers(self) -> dict[Value, list[Node | None]]:
        """Return the nodes that read each value; None stands for the program's caller."""
        readers: dict[Value, list[Node | None]] = {value: [None] for value in self.results}
        for node in self.nodes:
            for value in node.inputs:
                readers.setdefault(value, []).append(node)
        return readers

    def describe(self) -> str:
        """Return text that is equal for two programs that make the same calls."""
        indices: dict[Value, int] = {}
        lines = [
            (
                get_function_name(node.function),
                [indices.setdefault(value, len(indices)) for value in node.inputs + node.outputs],
                (
                    node.arguments,
                    node.keywords,
                    node.outputs,
                    node.grad_enabled,
                    node.is_full_precision,
                ),
            )
            for node in self.nodes
        ]
        return repr((lines, indices.get(self.logits), self.assignments))


def get_function_name(function: Callable[..., Any]) -> str:
    """Return a function's name, or the property's name for a getter such as `Tensor.shape`."""
    name = getattr(function, "__name__", type(function).__name__)
    return function.__self__.__name__ if name == "__get__" else name  # type: ignore[attr-defined]


def iterate_leaves[Leaf](tree: Any, leaf_type: type[Leaf]) -> Iterator[Leaf]:
    """Yield the instances of `leaf_type` in nested tuples, lists and dicts."""
    if isinstance(tree, leaf_type):
        yield tree
    elif isinstance(tree, tuple | list | dict):
        for child in tree.values() if isinstance(tree, dict) else tree:
            yield from iterate_leaves(child, leaf_type)


def map_leaves[Leaf](function: Callable[[Leaf], Any], tree: Any, leaf_type: type[Leaf]) -> Any:
    """Apply `function` to those instances. Several times faster than PyTorch's `tree_map`."""
    if isinstance(tree, leaf_type):
        return function(tree)
    if type(tree) is tuple or type(tree) is list:
        return type(tree)([map_leaves(function, child, leaf_type) for child in tree])
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        return type(tree)(*[map_leaves(function, child, leaf_type) for child in tree])
    if type(tree) is dict:
        return {key: map_leaves(function, child, leaf_type) for key, child in tree.items()}
    return tree
