"""An ordinary `nn.Module` as programs for a pack, shown to compute what the module computes."""

import hashlib
import pickle
import random
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fednbo_kernels.execution import Executable
from fednbo_kernels.fusion import simplify_program
from fednbo_kernels.normalization import normalize_batch
from fednbo_kernels.program import (
    Program,
    UnpackableError,
    get_function_name,
    iterate_leaves,
    map_leaves,
)
from fednbo_kernels.randomness import RandomStreams
from fednbo_kernels.rules import Context
from fednbo_kernels.tracing import set_mode, trace_forward

Inputs = Tensor | dict[str, Tensor]

PROBE_ROWS, UNPADDED_ROWS = 5, 3
WEIGHT_NOISE = 0.02  # makes the members differ, and opens branches that start at zero
TOLERANCE = 2e-3

_MODULE_ATTRIBUTES = vars(nn.Module()).keys()
_verified: dict[str, bool] = {}  # whether padding is harmless, by the digest of a program


class PackedModule:
    """The programs of `module` in training mode or in evaluation mode, by number of rows.

    Args:
        module: On the device that the pack will use. Tracing may change its buffers.
        forward: Calls a module on inputs, and returns its logits.
        sample: At least one row of input, on that device.

    Attributes:
        tolerates_padding: Whether repeating a member's rows leaves its other rows' results as
            they are. If not, only members with equally many rows can share a pack.
        activations_per_row: An estimate of the values that a pass stores for each row.
        digest: Equal for modules that make the same calls.

    Raises:
        UnpackableError: The module's calls depend on data or on Python state, or their packed
            form differs from PyTorch's.
    """

    def __init__(
        self,
        module: nn.Module,
        forward: Callable[[nn.Module, Inputs], Tensor],
        sample: Inputs,
        training: bool,
    ) -> None:
        self._module, self._forward, self._training = module, forward, training
        self._sample = map_leaves(lambda rows: rows[:PROBE_ROWS], sample, Tensor)
        self._changes_attributes = False
        self.probe = self._trace(PROBE_ROWS)
        self._programs = {PROBE_ROWS: self.probe}
        outputs = (n.options.get("unpooled", v) for n in self.probe.nodes for v in n.outputs)
        stored = sum(value.shape.numel() for value in outputs if not value.is_view)
        self.activations_per_row = stored // PROBE_ROWS + 1
        state = {name: tensor.requires_grad for name, tensor in module.named_parameters()}
        description = repr((type(module), training, state, self.probe.describe()))
        self.digest = hashlib.sha256(description.encode()).hexdigest()
        if self._changes_attributes or self.digest not in _verified:
            _verified[self.digest] = self._verify()
        self.tolerates_padding = _verified[self.digest]

    def get_program(self, row_count: int) -> Program:
        """Return the program for `row_count` rows, which is traced at its first use.

        Raises:
            UnpackableError: It makes other calls than the verified program.
        """
        if row_count not in self._programs:
            program = self._trace(row_count)
            if not _make_same_calls(program, self.probe, row_count, self.tolerates_padding):
                raise UnpackableError("the calls of its forward depend on the number of rows")
            self._programs[row_count] = program
        return self._programs[row_count]

    def _trace(self, row_count: int) -> Program:
        set_mode(self._module, self._training)
        inputs, before = _repeat_rows(self._sample, row_count), _describe_attributes(self._module)
        device = next(iter(index_by_modality(inputs).values())).device
        state = torch.zeros(1, dtype=torch.int32, device=device)
        with _convert_errors("cannot be traced"), _restore_attributes(self._module):
            program, _ = trace_forward(self._module, self._forward, inputs, state)
            self._changes_attributes |= _describe_attributes(self._module) != before
        simplify_program(program)
        return program

    def _verify(self) -> bool:
        """Compare a pack of two with PyTorch, and return whether padding is harmless."""
        device = next(iter(index_by_modality(self._sample).values())).device
        if device.type == "meta":
            return True
        with _convert_errors("has no packed form"), warnings.catch_warnings(action="ignore"):
            try:
                return self._verify_on(torch.device("cpu"))
            except (RuntimeError, UnpackableError):  # a module may name its device
                if device.type == "cpu":
                    raise
            with torch.backends.cudnn.flags(enabled=False):  # which would round to TF32
                return self._verify_on(device)

    def _verify_on(self, device: torch.device) -> bool:
        with suppress(RuntimeError, ValueError):  # padding may not fit the model's own reshapes
            if self._could_tolerate_padding() and self._compare(UNPADDED_ROWS, device):
                return True
        if not self._compare(PROBE_ROWS, device):
            raise UnpackableError("its packed form gives other results than PyTorch")
        return False

    def _could_tolerate_padding(self) -> bool:
        """Rule out what one comparison would miss: slow statistics, and branches for few rows."""
        masked = {
            value.name
            for node in self.probe.nodes
            if node.function is normalize_batch
            for value in node.inputs
        }
        if any(not n.endswith("num_batches_tracked") for n in self.probe.changed_buffers - masked):
            return False
        for row_count in 1, 2:
            with suppress(UnpackableError):  # PyTorch has no result for so few rows either
                program = self._trace(row_count)
                has_row_axis = len(program.logits.shape) == len(self.probe.logits.shape)
                if has_row_axis and not _make_same_calls(program, self.probe, row_count, True):
                    return False
        return True

    def _compare(self, second_row_count: int, device: torch.device) -> bool:
        """Whether two members with different weights and rows get PyTorch's results."""
        generator = torch.Generator().manual_seed(0)
        modules = [_copy_with_noise(self._module, generator).to(device) for _ in range(2)]
        named = [dict([*part.named_parameters(), *part.named_buffers()]) for part in modules]
        tensors = {
            name: torch.stack([state[name].detach() for state in named]).requires_grad_(
                first.requires_grad
            )
            for name, first in named[0].items()
        }
        states = torch.tensor([12345, -6789], dtype=torch.int32, device=device)
        sample = map_leaves(lambda rows: rows.to(device), self._sample, Tensor)
        program, _ = trace_forward(
            deepcopy(modules[0]), self._forward, _repeat_rows(sample, PROBE_ROWS), states[:1]
        )
        simplify_program(program)
        changing = {
            n: t for n, t in tensors.items() if t.requires_grad or n in program.changed_buffers
        }
        executable = Executable(program, {n: t for n, t in tensors.items() if n not in changing})
        row_counts = PROBE_ROWS, second_row_count
        mask = (torch.arange(PROBE_ROWS) < torch.tensor(row_counts)[:, None]).to(device)
        dtype = program.logits.dtype

        # State that Python keeps between calls shows only in a second pass.
        attributes = []
        for _ in range(1 + self._changes_attributes):
            rows = [_vary_rows(_repeat_rows(sample, count), generator) for count in row_counts]
            padded = [index_by_modality(_repeat_rows(part, PROBE_ROWS)) for part in rows]
            inputs = {key: torch.stack([part[key] for part in padded]) for key in padded[0]}
            context = Context(2, dtype, RandomStreams(states), None if mask.all() else mask)
            with torch.enable_grad():
                logits = executable.run(context, changing, inputs)
            expected = [
                trace_forward(module, self._forward, part, state, keep_graph=True)[1]
                for module, part, state in zip(modules, rows, states[:, None], strict=True)
            ]
            attributes.append(_describe_attributes(modules[0], with_tensors=False))
        if attributes[0] != attributes[-1]:
            raise UnpackableError("its forward changes a Python attribute at every call")

        cotangent = (
            torch.randn(logits.shape, generator=generator, dtype=dtype).to(device) * mask[:, None]
        )
        if logits.requires_grad:
            logits.backward(cotangent)
        agreements = []
        for member, (module, count) in enumerate(zip(modules, row_counts, strict=True)):
            if expected[member].requires_grad:
                expected[member].backward(
                    cotangent[member, :, :count].T.reshape(expected[member].shape)
                )
            pairs = [(logits[member, :, :count].T, expected[member].reshape(count, -1))]
            pairs += [(tensors[name][member], buffer) for name, buffer in module.named_buffers()]
            agreements += [_are_close([pair]) for pair in pairs]
            gradients = [
                (_get_gradient(tensors[name])[member], _get_gradient(parameter))
                for name, parameter in module.named_parameters()
            ]
            agreements.append(_are_close(gradients))
        return all(agreements)


