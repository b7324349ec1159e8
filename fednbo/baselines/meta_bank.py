"""HeteroFedTTA's federation: clients meta-train models of their own and share only responses."""

from collections.abc import Callable
from itertools import islice

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from fednbo import progress
from fednbo.baselines.adaptation import DECAY, MOST_GRADIENT_NORM, Learner, divergence, dual_loss
from fednbo.compilers.source import Source, SourceStage
from fednbo.errors import InputError
from fednbo.federation.rounds import enlist
from fednbo.hashing import hash_order, stream_seed
from fednbo.training import Inputs, Rows, Weights, resolve, take
from fednbo.training.copying import copy_model
from fednbo.training.inputs import placed

BASE, ADAPTED = "base", "adapted"
ADAPTER_MOMENTUM = 0.9
RATE_DECAY = 0.99**0.1  # a sweep


class MetaBank(SourceStage):
    """Leaves two tables [anchors, heads, classes]: mean logits before and after adapting."""

    fixed_architecture = False

    sweeps: PositiveInt = 1
    clients: PositiveInt | None = None  # the first in hash order; by default all
    digest_steps: NonNegativeInt = 20
    revisit_steps: NonNegativeInt = 20
    batch: PositiveInt = 64
    rate: PositiveFloat = 0.01
    inner_rate: NonNegativeFloat = 0.1
    base_weight: NonNegativeFloat = 1.0
    prox_weight: NonNegativeFloat = 0.0

    def run(self, source: Source) -> Weights:
        placement = resolve(source.engine)
        device, dtype = placement.device, placement.master
        anchors = placed(source.anchors, device, dtype)
        start = Learner(source.model, source.schema, self.batch, source.seed).to(dtype)
        _, able, _ = enlist(source.model, source.clients, source.engine)
        names = hash_order(able, source.seed, "meta bank")[: self.clients]
        with start.to(device).differentiable(source.seed):
            tables = self._responses(start, anchors)
        start.cpu()
        learners: dict[str, Learner] = {}
        for sweep in range(self.sweeps):
            total = torch.zeros_like(tables)
            for place, name in enumerate(names):
                learner = (learners.pop(name, None) or copy_model(start)).to(device)
                own = source.clients[name]
                rows = Rows(placed(own.inputs, device, dtype), own.labels.to(device))
                with learner.differentiable(stream_seed(source.seed, "meta bank", name, sweep)):
                    self._turn(learner, rows, anchors, tables, self.rate * RATE_DECAY**sweep)
                    total += self._responses(learner, anchors)
                if not total.isfinite().all():
                    raise InputError(
                        f"The meta bank diverged on client '{name}' in sweep {sweep + 1}. "
                        "Lower source.rate or source.inner_rate."
                    )
                if sweep + 1 < self.sweeps:
                    learners[name] = learner.cpu()
                progress.report(sweep * len(names) + place + 1, self.sweeps * len(names))
            tables = total / len(names)
        base, adapted = tables.cpu().chunk(2, dim=1)
        return {BASE: base.contiguous(), ADAPTED: adapted.contiguous()}

    def planned_steps(self) -> int:
        return self.sweeps * (self.clients or 100) * (self.digest_steps + self.revisit_steps)

    def revisit_loss(self, learner: Learner, rows: Rows, start: Tensor | None) -> Tensor:
        """Cross-entropy after the inner step, plus the pull toward the logits at the `start`."""
        before, after = learner.before_and_after(rows.inputs, self.inner_rate)
        loss = functional.cross_entropy(after.flatten(0, 1), rows.labels.flatten())
        return loss if start is None else loss + self.prox_weight * divergence(start, before)

    def _turn(
        self, learner: Learner, rows: Rows, anchors: Inputs, tables: Tensor, rate: float
    ) -> None:
        """One client's part of a sweep: digest the tables, then revisit its own labels."""

        def digest(index: Tensor) -> Tensor:
            inputs = take(anchors, index)
            return dual_loss(learner, inputs, tables[index], self.inner_rate, self.base_weight)

        def revisit(index: Tensor) -> Tensor:
            batch = Rows(take(rows.inputs, index), rows.labels[index])
            with torch.no_grad():
                start = frozen.logits(batch.inputs) if frozen else None
            return self.revisit_loss(learner, batch, start)

        self._descend(learner, digest, len(tables), self.digest_steps, rate)
        frozen = copy_model(learner) if self.prox_weight else None
        self._descend(learner, revisit, len(rows), self.revisit_steps, rate)

    def _descend(
        self, learner: Learner, loss: Callable[[Tensor], Tensor], rows: int, steps: int, rate: float
    ) -> None:
        model, adapter = [*learner.learned.values()], [*learner.adapter.parameters()]
        groups = [{"params": model}, {"params": adapter, "momentum": ADAPTER_MOMENTUM}]
        optimizer = torch.optim.SGD(groups, rate, weight_decay=DECAY)  # type: ignore[arg-type]
        for _ in range(steps):
            index = torch.randperm(max(rows, 2))[: self.batch] % rows  # BatchNorm needs two rows
            torch.autograd.backward(loss(index))
            for network in (model, adapter):
                nn.utils.clip_grad_norm_(network, MOST_GRADIENT_NORM)
            optimizer.step()
            optimizer.zero_grad()

    def _responses(self, learner: Learner, anchors: Inputs) -> Tensor:
        """[anchors, 2 × heads, classes]: before and after a copy adapts to all the anchors."""
        return torch.cat(
            [*islice(copy_model(learner).adapting(anchors, self.inner_rate), 2)], dim=1
        )
