"""A pack's weights, and the one training step that every kind of training takes."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fednbo.hashing import hash_keys
from fednbo.training.feed import AnchorBatch, FitBatch, upload_array
from fednbo.training.forward import ForwardPass, PackedForward, PackRows
from fednbo.training.inputs import batches, moved
from fednbo.training.network import Network
from fednbo.training.objective import compute_loss
from fednbo.training.spec import Answered, Inputs, Member, Recipe, Weights
from fednbo_kernels.adamw import adamw_step, reference_adamw
from fednbo_kernels.dense import GradientFactors, update_by_adamw, update_by_sgd
from fednbo_kernels.layout import expand_members
from fednbo_kernels.randomness import STATE_INCREMENT
from fednbo_kernels.rules import LayerUpdate
from fednbo_kernels.sgd import accumulate_velocities, sgd_step
from fednbo_kernels.triton_support import triton_takes

GPU_EVALUATION_VALUES = 1 << 26  # activations of one pass; fewer, larger passes save launches


class LossScales:
    """fp16 gradients underflow, so each member scales its loss, and skips steps that overflow."""

    FIRST, GROWTH_STEPS = 1024.0, 500

    def __init__(self, like: Tensor) -> None:
        self.values = torch.full_like(like, self.FIRST)
        self.clean_steps = torch.zeros_like(like)

    def adapt(self, finite: Tensor) -> None:
        self.clean_steps.add_(1).mul_(finite)
        grows = self.clean_steps == self.GROWTH_STEPS
        self.clean_steps.mul_(~grows)
        self.values.mul_(torch.where(finite, 1.0 + grows, 0.5))


def make_random_states(seeds: Sequence[int], device: torch.device) -> Tensor:
    """Return int32 [members], from which each member's dropout is drawn."""
    keys = hash_keys(np.array([seed % 2**64 for seed in seeds], np.uint64), "forward")
    return upload_array(keys.astype(np.int32), device)


