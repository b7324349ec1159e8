"""Training the teachers, and asking them."""

import json
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import nn

from fednbo import progress
from fednbo.compilers.base import classes_of
from fednbo.data.interventions import blurred
from fednbo.data.population import Population
from fednbo.data.roles import Role
from fednbo.data.splits import Split
from fednbo.errors import InputError
from fednbo.evaluation.membership import members_of
from fednbo.federation import Federation, federate
from fednbo.federation.bank import ENSEMBLE, GLOBAL, Bank, teacher_inputs, teacher_names
from fednbo.federation.clusters import cluster_clients
from fednbo.federation.poison import faulty_clients, poisoned
from fednbo.federation.spec import Poison
from fednbo.files import write_json
from fednbo.handoff import BATCH_ROWS, Batch, Guarantee, Table, write_handoff
from fednbo.hashing import stream_seed
from fednbo.models.base import Architecture
from fednbo.schema import Array
from fednbo.training import Engine, Rows, Trained, take
from fednbo.training.inputs import join
from fednbo.weights import load_weights, save_weights
from fednbo_jobs.study.parts import architecture_of
from fednbo_jobs.tasks.continual import train_in_sequence
from fednbo_jobs.tasks.data import anchor_rows, population_of
from fednbo_jobs.tasks.disclosure import check_disclosure, disclosed
from fednbo_jobs.tasks.features import cached_for, extract, features_of
from fednbo_jobs.tasks.shards import PREDICTED, Predictions, by_subset, clients_of, divided
from fednbo_jobs.worker import Context

BANK, HANDOFF = "bank.json", "handoff.h5"
CLIENTS_AT_ONCE = 64  # in one read of the store


def train_bank(context: Context) -> None:
    settings, population = context.task.settings, population_of(context)
    architecture, seed = architecture_of(settings["teacher"]), settings["seed"]
    sources = population.clients[Role.SOURCE]
    federation, engine = Federation(**settings["federation"]), Engine(**settings["engine"])
    if federation.privacy:
        check_disclosure(population)
    clients, held = (
        dict(_rows(context, architecture, split, federation.poison))
        for split in (Split.TRAIN, Split.HOLDOUT)
    )
    if "half" in settings:  # of a membership audit: the others keep their places, empty
        for name in set(sources) - members_of(settings["half"], sources):
            own = clients[name]
            clients[name] = held[name] = Rows(take(own.inputs, slice(0)), own.labels[:0])
    model = _initial(context, architecture, stream_seed(seed, "teacher"))
    teachers = [name for name in teacher_names(federation.clusters) if name != ENSEMBLE]
    members, rounds = {GLOBAL: sources}, {}
    excluded: dict[str, str] = {}
    for index, teacher in enumerate(teachers):
        kept = [held[name] for name in members[teacher]]
        holdout = Rows(join([r.inputs for r in kept]), torch.cat([r.labels for r in kept]))
        with progress.part(index, len(teachers)):
            if federation.continual:
                federated = train_in_sequence(context, model, clients, held)
            else:
                federated = federate(
                    model,
                    {name: clients[name] for name in members[teacher]},
                    federation,
                    seed=seed,
                    holdout=holdout or None,
                    engine=engine,
                    checkpoint=context.work / f"{teacher}.safetensors",
                )
        save_weights(context.out / f"{teacher}.safetensors", federated.weights)
        rounds[teacher] = federated.round
        excluded |= federated.excluded
        if teacher == GLOBAL and federation.clusters > 1:
            model.load_state_dict(federated.weights)
            able = {name: rows for name, rows in clients.items() if name not in excluded}
            clusters = cluster_clients(model, able, federation, seed=seed, engine=engine)
            members.update(zip(teachers[1:], clusters, strict=True))
    privacy = federated.guarantee and federated.guarantee.model_dump()
    about = {"teacher": settings["teacher"], "rounds": rounds, "members": members}
    write_json(context.out / BANK, about | {"excluded": excluded, "privacy": privacy})


