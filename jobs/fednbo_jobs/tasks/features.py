"""Running an architecture's frozen encoder once, and reading its results in later tasks."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache, partial
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fednbo import progress
from fednbo.data.features import FeatureCache, write_encoded_batches
from fednbo.data.roles import Role
from fednbo.data.splits import Split
from fednbo.data.store import Store
from fednbo.models.base import Architecture
from fednbo.models.encoder import Encoder
from fednbo.schema import Array, Modality, Raw, Schema
from fednbo.training import Engine
from fednbo.training.placement import resolve
from fednbo_jobs.executors.hardware import usable_cores
from fednbo_jobs.study.parts import encoder_of, encoder_part
from fednbo_jobs.tasks.data import anchor_rows, population_of
from fednbo_jobs.tasks.memory import remembered
from fednbo_jobs.worker import Context, Input

FEATURES = "features.h5"
GPU_PREPROCESSING_THREADS = 4  # for each task; with more, the interpreter lock is the limit
CACHED_READ_COUNT, MAX_CACHED_READ_VALUES = 8, 1 << 25

Cached = tuple[Input, ...]
"""The outputs of `encode_rows` that a task was given for one encoder."""


def encode_rows(context: Context) -> None:
    settings, population = context.task.settings, population_of(context)
    encoder, placement = encoder_of(settings["encoder"]), resolve(Engine(**settings["engine"]))
    device, rows = placement.device, _rows_in_use(context, settings["shard"])
    modalities = {n: m for n, m in population.schema.modalities.items() if m.kind == encoder.reads}
    batch_rows, thread_count = encoder.get_batch_rows(device), context.folder.plan.threads
    is_bfloat16 = False
    if device.type == "cuda":
        thread_count = max(thread_count, min(usable_cores(), GPU_PREPROCESSING_THREADS))
        is_bfloat16 = encoder.allows_bfloat16 and placement.dtype == torch.bfloat16

    def read_batches() -> Iterator[tuple[Array, Modality]]:
        for start in range(0, len(rows), batch_rows):
            raw = population.store.inputs(rows[start : start + batch_rows], modalities)
            yield from zip(raw.values(), modalities.values(), strict=True)
            progress.report(start, len(rows))

    batches = encode_batches(encoder, read_batches(), device, thread_count, is_bfloat16)
    write_encoded_batches(context.out / FEATURES, batches, is_bfloat16=is_bfloat16)


def encode_batches(
    encoder: Encoder,
    batches: Iterable[tuple[Array, Modality]],
    device: torch.device,
    thread_count: int,
    is_bfloat16: bool,
) -> Iterator[tuple[Array, Modality, Array]]:
    """Encode `batches` in order, while `thread_count` threads preprocess the following ones.

    Yields:
        Each batch with its features: float32 or, if `is_bfloat16`, the bits of bfloat16 as uint16.
    """
    queued: deque[tuple[Array, Modality, Future[Array]]] = deque()

    def encode_oldest() -> tuple[Array, Modality, Array]:
        values, modality, preprocessed = queued.popleft()
        dtype = torch.bfloat16 if is_bfloat16 else torch.float32
        features = encoder(preprocessed.result(), modality, device, dtype)
        return values, modality, (features.view(torch.uint16) if is_bfloat16 else features).numpy()

    with ThreadPoolExecutor(thread_count) as pool:
        for values, modality in batches:
            queued.append((values, modality, pool.submit(encoder.preprocess, values)))
            if len(queued) > thread_count:
                yield encode_oldest()
        while queued:
            yield encode_oldest()


def cached_for(context: Context, architecture: Architecture) -> Cached:
    if not (encoder := architecture.encoder):
        return ()
    own, tasks = encoder_part(encoder).to_json(), context.folder.plan.tasks
    return tuple(
        context.inputs[name]
        for name, key in sorted(context.task.inputs.items())
        if tasks[key].settings.get("encoder") == own
    )


def extract(
    cached: Cached, architecture: Architecture, raw: Raw, schema: Schema
) -> dict[str, Tensor]:
    """`architecture.extract`, without running its encoder on a row that is cached."""
    encoder, features = architecture.encoder, {}
    for name, modality in schema.modalities.items():
        if cached and encoder and modality.kind == encoder.reads:
            encode = partial(_encode, encoder, torch.device("cpu"))
            features[name] = torch.from_numpy(_cache(cached).read(raw[name], modality, encode))
        else:
            features[name] = architecture.features(raw[name], modality)
    return features


def features_of(
    context: Context, architecture: Architecture, rows: Array, modalities: Iterable[str]
) -> dict[str, Tensor]:
    """What `architecture` reads of these rows of the store."""
    population = population_of(context)
    schema = population.schema.only(modalities)
    # An encoder cannot tell the shape of its features from no rows.
    raw = _read_inputs(context, rows if len(rows) else population.example, schema)
    features = extract(cached_for(context, architecture), architecture, raw, schema)
    return {name: values[: len(rows)] for name, values in features.items()}


def _read_inputs(context: Context, rows: Array, schema: Schema) -> Raw:
    """A GPU would wait while every policy and seed of a shard reads the same rows again."""
    store, modalities = population_of(context).store, tuple(schema.modalities)
    value_count = len(rows) * sum(prod(modality.shape) for modality in schema.modalities.values())
    if not context.task.uses_gpu or value_count > MAX_CACHED_READ_VALUES:
        return store.inputs(rows, modalities)
    raw = _read_cached_inputs(store, rows.astype(np.int64).tobytes(), modalities)
    return {name: values.copy() for name, values in raw.items()}  # a method may change its inputs


@lru_cache(maxsize=CACHED_READ_COUNT)
def _read_cached_inputs(store: Store, rows: bytes, modalities: tuple[str, ...]) -> Raw:
    return store.inputs(np.frombuffer(rows, np.int64), modalities)


def _rows_in_use(context: Context, shard: Mapping[str, Any]) -> Array:
    """With the example rows, so that no task loads the encoder just to learn a shape."""
    population, own = population_of(context), slice(shard["start"], shard["stop"])
    if shard["role"] == Role.PUBLIC:
        parts = [np.concatenate(anchor_rows(context.inputs["anchors"]))[own]]
    else:
        every = (population.store.clients[name] for name in population.clients[shard["role"]][own])
        parts = [rows[population.splits[rows] != Split.UNUSED] for rows in every]
    return np.concatenate([population.example, *parts])


def _encode(encoder: Encoder, device: torch.device, values: Array, modality: Modality) -> Array:
    return encoder(values, modality, device).numpy()


@remembered
def _cache(cached: Cached) -> FeatureCache:
    return FeatureCache(each.path / FEATURES for each in cached)
