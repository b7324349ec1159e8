"""What a training is made of: rows, anchors, members, a recipe, and where it runs."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from pydantic import PositiveInt
from torch import Tensor

from fednbo.settings import Settings

Inputs = Tensor | dict[str, Tensor]
"""A model's argument, rows first: one tensor, or one per modality."""

Weights = dict[str, Tensor]
"""A module's `state_dict`, buffers included."""


@dataclass(frozen=True)
class Rows:
    """Labelled rows of one client."""

    inputs: Inputs
    labels: Tensor  # [rows, heads], int64

    def __len__(self) -> int:
        return self.labels.shape[0]


@dataclass(frozen=True)
class Answered:
    """Public inputs with a teacher's responses."""

    inputs: Inputs
    responses: Tensor  # [rows, heads, classes], logits

    def __len__(self) -> int:
        return self.responses.shape[0]


@dataclass(frozen=True)
class Anchors:
    """What every member of a pack distils from. `seed` fixes the order of the batches."""

    fit: Answered
    validation: Answered | None
    seed: int


@dataclass(frozen=True)
class Member:
    """One training in a pack. Its loss is cross-entropy on `fit` + `kd_weight` × T² × KL."""

    name: str
    seed: int  # its own streams: the order of its fit batches, dropout, augmentation
    rate: float
    fit: Rows | None = None
    kd_weight: float = 0.0
    weights: Weights | None = None  # where it starts; by default the model's own weights


@dataclass(frozen=True)
class Augmentation:
    """A label-preserving change of inputs, driven by random numbers that the engine supplies.

    Attributes:
        draws: The number of uniform random numbers for each row.
        apply: Maps inputs `[rows, ...]` and uniforms `[rows, draws]` to inputs.
        capturable: Declares that `apply` is tensor operations alone, on its inputs' device and
            with no Python state, so that a CUDA graph may replay it.
    """

    draws: int
    apply: Callable[[Tensor, Tensor], Tensor]
    capturable: bool = False


@dataclass(frozen=True)
class CustomLoss:
    """A replacement for one term of the built-in loss.

    Attributes:
        function: Hashable. Maps one member's logits `[rows, heads, classes]` and their targets to
            `[rows, heads]`. The targets are the teacher's logits in the same shape, or labels
            `[rows, heads]`. The engine averages over rows and heads and applies the KD weight.
        capturable: Declares that `function` is tensor operations alone, on its inputs' device and
            with no Python state, so that a CUDA graph may replay it.
    """

    function: Callable[[Tensor, Tensor], Tensor]
    capturable: bool = False


@dataclass(frozen=True)
class Recipe:
    """What the members of one training have in common."""

    steps: int
    snapshots: tuple[int, ...] = ()  # earlier steps at which the members are also returned
    optimizer: Literal["adamw", "sgd"] = "adamw"
    weight_decay: float = 0.01
    momentum: float = 0.0  # SGD only
    clip: float = math.inf  # SGD with momentum only: the largest norm of a member's gradient
    schedule: Literal["constant", "one-cycle"] = "constant"
    fit_batch: int = 32  # a member with fewer rows uses them all in every step
    anchor_batch: int = 128
    temperature: float = 2.0
    balanced: bool = False  # weigh each member's classes equally in its cross-entropy
    # Return the weights with the lowest distillation loss on the validation anchors, checked
    # this often. A custom `distillation_loss` is the criterion too.
    validate_every: int | None = None
    augment_anchors: Augmentation | None = None
    augment_fit: Augmentation | None = None
    distillation_loss: CustomLoss | None = None  # replaces T² × KL, and ignores `temperature`
    supervised_loss: CustomLoss | None = None  # replaces cross-entropy

    @property
    def is_capturable(self) -> bool:
        """Whether every augmentation and custom loss is declared safe for a CUDA graph."""
        parts = self.augment_anchors, self.augment_fit, self.distillation_loss, self.supervised_loss
        return all(part.capturable for part in parts if part)


class Engine(Settings):
    """Where and how precisely training runs."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    # "auto" is float32 on a CPU and "mixed" on a GPU: bf16, or fp16 on cards without it.
    precision: Literal["auto", "mixed", "bf16", "fp16", "float32", "float64"] = "auto"
    pack_size: PositiveInt | None = None  # by default sized to the CPU's cache or the GPU's memory
    cuda_graph: bool = True  # on a GPU, for recipes that are capturable
