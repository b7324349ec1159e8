"""Turning a user's module into one that can be copied and trained, for studies and the API."""

from contextlib import suppress
from itertools import chain

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.parameter import is_lazy

from fednbo.errors import InputError
from fednbo.hashing import stream_seed
from fednbo.training import Inputs, get_logits, take
from fednbo.training.copying import copy_model
from fednbo.training.inputs import each, placed
from fednbo.training.model_checks import check_model_supported
from fednbo.training.seeding import seed_global_generators

CPU = torch.device("cpu")
PROBE_ROWS = 3


def prepare_model[M: nn.Module](model: M, example: Inputs, seed: int) -> M:
    """Return a checked copy of `model` on the CPU, in which every layer is initialised.

    Args:
        model: Left as it was.
        example: At least one row, as `model` reads it.
        seed: Fixes the weights of the layers that the first forward pass creates.

    Raises:
        InputError: The model is not supported, or has lazy layers and cannot read `example`.
    """
    check_model_supported(model, allow_lazy=True)
    prepared = copy_model(model).cpu()
    with seed_global_generators(stream_seed(seed, "lazy layers"), CPU):
        _materialize(prepared, example)
        check_model_supported(prepared)
        _check_weights_are_replaceable(prepared, model, example)
    return prepared


def compute_probe_logits(model: nn.Module, example: Inputs) -> Tensor:
    """Call `model`, which is on the CPU, on copies of the first rows of `example`."""
    return get_logits(model(_make_probe(model, example)))


def _make_probe(model: nn.Module, example: Inputs) -> Inputs:
    tensors = (tensor for tensor in model.parameters() if tensor.is_floating_point())
    dtype = next(tensors, torch.empty(0)).dtype
    rows = placed(take(example, slice(PROBE_ROWS)), CPU, dtype)
    # A single row twice, since `squeeze()` would drop its axis and BatchNorm would refuse it.
    return each(lambda tensor: torch.cat([tensor] * (2 if len(tensor) == 1 else 1)), rows)


def _has_lazy_tensors(model: nn.Module) -> bool:
    return any(map(is_lazy, chain(model.parameters(), model.buffers())))


@torch.no_grad()
def _materialize(model: nn.Module, example: Inputs) -> None:
    """Run the passes that create layers, and leave no other trace of them in buffers or modes."""
    modes = {part: part.training for part in model.modules()}
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers() if not is_lazy(buffer)]
    try:
        compute_probe_logits(model.eval(), example)
        if _has_lazy_tensors(model):  # such as an auxiliary head, which only training calls
            for part in model.modules():
                part.training = not isinstance(part, nn.modules.batchnorm._NormBase)
            compute_probe_logits(model, example)
    except Exception as error:
        # Whoever calls any other model on real inputs reports the error with more context.
        if _has_lazy_tensors(model):
            cause = str(error).strip().partition("\n")[0]
            raise InputError(
                f"{type(model).__name__} cannot read these inputs ({cause}), so its lazy layers "
                "have no size. Check the shape and type that it expects."
            ) from error
    for buffer, original in buffers:
        if buffer.shape == original.shape:  # an observer resizes its own at first use
            buffer.copy_(original)
    for part in model.modules():
        part.training = modes.get(part, modes[model])


def _check_weights_are_replaceable(model: nn.Module, original: nn.Module, example: Inputs) -> None:
    """With other weights put in by name, no gradient may reach the weights that they replace.

    `deepcopy` shares functions, so a copy's closures still call the original's layers.
    """
    copy = copy_model(model).eval()
    parameters = [
        (name, parameter)
        for name, parameter in chain(original.named_parameters(), copy.named_parameters())
        if parameter.requires_grad and not is_lazy(parameter)
    ]
    replacements = {name: parameter.detach() for name, parameter in copy.named_parameters()}
    gradients: tuple[Tensor | None, ...] = ()
    with suppress(Exception), torch.enable_grad():  # as in `_materialize`
        logits = get_logits(functional_call(copy, replacements, (_make_probe(copy, example),)))
        if logits.requires_grad:
            tensors = [parameter for _, parameter in parameters]
            gradients = torch.autograd.grad(logits.sum(), tensors, allow_unused=True)
    for (name, _), gradient in zip(parameters, gradients, strict=False):
        if gradient is not None:
            raise InputError(
                f"{type(model).__name__} reaches '{name}' through a lambda, hook, global variable "
                "or plain list, so it would keep computing with the initial values. Read it "
                "through `self` in a method, or hold it in an nn.ParameterList."
            )
