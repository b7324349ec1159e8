"""The workloads: a model, the sizes at which it is timed, and synthetic clients to train it on."""

from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fednbo.models.pretrained import EfficientNetB0, MobileNetV3Small
from fednbo.training import Anchors, Answered, Engine, Inputs, Member, Recipe, Rows, Weights, train
from fednbo.training.inputs import each, take, tensors_of
from fednbo_jobs.profiler import held_out_models, models

CPU = torch.device("cpu")
LEARNING_RATE = 1e-3
TEMPERATURE = 2.0
WEIGHT_DECAY = 0.01  # torch.optim.AdamW's default

Trainer = Callable[[int], Iterator[Weights]]
"""Trains a problem's members from their initial weights for a number of steps, and leaves the
results on the device. A member's `state_dict` is extracted only when the iterator is read."""


class CallSize(NamedTuple):
    """One timed call: several packs on a CPU, and enough members to fill a GPU."""

    member_count: int
    step_count: int


class RowCounts(NamedTuple):
    anchors: int
    anchor_batch: int
    fit: int  # of each member; every step uses all of them


LARGE_BATCH = RowCounts(3584, 128, 20)
SMALL_BATCH = RowCounts(512, 32, 20)
FIT_ONLY = RowCounts(0, 0, 8)
DEFAULT_GPU_SIZE = CallSize(1000, 200)


@dataclass(frozen=True)
class Workload:
    build_model: Callable[[], nn.Module]
    sample_inputs: Callable[[int], Inputs]  # takes the row count
    row_counts: RowCounts
    cpu_size: CallSize
    gpu_size: CallSize = DEFAULT_GPU_SIZE
    class_count: int = models.CLASS_COUNT
    uses_decoupled_loss: bool = False

    def get_size(self, device: torch.device, step_count: int | None = None) -> CallSize:
        """Return the size of a call on `device`, with `step_count` steps if that is given."""
        size = self.gpu_size if device.type == "cuda" else self.cpu_size
        return CallSize(size.member_count, step_count or size.step_count)

    def select_engines(self, names: Iterable[str]) -> list[str]:
        """Return the engines in `names` that apply. Only FedNBO has the decoupled loss."""
        unique = dict.fromkeys(names)
        return [name for name in unique if name == "fednbo" or not self.uses_decoupled_loss]


def _make_sampler(*shape: int) -> Callable[[int], Tensor]:
    return lambda row_count: torch.randn(row_count, *shape)


_MLP_64 = Workload(
    partial(models.build_mlp, 64, 64), _make_sampler(64), LARGE_BATCH, CallSize(128, 50)
)
_sample_sequences = _make_sampler(models.SEQUENCE_LENGTH, 6)

WORKLOADS = {
    "linear": Workload(
        lambda: nn.Sequential(nn.Linear(768, 6)),
        _make_sampler(768),
        LARGE_BATCH,
        CallSize(128, 50),
        class_count=6,
    ),
    "mlp-64": _MLP_64,
    "mlp-64-decoupled": replace(_MLP_64, uses_decoupled_loss=True),
    "mlp-pixel": Workload(
        partial(models.build_mlp, 784, 128), _make_sampler(784), LARGE_BATCH, CallSize(16, 32)
    ),
    "cnn": Workload(
        models.build_cnn, _make_sampler(1, 28, 28), LARGE_BATCH, CallSize(2, 20), CallSize(64, 100)
    ),
    "mlp-dropout": Workload(
        partial(models.build_mlp, 64, 64, 0.1), _make_sampler(64), SMALL_BATCH, CallSize(128, 80)
    ),
    "two-towers": Workload(models.TwoTowers, _make_sampler(64), SMALL_BATCH, CallSize(128, 100)),
    "embedding": Workload(
        models.MeanEmbedding,
        lambda row_count: torch.randint(
            models.VOCABULARY_SIZE, (row_count, models.SEQUENCE_LENGTH)
        ),
        SMALL_BATCH,
        CallSize(128, 100),
    ),
    "transformer": Workload(
        models.TransformerClassifier,
        _sample_sequences,
        SMALL_BATCH,
        CallSize(32, 25),
        CallSize(1000, 100),
    ),
    "gru": Workload(models.GruClassifier, _sample_sequences, SMALL_BATCH, CallSize(64, 32)),
    "mobilenet-blocks": Workload(
        partial(models.build_late_blocks, MobileNetV3Small()),
        lambda row_count: {"maps": torch.randn(row_count, 48, 14, 14)},
        FIT_ONLY,
        CallSize(4, 12),
        CallSize(64, 50),
        class_count=2,
    ),
    "efficientnet-blocks": Workload(
        partial(models.build_late_blocks, EfficientNetB0()),
        lambda row_count: {"maps": torch.randn(row_count, 112, 14, 14)},
        FIT_ONLY,
        CallSize(2, 6),
        CallSize(32, 50),
        class_count=2,
    ),
    "lstm-text": Workload(
        held_out_models.LstmTextClassifier,
        held_out_models.sample_padded_tokens,
        SMALL_BATCH,
        CallSize(16, 20),
        CallSize(256, 50),
    ),
    "residual-cnn": Workload(
        held_out_models.build_residual_cnn,
        _make_sampler(3, 16, 16),
        SMALL_BATCH,
        CallSize(4, 16),
        CallSize(64, 50),
    ),
    "mlp-mixer": Workload(
        held_out_models.MlpMixer,
        _make_sampler(1, 28, 28),
        SMALL_BATCH,
        CallSize(16, 16),
        CallSize(256, 50),
    ),
    "tabular": Workload(
        held_out_models.TabularClassifier,
        held_out_models.sample_table_rows,
        SMALL_BATCH,
        CallSize(128, 40),
    ),
    "dilated-conv1d": Workload(
        held_out_models.DilatedConvolutionNetwork,
        _make_sampler(6, 64),
        SMALL_BATCH,
        CallSize(16, 20),
        CallSize(256, 50),
    ),
}


