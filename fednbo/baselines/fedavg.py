"""The references of methods that know the newcomer's architecture: FedAvg, and fine-tuning it."""

from collections.abc import Iterable

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from fednbo.compilers.base import Given, Method, Model, Need
from fednbo.compilers.gradient import Local
from fednbo.compilers.source import Source, SourceStage
from fednbo.federation import Federation, federate
from fednbo.training import Trained, Weights


class FedAvgStage(SourceStage):
    """The source clients train the newcomer's own architecture, and leave the last round's."""

    fixed_architecture = True
    version = 2

    rounds: PositiveInt = 40
    clients_per_round: PositiveInt | None = None  # by default, all of them
    batch: PositiveInt = 32
    local_steps: PositiveInt = 20
    rate: PositiveFloat = 0.05
    weight_decay: NonNegativeFloat = 0.0
    balanced: bool = False

    def run(self, source: Source) -> Weights:
        settings = Federation(**dict(self))
        model, clients = source.model, source.clients
        return federate(model, clients, settings, seed=source.seed, engine=source.engine).weights

    def planned_steps(self) -> int:
        return self.rounds * self.local_steps


class FedAvg(Method):
    """The global model as it is (McMahan et al., 2017)."""

    needs = frozenset({Need.SOURCE_STAGE})
    per_client = False

    source: FedAvgStage = FedAvgStage()

    def compile(self, given: Given) -> Iterable[Model]:
        return [Trained(given.model, dict(given.left_behind), engine=given.engine)]


class FineTuned(Local):
    """The global model, trained further on the newcomer's fit labels."""

    starts_from: str | None = "fedavg"