class Pack:
    """Members of one network.

    Attributes:
        state: The learned weights and changing buffers in the master type, each [members, ...].
        rates: [members]; a schedule changes them in place.
    """

    def __init__(self, network: Network, members: Sequence[Member], recipe: Recipe) -> None:
        self.network, self.recipe = network, recipe
        (device, dtype), master = network.placement, network.placement.master
        settings = np.array([[m.rate for m in members], [m.kd_weight for m in members]], float)
        self.rates, self._kd_weights = (upload_array(row, device).to(master) for row in settings)
        self._random_states = make_random_states([member.seed for member in members], device)
        starts = [member.weights or {} for member in members]
        self.frozen = {name: _stack_starts(network, name, starts) for name in network.initial}
        self.state = {
            name: expand_members(self.frozen.pop(name), len(members)).clone(
                memory_format=torch.contiguous_format
            )
            for name in network.changing
        }
        halves = network.half_precision_names
        self._copies = {name: t.to(dtype) for name, t in self.state.items() if name in halves}
        self._frozen = {n: t.to(dtype) if n in halves else t for n, t in self.frozen.items()}
        self._forward = network.bind(self._frozen, training=True)
        self._steps = torch.zeros_like(self.rates)
        self.scales = LossScales(self.rates) if dtype == torch.float16 else None
        is_adamw = recipe.optimizer == "adamw"
        self.means = self._make_moments() if is_adamw or recipe.momentum else {}
        self._squares = self._make_moments() if is_adamw else {}

    def load_weights(self, weights: Weights) -> None:
        """Set the members' learned weights and buffers, each [members, ...] or one for all."""
        for name in weights.keys() & self.state.keys():
            self.state[name].copy_(weights[name])
            if name in self._copies:
                self._copies[name].copy_(weights[name])

    def restart(self, weights: Weights, random_states: Tensor) -> None:
        """Make every member a new training from `weights`, in the same memory."""
        self.load_weights(weights)
        self._random_states.copy_(random_states)
        for tensor in (self._steps, *self.means.values(), *self._squares.values()):
            tensor.zero_()
        if self.scales:
            self.scales.values.fill_(LossScales.FIRST)
            self.scales.clean_steps.zero_()
        if not self.network.packed:  # a module may keep state in Python
            self._forward = self.network.bind(self._frozen, training=True)

    def get_mutable_tensors(self) -> list[Tensor]:
        """Return everything that a step changes."""
        groups = self.state, self._copies, self.means, self._squares
        tensors = [tensor for group in groups for tensor in group.values()]
        scales = [self.scales.values, self.scales.clean_steps] if self.scales else []
        return [*tensors, self._steps, self._random_states, *scales]

    def step(self, anchors: AnchorBatch | None, fit: FitBatch | None) -> None:
        """Update every member once. Nothing here waits for the device."""
        recipe, active, scales = self.recipe, None, None
        if self.scales is None:
            self._steps += 1
        by_name = self.gradients(anchors, fit, self._get_layer_update())
        if not by_name:
            return

        def select(tensors: Weights) -> list[Tensor]:
            return [tensors[name] for name in by_name]

        masters, gradients, decay = select(self.state), list(by_name.values()), recipe.weight_decay
        copies = [self._copies.get(name) for name in by_name] if self._copies else None
        if self.scales is not None:
            active, scales = finite_members(gradients), self.scales.values
            self._steps += active
        if recipe.optimizer == "sgd" and recipe.momentum:
            velocities, settings = select(self.means), (recipe.momentum, recipe.clip, decay)
            accumulate_velocities(velocities, masters, gradients, *settings, active, scales)
            sgd_step(masters, velocities, self.rates, 0, copies, active)
        elif recipe.optimizer == "sgd":
            sgd_step(masters, gradients, self.rates, decay, copies, active, scales)
        else:
            moments = select(self.means), select(self._squares)
            update = adamw_step if self.network.fast else reference_adamw
            update(
                masters, gradients, *moments, self.rates, self._steps, decay, copies, active, scales
            )
        if self.scales is not None and active is not None:
            self.scales.adapt(active)

    def gradients(
        self,
        anchors: AnchorBatch | None,
        fit: FitBatch | None,
        update_layer: LayerUpdate | None = None,
    ) -> Mapping[str, Tensor]:
        """Return the gradient, times the loss scale, of each learned tensor that the model used.

        Args:
            update_layer: Takes the gradients of some linear layers, which are then not returned.
        """
        tensors = self.state | self._copies
        leaves = {name: tensors[name].detach().requires_grad_() for name in self.network.learned}
        rows = PackRows(
            anchors.inputs if anchors else None,
            fit.inputs if fit else None,
            fit.is_real if fit else None,
        )
        with torch.enable_grad():
            logits = self._forward(tensors | leaves, rows, self._random_states, update_layer)
        self._random_states += STATE_INCREMENT
        scales = self.scales.values if self.scales else None
        _, gradient = self._compute_loss(
            logits.detach(), anchors, fit, self._kd_weights, scales, False
        )
        with torch.autograd.set_multithreading_enabled(False):
            if isinstance(self._forward, PackedForward) and not self._forward.has_fallen_back:
                gradients = torch.autograd.grad(
                    logits, [*leaves.values()], gradient, allow_unused=True
                )
            else:  # this may copy each gradient, but reentrant checkpointing refuses the other
                logits.backward(gradient)
                gradients = tuple(leaf.grad for leaf in leaves.values())  # type: ignore[misc]
        pairs = zip(leaves, gradients, strict=True)
        return {name: tensor.contiguous() for name, tensor in pairs if tensor is not None}

    @torch.no_grad()
    def logits(self, inputs: Inputs) -> Tensor:
        """[members, heads × classes, rows] in eval mode, for inputs on the device."""
        row_count, forward = self.recipe.anchor_batch, self._evaluation
        if (
            isinstance(forward, PackedForward)
            and self.rates.is_cuda
            and forward.module.tolerates_padding
        ):
            values_per_row = len(self.rates) * forward.module.activations_per_row
            row_count = max(row_count, GPU_EVALUATION_VALUES // values_per_row)
        pieces = [
            forward(self.state | self._copies, PackRows(piece), self._random_states)
            for piece in batches(inputs, row_count)
        ]
        return torch.cat(pieces, -1)

    def divergence(self, anchors: Answered) -> Tensor:
        """Each member's distillation loss on `anchors`, in eval mode."""
        batch = AnchorBatch(anchors.inputs, anchors.responses.movedim(0, -1).contiguous())
        kd_weights = torch.ones_like(self.rates)
        loss, _ = self._compute_loss(
            self.logits(anchors.inputs), batch, None, kd_weights, None, True
        )
        assert loss is not None
        return loss

    @cached_property
    def _evaluation(self) -> ForwardPass:
        return self.network.bind(self._frozen, training=False)

    def _make_moments(self) -> Weights:
        return {name: torch.zeros_like(self.state[name]) for name in self.network.learned}

    def _get_layer_update(self) -> LayerUpdate | None:
        """The optimiser's step for one linear layer, where it can skip storing the gradient."""
        recipe, placement = self.recipe, self.network.placement
        if recipe.optimizer == "sgd":
            is_plain = not (recipe.weight_decay or recipe.momentum)
            return self._update_by_sgd if is_plain and placement.dtype == placement.master else None
        # fp16 must see a whole gradient before it can tell whether to skip the update.
        can_fuse = self.network.fast and placement.dtype == torch.bfloat16
        return self._update_by_adamw if can_fuse and triton_takes(self.rates) else None

    def _update_by_sgd(self, names: Sequence[str], factors: GradientFactors) -> None:
        bias = self.state[names[1]] if len(names) > 1 else None
        update_by_sgd(factors, self.state[names[0]], bias, self.rates)

    def _update_by_adamw(self, names: Sequence[str], factors: GradientFactors) -> None:
        states = [(self.state[n], self.means[n], self._squares[n], self._copies[n]) for n in names]
        update_by_adamw(factors, states, self.rates, self._steps, self.recipe.weight_decay)

    def _compute_loss(
        self,
        logits: Tensor,
        anchors: AnchorBatch | None,
        fit: FitBatch | None,
        kd_weights: Tensor,
        scales: Tensor | None,
        with_loss: bool,
    ) -> tuple[Tensor | None, Tensor]:
        members, outputs, rows = logits.shape
        if fit is not None:
            heads, labels, weights = fit.labels.shape[1], fit.labels, fit.weights
        else:
            assert anchors is not None
            heads = len(anchors.responses)
            weights = self.rates.new_empty(members, heads, 0)
            labels = weights.long()
        responses = anchors.responses if anchors else weights.new_empty(heads, outputs // heads, 0)
        if scales is not None:
            weights, kd_weights = weights * scales[:, None, None], kd_weights * scales
        tensors = logits.contiguous().view(members, heads, -1, rows), responses, labels, weights
        loss, gradient = compute_loss(
            self.recipe, *tensors, kd_weights, with_loss, self.network.fast
        )
        return loss, gradient.view(logits.shape)


def _stack_starts(network: Network, name: str, starts: Sequence[Weights]) -> Tensor:
    """The members' initial values of a tensor, with a first axis of one if they all share it."""
    initial = network.initial[name]
    tensors = [start.get(name, initial) for start in starts] if any(starts) else [initial]
    is_shared = all(tensor is tensors[0] for tensor in tensors)
    stacked = tensors[0][None] if is_shared else torch.stack(tensors)
    return moved(stacked, network.placement.device, network.placement.master).contiguous()


def finite_members(tensors: Sequence[Tensor]) -> Tensor:
    """[members], True where no value is infinite or NaN."""
    sums = [tensor.reshape(len(tensor), -1).sum(1, dtype=torch.float32) for tensor in tensors]
    return torch.stack(sums).isfinite().all(0)


def state_dict(network: Network, template: Weights, tensors: Mapping[str, Tensor]) -> Weights:
    """One member's `tensors` as the model saves them: on the CPU, in the model's own types."""
    copies = {
        name: tensors[name].to("cpu", template[key].dtype, copy=True)
        for key, name in network.saved.items()
        if name in tensors
    }
    return {key: copies.get(name, template[key]) for key, name in network.saved.items()}
