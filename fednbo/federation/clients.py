"""The clients' side of a round: each is a member of a pack, and sees only its own rows."""

import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from fednbo.engine_log import logger
from fednbo.federation.spec import Federation
from fednbo.training import Engine, Member, Recipe, Rows, Weights
from fednbo.training.capture import (
    CapturedFunction,
    can_capture,
    release_graph_memory,
    should_record_calls,
)
from fednbo.training.feed import FitBatch, FitDraw, FitFeed, Table, class_sizes, upload_array
from fednbo.training.inputs import tensors_of
from fednbo.training.network import Network
from fednbo.training.pack import Pack, finite_members, make_random_states
from fednbo.training.placement import is_out_of_memory


def _uses_cuda_graphs(engine: Engine, device: torch.device) -> bool:
    return engine.cuda_graph and device.type == "cuda"


class Clients:
    """The clients that take part, numbered in the order of their names.

    On a GPU, the work of a full pack of them is one CUDA graph, which serves every cohort.
    """

    is_capturable: ClassVar[bool] = True  # False if `_descend` depends on Python state

    def __init__(
        self,
        network: Network,
        clients: Mapping[str, Rows],
        settings: Federation,
        engine: Engine,
        momentum: float = 0.0,
        clip: float = math.inf,
    ) -> None:
        self.names = sorted(clients)
        self.per_round = settings.cohort(len(clients))
        self._network, self._settings = network, settings
        rows = [clients[name] for name in self.names]
        device, master = network.placement.device, network.placement.master
        self.table = table = Table(
            rows, False, network.input_placement, joined=device.type != "cpu"
        )
        if settings.balanced:  # over the federation: one client may hold a single class
            table.weights /= class_sizes(table.labels)
        # What each client's update counts for: its rows, by their weights.
        row_weights = table.weights.mean(1).cpu().numpy()
        self.shares = upload_array(np.add.reduceat(row_weights, table.starts[:-1]), device)
        self._recipe = Recipe(
            steps=settings.local_steps if settings.algorithm == "fedavg" else 1,
            optimizer="sgd",
            weight_decay=settings.weight_decay,
            momentum=momentum,
            clip=clip,
            fit_batch=settings.batch,
        )
        self._batch_sizes = [min(settings.batch, size) for size in table.sizes]
        self._captured = (
            self.is_capturable
            and _uses_cuda_graphs(engine, device)
            and (network.tolerates_padding or len(set(self._batch_sizes)) == 1)
            and can_capture(network, self._recipe)
        )
        row_count = max(self._batch_sizes)
        size = network.pack_size(self.per_round, row_count, engine.pack_size, self._captured)
        self._pack_size = min(size, self.per_round)
        logger.info("Pack size %d for the clients of %s.", self._pack_size, network.describe())
        self._packs: dict[int, Pack] = {}
        # On a CPU the rows are gathered by client, so only the step itself can be replayed.
        self._records_steps = not self._captured and should_record_calls(
            network, self._recipe, row_count
        )
        self._recorded_steps: dict[int, Callable[..., None]] = {}
        self._graphs: dict[tuple[int, int], CapturedFunction] = {}
        self._updates = {
            name: torch.empty(
                self.per_round, *network.initial[name].shape, device=device, dtype=master
            )
            for name in network.changing
        }

    def pack(self, weights: Weights, seeds: Sequence[int]) -> Pack:
        """A pack whose members all start from `weights`. Later calls reuse it."""
        pack = self._get_pack(len(seeds))
        pack.restart(weights, make_random_states(seeds, self._network.placement.device))
        return pack

    def updates(
        self, weights: Weights, cohort: Sequence[int], seeds: Sequence[int], stacked: bool = False
    ) -> Weights:
        """What the `cohort` sends back, each tensor [clients, ...], valid until the next call.

        That is the change in every weight and buffer; under FedSGD, the weights' gradients.
        If `weights` are `stacked`, [clients, ...], each client starts from its own.
        """
        weights = {name: weights[name] for name in self._updates}
        sizes = [self._batch_sizes[client] for client in cohort]
        if self._network.packed and not self._network.tolerates_padding and sizes != sorted(sizes):
            return self._update_by_size(weights, cohort, seeds, stacked, sizes)
        start = 0
        while start < len(cohort):
            stop = min(start + self._pack_size, len(cohort))
            if not self._network.tolerates_padding:
                stop = start + sizes[start:stop].count(sizes[start])
            sent = {name: t[start:stop] for name, t in weights.items()} if stacked else weights
            try:
                self._run_pack(sent, cohort[start:stop], seeds[start:stop], start)
                start = stop
            except RuntimeError as error:
                if self._pack_size == 1 or not is_out_of_memory(error):
                    raise
                self._pack_size //= 2
                self._packs, self._graphs, self._recorded_steps = {}, {}, {}
                release_graph_memory()
                logger.info("Out of memory, so pack size %d for the clients.", self._pack_size)
        return {name: update[: len(cohort)] for name, update in self._updates.items()}

    def _update_by_size(
        self,
        weights: Weights,
        cohort: Sequence[int],
        seeds: Sequence[int],
        stacked: bool,
        sizes: list[int],
    ) -> Weights:
        """Work in the order of the batch `sizes`, so that clients with equal ones share packs."""
        order = np.argsort(sizes, kind="stable")
        indices = upload_array(order, self._network.placement.device)
        sent = {name: tensor[indices] for name, tensor in weights.items()} if stacked else weights
        cohort, seeds = ([values[index] for index in order.tolist()] for values in (cohort, seeds))
        updates = Clients.updates(self, sent, cohort, seeds, stacked)
        return {name: t.index_copy_(0, indices, t.clone()) for name, t in updates.items()}

    def _get_pack(self, size: int) -> Pack:
        if size not in self._packs:
            # Under privacy, cohorts come in every size.
            kept = 1, self._pack_size, self.per_round % self._pack_size
            self._packs = {count: pack for count, pack in self._packs.items() if count in kept}
            members = [Member("", 0, self._settings.rate)] * size
            self._packs[size] = pack = Pack(self._network, members, self._recipe)
            if self._records_steps and size == self._pack_size:
                description = f"a client's step of {self._network.describe()}"
                step = CapturedFunction(pack.step, pack.get_mutable_tensors, description, True)
                self._recorded_steps = {size: step}
        return self._packs[size]

    def _run_pack(
        self, weights: Weights, clients: Sequence[int], seeds: Sequence[int], start: int
    ) -> None:
        """Write the updates of `clients` from index `start` of the cohort."""
        network, captured = self._network, self._captured
        if captured:  # private cohorts come in every size, and share the graph of a full pack
            repeat_count = min(self._pack_size, self.per_round - start) - len(clients)
            clients, seeds = ([*values, *[values[0]] * repeat_count] for values in (clients, seeds))
        size = len(clients)
        sizes = self._batch_sizes if captured else [self._batch_sizes[client] for client in clients]
        width = network.pad_row_count(max(sizes))
        feed = FitFeed(self.table, clients, seeds, self._recipe, width, captured)
        states = make_random_states(seeds, network.placement.device)
        run = self._graphs.get((start, size))
        if run is None:
            pack, pool = self._get_pack(size), weakref.proxy(self)  # a cycle would keep GPU memory
            outputs = {name: update[start : start + size] for name, update in self._updates.items()}

            def train_clients(weights: Weights, states: Tensor, draws: list[FitDraw]) -> None:
                pack.restart(weights, states)
                pool._compute_updates(pack, weights, map(feed.make_batch, draws), clients, outputs)

            def get_state() -> list[Tensor]:
                return [*outputs.values(), *pack.get_mutable_tensors()]

            description = f"the clients' round of {network.describe()}"
            run = CapturedFunction(train_clients, get_state, description, captured)
            if captured:
                self._graphs[start, size] = run
        run(weights, states, list(feed.iterate_draws()))

    def _compute_updates(
        self,
        pack: Pack,
        weights: Weights,
        batches: Iterator[FitBatch],
        clients: Sequence[int],
        outputs: Weights,
    ) -> None:
        if self._settings.algorithm == "fedavg":
            self._descend(pack, batches, clients)
            for name in self._network.learned:
                torch.sub(pack.state[name], weights[name], out=outputs[name])
        else:
            gradients = pack.gradients(None, next(batches))
            for name in self._network.learned:
                if name in gradients:
                    outputs[name].copy_(gradients[name])
                else:
                    outputs[name].zero_()
                if pack.scales is not None:
                    outputs[name] /= pack.scales.FIRST
        for name in self._network.buffers:
            after, before = pack.state[name].to(outputs[name].dtype), weights[name]
            # An infinite buffer that stays as it was, such as a mask, has not changed by NaN.
            outputs[name].copy_((after - before.to(after.dtype)).where(after != before, 0))

    def _descend(self, pack: Pack, batches: Iterable[FitBatch], clients: Sequence[int]) -> None:
        """The local steps of FedAvg."""
        step = self._recorded_steps.get(len(clients), pack.step)
        for batch in batches:
            step(None, batch)


def unfit_reason(rows: Rows, network: Network) -> str | None:
    """Why a client cannot take part at all."""
    if not rows:
        return "it has no rows"
    if len(rows) == 1 and network.has_batch_statistics:
        return "it has one row, and BatchNorm needs two"
    if not finite_members([tensor[None] for tensor in tensors_of(rows.inputs)]):
        return "its inputs are not all finite"
    return None
