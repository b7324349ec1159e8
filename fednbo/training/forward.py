"""The two ways to compute a pack's logits: by its program, or by the module for each member."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from fednbo.engine_log import logger
from fednbo.training.inputs import count, join, placed, take
from fednbo.training.outputs import call_with_any_row_count
from fednbo.training.placement import Placement
from fednbo.training.seeding import seed_global_generators
from fednbo.training.spec import Inputs
from fednbo_kernels.execution import Executable
from fednbo_kernels.layout import SplitRows
from fednbo_kernels.packing import PackedModule, index_by_modality
from fednbo_kernels.program import UnpackableError
from fednbo_kernels.randomness import RandomStreams
from fednbo_kernels.rules import Context, LayerUpdate
from fednbo_kernels.tracing import set_mode


class PackRows(NamedTuple):
    """The rows of one pass. Each member reads the shared rows, and then its private rows."""

    shared: Inputs | None = None  # [anchors, ...]
    private: Inputs | None = None  # [members, fit, ...]
    is_real: Tensor | None = None  # [members, fit], False in padding; None without padding


class ForwardPass(Protocol):
    def __call__(
        self,
        changing: Mapping[str, Tensor],
        rows: PackRows,
        random_states: Tensor,
        update_layer: LayerUpdate | None = None,
    ) -> Tensor:
        """Return logits [members, heads × classes, anchors + fit], and update buffers in place.

        Args:
            changing: The tensors that are not frozen, each [members, ...].
            random_states: int32 [members], from which dropout is drawn.
            update_layer: May be given a linear layer's gradient, which autograd then omits.
        """


def log_unpackable(model_name: str, reason: str) -> None:
    message = "%s runs one member at a time, because %s."
    logger.warning(message, model_name, reason, extra={"unpackable_reason": reason})


class PackedForward:
    """Runs the module's program. Its calls do not grow with the number of members.

    Args:
        fallback: Has the frozen tensors, and serves a number of rows that has no program.
    """

    def __init__(self, module: PackedModule, fallback: "LoopedForward", use_triton: bool) -> None:
        self.module, self._fallback, self._use_triton = module, fallback, use_triton
        self._executables: dict[int, Executable | None] = {}

    def __call__(
        self,
        changing: Mapping[str, Tensor],
        rows: PackRows,
        random_states: Tensor,
        update_layer: LayerUpdate | None = None,
    ) -> Tensor:
        shared = {} if rows.shared is None else index_by_modality(rows.shared)
        private = {} if rows.private is None else index_by_modality(rows.private)
        inputs: dict[str | None, SplitRows | Tensor] = dict(private)
        for key, anchors in shared.items():
            inputs[key] = SplitRows(anchors[None], private[key]) if private else anchors[None]
        anchor_count = 0 if rows.shared is None else count(rows.shared)
        row_count = anchor_count + (next(iter(private.values())).shape[1] if private else 0)
        if (executable := self._get_executable(row_count)) is None:
            return self._fallback(changing, rows, random_states)
        mask = None
        if rows.is_real is not None and executable.reads_row_mask:
            mask = functional.pad(rows.is_real, (anchor_count, 0), value=True)
        streams = RandomStreams(random_states, self._use_triton)
        dtype = self._fallback.placement.dtype
        context = Context(len(random_states), dtype, streams, mask, self._use_triton, update_layer)
        return executable.run(context, changing, inputs)

    @property
    def has_fallen_back(self) -> bool:
        return None in self._executables.values()

    def _get_executable(self, row_count: int) -> Executable | None:
        if row_count not in self._executables:
            try:
                program = self.module.get_program(row_count)
                self._executables[row_count] = Executable(program, self._fallback.frozen)
            except UnpackableError as error:
                log_unpackable(type(self._fallback.template).__name__, str(error))
                self._executables[row_count] = None
        return self._executables[row_count]


class LoopedForward:
    """Calls a copy of the module for each member, on exactly that member's rows.

    The copies keep their tensors after a call, so activation checkpointing recomputes with them.
    """

    def __init__(
        self,
        template: nn.Module,
        frozen: Mapping[str, Tensor],
        placement: Placement,
        training: bool,
    ) -> None:
        self.template, self.frozen = template, frozen
        self.placement, self._training = placement, training
        self._copies: list[tuple[nn.Module, list[tuple[dict[str, Tensor], str, str]]]] = []

    def __call__(
        self,
        changing: Mapping[str, Tensor],
        rows: PackRows,
        random_states: Tensor,
        update_layer: LayerUpdate | None = None,
    ) -> Tensor:
        (device, dtype), master = self.placement, self.placement.master
        tensors, logits = {**self.frozen, **changing}, []
        while len(self._copies) < len(random_states):
            self._copies.append(self._copy_template())
        for member, seed in enumerate(map(int, random_states)):
            module, slots = self._copies[member]
            selected = {name: t[member if len(t) > 1 else 0] for name, t in tensors.items()}
            for table, key, name in slots:
                table[key] = selected[name]
            parts, padding = [] if rows.shared is None else [rows.shared], 0
            if rows.private is not None:
                private = take(rows.private, member)
                padding = 0 if rows.is_real is None else int((~rows.is_real[member]).sum())
                parts.append(take(private, slice(count(private) - padding)))
            inputs = placed(join(parts), device, master)
            addresses = {name: tensor.data_ptr() for name, tensor in selected.items()}
            buffers = [selected[name] for name in changing if not selected[name].requires_grad]
            with (
                seed_global_generators(seed, device),
                torch.autocast(device.type, dtype, enabled=dtype != master),
            ):
                output = call_with_any_row_count(module, inputs, buffers)
            for table, key, name in slots:  # a module may assign a tensor, or its `data`
                if name in changing and table[key].data_ptr() != addresses[name]:
                    changing[name].data[member] = table[key].detach()
            logits.append(functional.pad(output.flatten(1).T, (0, padding)))
        return torch.stack(logits)

    def _copy_template(self) -> tuple[nn.Module, list[tuple[dict[str, Tensor], str, str]]]:
        """Return a copy, and for each of its tensors the table, the key and the tensor's name."""
        named = [*self.template.named_parameters(), *self.template.named_buffers()]
        names = {id(tensor): name for name, tensor in named}
        module = deepcopy(self.template, {id(tensor): tensor for _, tensor in named})
        set_mode(module, self._training)
        tables: list[Any] = [
            t for part in module.modules() for t in (part._parameters, part._buffers)
        ]
        slots = [(t, key, names[id(t[key])]) for t in tables for key in t if t[key] is not None]
        return module, slots
