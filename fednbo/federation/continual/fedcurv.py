"""FedCurv (Shoham et al., 2019): weights stay near those that other models depend on.

A client's loss gains strength × Σ F(θ − θ*)², with F a model's diagonal Fisher information at its
weights θ*. The sum is over the other clients' models of the previous round, as published, and over
every client's model at the end of each earlier task, or nothing would remember those.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from fednbo.federation.continual.learners import Learners, Past, member_logits
from fednbo.hashing import stream_seed
from fednbo.training import Weights
from fednbo.training.feed import FitBatch, Table, upload_array
from fednbo.training.forward import ForwardPass
from fednbo.training.network import Network
from fednbo.training.pack import Pack, finite_members


class FedCurv(Learners):
    _terms: tuple[Weights, Weights] = ({}, {})  # F and Fθ* of the latest round, [clients, ...]

    def updates(
        self, weights: Weights, cohort: Sequence[int], seeds: Sequence[int], stacked: bool = False
    ) -> Weights:
        updates = super().updates(weights, cohort, seeds, stacked)
        each = []
        for client, seed in zip(cohort, seeds, strict=True):
            random = np.random.default_rng(stream_seed(seed, "fisher"))
            rows = random.permutation(self.table.sizes[client])[: self.spec.fisher_rows]
            own = {name: tensor[client] for name, tensor in self.own.items()}
            each.append(
                fisher_information(
                    self._network, self.evaluation, own, self.table, client, rows.tolist()
                )
            )
        fisher = {name: torch.stack([own[name] for own in each]) for name in each[0]}
        weighted = {name: f * self.own[name] for name, f in fisher.items()}
        failed = ~finite_members(list(weighted.values()))
        for tensor in (*fisher.values(), *weighted.values()):
            # Or one client's NaN would reach all the others.
            tensor.masked_fill_(failed.view(-1, *[1] * (tensor.ndim - 1)), 0)
        self._terms = fisher, weighted
        return updates

    def finished(self, aggregated: Weights) -> Past:
        fisher, weighted = self._sums(np.ones(len(self.names)))
        return replace(super().finished(aggregated), fisher=fisher, weighted=weighted)

    def _descend(self, pack: Pack, batches: Iterable[FitBatch], clients: Sequence[int]) -> None:
        fisher, weighted = self._sums(1 - np.eye(len(self.names))[list(clients)])
        # The penalty takes an implicit step, which unlike a plain one is stable at any strength.
        stride = 2 * self._settings.rate * self.strength
        kept = {name: 1 / (1 + stride * f) for name, f in fisher.items()}
        added = {name: stride * weighted[name] * share for name, share in kept.items()}
        for batch in batches:
            pack.step(None, batch)
            pulled = {name: added[name].addcmul(pack.state[name], kept[name]) for name in kept}
            pack.load_weights(pulled)

    def _sums(self, counted: NDArray[np.float64]) -> list[Weights]:
        """ΣF and ΣFθ* of the earlier tasks and of the `counted` [..., clients] latest models."""
        factors = upload_array(counted, self._network.placement.device)
        return [
            earlier
            | {
                name: torch.tensordot(factors.to(terms), terms, dims=1) + earlier.get(name, 0)
                for name, terms in latest.items()
            }
            for earlier, latest in zip(
                (self.past.fisher, self.past.weighted), self._terms, strict=True
            )
        ]


@torch.enable_grad()
def fisher_information(
    network: Network,
    forward: ForwardPass,
    weights: Weights,
    table: Table,
    client: int,
    rows: Sequence[int],
) -> Weights:
    """The mean over the client's `rows` of each row's squared gradient: the empirical Fisher."""
    index = upload_array(np.array(rows) + table.starts[client], table.placement.device)
    total = {name: torch.zeros_like(weights[name]) for name in network.learned}
    # Each row is a member of its own, so that the gradients come apart.
    for part in index[:, None].split(network.pack_size(len(rows), 1, None)):
        members, labels = len(part), table.labels[part].mT
        batch = FitBatch(table.gather([client] * members, part), labels, labels, None)
        leaves = {
            name: weights[name].expand(members, *own.shape).requires_grad_()
            for name, own in total.items()
        }
        logits = member_logits(network, forward, weights | leaves, batch)
        loss = functional.cross_entropy(logits.movedim(2, 1), labels, reduction="sum")
        found = torch.autograd.grad(loss, [*leaves.values()], materialize_grads=True)
        for own, gradient in zip(total.values(), found, strict=True):
            own += gradient.square().sum(0) / len(rows)
    return total
