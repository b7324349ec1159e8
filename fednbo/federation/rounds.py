"""FedAvg and FedSGD (McMahan et al., 2017): the one loop over rounds."""

import hashlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fednbo import progress
from fednbo.errors import InputError
from fednbo.federation.accounting import calibrate
from fednbo.federation.clients import Clients, unfit_reason
from fednbo.federation.poison import faulty_clients
from fednbo.federation.privacy import check_private, private_update, stand_in
from fednbo.federation.server import Server, ServerStep
from fednbo.federation.spec import Federation
from fednbo.handoff import Guarantee
from fednbo.hashing import digest, stream_seed
from fednbo.training import Engine, Member, Rows, Weights, resolve
from fednbo.training.capture import CapturedFunction
from fednbo.training.checks import check_outputs, check_rows
from fednbo.training.feed import Table, upload_array
from fednbo.training.guard import prepare
from fednbo.training.inputs import tensors_of
from fednbo.training.network import Network
from fednbo.training.pack import state_dict

CHECKPOINT_SECONDS = 20.0  # also the longest time until a failed round is detected


@dataclass(frozen=True)
class Federated:
    weights: Weights  # a state_dict on the CPU
    round: int  # the one with the lowest holdout loss; without a holdout, the last
    excluded: dict[str, str]  # clients left out of some or all rounds, with the reason
    guarantee: Guarantee | None = None  # of `weights` alone


def federate(
    model: nn.Module,
    clients: Mapping[str, Rows],
    settings: Federation,
    *,
    seed: int,
    holdout: Rows | None = None,
    engine: Engine = Engine(),
    checkpoint: Path | None = None,
    pool_of: Callable[[Network, Mapping[str, Rows], Federation, Engine], Clients] = Clients,
) -> Federated:
    """Train from `model`'s weights, which are left as they were.

    The state is saved to `checkpoint` every few seconds, and the same call resumes from it.
    `pool_of` makes the clients' side of a round, for those that train in a way of their own;
    their `updates` must return views of the same buffers in every round, which a CUDA graph reads.
    Under privacy the number of `clients` is public, and no `holdout` chooses the round.
    Under poison, the faulty clients' rows must come `poisoned`; their updates are scaled here.
    """
    network, able, excluded = enlist(model, clients, engine, private=bool(settings.privacy))
    settings.check_population(len(clients))
    settings.check_cohort(len(able))
    guarantee = None
    if settings.privacy:
        check_private(network)
        guarantee, holdout = calibrate(settings, len(clients)), None
    pool = pool_of(network, able, settings, engine)
    held = None
    if holdout:
        check_rows("holdout", holdout, network.outputs)
        held = Table([holdout], settings.balanced, network.input_placement)
    server = Server.start(network, settings)
    if checkpoint:
        facts = [
            settings.model_dump(),
            engine.model_dump() | {"cuda_graph": False},  # a graph does not change the result
            seed,
            repr(model),
            pool.names,
            excluded,
        ]
        identity = digest([facts, pool.table.sizes, *_digests(network, pool.table, held)])
        server.resume(checkpoint, identity)

    faulty = faulty_clients(settings.poison, clients)
    use_graph = engine.cuda_graph and network.placement.device.type == "cuda"
    runner = _RoundRunner(
        server, pool, network.learned, settings, seed, faulty, len(clients), guarantee, use_graph
    )
    saved_at = time.monotonic()
    while server.round < settings.rounds:
        runner.run_round()
        is_last = server.round == settings.rounds
        is_holdout_check = held and (is_last or server.round % settings.validate_every == 0)
        is_checkpoint_due = time.monotonic() - saved_at >= CHECKPOINT_SECONDS
        if (is_last or is_holdout_check or is_checkpoint_due) and (error := runner.read_error()):
            if not (settings.poison and server.round):
                raise InputError(error)
            server.take_back()  # a simulated attack that succeeds is a result
            break
        if held and is_holdout_check:
            logits = pool.pack(server.weights, [seed]).logits(held.parts[0])[0]
            server.keep_if_best(_cross_entropy(logits, held))
        if is_checkpoint_due:
            if checkpoint:
                server.save(checkpoint, identity)
            saved_at = time.monotonic()
        progress.report(server.round, settings.rounds)

    if held and not server.best and not settings.poison:
        raise InputError(
            "The holdout loss was never finite. Check the holdout rows, or lower the rate."
        )
    for name, count in sorted(server.failures.items()):
        excluded[name] = f"its update was not finite in {count} round(s)"
    template = {key: tensor.cpu() for key, tensor in model.state_dict().items()}
    weights = state_dict(network, template, server.best or server.weights)
    return Federated(weights, server.best_round or server.round, excluded, guarantee)


