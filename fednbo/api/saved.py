"""A trained model with all that it needs to turn raw inputs into class names."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import PositiveInt
from torch import nn

from fednbo.api.arrays import as_raw
from fednbo.api.modules import looks_up_tokens, reading
from fednbo.api.newcomer import opened
from fednbo.api.preprocess import BATCH_ROWS, Encode, Preprocess
from fednbo.errors import InputError
from fednbo.files import check_output
from fednbo.handoff import Handoff
from fednbo.models import ARCHITECTURES
from fednbo.models.base import Architecture, Factory, load_architecture
from fednbo.schema import Array, Raw, Schema
from fednbo.settings import Settings
from fednbo.training import Inputs, Weights, predict
from fednbo.training.copying import copy_model
from fednbo.training.inputs import each
from fednbo.weights import load_weights, save_weights


class Description(Settings):
    """What a saved model's file says beside its weights."""

    task: Schema
    row: list[PositiveInt] | dict[str, list[PositiveInt]]  # the shape of what the model reads
    architecture: str | None = None  # a built-in name; other code is never run on a file's word
    settings: dict[str, Any] = {}  # noqa: RUF012  # pydantic copies it
    encoded: bool = False  # it was trained through its owner's `encode`


@dataclass(frozen=True)
class Predictor:
    model: nn.Module = field(repr=False)
    preprocess: Preprocess = field(repr=False)
    example: Inputs = field(repr=False)  # rows as the model reads them; only their shape is saved

    @property
    def schema(self) -> Schema:
        return self.preprocess.schema

    def probabilities(self, inputs: Any) -> Array:
        """[rows, classes] for raw inputs, or [rows, heads, classes] if there are several heads."""
        raw, heads = as_raw(inputs, self.schema, "The inputs"), len(self.schema.heads)
        shape = (
            (-1, len(self.schema.classes)) if heads == 1 else (-1, heads, len(self.schema.classes))
        )
        parts = [np.empty((0, *shape[1:]), np.float32)]
        for batch in _batches(raw):
            encoded = self.preprocess(batch)
            with reading("The model"):
                parts.append(predict(self.model, encoded).reshape(shape).softmax(-1).numpy())
        chances = np.concatenate(parts)
        if len(rows := np.nonzero(np.isnan(chances))[0]):
            raise InputError(
                f"The model gives no number for row {rows[0]} (counting from 0). Check that row."
            )
        return chances

    def predict(self, inputs: Any) -> Array:
        """Class names: [rows], or [rows, heads]."""
        return np.asarray(np.array(self.schema.classes)[self.probabilities(inputs).argmax(-1)])

    def save(self, path: str | Path, *, overwrite: bool = False) -> None:
        path = Path(path)
        check_output(path, overwrite)
        encode = self.preprocess.encode
        names = {target: name for name, target in ARCHITECTURES.items()}
        name = names.get(f"{type(encode).__module__}:{type(encode).__name__}")
        row: Any = each(lambda rows: list(rows.shape[1:]), self.example)  # type: ignore[arg-type, return-value]
        about = Description(task=self.schema, row=row, encoded=encode is not None)
        if name and isinstance(encode, Architecture):
            about = about.replace(architecture=name, settings=encode.model_dump())
        weights = self.model.state_dict()
        save_weights(path, weights, **about.model_dump(), sha256=_checksum(weights))


def save(
    model: nn.Module,
    path: str | Path,
    handoff: Handoff | str | Path,
    *,
    modalities: str | Iterable[str] | None = None,
    encode: Encode | None = None,
    overwrite: bool = False,
) -> None:
    """Write a model from `compile` as safetensors, with the handoff's classes and preprocessing.

    Give the `modalities` and `encode` that it was compiled with.
    """
    handoff, schema = opened(handoff, modalities)
    preprocess = Preprocess(schema, encode, looks_up_tokens(model))
    example = preprocess({name: rows[:1] for name, rows in handoff.inputs.items()})
    Predictor(model, preprocess, example).save(path, overwrite=overwrite)


def load(
    path: str | Path,
    model: nn.Module | Architecture | None = None,
    *,
    encode: Encode | None = None,
) -> Predictor:
    """Open a saved model. The file holds no code, so pass `model` unless it is a built-in one."""
    weights, stored = load_weights(Path(path))
    if stored.pop("sha256", None) != _checksum(weights):
        raise InputError(
            f"{path} is damaged, or no model that a newcomer saved: its weights do not match a "
            "checksum. Copy or save it again."
        )
    about = Description.parse(stored, str(path))
    if about.architecture in ARCHITECTURES:
        model = load_architecture(about.architecture, about.settings, str(path))
    if model is None:
        raise InputError(
            f"{path} holds the weights of its owner's architecture, and no code. Give that "
            "architecture: --model module:factory, or load(path, model)."
        )
    if isinstance(about.row, dict):
        example: Inputs = {name: torch.zeros(1, *shape) for name, shape in about.row.items()}
    else:
        example = torch.zeros(1, *about.row)
    own = model if isinstance(model, Architecture) and not isinstance(model, Factory) else None
    if isinstance(model, Architecture):
        model = model.initial(example, about.task.outputs, seed=0)
    module = copy_model(model)
    preprocess = Preprocess(about.task, encode or own, looks_up_tokens(module))
    if about.encoded and preprocess.encode is None:
        raise InputError(f"{path} was trained through an `encode` function. Pass the same one.")
    try:
        module.load_state_dict(weights)
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()
        raise InputError(f"{path} does not fit this model. {cause} Use the same one.") from None
    return Predictor(module.eval(), preprocess, example)


def _checksum(weights: Weights) -> str:
    """safetensors has none, so a damaged weight would quietly change the predictions."""
    sha256 = hashlib.sha256()
    for name in sorted(weights):
        sha256.update(weights[name].cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return sha256.hexdigest()


def _batches(raw: Raw) -> Iterator[Raw]:
    size = 16 * BATCH_ROWS
    for start in range(0, len(next(iter(raw.values()))), size):
        yield {name: values[start : start + size] for name, values in raw.items()}
