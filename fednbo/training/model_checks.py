"""Refusing a model that would not train here as it does in plain PyTorch."""

from itertools import chain

import torch
from torch import nn

from fednbo.errors import InputError


def check_model_supported(model: nn.Module, allow_lazy: bool = False) -> None:
    """Check that training copies of `model`, as real tensors by name, loses nothing.

    Args:
        model: The user's own module; a copy would already have lost its gradient hooks.
        allow_lazy: Accept tensors that a first forward pass has yet to initialise.

    Raises:
        InputError: With the cause and the remedy.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    if isinstance(model, torch.jit.ScriptModule | nn.DataParallel):
        raise InputError(
            "A TorchScript or DataParallel model cannot be trained here. Give the plain "
            "module, and script or wrap the result."
        )
    tensors = dict(chain(model.named_parameters(), model.named_buffers()))
    for name, tensor in tensors.items():
        if problem := _find_tensor_problem(tensor, allow_lazy):
            raise InputError(f"{type(model).__name__}: '{name}' {problem}")
    known_ids = set(map(id, tensors.values()))
    for key, value in model.state_dict(keep_vars=True).items():
        if id(value) not in known_ids:
            source = "get_extra_state" if key.endswith("_extra_state") else "custom serialisation"
            raise InputError(
                f"{type(model).__name__}: the state_dict entry '{key}' comes from {source}, but "
                "only parameters and buffers are kept for each member and saved. Remove "
                f"the {source}, and store that state with register_buffer."
            )


def _find_tensor_problem(tensor: torch.Tensor, allow_lazy: bool) -> str | None:
    if nn.parameter.is_lazy(tensor):
        if allow_lazy:
            return None
        return (
            "belongs to a lazy module that no forward pass has initialised. Call the model once "
            "on an input that reaches that module, or remove the module."
        )
    if tensor.is_complex():
        return (
            f"is complex ({tensor.dtype}), and the optimisers and precisions here are real. Store "
            "it with torch.view_as_real, and call torch.view_as_complex in forward."
        )
    if tensor.is_meta:
        return "is on the meta device, so it has no values. Build the model on the CPU."
    if tensor._backward_hooks or tensor._post_accumulate_grad_hooks:
        return (
            "has a gradient hook, which the copies that are trained would not have. Remove the "
            "hook: freeze with requires_grad_(False), or mask or scale the gradient in forward, "
            "as in `weight * mask + (weight * (1 - mask)).detach()`."
        )
    return None