class _RoundRunner:
    """Draws a cohort, trains it and updates the server. Only `read_error` reads the device."""

    def __init__(
        self,
        server: Server,
        pool: Clients,
        learned: list[str],
        settings: Federation,
        seed: int,
        faulty_names: set[str],
        client_count: int,  # includes the excluded clients
        guarantee: Guarantee | None,
        use_graph: bool,
    ) -> None:
        self._server, self._pool, self._settings, self._seed = server, pool, settings, seed
        self._faulty_names, self._client_count = faulty_names, client_count
        self._guarantee, self._device = guarantee, pool.shares.device
        self._learned = {name: server.weights[name] for name in learned}
        self._step = step = ServerStep(server, pool, learned, settings)
        aggregator = "private" if guarantee else settings.aggregator
        weight_count = sum(tensor.numel() for tensor in self._learned.values())
        self._update_server = CapturedFunction(
            step.apply_update if guarantee else step.aggregate_and_apply,
            step.get_state,
            f"the server's {settings.algorithm} update ({aggregator}, {pool.per_round:,} clients, "
            f"{weight_count:,} weights)",
            use_graph,
        )

    def run_round(self) -> None:
        if self._guarantee:
            self._update_server(
                private_update(
                    self._guarantee,
                    self._pool,
                    self._learned,
                    self._compute_updates,
                    self._client_count,
                )
            )
        else:
            cohort = self._draw_cohort(self._server.round)
            self._step.client_updates = self._compute_updates(cohort)
            self._update_server(upload_array(np.array(cohort), self._device))
        self._server.round += 1

    def read_error(self) -> str | None:
        """Return why training cannot go on, if so, with `server.round` at the last full round."""
        server = self._server
        if failed_round := self._step.read_failures():
            server.round = failed_round - 1
            name = self._pool.names[self._draw_cohort(server.round)[0]]
            return (
                f"No client's update was finite in round {failed_round} ('{name}', for one). "
                "Lower the federation's rate, or scale the inputs."
            )
        is_last = server.round == self._settings.rounds  # otherwise the next round fails
        if is_last and not all(weight.isfinite().all() for weight in self._learned.values()):
            return "The last round's weights overflowed. Lower the federation's rate."
        return None

    def _draw_cohort(self, round_index: int) -> list[int]:
        random = np.random.default_rng(stream_seed(self._seed, "cohort", round_index))
        cohort = random.choice(len(self._pool.names), self._pool.per_round, replace=False)
        return sorted(cohort.tolist())

    def _compute_updates(self, cohort: Sequence[int]) -> Weights:
        names = [self._pool.names[client] for client in cohort]
        seeds = [stream_seed(self._seed, "client", name, self._server.round) for name in names]
        updates = self._pool.updates(self._server.weights, cohort, seeds)
        poison = self._settings.poison
        if poison and poison.scale != 1:
            is_faulty = [name in self._faulty_names for name in names]
            indices = upload_array(np.flatnonzero(is_faulty), self._device)
            for name in self._learned:
                scaled = updates[name].index_select(0, indices) * poison.scale
                updates[name].index_copy_(0, indices, scaled)
        return updates


def enlist(
    model: nn.Module, clients: Mapping[str, Rows], engine: Engine, private: bool = False
) -> tuple[Network, dict[str, Rows], dict[str, str]]:
    """The model made ready for packs, the clients that can take part, and the others' reasons."""
    sample = next((clients[name].inputs for name in sorted(clients) if clients[name]), None)
    if sample is None:
        raise InputError("No client has any rows. A federation needs at least one that does.")
    network = prepare(model, stand_in(sample) if private else sample, resolve(engine))
    inputs = [tensor for rows in clients.values() for tensor in tensors_of(rows.inputs)]
    floats = [tensor for tensor in inputs if tensor.is_floating_point() and tensor.numel()]
    # One pass over all inputs spares a check of each client, unless some value is extreme.
    are_inputs_finite = bool(nn.utils.get_total_norm(floats).isfinite())
    able, excluded = {}, {}
    for name, rows in sorted(clients.items()):
        needs_check = len(rows) < 2 or not are_inputs_finite
        if needs_check and (reason := unfit_reason(rows, network)):
            excluded[name] = reason
        else:
            able[name] = rows
    check_outputs(network, [Member(name, 0, 0, rows) for name, rows in able.items()], None)
    if not able:
        name, reason = next(iter(excluded.items()))
        raise InputError(f"No client can take part. Correct their rows; for '{name}', {reason}.")
    return network, able, excluded


def _cross_entropy(logits: Tensor, held: Table) -> float:
    """Of logits [heads × classes, rows], averaged over heads."""
    labels, weights = held.labels.T, held.weights.T
    scores = logits.to(weights.dtype).unflatten(0, (len(labels), -1))
    losses = functional.cross_entropy(scores, labels, reduction="none")
    return float(((losses * weights).sum(1) / weights.sum(1)).mean())


def _digests(network: Network, *tables: Table | None) -> Iterator[str]:
    """Of the starting weights and all rows, so that no other training's state is taken up."""
    tensors = list(network.initial.values())
    for table in filter(None, tables):
        tensors += [table.labels, *(tensor for part in table.parts for tensor in tensors_of(part))]
    for tensor in tensors:
        yield hashlib.sha256(
            tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data
        ).hexdigest()
