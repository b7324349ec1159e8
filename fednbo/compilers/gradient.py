"""Local training, joint KD and pure KD: one loop, three losses."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from math import ceil
from typing import ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from fednbo.compilers.base import Given, Method, Model, Need
from fednbo.compilers.losses import (
    DecoupledDistillation,
    KlDistillation,
    SmoothedCrossEntropy,
    StandardizedDistillation,
)
from fednbo.compilers.sharing import VaryingFieldError, merge_methods
from fednbo.training import CustomLoss, Member, Recipe, Rows, Weights, train

Loss = Callable[[Tensor, Tensor], Tensor]


class GradientMethod(Method):
    """A method that is a recipe and a member for each client, so that it trains in packs.

    A subclass may override `compute_distillation_loss` and `compute_supervised_loss`.

    Attributes:
        capturable_losses: Declares that those overrides are tensor operations alone, with no
            Python state, so that a CUDA graph may replay them. It is not inherited.
    """

    version = 2
    capturable_losses: ClassVar[bool] = False

    rate: PositiveFloat = 1e-3
    weight_decay: NonNegativeFloat = 0.01

    @abstractmethod
    def recipe(self, given: Given) -> Recipe: ...

    def distillation_weight(self) -> float:
        return 0.0

    def compute_distillation_loss(self, student_logits: Tensor, teacher_logits: Tensor) -> Tensor:
        """Compute one member's distillation loss; by default T² × KL(teacher ‖ student).

        Args:
            student_logits: `[rows, heads, classes]` on a batch of anchors.
            teacher_logits: The responses, in the same shape.

        Returns:
            `[rows, heads]`, which the engine averages and multiplies by the KD weight.
        """
        return self._select_distillation_loss()(student_logits, teacher_logits)

    def compute_supervised_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Compute one member's supervised loss; by default cross-entropy.

        Args:
            logits: `[rows, heads, classes]` on a batch of fit rows.
            labels: Class indices, `[rows, heads]`.

        Returns:
            `[rows, heads]`, which the engine averages, with class weights if `balanced`.
        """
        return self._select_supervised_loss()(logits, labels)

    def _select_distillation_loss(self) -> Loss:
        return KlDistillation(getattr(self, "temperature", Recipe.temperature))

    def _select_supervised_loss(self) -> Loss:
        return SmoothedCrossEntropy()

    def build_recipe(self, given: Given) -> Recipe:
        """Return `recipe(given)` with this method's losses, where they are not the default ones."""
        return self._add_overrides(self._add_options(self.recipe(given)), type(self))

    def _add_options(self, recipe: Recipe) -> Recipe:
        """The default losses are left out, so that they keep their closed-form kernel."""
        if not isinstance(loss := self._select_distillation_loss(), KlDistillation):
            recipe = replace(recipe, distillation_loss=CustomLoss(loss, capturable=True))
        if (loss := self._select_supervised_loss()) != SmoothedCrossEntropy():
            recipe = replace(recipe, supervised_loss=CustomLoss(loss, capturable=True))
        return recipe

    def _add_overrides(self, recipe: Recipe, declaring_class: type) -> Recipe:
        capturable = vars(declaring_class).get("capturable_losses", False)
        if self.overrides("compute_distillation_loss"):
            loss = CustomLoss(self.compute_distillation_loss, capturable)
            recipe = replace(recipe, distillation_loss=loss)
        if self.overrides("compute_supervised_loss"):
            loss = CustomLoss(self.compute_supervised_loss, capturable)
            recipe = replace(recipe, supervised_loss=loss)
        return recipe

    @classmethod
    def overrides(cls, function_name: str) -> bool:
        """Return whether this class replaces `GradientMethod`'s function of that name."""
        return getattr(cls, function_name) is not getattr(GradientMethod, function_name)

    @classmethod
    def start(cls, given: Given, fit: Rows) -> Weights:
        """The weights in which a client's model differs from `given.model` before training."""
        return {}

    def compile(self, given: Given) -> Iterable[Model]:
        models = {client: model for _, client, model in self.compile_grid([self], given)}
        return [models[client] for client in sorted(models)]

    @classmethod
    def compile_grid(cls, grid: Sequence[Self], given: Given) -> Iterator[tuple[int, int, Model]]:
        """Rates and KD weights train side by side; at a constant rate, steps are snapshots.

        Points with an overridden loss share a training unless it reads a field that they vary.
        """
        groups: dict[tuple[type, Recipe], list[int]] = {}
        steps = []
        for point, method in enumerate(grid):
            recipe = method._add_options(method.recipe(given))
            steps.append(recipe.steps)
            shared = replace(recipe, steps=0) if recipe.schedule == "constant" else recipe
            groups.setdefault((type(method), shared), []).append(point)
        starts = [cls.start(given, fit) for fit in given.fit] if cls.per_client else []
        pending, finished = list(groups.items()), set()
        while pending:
            (kind, recipe), points = pending.pop(0)
            methods = {point: grid[point] for point in points}
            try:
                for point, client, model in cls._train_points(
                    methods, steps, recipe, starts, given
                ):
                    if (point, client) not in finished:
                        finished.add((point, client))
                        yield point, client, model
            except VaryingFieldError as error:
                values = [getattr(grid[point], error.field_name) for point in points]
                parts: dict[int, list[int]] = {}
                for point, value in zip(points, values, strict=True):
                    parts.setdefault(values.index(value), []).append(point)
                pending += [((kind, recipe), part) for part in parts.values()]

    @classmethod
    def _train_points(
        cls,
        methods: Mapping[int, Self],
        steps: Sequence[int],
        recipe: Recipe,
        starts: Sequence[Weights],
        given: Given,
    ) -> Iterator[tuple[int, int, Model]]:
        """One training for `methods` by point, each of which ends at its entry of `steps`."""
        kind = type(next(iter(methods.values())))
        if kind.overrides("compute_distillation_loss") or kind.overrides("compute_supervised_loss"):
            recipe = merge_methods(list(methods.values()))._add_overrides(recipe, kind)
        settings: dict[tuple[float, float], dict[int, list[int]]] = {}
        for point, method in methods.items():
            by_steps = settings.setdefault((method.rate, method.distillation_weight()), {})
            by_steps.setdefault(steps[point], []).append(point)
        newcomers = list(zip(given.clients, given.fit, starts, strict=True)) if starts else []
        members, destinations = [], {}
        for (rate, kd_weight), by_steps in settings.items():
            for index, (client, fit, start) in enumerate(newcomers or [("shared", None, None)]):
                name = f"{client} (rate {rate}, KD weight {kd_weight})"
                members.append(Member(name, given.stream(client), rate, fit, kd_weight, start))
                destinations[name] = by_steps, index
        *snapshots, last_step = sorted({steps[point] for point in methods})
        recipe = replace(recipe, steps=last_step, snapshots=tuple(snapshots))
        anchors = given.anchors if Need.HANDOFF in cls.needs else None
        for trained in train(given.model, members, recipe, anchors, given.engine):
            by_steps, index = destinations[trained.name]
            for point in by_steps.get(trained.step, ()):
                yield point, index, trained


