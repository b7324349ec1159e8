"""ATP (Bao et al., 2023): the federation learns how far each tensor should adapt without labels."""

import warnings
from collections.abc import Iterable, Sequence
from functools import partial

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

from fednbo import progress
from fednbo.baselines.common import (
    finite_clients,
    refuse_activation_checkpointing,
    shuffled,
    with_tensors,
)
from fednbo.compilers.base import Given, Method, Model, Need
from fednbo.compilers.source import Source, SourceStage
from fednbo.federation.rounds import enlist
from fednbo.schema import Schema
from fednbo.training import Engine, Inputs, Rows, Weights, count, get_logits, resolve, take
from fednbo.training.copying import copy_with_dense_gradients
from fednbo.training.inputs import each, placed


class Adapter:
    """One step of a frozen model, in eval mode, on a batch without labels."""

    def __init__(self, model: nn.Module, schema: Schema, engine: Engine) -> None:
        placement = resolve(engine)
        self.place = placement.device, placement.master
        self._model = copy_with_dense_gradients(model).to(*self.place).eval()
        self._pack_size, self._can_vectorize = engine.pack_size, True
        self._shape = -1, len(schema.heads), len(schema.classes)
        self._learned = {
            name: p.detach() for name, p in self._model.named_parameters() if p.requires_grad
        }
        self.weights = dict(self._learned)  # the tensors that have a rate
        self._statistics: Weights = {}  # of the batch that is passing through
        for name, part in self._model.named_modules():
            if isinstance(part, _BatchNorm) and part.track_running_stats:
                part.forward = partial(self._normalise, name, part)  # type: ignore[method-assign]
                for kind in ("running_mean", "running_var"):
                    self.weights[f"{name}.{kind}"] = part.get_buffer(kind)

    def directions(self, inputs: Inputs) -> Weights:
        """The mean entropy's gradient; for a running statistic, its excess over the batch's."""

        def entropy(learned: Weights) -> tuple[Tensor, Weights]:
            logs = self._logits(learned, inputs).log_softmax(-1)
            return -(logs.exp() * logs).sum(-1).mean(), self._statistics

        with refuse_activation_checkpointing("ATP"):
            gradients, batch = grad(entropy, has_aux=True)(self._learned)
        return {
            name: gradients[name] if name in gradients else weight - batch.get(name, weight)
            for name, weight in self.weights.items()
        }

    def adapted(self, rates: Weights, directions: Weights) -> Weights:
        moved = {name: w - rates[name] * directions[name] for name, w in self.weights.items()}
        return {n: w.clamp(min=0) if n.endswith(".running_var") else w for n, w in moved.items()}

    def slopes(self, rates: Weights, inputs: Inputs, labels: Tensor) -> Weights:
        """How fast the adapted cross-entropy falls with each rate, over √(its tensor's size)."""

        def loss(weights: Weights) -> Tensor:
            logits = self._logits(weights, inputs)
            return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())

        directions = self.directions(inputs)
        gradients = grad(loss)(self.adapted(rates, directions))
        return {n: (gradients[n] * d).sum() / d.numel() ** 0.5 for n, d in directions.items()}

    def compute_client_slopes(self, rates: Weights, inputs: Inputs, labels: Tensor) -> Weights:
        """`slopes_in_turn` under vmap, until that fails, as it does on recurrent layers."""
        if self._can_vectorize:
            try:
                with warnings.catch_warnings(action="ignore"):  # of operators that vmap loops over
                    vectorized = vmap(self.slopes, chunk_size=self._pack_size)
                    return dict(vectorized(rates, inputs, labels))
            except RuntimeError:
                self._can_vectorize = False
        return self.slopes_in_turn(rates, inputs, labels)

    def slopes_in_turn(self, rates: Weights, inputs: Inputs, labels: Tensor) -> Weights:
        """`slopes` for each client along the first axis."""
        found = [
            self.slopes({name: rate[one] for name, rate in rates.items()}, take(inputs, one), own)
            for one, own in enumerate(labels)
        ]
        return {name: torch.stack([slopes[name] for slopes in found]) for name in rates}

    def _logits(self, weights: Weights, inputs: Inputs) -> Tensor:
        self._statistics = {}
        # A copy, since a module may change its input in place.
        output = functional_call(self._model, weights, (each(torch.clone, inputs),))
        return get_logits(output).reshape(self._shape)

    def _normalise(self, name: str, part: _BatchNorm, values: Tensor) -> Tensor:
        """BatchNorm in eval mode. PyTorch's has no gradient for the running statistics."""
        values = values.movedim(1, -1)
        variance, mean = torch.var_mean(values.detach().flatten(0, -2), 0, correction=0)
        self._statistics |= {f"{name}.running_mean": mean, f"{name}.running_var": variance}
        scale = (part.get_buffer("running_var") + part.eps).rsqrt()
        values = (values - part.get_buffer("running_mean")) * scale
        values = (values * part.weight + part.bias if part.affine else values).movedim(-1, 1)
        # timm's normalisation layers apply their own activation.
        return part.get_submodule("act").forward(values) if hasattr(part, "act") else values


