"""Clients that keep something from one task to the next."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fednbo.federation.clients import Clients
from fednbo.federation.spec import Federation
from fednbo.training import Engine, Rows, Weights
from fednbo.training.feed import FitBatch
from fednbo.training.forward import ForwardPass, PackRows
from fednbo.training.inputs import moved
from fednbo.training.network import Network


@dataclass(frozen=True)
class Past:
    """What the tasks so far have left behind. Before the first, all of it is empty."""

    aggregated: Weights = field(default_factory=dict)  # the global model's state_dict
    own: Weights = field(default_factory=dict)  # [clients, ...], before the last aggregation
    fisher: Weights = field(default_factory=dict)  # FedCurv: ΣF over clients and tasks
    weighted: Weights = field(default_factory=dict)  # and ΣFθ


class Learners(Clients):
    """Plain FedAvg clients, whose own models are kept. All of them work in every round."""

    is_capturable = False

    def __init__(
        self,
        network: Network,
        clients: Mapping[str, Rows],
        settings: Federation,
        engine: Engine,
        past: Past,
        strength: float,
    ) -> None:
        super().__init__(network, clients, settings, engine)
        assert settings.continual
        self.spec, self.strength = settings.continual, strength
        place = network.placement.device, network.placement.master
        groups = vars(past).values()
        self.past = Past(*({name: moved(t, *place) for name, t in own.items()} for own in groups))
        self.evaluation = bind_evaluation(network)
        self.received: Weights = {}  # the global model that this round began with
        self.own: Weights = {}  # [clients, ...], after the latest round's local steps

    def updates(
        self, weights: Weights, cohort: Sequence[int], seeds: Sequence[int], stacked: bool = False
    ) -> Weights:
        self.received = weights
        updates = super().updates(weights, cohort, seeds, stacked)
        self.own = {name: (w + updates[name]).to(w.dtype) for name, w in weights.items()}
        return updates

    def finished(self, aggregated: Weights) -> Past:
        return Past(aggregated, self.own)


def bind_evaluation(network: Network) -> ForwardPass:
    """Return the forward pass in eval mode, with the model's own frozen tensors."""
    device, master = network.placement.device, network.placement.master
    names = network.initial.keys() - set(network.changing)
    frozen = {name: moved(network.initial[name], device, master)[None] for name in names}
    return network.bind(frozen, training=False)


def member_logits(
    network: Network, forward: ForwardPass, weights: Weights, batch: FitBatch
) -> Tensor:
    """[members, heads, classes, rows] by `forward`: each member's `weights` on its own rows."""
    members, heads, _ = batch.labels.shape
    tensors = {n: weights[n].expand(members, *network.initial[n].shape) for n in network.changing}
    random_states = batch.labels.new_zeros(members, dtype=torch.int32)
    logits = forward(tensors, PackRows(None, batch.inputs, batch.is_real), random_states)
    return logits.to(network.placement.master).reshape(members, heads, -1, logits.shape[-1])
