"""Distilling the previous local and global models, on the current task's rows.

From the second task on, a client's loss is its cross-entropy plus strength × T² × the mean KL from
its own model at the end of the previous task, and from the global model of the previous round.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import torch

from fednbo.federation.continual.learners import Learners, member_logits
from fednbo.training import Weights
from fednbo.training.feed import FitBatch, upload_array
from fednbo.training.pack import Pack


class Distilling(Learners):
    def _descend(self, pack: Pack, batches: Iterable[FitBatch], clients: Sequence[int]) -> None:
        if not self.past.own:
            return super()._descend(pack, batches, clients)
        indices = upload_array(np.array(clients), self._network.placement.device)
        previous = {name: stacked[indices] for name, stacked in self.past.own.items()}
        rate = self._settings.rate * self.strength
        for batch in batches:
            gradients = self._gradients(pack.state, [previous, self.received], batch)
            pack.step(None, batch)
            stepped = {name: pack.state[name].add(g, alpha=-rate) for name, g in gradients.items()}
            pack.load_weights(stepped)

    @torch.enable_grad()
    def _gradients(self, weights: Weights, teachers: list[Weights], batch: FitBatch) -> Weights:
        """Of the distillation term. A pack's own has one teacher for all its members."""
        network, temperature = self._network, self.spec.temperature
        leaves = {name: weights[name].detach().requires_grad_() for name in network.learned}
        logits = member_logits(network, self.evaluation, weights | leaves, batch)
        with torch.no_grad():
            models = [
                logits,
                *(member_logits(network, self.evaluation, teacher, batch) for teacher in teachers),
            ]
            chances = (torch.stack(models) / temperature).softmax(-2)
            of_logits = temperature * (chances[0] - chances[1:].mean(0)) * batch.weights[:, :, None]
        found = torch.autograd.grad(logits, [*leaves.values()], of_logits, materialize_grads=True)
        return dict(zip(leaves, found, strict=True))
