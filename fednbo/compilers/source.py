"""Work that a method needs from the federation itself, before its members are gone."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import wraps
from typing import Any, ClassVar

from torch import nn

from fednbo.hashing import stream_seed
from fednbo.schema import Schema
from fednbo.settings import Settings
from fednbo.training import Engine, Inputs, Rows, Weights, resolve
from fednbo.training.seeding import seed_global_generators


@dataclass(frozen=True)
class Source:
    """The source clients, for one modality subset and seed. Inputs are as `model` reads them."""

    model: nn.Module  # do not change it
    schema: Schema
    seed: int
    engine: Engine
    clients: Mapping[str, Rows]  # the training rows of those that hold these modalities
    anchors: Inputs  # in the handoff's order: those to fit on, then those to validate on


class SourceStage(Settings):
    """Its fields are the keys under a policy's `source`. Equal stages run once for all policies."""

    # If true, `Source.model` is the newcomer's own, so the federation must know that architecture.
    # Otherwise it is the trained global teacher, and one run serves every architecture.
    fixed_architecture: ClassVar[bool]
    version: ClassVar[int] = 1

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not hasattr(cls.run, "is_seeded"):
            cls.run = _seed_run(cls.run)  # type: ignore[method-assign, assignment]

    @abstractmethod
    def run(self, source: Source) -> Weights:
        """The tensors to leave behind. The method gets them as `given.left_behind`.

        The global random generators are seeded from `source.seed` before it, and restored after.
        """

    def planned_steps(self) -> int:
        """About how many training steps it takes, for scheduling."""
        return 1


def _seed_run(run: Callable[[Any, Source], Weights]) -> Callable[[Any, Source], Weights]:
    @wraps(run)
    def run_seeded(self: Any, source: Source) -> Weights:
        seed = stream_seed(source.seed, "source stage", run.__qualname__)
        with seed_global_generators(seed, resolve(source.engine).device):
            return run(self, source)

    run_seeded.is_seeded = True  # type: ignore[attr-defined]
    return run_seeded
