"""Models that read a row as one flat vector."""

from itertools import pairwise
from math import prod
from typing import Literal

from pydantic import Field, PositiveInt
from torch import nn

from fednbo.models.base import Architecture, row_shape
from fednbo.training import Inputs

ACTIVATIONS = {"relu": nn.ReLU, "gelu": nn.GELU}


class Linear(Architecture):
    def build(self, example: Inputs, outputs: int) -> nn.Module:
        return nn.Sequential(nn.Flatten(), nn.Linear(prod(row_shape(example)), outputs))


class Mlp(Architecture):
    hidden: tuple[PositiveInt, ...] = (128,)
    activation: Literal["relu", "gelu"] = "relu"
    layer_norm: bool = False
    dropout: float = Field(default=0.0, ge=0, lt=1)  # after each hidden layer's activation

    def build(self, example: Inputs, outputs: int) -> nn.Module:
        widths = (prod(row_shape(example)), *self.hidden)
        layers: list[nn.Module] = [nn.Flatten()]
        for before, after in pairwise(widths):
            layers.append(nn.Linear(before, after))
            if self.layer_norm:
                layers.append(nn.LayerNorm(after))
            layers.append(ACTIVATIONS[self.activation]())
            if self.dropout:
                layers.append(nn.Dropout(self.dropout))
        return nn.Sequential(*layers, nn.Linear(widths[-1], outputs))