def answer_anchors(context: Context) -> None:
    population, bank = population_of(context), bank_of(context)
    fit, validation = anchor_rows(context.inputs["anchors"])
    rows, schema = np.concatenate([fit, validation]), population.schema
    cached, how = cached_for(context, bank.architecture), context.task.settings

    def batches() -> Iterator[Batch]:
        for start in range(0, len(rows), BATCH_ROWS):
            raw = population.store.inputs(rows[start : start + BATCH_ROWS], schema.modalities)
            raw = blurred(raw, schema, how["blur"]) if "blur" in how else raw
            features = extract(cached, bank.architecture, raw, schema)
            responses = {
                Table(teacher=teacher, modalities=subset): logits.numpy()
                for subset in population.subsets
                for teacher, logits in bank.respond(features, subset).items()
            }
            if not all(np.isfinite(logits).all() for logits in responses.values()):
                raise InputError("A teacher answers with NaN or infinity. Lower federation.rate.")
            yield Batch(raw, responses)
            progress.report(start, len(rows))

    encoding = how.get("encoding", "float32")
    stated = json.loads((context.inputs["bank"].path / BANK).read_text())["privacy"]
    privacy, told = (Guarantee(**stated), disclosed(schema)) if stated else (None, schema)
    write_handoff(context.out / HANDOFF, told, batches(), len(validation), encoding, privacy)


def predict_teachers(context: Context) -> None:
    """A diagnostic: no newcomer can ask the teachers, but the decomposition needs their scores."""
    population, bank = population_of(context), bank_of(context)
    schema = population.schema
    classes: dict[str, Array] = {}
    clients = clients_of(population, context.task.settings["shard"])
    for subset, names, rows, row_counts in in_batches(population, clients, *PREDICTED):
        features = features_of(context, bank.architecture, rows, schema.modalities)
        responses = bank.respond(features, subset).values()
        joined = np.stack([classes_of(logits, schema) for logits in responses])
        classes.update(zip(names, np.split(joined, np.cumsum(row_counts)[:-1], 1), strict=True))
    Predictions({client: classes[client] for client in clients}).save(context.out)


def bank_of(context: Context) -> Bank:
    population, folder = population_of(context), context.inputs["bank"].path
    about, schema = json.loads((folder / BANK).read_text()), population.schema
    architecture, engine = (
        architecture_of(about["teacher"]),
        Engine(**context.task.settings["engine"]),
    )
    model = _initial(context, architecture, 0)
    weights = {name: load_weights(folder / f"{name}.safetensors")[0] for name in about["rounds"]}
    return Bank(
        architecture, schema, {n: Trained(model, w, engine=engine) for n, w in weights.items()}
    )


def in_batches(
    population: Population, clients: Sequence[str], *splits: Split
) -> Iterator[tuple[tuple[str, ...], list[str], Array, list[int]]]:
    """A modality subset, some clients that hold it, their rows, and how many each has."""
    for subset, holders in by_subset(population, clients).items():
        for start in range(0, len(holders), CLIENTS_AT_ONCE):
            names = holders[start : start + CLIENTS_AT_ONCE]
            yield subset, names, *population.gather(names, *splits)


def _initial(context: Context, architecture: Architecture, seed: int) -> nn.Module:
    """Built on public rows, in case it takes more from its example than the shape."""
    population = population_of(context)
    example = features_of(context, architecture, population.example, population.schema.modalities)
    return architecture.initial(architecture.join(example), population.schema.outputs, seed)


def _rows(
    context: Context, architecture: Architecture, split: Split, poison: Poison | None
) -> Iterator[tuple[str, Rows]]:
    """Each source client's rows of a split, as the teacher reads them."""
    population = population_of(context)
    store, schema, sources = population.store, population.schema, population.clients[Role.SOURCE]
    faulty = faulty_clients(poison, sources)
    for subset, names, rows, sizes in in_batches(population, sources, split):
        labels = population.training_labels(rows)
        if poison and len(rows):
            raw, example = (store.inputs(r, schema.modalities) for r in (rows, population.example))
            marked = np.repeat([name in faulty for name in names], sizes)
            raw, labels = poisoned(poison, raw, labels, marked, schema, example)
            features = extract(cached_for(context, architecture), architecture, raw, schema)
        else:
            features = features_of(context, architecture, rows, schema.modalities)
        inputs = divided(teacher_inputs(architecture, features, subset), sizes)
        yield from zip(names, map(Rows, inputs, torch.from_numpy(labels).split(sizes)), strict=True)
