"""What the hypernetworks and ATP share: their draws, and their way back to an ordinary model."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain

import torch
from torch import Tensor

from fednbo.compilers.base import Given
from fednbo.errors import InputError
from fednbo.hashing import stream_seed
from fednbo.training import Trained, Weights
from fednbo.training.pack import finite_members


def stream(*parts: str | int) -> torch.Generator:
    """On the CPU, so that every device makes the same draws."""
    return torch.Generator().manual_seed(stream_seed(*parts))


def shuffled(count: int, *parts: str | int) -> Tensor:
    return torch.randperm(count, generator=stream(*parts))


def finite_clients(updates: Weights, round_: int, remedy: str) -> Tensor:
    """[clients], true for those whose `updates` can be used. There is at least one."""
    finite = finite_members(list(updates.values()))
    if not finite.any():
        raise InputError(
            f"No source client's update was finite in round {round_ + 1}. Lower the policy's "
            f"{remedy}, or scale the inputs."
        )
    return finite


@contextmanager
def refuse_activation_checkpointing(method_name: str) -> Iterator[None]:
    """Around passes with substituted weights, which a checkpoint would recompute without them."""
    marker = "activation checkpointing"
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(marker):
            yield
    except RuntimeError as error:
        # The non-reentrant form, under autograd and `torch.func`, and then the reentrant one.
        symptoms = marker, "saved tensor hooks", "use_reentrant", "setup_context"
        if not any(symptom in str(error) for symptom in symptoms):
            raise
        raise InputError(
            f"{method_name} differentiates through adapted weights, which activation checkpointing "
            "and autograd functions without setup_context do not support. Switch them off in the "
            "model, or leave the policy out for this architecture."
        ) from error


def with_tensors(given: Given, tensors: Mapping[str, Tensor]) -> Trained:
    """`given.model` with some of its parameters and buffers replaced, tied ones included."""
    named = chain(given.model.named_parameters(), given.model.named_buffers())
    replaced = {id(old): tensors.get(name, old) for name, old in named}
    weights = {
        key: replaced[id(old)].detach().to("cpu", old.dtype, copy=True)
        for key, old in given.model.state_dict(keep_vars=True).items()
    }
    return Trained(given.model, weights, engine=given.engine)
