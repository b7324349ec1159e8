"""The core of pFedHN, PeFLL and OD-PFL: a network from a client's descriptor to all its weights.

Its tensors live in one flat dict, which is what the federation leaves behind: "hyper/…" for the
network, "buffer/…" for the clients' mean buffers, and whatever makes the descriptors.
"""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from itertools import pairwise

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from fednbo import progress
from fednbo.baselines.common import finite_clients, shuffled, stream, with_tensors
from fednbo.compilers.base import Given
from fednbo.compilers.source import Source, SourceStage
from fednbo.errors import InputError
from fednbo.federation import Federation
from fednbo.federation.clients import Clients
from fednbo.federation.rounds import enlist
from fednbo.hashing import stream_seed
from fednbo.training import Rows, Trained, Weights, resolve
from fednbo.training.inputs import moved

HIDDEN_LAYERS = 4
MOMENTUM, CLIP = 0.9, 50.0
MOST_WEIGHTS = 2**30  # with their gradients and Adam's moments, 16 GiB


def perceptron(prefix: str, widths: Sequence[int], random: torch.Generator) -> Weights:
    """New layers, drawn as `nn.Linear` draws its own."""
    tensors = {}
    for layer, (before, after) in enumerate(pairwise(widths)):
        for kind, shape in {"weight": (after, before), "bias": (after,)}.items():
            drawn = torch.empty(shape).uniform_(-(before**-0.5), before**-0.5, generator=random)
            tensors[f"{prefix}/{layer}.{kind}"] = drawn
    return tensors


def forward(tensors: Mapping[str, Tensor], prefix: str, values: Tensor) -> Tensor:
    """Through the layers of a `perceptron`, with ReLU between them."""
    layer = 0
    while (weight := tensors.get(f"{prefix}/{layer}.weight")) is not None:
        bias = tensors[f"{prefix}/{layer}.bias"]
        values = functional.linear(values.relu() if layer else values, weight, bias)
        layer += 1
    return values


def generate(tensors: Mapping[str, Tensor], model: nn.Module, descriptors: Tensor) -> Weights:
    """From descriptors [clients, size], `model`'s learned weights and buffers, [clients, ...]."""
    learned = _learned(model)
    flat = forward(tensors, "hyper", descriptors).split([p.numel() for p in learned.values()], 1)
    weights = {
        name: part.reshape(len(part), *like.shape)
        for (name, like), part in zip(learned.items(), flat, strict=True)
    }
    for name, like in model.named_buffers():
        weights[name] = tensors[f"buffer/{name}"].expand(len(descriptors), *like.shape)
    return weights


def left_behind(given: Given) -> Weights:
    placement = resolve(given.engine)
    place = placement.device, placement.master
    return {name: moved(tensor, *place) for name, tensor in given.left_behind.items()}


@torch.no_grad()
def generated(given: Given, tensors: Weights, descriptor: Tensor) -> Trained:
    """The model of one newcomer."""
    weights = generate(tensors, given.model, descriptor[None])
    return with_tensors(given, {name: stacked[0] for name, stacked in weights.items()})


class HypernetworkStage(SourceStage):
    """Clients train the weights generated for them, and the server follows where they went."""

    fixed_architecture = True
    version = 2

    rounds: PositiveInt = 5000
    clients_per_round: PositiveInt = 5
    rate: PositiveFloat = 2e-4  # the server's
    weight_decay: NonNegativeFloat = 0.0  # the server's
    local_steps: PositiveInt = 50
    local_rate: PositiveFloat = 2e-3
    local_weight_decay: NonNegativeFloat = 5e-5
    batch: PositiveInt = 32
    hidden: PositiveInt = 100
    descriptor: PositiveInt | None = None  # its size; by default 1 + clients / 4, and at least 2

    @abstractmethod
    def describer(self, source: Source, clients: Sequence[Rows], size: int) -> Weights:
        """The new tensors that make descriptors. Those named "fixed/…" are not trained."""

    @abstractmethod
    def describe(
        self, tensors: Weights, source: Source, cohort: Mapping[int, Rows], round_: int
    ) -> Tensor:
        """[cohort, size], for clients given by their place in `describer`'s."""

    def optimizer(self, tensors: list[Tensor]) -> torch.optim.Optimizer:
        return torch.optim.Adam(tensors, self.rate, weight_decay=self.weight_decay, fused=True)

    def run(self, source: Source) -> Weights:
        network, able, _ = enlist(source.model, source.clients, source.engine)
        local = Federation(
            clients_per_round=self.clients_per_round,
            batch=self.batch,
            local_steps=self.local_steps,
            rate=self.local_rate,
            weight_decay=self.local_weight_decay,
        )
        pool = Clients(network, able, local, source.engine, MOMENTUM, CLIP)
        rows = [able[name] for name in pool.names]
        place = network.placement.device, network.placement.master
        tensors = {name: moved(new, *place) for name, new in self.start(source, rows).items()}
        trained = [
            tensor.requires_grad_()
            for name, tensor in tensors.items()
            if not name.startswith(("buffer/", "fixed/"))
        ]
        optimizer = self.optimizer(trained)

        for round_ in range(self.rounds):
            cohort = shuffled(len(rows), source.seed, "cohort", round_)[: pool.per_round].tolist()
            descriptors = self.describe(tensors, source, {one: rows[one] for one in cohort}, round_)
            weights = generate(tensors, source.model, descriptors)
            seeds = [stream_seed(source.seed, "client", pool.names[one], round_) for one in cohort]
            with torch.no_grad():
                moves = pool.updates(weights, cohort, seeds, stacked=True)
            finite = finite_clients(moves, round_, "source.local_rate or source.rate")
            loss = sum(
                -(weights[name][finite] * moves[name][finite]).sum() for name in network.learned
            )
            optimizer.zero_grad()
            torch.autograd.backward(loss / finite.sum())
            nn.utils.clip_grad_norm_(trained, CLIP)
            optimizer.step()
            for name in network.buffers:
                buffer = tensors[f"buffer/{name}"]
                buffer += moves[name][finite].mean(0).to(buffer.dtype)
            progress.report(round_ + 1, self.rounds)
        return {name: tensor.detach().cpu() for name, tensor in tensors.items()}

    def start(self, source: Source, clients: Sequence[Rows]) -> Weights:
        """Every tensor before the first round."""
        initial = torch.cat([p.detach().cpu().flatten() for p in _learned(source.model).values()])
        if len(initial) * self.hidden > MOST_WEIGHTS:
            raise InputError(
                f"A hypernetwork for {len(initial):,} weights would have "
                f"{len(initial) * self.hidden:,} of its own, and the limit is {MOST_WEIGHTS:,}. "
                "Lower the policy's source.hidden, or give it smaller `architectures`."
            )
        size = self.descriptor or max(2, 1 + len(clients) // 4)
        widths = [size, *[self.hidden] * HIDDEN_LAYERS, len(initial)]
        tensors = perceptron("hyper", widths, stream(source.seed, "hypernetwork"))
        # Generated models then start around the initial weights that every other policy has.
        tensors[f"hyper/{HIDDEN_LAYERS}.bias"] = initial
        buffers = {f"buffer/{name}": b.clone() for name, b in source.model.named_buffers()}
        return tensors | buffers | self.describer(source, clients, size)

    def planned_steps(self) -> int:
        return self.rounds * self.local_steps


def _learned(model: nn.Module) -> Weights:
    return {name: p for name, p in model.named_parameters() if p.requires_grad}
