"""The one training loop: many members of one architecture, trained together as packs."""

from fednbo.training.inputs import count, take
from fednbo.training.loop import train
from fednbo.training.network import find_unpackable_reason
from fednbo.training.outputs import get_logits
from fednbo.training.placement import Placement, resolve
from fednbo.training.prediction import predict_members
from fednbo.training.spec import (
    Anchors,
    Answered,
    Augmentation,
    CustomLoss,
    Engine,
    Inputs,
    Member,
    Recipe,
    Rows,
    Weights,
)
from fednbo.training.trained import Trained, predict

__all__ = [
    "Anchors",
    "Answered",
    "Augmentation",
    "CustomLoss",
    "Engine",
    "Inputs",
    "Member",
    "Placement",
    "Recipe",
    "Rows",
    "Trained",
    "Weights",
    "count",
    "find_unpackable_reason",
    "get_logits",
    "predict",
    "predict_members",
    "resolve",
    "take",
    "train",
]
