"""The server: the state that a restart needs, and a round's update of it on the device."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from fednbo.federation.aggregation import aggregate_updates
from fednbo.federation.clients import Clients
from fednbo.federation.spec import Federation
from fednbo.files import check_version, publishing
from fednbo.training import Weights
from fednbo.training.inputs import moved
from fednbo.training.network import Network
from fednbo_kernels.adamw import adamw_step, reference_adamw

FORMAT_VERSION = 1
_TENSORS = ("weights", "best", "previous", "means", "squares")
_FACTS = ("round", "best_round", "best_loss", "failures")


@dataclass
class Server:
    weights: Weights  # learned weights and buffers
    fast: bool  # False once the kernels have failed their check on this device
    best: Weights = field(default_factory=dict)  # those with the lowest holdout loss so far
    previous: Weights = field(default_factory=dict)  # of the round before, under poison
    means: Weights = field(default_factory=dict)  # AdamW's moments, under FedSGD
    squares: Weights = field(default_factory=dict)
    round: int = 0
    best_round: int = 0
    best_loss: float = math.inf
    failures: dict[str, int] = field(default_factory=dict)  # non-finite updates, by client

    @classmethod
    def start(cls, network: Network, settings: Federation) -> "Server":
        place = network.placement.device, network.placement.master
        weights = {name: moved(network.initial[name], *place) for name in network.changing}
        server = cls(_copy(weights), network.fast)
        if settings.poison:
            server.previous = _copy(server.weights)
        if settings.algorithm == "fedsgd":
            server.means = {
                name: torch.zeros_like(server.weights[name]) for name in network.learned
            }
            server.squares = _copy(server.means)
        return server

    def take_back(self) -> None:
        """Return to the weights of the round before, for good."""
        self.weights, self.previous, self.round = self.previous, {}, self.round - 1

    def keep_if_best(self, loss: float) -> None:
        if loss < self.best_loss:
            self.best, self.best_round, self.best_loss = _copy(self.weights), self.round, loss

    def save(self, path: Path, identity: str) -> None:
        tensors = {
            f"{group}/{name}": tensor
            for group in _TENSORS
            for name, tensor in getattr(self, group).items()
        }
        facts = json.dumps({name: getattr(self, name) for name in _FACTS})
        metadata = {"version": str(FORMAT_VERSION), "identity": identity, "facts": facts}
        with publishing(path) as draft:
            draft.write_bytes(save(tensors, metadata))

    def resume(self, path: Path, identity: str) -> None:
        """Take up a saved state. A missing or broken file, or another training's, is no use."""
        try:
            file = safe_open(path, "pt")
        except (FileNotFoundError, SafetensorError):
            return
        device = next(iter(self.weights.values())).device
        with file:
            metadata = file.metadata() or {}
            check_version(path, int(metadata.get("version", 0)), FORMAT_VERSION)
            if metadata.get("identity") != identity:
                return
            vars(self).update(json.loads(metadata["facts"]))
            for key in file.keys():  # noqa: SIM118 (not a dict)
                group, name = key.split("/", 1)
                if name in self.weights:  # version 0.1.0 also saved the constant buffers
                    getattr(self, group)[name] = file.get_tensor(key).to(device, copy=True)


class ServerStep:
    """Updates a `Server`'s tensors in place, so that a CUDA graph can replay the update.

    Only `read_failures` reads the device. Rounds may therefore go on after a failed round, which
    is one without any finite update. They change neither `server.previous` nor the failure counts.

    Args:
        server: Already resumed from its checkpoint.
        pool: The clients, for their names and shares.
        learned: The names in `server.weights` that are not buffers.
        settings: The aggregator and the server's optimiser.
    """

    def __init__(
        self, server: Server, pool: Clients, learned: Sequence[str], settings: Federation
    ) -> None:
        self._server, self._learned, self._settings = server, learned, settings
        self._client_names, self._shares = pool.names, pool.shares
        device = pool.shares.device
        self._rate = server.weights[learned[0]].new_full((1,), settings.rate)
        self._round = torch.full((1,), server.round, device=device)
        self._failed_round = torch.zeros_like(self._round)  # 0 until a round fails
        self._failure_counts = torch.zeros(len(pool.names), dtype=torch.int64, device=device)
        # The pool's fixed buffers. As an argument, they would be copied for every replay.
        self.client_updates: Weights = {}

    def get_state(self) -> list[Tensor]:
        """Return every tensor that a round changes."""
        server = self._server
        groups = server.weights, server.previous, server.means, server.squares
        counters = self._round, self._failed_round, self._failure_counts
        return [*(tensor for group in groups for tensor in group.values()), *counters]

    def aggregate_and_apply(self, cohort: Tensor) -> None:
        """Finish a round with `client_updates`, whose client indices are `cohort` [clients]."""
        shares = self._shares.index_select(0, cohort)
        update, finite = aggregate_updates(
            self.client_updates, shares, self._learned, self._settings
        )
        if finite is not None:
            is_first_failure = (self._failed_round == 0) & ~finite.any()
            self._failed_round += is_first_failure * (self._round + 1)
            self._failure_counts.index_add_(0, cohort, (~finite & (self._failed_round == 0)).long())
        self.apply_update(update)

    def apply_update(self, update: Weights) -> None:
        """Finish a round with an aggregated `update`: weight changes, or FedSGD's gradients."""
        server = self._server
        self._round += 1
        if server.previous:
            is_running = (self._failed_round == 0)[0]
            for name, previous in server.previous.items():
                torch.where(is_running, server.weights[name], previous, out=previous)
        for name, weight in server.weights.items():
            if name in update and name not in server.means:
                change = update[name]
                weight += change if weight.is_floating_point() else change.round().to(weight.dtype)
        if server.means:
            weights, gradients, means, squares = (
                [tensors[name][None] for name in server.means]
                for tensors in (server.weights, update, server.means, server.squares)
            )
            step, decay = self._round.to(self._rate.dtype), self._settings.weight_decay
            descend = adamw_step if server.fast else reference_adamw
            descend(weights, gradients, means, squares, self._rate, step, decay)

    def read_failures(self) -> int | None:
        """Move the device's counts of non-finite updates to `server.failures`, in one read.

        Returns:
            The number of the first round without any finite update, if there was one.
        """
        counters: list[int] = torch.cat([self._failed_round, self._failure_counts]).tolist()
        self._failure_counts.zero_()
        failures = self._server.failures
        for name, count in zip(self._client_names, counters[1:], strict=True):
            if count:
                failures[name] = failures.get(name, 0) + count
        return counters[0] or None


def _copy(weights: Weights) -> Weights:
    return {
        name: tensor.clone(memory_format=torch.contiguous_format)
        for name, tensor in weights.items()
    }
