"""An architecture: how raw inputs become a model's argument, and an ordinary module to match."""

import pkgutil
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fednbo import plugins
from fednbo.errors import InputError
from fednbo.models import ARCHITECTURES
from fednbo.models.encoder import CPU, Encoder
from fednbo.models.preparation import prepare_model
from fednbo.schema import Array, Modality, Raw, Schema
from fednbo.settings import Settings
from fednbo.training import Inputs
from fednbo.training.seeding import seed_global_generators


class Architecture(Settings):
    """Its fields are the keys of its table in a study file."""

    version: ClassVar[int] = 1

    @abstractmethod
    def build(self, example: Inputs, outputs: int) -> nn.Module:
        """A module from inputs shaped like `example` to [rows, outputs] logits."""

    @property
    def encoder(self) -> Encoder | None:
        """Whatever is expensive in `features`. A study runs it once and caches the results."""
        return None

    def features(self, values: Array, modality: Modality) -> Tensor:
        """The frozen part: what the model reads of one modality."""
        if (encoder := self.encoder) and modality.kind == encoder.reads:
            return encoder(values, modality)
        if modality.storage != "array":
            raise InputError(
                f"{type(self).__name__} reads numbers, but this input is stored as "
                f"{modality.storage}. Choose an architecture that encodes it."
            )
        return torch.from_numpy(modality.scaled(values))

    def join(self, features: dict[str, Tensor]) -> Inputs:
        """One modality keeps its shape; several are flattened and set side by side."""
        parts = list(features.values())
        return parts[0] if len(parts) == 1 else torch.cat([p.flatten(1) for p in parts], dim=1)

    def extract(self, raw: Raw, schema: Schema) -> dict[str, Tensor]:
        return {name: self.features(raw[name], each) for name, each in schema.modalities.items()}

    def encode(self, raw: Raw, schema: Schema) -> Inputs:
        return self.join(self.extract(raw, schema))

    def initial(self, example: Inputs, outputs: int, seed: int) -> nn.Module:
        """`build` under `seed`, prepared for training. Raises an `InputError` if unsupported."""
        with seed_global_generators(seed, CPU):
            model = self.build(example, outputs)
        return prepare_model(model, example, seed)


class Factory(Architecture):
    """A user's function or module class: `factory(shape, outputs)`, or just `factory()`."""

    factory: str

    def build(self, example: Inputs, outputs: int) -> nn.Module:
        factory = pkgutil.resolve_name(self.factory)
        model = None
        if (required := plugins.required_arguments(factory)) in (0, 2):
            model = factory(row_shape(example), outputs) if required else factory()
        if not isinstance(model, nn.Module):
            raise InputError(
                f"'{self.factory}' must return a torch.nn.Module, and take either no arguments "
                "or (shape of a row, number of outputs)."
            )
        return model


def load_architecture(name: str, values: Mapping[str, Any], file: str, *table: str) -> Architecture:
    found = plugins.find(name, ARCHITECTURES, "architecture")
    if isinstance(found, type) and issubclass(found, Architecture):
        return found.parse(values, file, *table)
    if not callable(found):
        raise InputError(f"'{name}' is not an Architecture or a function that builds a module.")
    return Factory.parse({"factory": name, **values}, file, *table)


def row_shape(example: Inputs) -> tuple[int, ...]:
    if isinstance(example, dict):
        raise TypeError("This architecture takes one tensor; override `join` and `build` together.")
    return tuple(example.shape[1:])