def index_by_modality(inputs: Inputs) -> dict[Any, Tensor]:
    return {None: inputs} if isinstance(inputs, Tensor) else inputs


def _make_same_calls(program: Program, probe: Program, row_count: int, is_padded: bool) -> bool:
    """Whether `program` differs from `probe` only by its `row_count`.

    Args:
        is_padded: The program serves members with fewer rows too, so each number in its calls
            must be constant or proportional to the rows.
    """
    calls, probe_calls = _list_calls(program), _list_calls(probe)
    if [name for name, _ in calls] != [name for name, _ in probe_calls]:
        return False
    return not is_padded or all(
        number == probe_number or number * PROBE_ROWS == probe_number * row_count
        for (_, numbers), (_, probe_numbers) in zip(calls, probe_calls, strict=True)
        for number, probe_number in zip(numbers, probe_numbers, strict=False)
    )


def _list_calls(program: Program) -> list[tuple[str, list[Any]]]:
    """Views and reshapes are left out, because some vanish at some sizes."""
    return [
        (
            name,
            [
                n
                for kind in (int, float)
                for n in iterate_leaves((node.arguments, node.keywords), kind)
            ],
        )
        for node in program.nodes
        if (name := get_function_name(node.function)) not in ("reshape", "flatten", "clone")
        and not any(value.is_view for value in node.outputs)
    ]


