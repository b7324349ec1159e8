"""Refusing a study's unsupported models and losses before it has any data."""

import torch
from torch import nn

from fednbo.compilers.gradient import DistillingMethod
from fednbo.compilers.losses import check_standardizable
from fednbo.errors import InputError
from fednbo.models import ARCHITECTURES
from fednbo.models.base import Architecture
from fednbo.training.model_checks import check_model_supported
from fednbo.training.seeding import seed_global_generators
from fednbo_jobs.study.parts import Part
from fednbo_jobs.study.policies import Policies

# What `check_model_supported` refuses does not depend on the shape, so any that builds will do.
PLACEHOLDER_ROW_SHAPES = (64,), (1, 32, 32), (3, 32, 32), (3, 128)


def check_architecture(part: Part[Architecture], class_count: int, location: str) -> None:
    """Build a user's architecture for placeholder inputs, and check that it is supported.

    One that builds only from real data is left to the first task that uses it.

    Args:
        class_count: Zero if only the data can tell.
        location: The file and key, for the message.

    Raises:
        InputError: The model is not supported.
    """
    if part.name in ARCHITECTURES:
        return
    if (model := _build_placeholder(part.value, class_count or 2)) is not None:
        try:
            check_model_supported(model, allow_lazy=True)
        except InputError as error:
            raise InputError(f"{location}: {error}") from None


def _build_placeholder(architecture: Architecture, output_count: int) -> nn.Module | None:
    for shape in PLACEHOLDER_ROW_SHAPES:
        try:
            with seed_global_generators(0, torch.device("cpu")):
                return architecture.build(torch.zeros(2, *shape), output_count)
        except Exception:  # the user's code, on inputs that it was not written for
            continue
    return None


def check_losses(policies: Policies, class_count: int, file: str) -> None:
    """Raise an `InputError` for a loss that cannot learn `class_count` classes, unless it is 0."""
    for policy in policies.values() if class_count else ():
        methods = (point.value for point in policy.grid)
        if any(isinstance(m, DistillingMethod) and m.logit_standardization for m in methods):
            try:
                check_standardizable(class_count)
            except InputError as error:
                raise InputError(f"{file}: policies.{policy.name}: {error}") from None
