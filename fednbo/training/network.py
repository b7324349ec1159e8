"""An architecture prepared for training: packed if it can be, and else one member at a time."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from itertools import chain

import torch
from torch import Tensor, nn

from fednbo.errors import InputError
from fednbo.training.copying import copy_with_dense_gradients
from fednbo.training.forward import ForwardPass, LoopedForward, PackedForward, log_unpackable
from fednbo.training.inputs import count, placed, take
from fednbo.training.model_checks import check_model_supported
from fednbo.training.outputs import call_model
from fednbo.training.placement import CPU_PACK_BYTES, Placement, keep_freed_memory, pack_size
from fednbo.training.seeding import seed_global_generators
from fednbo.training.spec import Inputs
from fednbo_kernels.execution import find_half_precision_values
from fednbo_kernels.packing import PROBE_ROWS, PackedModule
from fednbo_kernels.program import UnpackableError
from fednbo_kernels.tracing import apply_autograd_function, set_mode
from fednbo_kernels.tuning import reset_choice_log

CPU = torch.device("cpu")
GPU_ROW_MULTIPLE = 8  # matrix units want their sides in eights


class Network:
    """`model`'s forward pass for stacked weights.

    Args:
        sample: At least one row of input.
        fast: Use the Triton and fused kernels; False uses only their PyTorch references.

    Attributes:
        initial: Every parameter and buffer, on the CPU in the master type.
        learned: The names of the parameters that require a gradient.
        buffers: The names of the buffers that training may change.
        saved: The name in `initial` of each key of the `state_dict`; tied keys share one.
        changed_in_eval: The tensors that a forward pass changes even in eval mode.
        outputs: The number of logits of a row.
        half_precision_names: The tensors that only matrix products read, under mixed precision.
        input_placement: Where and in which type inputs are kept.
        unpackable_reason: Why members train one at a time, or None if they pack.

    Raises:
        InputError: The model is not supported, cannot read `sample`, or returns no logits.
    """

    def __init__(
        self, model: nn.Module, sample: Inputs, placement: Placement, fast: bool = True
    ) -> None:
        self.placement, self.fast, self.model_name = placement, fast, type(model).__name__
        if placement.device == CPU:
            keep_freed_memory()
        check_model_supported(model)
        reset_choice_log()
        self._template = copy_with_dense_gradients(model).to(CPU, placement.master)
        named = list(chain(self._template.named_parameters(), self._template.named_buffers()))
        self.initial = {name: tensor.detach() for name, tensor in named}
        self.learned = [name for name, tensor in named if tensor.requires_grad]
        names = {id(tensor): name for name, tensor in named}
        state = self._template.state_dict(keep_vars=True)
        self.saved = {key: names[id(tensor)] for key, tensor in state.items()}
        if not self.learned:
            raise InputError(
                f"{self.model_name} has no parameter to train. Set requires_grad on some."
            )
        set_mode(self._template, training=True)
        self.has_batch_statistics = any(
            isinstance(part, nn.modules.batchnorm._BatchNorm) and part.training
            for part in self._template.modules()
        )
        self._sample = placed(take(sample, slice(PROBE_ROWS)), placement.device, placement.master)
        self._modes: dict[bool, PackedModule] = {}
        self.unpackable_reason: str | None = None
        self.changed_in_eval: list[str] = []
        self._changed_frozen_parameters: list[str] = []  # such as a moving average of weights
        self.half_precision_names: set[str] = set()
        self.input_placement = Placement(placement.device, placement.master)
        self._pack()

    @property
    def packed(self) -> bool:
        return self.unpackable_reason is None

    @property
    def changing(self) -> list[str]:
        return [*self.learned, *self.buffers]

    @property
    def tolerates_padding(self) -> bool:
        """Whether members with different numbers of rows can share a pack."""
        return self.packed and all(mode.tolerates_padding for mode in self._modes.values())

    @property
    def calls_autograd_function(self) -> bool:
        """Whether each packed step runs the Python code of a user's `autograd.Function`."""
        return any(
            node.function is apply_autograd_function for node in self._modes[True].probe.nodes
        )

    def describe(self) -> str:
        """Identify the model's calls and precision, for logs and for checks made only once."""
        digest = self._modes[True].digest[:8] if self.packed else "unpacked"
        return f"{self.model_name} ({digest}, {str(self.placement.dtype).removeprefix('torch.')})"

    def _pack(self) -> None:
        device, dtype = self.placement
        module = deepcopy(self._template).to(device)
        try:
            with seed_global_generators(0, device):
                for training in True, False:
                    self._modes[training] = PackedModule(module, call_model, self._sample, training)
            if self._modes[False].probe.changed_buffers:
                raise UnpackableError("its forward changes a buffer in eval mode")
        except UnpackableError as error:
            self._probe_unpacked()
            return self.stop_packing(str(error))
        programs = [mode.probe for mode in self._modes.values()]
        self.outputs = self._check_logits(programs[1].logits.shape, PROBE_ROWS)
        if programs[0].logits.shape != programs[1].logits.shape:
            raise InputError(
                f"{self.model_name} returns logits of shape {list(programs[0].logits.shape)} in "
                f"training mode, but {list(programs[1].logits.shape)} in eval mode. Return the "
                "main logits first in both."
            )
        self.buffers = [name for name in self.initial if name in programs[0].changed_buffers]
        if dtype != self.placement.master:
            halves = [find_half_precision_values(program) for program in programs]
            state = programs[0].state
            self.half_precision_names = {name for name in state if state[name] in halves[0]}
            # A model that computes with its inputs, or reads codes from them, gets every digit.
            pairs = zip(programs, halves, strict=True)
            if all(half.issuperset(program.inputs.values()) for program, half in pairs):
                self.input_placement = self.placement

    def stop_packing(self, reason: str) -> None:
        """Train one member at a time from now on, and log `reason`."""
        self.unpackable_reason, self._modes, self.half_precision_names = reason, {}, set()
        self.buffers = [name for name, _ in self._template.named_buffers()]
        self.buffers += self._changed_frozen_parameters
        self.input_placement = Placement(self.placement.device, self.placement.master)
        log_unpackable(self.model_name, reason)

    def check_start_weights(self, starts: Sequence[Mapping[str, Tensor]]) -> None:
        """Stop packing if a member starts from other values of a buffer that Python reads."""
        for name in {
            name for mode in self._modes.values() for name in mode.probe.inspected_buffers
        }:
            initial = self.initial[name]
            if any(
                not torch.equal(start.get(name, initial).to(initial), initial) for start in starts
            ):
                return self.stop_packing(f"its forward reads '{name}', in which members differ")

    def pad_row_count(self, row_count: int) -> int:
        """Return how many fit rows a pack takes if its largest member has `row_count`."""
        if not self.tolerates_padding:
            return row_count
        if self.placement.device.type == "cuda" and not self.has_batch_statistics:
            return row_count + -row_count % GPU_ROW_MULTIPLE
        return max(row_count, 2)  # with one row, `squeeze()` would drop the axis

    def estimate_member_bytes(self, row_count: int) -> int:
        """Return about how much memory one packed member needs at `row_count` rows a step."""
        weight_count = sum(self.initial[name].numel() for name in self.changing)
        activation_count = row_count * self._modes[True].activations_per_row
        # A weight has a gradient and two moments; an activation has a gradient.
        weight_bytes = 4 * weight_count * self.placement.master.itemsize
        return weight_bytes + 2 * activation_count * self.placement.dtype.itemsize

    def pack_size(self, members: int, rows: int, chosen: int | None, captured: bool = False) -> int:
        """How many of `members` to train at once, at `rows` rows a step, unless `chosen`.

        Args:
            captured: A CUDA graph will hold a second set of gradients and activations, and its
                first replay is checked on two copies of the state.
        """
        if not self.packed:
            return 1
        if chosen:
            return chosen
        module, device = self._modes[True], self.placement.device
        member_bytes = self.estimate_member_bytes(rows)
        if captured and device.type == "cuda":
            member_bytes *= 2
        # A large member's calls are long already, so it gains nothing from leaving the cache.
        call_count = len(module.probe.nodes) if member_bytes <= CPU_PACK_BYTES / 2 else 0
        return pack_size(
            members, member_bytes, rows * module.activations_per_row, device, call_count
        )

    def bind(
        self, frozen: Mapping[str, Tensor], training: bool, exact: bool = False
    ) -> ForwardPass:
        """Return the forward pass for these frozen tensors, each [members or 1, ...].

        Args:
            exact: Compute in the master type, without mixed precision.
        """
        placement = (
            Placement(self.placement.device, self.placement.master) if exact else self.placement
        )
        looped = LoopedForward(self._template, frozen, placement, training)
        if not self.packed:
            return looped
        return PackedForward(self._modes[training], looped, self.fast and not exact)

    def _probe_unpacked(self) -> None:
        self.outputs, self.changed_in_eval = self._run_probe(training=False)
        frozen = {name for name, p in self._template.named_parameters() if not p.requires_grad}
        _, changed_names = self._run_probe(training=True)
        self._changed_frozen_parameters = [name for name in changed_names if name in frozen]

    def _run_probe(self, training: bool) -> tuple[int, list[str]]:
        """Return the number of logits of a row, and the tensors that a forward pass changes."""
        module, row_count = deepcopy(self._template).to(self.placement.device), 3
        set_mode(module, training)
        with torch.no_grad():
            for name in self.learned if training else ():
                module.get_parameter(name).mul_(1.01)  # so that an average of it changes
        rows = take(self._sample, torch.arange(row_count) % count(self._sample))
        try:
            with seed_global_generators(0, self.placement.device):
                output_count = self._check_logits(call_model(module, rows).shape, row_count)
        except (RuntimeError, IndexError) as error:
            raise InputError(
                f"{self.model_name} cannot read these inputs ({error}). Check the model's input "
                "shape."
            ) from error
        changed_names = []
        for name, tensor in chain(module.named_parameters(), module.named_buffers()):
            if name not in self.initial:
                raise InputError(
                    f"{self.model_name} creates '{name}' in its forward, so members would not "
                    "have it. Create it in __init__, or call the model once beforehand."
                )
            initial = self.initial[name]
            if tensor.shape != initial.shape or not tensor.cpu().allclose(initial, 0, 0, True):
                changed_names.append(name)
        return output_count, changed_names

    def _check_logits(self, shape: torch.Size, row_count: int) -> int:
        if len(shape) not in (2, 3) or shape[0] != row_count:
            raise InputError(
                f"{self.model_name} must return logits as [rows, classes] or [rows, heads, "
                f"classes], but returns {list(shape)} for {row_count} rows."
            )
        return shape[1:].numel()


def find_unpackable_reason(model: nn.Module, sample: Inputs) -> str | None:
    """Return why `model` trains one member at a time on inputs like `sample`; None if it packs.

    Raises:
        InputError: The model cannot read `sample`, or does not return logits.
    """
    return Network(model, sample, Placement(CPU, torch.float32)).unpackable_reason