def _repeat_rows(inputs: Inputs, row_count: int) -> Any:
    """Return a copy with `row_count` rows, repeated in order as a pack's padding is."""

    def repeat(rows: Tensor) -> Tensor:
        return rows[torch.arange(row_count, device=rows.device) % len(rows)]

    return map_leaves(repeat, inputs, Tensor)


def _vary_rows(inputs: Inputs, generator: torch.Generator) -> Any:
    """Make the rows differ and be finite, and keep them valid as tokens, codes or masks."""

    def vary(rows: Tensor) -> Tensor:
        if rows.is_floating_point():
            return (
                rows.nan_to_num(0, 0, 0) + torch.rand(rows.shape, generator=generator).to(rows) / 2
            )
        rows.view(len(rows), -1)[1::2, -1] = 0
        return rows

    return map_leaves(lambda rows: vary(rows.contiguous()), inputs, Tensor)


@torch.no_grad()
def _copy_with_noise(module: nn.Module, generator: torch.Generator) -> nn.Module:
    module = deepcopy(module).cpu()
    for parameter in module.parameters():
        if parameter.is_floating_point():
            parameter.nan_to_num_(0, 0, 0)
            scale = WEIGHT_NOISE * (float(parameter.abs().mean()) or 1.0)
            parameter.add_(scale * torch.randn(parameter.shape, generator=generator))
    return module


def _get_gradient(tensor: Tensor) -> Tensor:
    return torch.zeros_like(tensor) if tensor.grad is None else tensor.grad


@torch.no_grad()
def _are_close(pairs: list[tuple[Tensor, Tensor]]) -> bool:
    """Each pair's error is small beside its own norm, or negligible beside the largest norm."""
    finite = [[tensor.double().nan_to_num(0, 1e9, -1e9) for tensor in pair] for pair in pairs]
    floor = max((float(expected.norm()) for _, expected in finite), default=0.0) * 0.02
    return all((a - b).norm() <= TOLERANCE * (b.norm() + floor) for a, b in finite)


def _describe_attributes(module: nn.Module, with_tensors: bool = True) -> list[object]:
    """The Python state that a forward pass could change without a PyTorch call."""

    def describe(value: object, depth: int) -> object:
        if isinstance(value, bool | int | float | str | None):
            return repr(value)
        if isinstance(value, Tensor):
            return id(value) if with_tensors else None
        if isinstance(value, list | tuple | deque | set | dict) and depth:
            items = value.values() if isinstance(value, dict) else value
            return [describe(item, depth - 1) for item in items]
        if isinstance(value, random.Random):
            return value.getstate()
        if isinstance(value, np.random.Generator | np.random.RandomState | np.ndarray):
            return pickle.dumps(value)
        is_plain_object = hasattr(value, "__dict__") and not callable(value)
        return describe(vars(value), depth - 1) if is_plain_object and depth else None

    return [
        (name, describe(value, 2))
        for part in module.modules()
        for name, value in vars(part).items()
        if name not in _MODULE_ATTRIBUTES
    ]


@contextmanager
def _restore_attributes(module: nn.Module) -> Iterator[None]:
    """Undo assignments to attributes and buffers, so that every trace starts alike."""
    tables = [table for part in module.modules() for table in (vars(part), part._buffers)]
    saved = [dict(table) for table in tables]
    try:
        yield
    finally:
        for table, entries in zip(tables, saved, strict=True):
            table.clear()
            table.update(entries)


@contextmanager
def _convert_errors(problem: str) -> Iterator[None]:
    try:
        yield
    except (UnpackableError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # a user's forward may raise anything
        cause = str(error).strip().partition("\n")[0].partition(". ")[0]
        raise UnpackableError(f"its forward {problem} ({cause})") from error