class DistillingMethod(GradientMethod):
    """The settings of the distillation term. The two class weights apply to "decoupled" only."""

    temperature: PositiveFloat = 2.0
    anchor_batch: PositiveInt = 128
    distillation: Literal["kl", "decoupled"] = "kl"
    target_class_weight: NonNegativeFloat = DecoupledDistillation.target_weight
    non_target_class_weight: NonNegativeFloat = DecoupledDistillation.non_target_weight
    logit_standardization: bool = False

    def _select_distillation_loss(self) -> Loss:
        loss: Loss = KlDistillation(self.temperature)
        if self.distillation == "decoupled":
            weights = self.target_class_weight, self.non_target_class_weight
            loss = DecoupledDistillation(self.temperature, *weights)
        return StandardizedDistillation(loss) if self.logit_standardization else loss


class Local(GradientMethod):
    """Cross-entropy on the newcomer's fit labels: what it gets by training alone."""

    needs = frozenset({Need.FIT_LABELS})
    per_client = True

    steps: PositiveInt = 200
    fit_batch: PositiveInt = 32
    balanced: bool = False
    label_smoothing: float = Field(default=0.0, ge=0, lt=1)

    def _select_supervised_loss(self) -> Loss:
        return SmoothedCrossEntropy(self.label_smoothing)

    def recipe(self, given: Given) -> Recipe:
        return Recipe(
            self.steps,
            weight_decay=self.weight_decay,
            fit_batch=self.fit_batch,
            balanced=self.balanced,
        )

    def planned_steps(self, anchors: int) -> int:
        return self.steps


class JointDistillation(Local, DistillingMethod):
    """Cross-entropy on the fit labels, plus `kd_weight` × T² × KL to the responses."""

    needs = frozenset({Need.FIT_LABELS, Need.HANDOFF})

    kd_weight: NonNegativeFloat = 1.0

    def recipe(self, given: Given) -> Recipe:
        local = super().recipe(given)
        return replace(local, temperature=self.temperature, anchor_batch=self.anchor_batch)

    def distillation_weight(self) -> float:
        return self.kd_weight


class PureDistillation(DistillingMethod):
    """T² × KL to the responses alone. The validation anchors choose the checkpoint."""

    needs = frozenset({Need.HANDOFF})
    per_client = False

    rate: PositiveFloat = 8e-4
    epochs: PositiveInt = 100
    steps: PositiveInt | None = None  # instead of epochs
    validate_every: PositiveInt | None = None  # steps; by default every epoch

    def recipe(self, given: Given) -> Recipe:
        anchors = given.anchors
        epoch = ceil(len(anchors.fit) / self.anchor_batch)
        return Recipe(
            self.planned_steps(len(anchors.fit)),
            weight_decay=self.weight_decay,
            temperature=self.temperature,
            anchor_batch=self.anchor_batch,
            validate_every=(self.validate_every or epoch) if anchors.validation else None,
        )

    def distillation_weight(self) -> float:
        return 1.0

    def planned_steps(self, anchors: int) -> int:
        return self.steps or self.epochs * ceil(anchors / self.anchor_batch)


Joint, Pure = JointDistillation, PureDistillation  # as study files name them
