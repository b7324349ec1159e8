"""A round of client-level DP-FedAvg (McMahan et al., 2018).

The cohort and the noise come straight from the operating system. They have no seed, and no state
that a study file, a checkpoint or a handoff could give away.
"""

import os
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from fednbo.errors import InputError
from fednbo.federation.aggregation import compute_clipped_sum, flattened, unflattened
from fednbo.federation.clients import Clients
from fednbo.handoff.header import Guarantee
from fednbo.training import Inputs, Weights
from fednbo.training.feed import upload_array
from fednbo.training.guard import ROWS
from fednbo.training.inputs import each
from fednbo.training.network import Network


def private_update(
    guarantee: Guarantee,
    pool: Clients,
    learned: Weights,
    updates_of: Callable[[Sequence[int]], Weights],
    clients: int,
) -> Weights:
    """For the `learned` weights. `clients` includes those that cannot take part.

    Nothing here may depend on who was drawn, or on whether their updates were finite: not the
    denominator, not an error, and not whether there is noise. This function must never be captured
    in a CUDA graph, which would repeat one round's cohort and noise.
    """
    cohort = np.flatnonzero(secret_uniforms(len(pool.names)).numpy() < guarantee.sampling).tolist()
    size = sum(tensor.numel() for tensor in learned.values())
    noise = guarantee.noise_multiplier * guarantee.clip * torch.special.ndtri(secret_uniforms(size))
    total = upload_array(noise.numpy(), pool.shares.device)
    for start in range(0, len(cohort), pool.per_round):
        updates = updates_of(cohort[start : start + pool.per_round])
        total += compute_clipped_sum(flattened(updates, list(learned)), guarantee.clip)
    return unflattened(total / (guarantee.sampling * clients), learned)


def secret_uniforms(count: int) -> Tensor:
    """In float64, strictly between 0 and 1."""
    bits = np.frombuffer(os.urandom(8 * count), np.uint64) >> np.uint64(12)
    return torch.from_numpy((bits + 0.5) / 2**52)


def stand_in(sample: Inputs) -> Inputs:
    """Made-up rows of the same form, on which to try the model.

    A model may keep something of the first rows that it reads. If those were one client's, they
    would move every other client's update.
    """
    random = torch.Generator().manual_seed(0)

    def like(rows: Tensor) -> Tensor:
        shape = (ROWS, *rows.shape[1:])
        is_float = rows.is_floating_point()  # otherwise tokens or a mask, where 0 may be padding
        return (torch.rand(shape, generator=random) if is_float else torch.ones(shape)).to(rows)

    return each(like, sample)


def check_private(network: Network) -> None:
    """Other buffers simply keep their initial values, but BatchNorm is useless without its own."""
    if network.changed_in_eval:
        raise InputError(
            f"federation.privacy cannot cover the teacher's '{network.changed_in_eval[0]}', which "
            "changes when it merely reads a row. Use a model that stays as it is in eval mode."
        )
    if network.has_batch_statistics:
        raise InputError(
            "federation.privacy cannot cover the statistics of the teacher's BatchNorm layers. "
            "Use GroupNorm or LayerNorm, as 'residual-cnn' and 'mlp' do."
        )
