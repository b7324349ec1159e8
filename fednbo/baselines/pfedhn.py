"""pFedHN (Shamsian et al., 2021): every client learns a descriptor of its own."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from fednbo import progress
from fednbo.baselines.common import stream
from fednbo.baselines.hypernetwork import (
    MOMENTUM,
    HypernetworkStage,
    generate,
    generated,
    left_behind,
)
from fednbo.compilers.base import Given, Method, Model, Need
from fednbo.compilers.source import Source
from fednbo.federation import Federation
from fednbo.federation.clients import Clients
from fednbo.hashing import stream_seed
from fednbo.training import Rows, Weights, resolve
from fednbo.training.guard import prepare


class PFedHNStage(HypernetworkStage):
    clients_per_round: PositiveInt = 1
    rate: PositiveFloat = 0.01
    weight_decay: NonNegativeFloat = 1e-3
    local_rate: PositiveFloat = 5e-3
    batch: PositiveInt = 64

    def describer(self, source: Source, clients: Sequence[Rows], size: int) -> Weights:
        random = stream(source.seed, "descriptors")
        return {"descriptors": torch.randn(len(clients), size, generator=random)}

    def describe(
        self, tensors: Weights, source: Source, cohort: Mapping[int, Rows], round_: int
    ) -> Tensor:
        return tensors["descriptors"][list(cohort)]

    def optimizer(self, tensors: list[Tensor]) -> torch.optim.Optimizer:
        return torch.optim.SGD(
            tensors, self.rate, MOMENTUM, weight_decay=self.weight_decay, fused=True
        )

    def run(self, source: Source) -> Weights:
        """The members' own descriptors go with them; a newcomer needs only their mean."""
        tensors = super().run(source)
        return tensors | {"descriptors": tensors["descriptors"].mean(0, keepdim=True)}


class PFedHN(Method):
    """The newcomer fits its descriptor to its labels by Adam, through the frozen hypernetwork."""

    needs = frozenset({Need.SOURCE_STAGE, Need.FIT_LABELS})
    per_client = True
    reference = "fedavg-ft"
    version = 2

    source: PFedHNStage = PFedHNStage()
    steps: PositiveInt = 100
    rate: PositiveFloat = 0.01
    fit_batch: PositiveInt = 64

    def compile(self, given: Given) -> Iterable[Model]:
        tensors = left_behind(given)
        network = prepare(given.model, given.fit[0].inputs, resolve(given.engine))
        # Under FedSGD, a client's update is the gradient at the weights that it was sent.
        settings = Federation(algorithm="fedsgd", batch=self.fit_batch)
        fits = dict(zip(given.clients, given.fit, strict=True))
        pool = Clients(network, fits, settings, given.engine)
        cohort = [pool.names.index(client) for client in given.clients]
        streams = [given.stream(client) for client in given.clients]
        descriptors = tensors["descriptors"].repeat(len(cohort), 1).requires_grad_()
        optimizer = torch.optim.Adam([descriptors], self.rate)
        for step in range(self.steps):
            weights = generate(tensors, given.model, descriptors)
            seeds = [stream_seed(own, step) for own in streams]
            with torch.no_grad():
                gradients = pool.updates(weights, cohort, seeds, stacked=True)
            optimizer.zero_grad()
            torch.autograd.backward(
                [weights[name] for name in network.learned],
                [gradients[name] for name in network.learned],
            )
            optimizer.step()
            progress.report(step + 1, self.steps)
        return (generated(given, tensors, descriptor) for descriptor in descriptors.detach())

    def planned_steps(self, anchors: int) -> int:
        return self.steps
