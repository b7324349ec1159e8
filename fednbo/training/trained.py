"""What training returns, and asking any model for logits."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain

import torch
from torch import Tensor, nn
from torch.func import functional_call

from fednbo.training.copying import copy_model
from fednbo.training.inputs import batches, moved, placed
from fednbo.training.network import Network
from fednbo.training.outputs import call_with_any_row_count
from fednbo.training.placement import resolve
from fednbo.training.spec import Engine, Inputs, Weights

PREDICTION_ROWS = 128


@dataclass(frozen=True, eq=False)
class PackSnapshot:
    """A pack's tensors at one step, on the device and in the master type."""

    network: Network
    changing: Weights  # each [members, ...]
    frozen: Weights  # each [members or 1, ...]


class MemberWeights(Mapping[str, Tensor]):
    """The `state_dict` of member `index`, read from its pack's `snapshot` without a copy.

    Args:
        template: The model's `state_dict`, which gives the types and the frozen tensors.
        start: The tensors in which the member differed from `template` before training.
    """

    def __init__(
        self, snapshot: PackSnapshot, index: int, template: Weights, start: Weights
    ) -> None:
        self.snapshot, self.index, self._template, self._start = snapshot, index, template, start
        self._names = snapshot.network.saved

    def __getitem__(self, key: str) -> Tensor:
        start = self._start.get(key, self._template[key])
        stacked = self.snapshot.changing.get(self._names[key])
        return start if stacked is None else stacked[self.index].to(start.dtype)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def copy_to_cpu(self) -> Weights:
        """Copies that outlive the pack. Tied weights stay one tensor; frozen ones are shared."""
        copies = {
            name: self[key].to("cpu", copy=name in self.snapshot.changing)
            for key, name in self._names.items()
        }
        return {key: copies[name] for key, name in self._names.items()}


class Trained:
    """One member's weights at one step. Call it on inputs for its logits.

    `model` is the architecture; its own weights are not the result.
    """

    def __init__(
        self,
        model: nn.Module,
        weights: Weights | MemberWeights,
        name: str = "",
        step: int = 0,
        engine: Engine = Engine(),
    ) -> None:
        self.model, self.name, self.step, self.engine = model, name, step, engine
        self.tensors = weights

    def __repr__(self) -> str:
        return f"Trained(name={self.name!r}, step={self.step})"

    @property
    def weights(self) -> Weights:
        """On the CPU. Until they are asked for they stay in the pack, where predictions run."""
        if isinstance(self.tensors, MemberWeights):
            self.tensors = self.tensors.copy_to_cpu()
        return self.tensors

    @property
    def diverged(self) -> bool:
        """Whether a weight is not finite. A buffer may be infinite, as an attention mask is."""
        parameters = dict(self.model.named_parameters())
        return any(
            not tensor.isfinite().all() if key in parameters else tensor.isnan().any()
            for key, tensor in self.tensors.items()
        )

    def module(self) -> nn.Module:
        """An ordinary copy of the model with these weights, in eval mode."""
        module = copy_model(self.model)
        module.load_state_dict({key: self.weights[key] for key in module.state_dict()})
        return module.eval()

    def __call__(self, inputs: Inputs) -> Tensor:
        return _logits(self.model, self.tensors, inputs, self.engine)


def predict(model: nn.Module, inputs: Inputs, engine: Engine = Engine()) -> Tensor:
    """The model's float32 logits in eval mode, on the CPU. The model is left as it was."""
    return _logits(model, {}, inputs, engine)


@torch.no_grad()
def _logits(
    model: nn.Module, weights: Mapping[str, Tensor], inputs: Inputs, engine: Engine
) -> Tensor:
    placement = resolve(engine)
    device, dtype = placement.device, placement.master
    tensors = {
        name: moved(weights.get(name, tensor), device, dtype)
        for name, tensor in chain(model.named_parameters(), model.named_buffers())
    }

    def forward(batch: Inputs) -> Tensor:
        call = partial(functional_call, model, tensors)
        return (
            call_with_any_row_count(lambda rows: call((rows,)), placed(batch, device, dtype))
            .float()
            .cpu()
        )

    modes = [(part, part.training) for part in model.modules()]
    model.eval()
    try:
        logits = [forward(batch) for batch in batches(inputs, PREDICTION_ROWS)]
    finally:
        for part, training in modes:
            part.training = training
    return torch.cat(logits)
