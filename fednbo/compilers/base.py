"""What a method is: it declares what it may see, and is handed that and nothing else."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import TYPE_CHECKING, Any, ClassVar, Self, cast

import torch
from torch import Tensor, nn

from fednbo.compilers.augmentation import Layout
from fednbo.compilers.source import SourceStage
from fednbo.errors import InputError
from fednbo.handoff import Handoff
from fednbo.hashing import stream_seed
from fednbo.schema import Array, Schema
from fednbo.settings import Settings
from fednbo.training import Anchors, Answered, Engine, Inputs, Rows, Trained, Weights, take
from fednbo.training.copying import copy_model

if TYPE_CHECKING:
    from fednbo.federation.bank import Bank


class Need(Enum):
    """What a method can ask for. Selection and query labels are not on offer."""

    HANDOFF = "the handoff"
    FIT_LABELS = "fit labels"
    TARGET_INPUTS = "unlabeled target inputs"
    BANK = "the bank's weights"
    PUBLIC_LABELS = "public labels"
    FIT_RESPONSES = "the teacher's responses on the fit inputs"
    SOURCE_STAGE = "what its own training on source clients left behind"


# No handoff holds these, so a method that needs one is compared but never deployed.
PRIVILEGED = frozenset({Need.BANK, Need.PUBLIC_LABELS, Need.FIT_RESPONSES, Need.SOURCE_STAGE})


@dataclass(frozen=True)
class Given:
    """One interface and seed, with the newcomers that share it."""

    model: nn.Module  # at its initial weights, which every candidate shares; do not change it
    schema: Schema  # the interface's modalities, and the heads and classes
    seed: int
    engine: Engine
    clients: Sequence[str]  # empty for a method that runs once per interface
    granted: Mapping[Need, object]
    layout: Layout | None = None  # if the model's inputs may be augmented
    # Tensors beside the model's own that the `starts_from` policy put among its weights.
    carried: Weights = field(default_factory=dict)

    @property
    def anchors(self) -> Anchors:
        return cast(Anchors, self._ask(Need.HANDOFF))

    @property
    def fit(self) -> Sequence[Rows]:
        """One for each of `clients`."""
        return cast(Sequence[Rows], self._ask(Need.FIT_LABELS))

    @property
    def unlabeled(self) -> Sequence[Inputs]:
        """For each of `clients`, the inputs of its fit and selection splits."""
        return cast(Sequence[Inputs], self._ask(Need.TARGET_INPUTS))

    @property
    def bank(self) -> "Bank":
        return cast("Bank", self._ask(Need.BANK))

    @property
    def public(self) -> Rows:
        """The anchors with their true labels."""
        return cast(Rows, self._ask(Need.PUBLIC_LABELS))

    @property
    def fit_responses(self) -> Sequence[Answered]:
        """One for each of `clients`."""
        return cast(Sequence[Answered], self._ask(Need.FIT_RESPONSES))

    @property
    def left_behind(self) -> Weights:
        """What the method's `source` stage returned for this interface."""
        return cast(Weights, self._ask(Need.SOURCE_STAGE))

    def stream(self, client: str) -> int:
        """The seed of a client's own randomness, whoever is compiled beside it."""
        return stream_seed(self.seed, "member", client)

    def _ask(self, need: Need) -> object:
        if need not in self.granted:
            raise InputError(
                f"A method asked for {need.value} without declaring it. "
                f"Add Need.{need.name} to its `needs`."
            )
        return self.granted[need]


Model = Trained | nn.Module


class Method(Settings):
    """A way to compile private models. Its fields are the keys of its policy in a study file."""

    needs: ClassVar[frozenset[Need]]
    per_client: ClassVar[bool]  # otherwise it runs once per interface and seed
    reference: ClassVar[str] = "local"  # the policy that its gain is measured against
    control: ClassVar[bool] = False  # scored for comparison, and never deployed
    version: ClassVar[int] = 1

    starts_from: str | None = None  # a once-per-interface policy whose model becomes `given.model`

    @property
    def source_stage(self) -> SourceStage | None:
        """A method that needs `Need.SOURCE_STAGE` has one, in a field named `source`."""
        stage = getattr(self, "source", None)
        return stage if Need.SOURCE_STAGE in self.needs and isinstance(stage, SourceStage) else None

    @abstractmethod
    def compile(self, given: Given) -> Iterable[Model]:
        """One model for each of `given.clients` in order, or a single one for the interface."""

    @classmethod
    def compile_grid(cls, grid: Sequence[Self], given: Given) -> Iterator[tuple[int, int, Model]]:
        """(place in `grid`, place in `given.clients`, model), in any order.

        Override this when the points of a search can share work.
        """
        for point, method in enumerate(grid):
            for client, model in enumerate(method.compile(given)):
                yield point, client, model

    def planned_steps(self, anchors: int) -> int:
        """About how many training steps one model takes, for scheduling."""
        return 1


def as_trained(model: Any) -> Trained:
    if isinstance(model, Trained):
        return model
    if not isinstance(model, nn.Module):
        raise InputError(f"A method gave a {type(model).__name__}; it must give torch modules.")
    # Copied, because a method may train the same module again for its next client.
    weights = {name: value.detach().cpu().clone() for name, value in model.state_dict().items()}
    if any(_holds_computed_tensor(part) for part in model.modules()):
        model = copy_model(model)  # `deepcopy` would refuse it, as after training `weight_norm`
    return Trained(model=model, weights=weights)


def _holds_computed_tensor(module: nn.Module) -> bool:
    return any(isinstance(value, Tensor) and not value.is_leaf for value in vars(module).values())


def anchors_of(handoff: Handoff, inputs: Inputs, responses: Tensor, seed: int) -> Anchors:
    """Split a handoff's encoded `inputs` and their `responses` as its header says."""
    edge = len(handoff) - handoff.header.validation_rows
    fit, validation = (
        Answered(take(inputs, rows), responses[rows]) for rows in (slice(edge), slice(edge, None))
    )
    return Anchors(fit, validation if len(validation) else None, stream_seed(seed, "anchors"))


def classes_of(logits: Tensor, schema: Schema) -> Array:
    """[rows, heads]; −1, which is never right, where a diverged model gives no number."""
    logits = logits.reshape(len(logits), len(schema.heads), len(schema.classes))
    return torch.where(logits.isfinite().all(-1), logits.argmax(-1), -1).int().numpy()
