"""Handling a caller's own modules and functions without changing them."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from fednbo.errors import InputError


def looks_up_tokens(model: nn.Module) -> bool:
    return any(isinstance(part, nn.Embedding | nn.EmbeddingBag) for part in model.modules())


@contextmanager
def in_eval_mode(function: Any) -> Iterator[None]:
    """Of a module, or of whichever modules a function calls, as in `lambda x: model(x / 255)`."""
    changed: list[nn.Module] = []
    thread = threading.get_ident()

    def switch(module: nn.Module, *_: object) -> None:
        # Flags are set one by one, since a module from `torch.export` refuses `eval()`.
        for part in module.modules() if threading.get_ident() == thread else ():
            if getattr(part, "training", False):
                part.training = False
                changed.append(part)

    owner, hook = getattr(function, "__self__", function), None
    if isinstance(owner, nn.Module):
        switch(owner)
    elif callable(function):
        hook = register_module_forward_pre_hook(switch)
    try:
        yield
    finally:
        if hook:
            hook.remove()
        for part in changed:
            part.training = True


@contextmanager
def reading(who: str, remedy: str = "Check the shape and type that it expects.") -> Iterator[None]:
    """Around a call of the caller's own model, whose failure is nearly always a wrong input."""
    try:
        yield
    except (InputError, OSError, MemoryError):
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"{who} cannot read these inputs ({cause}). {remedy}") from error
