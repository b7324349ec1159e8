"""The CPU's counterpart of a CUDA graph: a function's operator calls, repeated on fixed memory.

A replay skips the function's Python code, autograd, every view and every allocation. A small
pack's step spends most of its time on those.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from fednbo_kernels.program import iterate_leaves, map_leaves

aten = torch.ops.aten
_READING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}

Call = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]


class RecordedCalls:
    """Calls `function` once, and can then repeat its effect on the tensors that outlive it.

    Attributes:
        obstacle: Why a replay could differ from a call, or None. With one, do not replay.
    """

    def __init__(self, function: Callable[[], object]) -> None:
        with _Recorder() as recorder:
            function()
        self.obstacle = recorder.obstacle
        self._calls = _share_memory(recorder.calls, recorder.allocated)

    def replay(self) -> None:
        with torch.no_grad():
            for function, arguments, keywords in self._calls:
                function(*arguments, **keywords)


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[Call] = []
        self.allocated: dict[int, object] = {}  # the storages that the calls made, by their `id`
        self.obstacle: str | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping would import it, which takes seconds

    def __torch_dispatch__(
        self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        result = operator(*arguments, **keywords)
        if operator.is_view:
            return result
        inputs = list(iterate_leaves((arguments, keywords), Tensor))
        is_lookup = operator is aten.index.Tensor and all(t.dtype != torch.bool for t in inputs)
        if _READING_TAGS.intersection(operator.tags) and not is_lookup:
            self.obstacle = f"{operator} reads a value"
        outputs = list(iterate_leaves(result, Tensor))
        created = {id(storage): storage for storage in map(Tensor.untyped_storage, outputs)}
        for tensor in inputs:
            created.pop(id(tensor.untyped_storage()), None)
        self.allocated |= created
        if any(tensor.is_complex() for tensor in inputs):
            self.obstacle = "it computes with complex numbers"
        if torch.Tag.inplace_view in operator.tags:
            self.obstacle = f"{operator} changes a tensor's shape"
        elif not created and operator._schema.is_mutable:
            self.calls.append((operator._op, arguments, keywords))
        elif created and operator.overloadpacket.__name__ not in _ALLOCATIONS:
            self.calls.append(_write_into(outputs, operator, arguments, keywords))
        return result


def _write_into(outputs: list[Tensor], operator: Any, arguments: Any, keywords: Any) -> Call:
    """Return a call that leaves the operator's results in `outputs`."""
    if operator in (aten.clone.default, aten._to_copy.default):
        return Tensor.copy_, (outputs[0], arguments[0]), {}
    if operator is aten.new_zeros.default:
        return Tensor.zero_, (outputs[0],), {}
    if operator is aten.relu.default:
        operator, arguments = aten.clamp_min.default, (arguments[0], 0)
    variant, names = _find_out_variant(operator)
    # The `out` form of batch normalisation mishandles transposed inputs.
    if len(names) == len(outputs) and operator is not aten.native_batch_norm.default:
        return variant._op, arguments, keywords | dict(zip(names, outputs, strict=True))
    return _call_and_copy, (operator, arguments, keywords, outputs), {}


def _call_and_copy(operator: Any, arguments: Any, keywords: Any, outputs: list[Tensor]) -> None:
    results = iterate_leaves(operator(*arguments, **keywords), Tensor)
    for output, result in zip(outputs, results, strict=True):
        output.copy_(result)


@cache
def _find_out_variant(operator: Any) -> tuple[Any, list[str]]:
    """Return the overload that takes the same arguments and its outputs, and their names."""

    def describe_inputs(overload: Any) -> list[tuple[str, str]]:
        return [(a.name, str(a.type)) for a in overload._schema.arguments if not a.is_out]

    for name in operator.overloadpacket.overloads():
        variant = getattr(operator.overloadpacket, name)
        outputs = [argument for argument in variant._schema.arguments if argument.is_out]
        is_native = torch.Tag.generated not in variant.tags  # a generated one copies too
        if outputs and is_native and describe_inputs(variant) == describe_inputs(operator):
            return variant, [argument.name for argument in outputs]
    return None, []


def _share_memory(calls: list[Call], allocated: dict[int, object]) -> list[Call]:
    """Move each temporary to the latest storage of its size that no later call reads.

    That storage is the most likely to be in the cache.
    """
    uses = [
        {
            id(storage): storage
            for tensor in iterate_leaves(call, Tensor)
            if id(storage := tensor.untyped_storage()) in allocated
        }
        for call in calls
    ]
    last_uses = {key: index for index, storages in enumerate(uses) for key in storages}
    assigned: dict[int, Any] = {}
    vacant: dict[int, list[Any]] = {}
    for index, storages in enumerate(uses):
        for key, storage in storages.items():
            if key not in assigned:
                assigned[key] = (vacant.get(storage.nbytes()) or [storage]).pop()
        for key, storage in storages.items():
            if last_uses[key] == index:
                vacant.setdefault(storage.nbytes(), []).append(assigned[key])

    def move(tensor: Tensor) -> Tensor:
        storage = assigned.get(id(tensor.untyped_storage()), tensor.untyped_storage())
        if storage is tensor.untyped_storage():
            return tensor
        return tensor.new_empty(0).set_(
            storage, tensor.storage_offset(), tensor.shape, tensor.stride()
        )

    moved: list[Call] = map_leaves(move, calls, Tensor)
    return moved
