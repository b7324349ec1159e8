"""Dividing a federation's clients by how alike their updates are (Sattler et al., 2020)."""

from collections.abc import Mapping

import numpy as np
import torch
from scipy.cluster.hierarchy import cut_tree, linkage
from scipy.spatial.distance import pdist
from torch import Tensor, nn

from fednbo.errors import InputError
from fednbo.federation.aggregation import flattened
from fednbo.federation.clients import Clients
from fednbo.federation.server import Server
from fednbo.federation.spec import Federation
from fednbo.hashing import stream_seed
from fednbo.training import Engine, Rows, resolve
from fednbo.training.feed import upload_array
from fednbo.training.guard import prepare
from fednbo.training.network import Network

SKETCH = 1 << 15  # coordinates kept of each update: enough for a cosine, whatever the model's size


def cluster_clients(
    model: nn.Module,
    clients: Mapping[str, Rows],
    settings: Federation,
    *,
    seed: int,
    engine: Engine = Engine(),
) -> list[list[str]]:
    """One forced split into `settings.clusters`, the largest first.

    Every client sends one update from `model`'s weights, which should be the global model's.
    Complete linkage on the updates' cosine distances then groups the clients.
    """
    if len(clients) < settings.clusters:
        raise InputError(
            f"federation.clusters is {settings.clusters}, but only {len(clients)} source "
            "client(s) can take part. Lower it."
        )
    network = prepare(model, next(iter(clients.values())).inputs, resolve(engine))
    pool = Clients(network, clients, settings, engine)
    updates = _sketches(network, pool, settings, seed).double().numpy()
    # An update of zeros points nowhere, so it counts as unrelated to every other.
    distances = np.nan_to_num(pdist(updates, "cosine"), nan=1.0)
    members = cut_tree(linkage(distances, "complete"), settings.clusters)[:, 0]
    names = np.array(pool.names, dtype=object)
    clusters = [names[members == cluster].tolist() for cluster in range(settings.clusters)]
    return sorted(clusters, key=len, reverse=True)


def _sketches(network: Network, pool: Clients, settings: Federation, seed: int) -> Tensor:
    """[clients, at most SKETCH]: the same random coordinates of each client's update."""
    weights = Server.start(network, settings).weights
    size = sum(weights[name].numel() for name in network.learned)
    random = np.random.default_rng(stream_seed(seed, "sketch"))
    coordinates = random.choice(size, min(size, SKETCH), replace=False)
    indices = upload_array(coordinates, network.placement.device)
    sketches = []
    for start in range(0, len(pool.names), pool.per_round):
        # A cohort is always full, so the last one wraps around.
        cohort = [(start + place) % len(pool.names) for place in range(pool.per_round)]
        seeds = [stream_seed(seed, "cluster", pool.names[client]) for client in cohort]
        updates = flattened(pool.updates(weights, cohort, seeds), network.learned)
        sketches.append(updates.index_select(1, indices))
    return torch.cat(sketches)[: len(pool.names)].cpu()