@dataclass(frozen=True)
class Problem:
    """Joint KD with weight 1, or cross-entropy alone if `anchor_batch` is 0.

    The members share the initial weights and the anchors. Each has its own fit rows.
    """

    model: nn.Module
    anchors: Inputs  # [anchors, ...]
    responses: Tensor  # [anchors, classes]
    inputs: Inputs  # [members, rows, ...]
    labels: Tensor  # [members, rows]
    anchor_batch: int

    @property
    def member_count(self) -> int:
        return len(self.labels)

    @property
    def device(self) -> torch.device:
        return self.labels.device

    def take_members(self, member_count: int) -> "Problem":
        """Return the problem with only its first `member_count` members."""
        members = slice(member_count)
        return replace(self, inputs=take(self.inputs, members), labels=self.labels[members])

    def to(self, device: torch.device, dtype: torch.dtype | None = None) -> "Problem":
        """Copy the problem to `device`. `dtype` applies to floating-point tensors."""

        def convert(tensor: Tensor) -> Tensor:
            return tensor.to(device, dtype if tensor.is_floating_point() else None)

        return Problem(
            deepcopy(self.model).to(device, dtype),
            each(convert, self.anchors),
            convert(self.responses),
            each(convert, self.inputs),
            convert(self.labels),
            self.anchor_batch,
        )

    def get_anchors(self, rows: slice = slice(None)) -> Answered:
        """Return the anchors in `rows` with their responses, as the engine takes them."""
        return Answered(take(self.anchors, rows), self.responses[rows, None])

    def make_members(self) -> list[Member]:
        kd_weight = float(self.anchor_batch > 0)
        fits = (Rows(take(self.inputs, i), labels[:, None]) for i, labels in enumerate(self.labels))
        return [Member(str(i), i, LEARNING_RATE, fit, kd_weight) for i, fit in enumerate(fits)]

    def make_recipe(self, step_count: int) -> Recipe:
        return Recipe(
            step_count,
            anchor_batch=self.anchor_batch or 1,
            temperature=TEMPERATURE,
            weight_decay=WEIGHT_DECAY,
        )


def make_problem(name: str, member_count: int, anchor_count: int | None = None) -> Problem:
    """Generate a workload's problem on the CPU: random inputs and one random linear teacher.

    Args:
        name: A key of `WORKLOADS`.
        member_count: The number of clients.
        anchor_count: Replaces the workload's own, if it has anchors.

    Raises:
        InputError: The workload's model needs a package that is not installed.
    """
    workload = WORKLOADS[name]
    counts = workload.row_counts
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = workload.build_model()
        anchors = workload.sample_inputs(counts.anchors and (anchor_count or counts.anchors))
        fit_inputs = workload.sample_inputs(member_count * counts.fit)
        feature_count = _extract_features(anchors).shape[1]
        teacher = torch.randn(feature_count, workload.class_count) * 3 / feature_count**0.5
    return Problem(
        model,
        anchors,
        _extract_features(anchors) @ teacher,
        each(lambda tensor: tensor.unflatten(0, (member_count, counts.fit)), fit_inputs),
        (_extract_features(fit_inputs) @ teacher).argmax(1).view(member_count, counts.fit),
        counts.anchor_batch,
    )


def build_fednbo_trainer(problem: Problem, engine: Engine, **recipe_changes: Any) -> Trainer:
    """Call the engine as a study does, so that tracing, checks and uploads are all timed.

    Args:
        problem: On the CPU.
        engine: The engine's settings.
        recipe_changes: Fields of `Recipe` to replace.
    """
    members = problem.make_members()
    anchors = Anchors(problem.get_anchors(), None, seed=0) if problem.anchor_batch else None

    def train_members(step_count: int) -> Iterator[Weights]:
        recipe = replace(problem.make_recipe(step_count), **recipe_changes)
        results = list(train(problem.model, members, recipe, anchors, engine))
        return (result.weights for result in results)

    return train_members


def _extract_features(inputs: Inputs) -> Tensor:
    """The teacher's inputs `[rows, features]`. The sine bounds token IDs."""
    parts = [part if part.is_floating_point() else part.sin() for part in tensors_of(inputs)]
    return torch.cat([part.flatten(1) for part in parts], 1)
