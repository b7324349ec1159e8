"""Compiling private models. These tasks write predictions, and never see a query label."""

import json
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing
from itertools import accumulate, batched, product, repeat

import numpy as np
import torch

from fednbo import progress
from fednbo.compilers.base import Method, as_trained, classes_of
from fednbo.errors import InputError
from fednbo.hashing import stream_seed
from fednbo.schema import Array, Schema
from fednbo.training import Inputs, Trained, count, predict_members, resolve
from fednbo.training.inputs import tensors_of
from fednbo.training.seeding import seed_global_generators
from fednbo.weights import save_weights
from fednbo_jobs.study.parts import method_of
from fednbo_jobs.tasks.data import population_of
from fednbo_jobs.tasks.interface import Interface
from fednbo_jobs.tasks.shards import PREDICTED, Predictions, by_subset, clients_of
from fednbo_jobs.worker import Context

CHOICE = "choice.json"
MAX_BATCH_CLIENTS, MAX_BATCH_BYTES = 256, 256 << 20  # of the inputs that are loaded at once
ARGMAX_BATCH_MEMBERS = 1024


def compile_shared(context: Context) -> None:
    """A method that does not depend on the client: one model for each modality subset."""
    grid = _grid(context)
    for subset in population_of(context).subsets:
        interface = Interface(context, subset)
        with closing(_models(grid, interface, ())) as models:
            [(_, _, model)] = models
        save_weights(interface.weights_file(context.out), model.weights)


def compile_shard(context: Context) -> None:
    """Every point of the grid, for every client of the shard."""
    population, grid = population_of(context), _grid(context)
    shard = clients_of(population, context.task.settings["shard"])
    predictions = Predictions.blank(population, shard, len(grid))
    for subset, clients in by_subset(population, shard).items():
        interface = Interface(context, subset)
        with closing(_models(grid, interface, clients if grid[0].per_client else ())) as models:
            requests = _list_requests(models, interface, clients, grid[0].per_client)
            for (client, point), classes in _predict_classes(requests, population.schema):
                predictions.classes[client][point] = classes
    predictions.save(context.out)


def _list_requests(
    models: Iterable[tuple[int, int, Trained]],
    interface: Interface,
    clients: Sequence[str],
    per_client: bool,
) -> Iterator[tuple[tuple[str, int], Trained, Inputs]]:
    """Each (client, point) with its model and the inputs to predict on."""
    inputs = interface.inputs(clients, *PREDICTED)
    for point, client_index, model in models:
        for index in [client_index] if per_client else range(len(clients)):
            yield (clients[index], point), model, inputs[index]


def predict_shard(context: Context) -> None:
    """The start input's model, for every client of the shard."""
    population = population_of(context)
    shard = clients_of(population, context.task.settings["shard"])
    classes = {}
    for subset, clients in by_subset(population, shard).items():
        interface = Interface(context, subset)
        module = interface.model(seed=0)
        model = Trained(module, module.state_dict(), engine=interface.engine)
        for batch in _split_clients(interface, clients):  # a role may not fit in memory
            requests = zip(batch, repeat(model), interface.inputs(batch, *PREDICTED))
            with _seed_task(interface, batch):
                for client, predicted in _predict_classes(requests, population.schema):
                    classes[client] = predicted[None]
            progress.report(len(classes), len(shard))
    Predictions(classes).save(context.out)


def _split_clients(interface: Interface, clients: Sequence[str]) -> Iterator[list[str]]:
    """Consecutive batches within both limits, or of one client that exceeds them alone."""
    example = interface.encode(interface.population.example)
    row_bytes = sum(tensor.nbytes for tensor in tensors_of(example)) // count(example)
    _, row_counts = interface.population.gather(clients, *PREDICTED)
    batch: list[str] = []
    batch_bytes = 0
    for client, row_count in zip(clients, row_counts, strict=True):
        batch_bytes += row_count * row_bytes
        if batch and (len(batch) == MAX_BATCH_CLIENTS or batch_bytes > MAX_BATCH_BYTES):
            yield batch
            batch, batch_bytes = [], row_count * row_bytes
        batch.append(client)
    yield batch


def _predict_classes[K](
    requests: Iterable[tuple[K, Trained, Inputs]], schema: Schema
) -> Iterator[tuple[K, Array]]:
    """Each request's key with its classes [rows, heads]. Members of a pack predict together."""
    keys: deque[K] = deque()

    def iterate_pairs() -> Iterator[tuple[Trained, Inputs]]:
        for key, model, inputs in requests:
            keys.append(key)
            yield model, inputs

    for logits in batched(predict_members(iterate_pairs()), ARGMAX_BATCH_MEMBERS):
        boundaries = list(accumulate(part.shape[0] for part in logits[:-1]))
        for classes in np.split(classes_of(torch.cat(logits), schema), boundaries):
            yield keys.popleft(), classes


def _seed_task(interface: Interface, clients: Sequence[str]) -> AbstractContextManager[None]:
    """Seed the global generators by the work alone, whatever this worker has run before."""
    seed = interface.context.task.settings.get("seed", 0)
    stream = stream_seed(seed, "method", *interface.subset, *clients[:1])
    return seed_global_generators(stream, resolve(interface.engine).device)


def _grid(context: Context) -> list[Method]:
    """All points during a search; afterwards the one that development clients chose."""
    grid = context.task.settings["grid"]
    if choice := context.inputs.get("choice"):
        grid = [grid[json.loads((choice.path / CHOICE).read_text())["index"]]]
    return [method_of(point) for point in grid]


def _models(
    grid: Sequence[Method], interface: Interface, clients: Sequence[str]
) -> Generator[tuple[int, int, Trained]]:
    """A method's models, checked to be one for each point and client.

    The global generators stay seeded between models, since a method may draw as it yields them.
    Close this generator to restore them.
    """
    kind, model_count = type(grid[0]), len(clients) or 1
    miscount = f"{kind.__name__}.compile must give exactly {model_count} model(s) here."
    for stage in dict.fromkeys(method.source_stage for method in grid):
        points = [point for point, method in enumerate(grid) if method.source_stage == stage]
        missing = set(product(range(len(points)), range(model_count)))
        given = interface.given(kind.needs, clients, stage)
        with _seed_task(interface, clients):
            for index, client, model in kind.compile_grid([grid[p] for p in points], given):
                if (index, client) not in missing:
                    raise InputError(miscount)
                missing.remove((index, client))
                yield points[index], client, as_trained(model)
        if missing:
            raise InputError(miscount)