def epoch(rows: int, batch: int, *draw: str | int) -> Tensor:
    """Shuffled full batches, [batches, rows]. Stored rows are often sorted by class."""
    batch = min(batch, rows)
    return shuffled(rows, *draw)[: rows - rows % batch].view(-1, batch)


class AtpStage(SourceStage):
    """Each client tunes the rates for one epoch, and the server averages them."""

    fixed_architecture = True

    rounds: PositiveInt = 200
    participation: float = Field(default=0.25, gt=0, le=1)
    batch: PositiveInt = 20
    rate: PositiveFloat = 0.1

    def run(self, source: Source) -> Weights:
        _, able, _ = enlist(source.model, source.clients, source.engine)
        clients = list(able.values())
        adapter = Adapter(source.model, source.schema, source.engine)
        rates = {name: weight.new_zeros(()) for name, weight in adapter.weights.items()}
        per_round = max(1, round(self.participation * len(clients)))
        for round_ in range(self.rounds):
            cohort = shuffled(len(clients), source.seed, "cohort", round_)[:per_round].tolist()
            rows = [clients[one] for one in cohort]
            epochs = [
                epoch(len(clients[one]), self.batch, source.seed, "client", one, round_)
                for one in cohort
            ]
            own = self._tuned(adapter, rates, rows, epochs)
            finite = finite_clients(own, round_, "source.rate")
            rates = {name: tuned[finite].mean() for name, tuned in own.items()}
            progress.report(round_ + 1, self.rounds)
        return {name: rate.cpu() for name, rate in rates.items()}

    def _tuned(
        self,
        adapter: Adapter,
        rates: Weights,
        clients: Sequence[Rows],
        epochs: Sequence[Tensor],
    ) -> Weights:
        """Each client's rates, [clients]. Those with equally large batches step side by side."""
        own = {name: rate.repeat(len(clients)) for name, rate in rates.items()}
        for step in range(max(map(len, epochs))):
            picks = {one: order[step] for one, order in enumerate(epochs) if step < len(order)}
            for size in sorted({len(rows) for rows in picks.values()}):
                alike = [one for one, rows in picks.items() if len(rows) == size]
                batches = [take(clients[one].inputs, picks[one]) for one in alike]
                inputs = placed(each(lambda *parts: torch.stack(parts), *batches), *adapter.place)
                labels = torch.stack([clients[one].labels[picks[one]] for one in alike])
                before = {name: rate[alike] for name, rate in own.items()}
                slopes = adapter.compute_client_slopes(before, inputs, labels.to(adapter.place[0]))
                for name, slope in slopes.items():
                    own[name][alike] += self.rate * slope
        return own

    def planned_steps(self) -> int:
        return 20 * self.rounds  # two passes a batch, and some ten batches an epoch


class Atp(Method):
    """The mean of the models adapted to each unlabeled batch, which is where ATP-online ends."""

    needs = frozenset({Need.SOURCE_STAGE, Need.TARGET_INPUTS})
    per_client = True
    reference = "fedavg"

    starts_from: str | None = "fedavg"
    source: AtpStage = AtpStage()

    def compile(self, given: Given) -> Iterable[Model]:
        adapter = Adapter(given.model, given.schema, given.engine)
        rates = {name: rate.to(*adapter.place) for name, rate in given.left_behind.items()}
        for place, (client, inputs) in enumerate(zip(given.clients, given.unlabeled, strict=True)):
            mean = {name: weight.clone() for name, weight in adapter.weights.items()}
            for seen, rows in enumerate(
                epoch(count(inputs), self.source.batch, given.stream(client))
            ):
                directions = adapter.directions(placed(take(inputs, rows), *adapter.place))
                for name, weight in adapter.adapted(rates, directions).items():
                    mean[name].lerp_(weight.detach(), 1 / (seen + 1))
            progress.report(place + 1, len(given.clients))
            yield with_tensors(given, mean)
