"""Finding the logits in what a model returns."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from torch import Tensor, nn

from fednbo.errors import InputError
from fednbo.training.inputs import count, each, take
from fednbo.training.spec import Inputs


def get_logits(output: object) -> Tensor:
    """Return the main logits of a model's output.

    Args:
        output: A tensor; an object or mapping with `logits`; a mapping of one entry; or a tuple
            or list whose first element is one of these.

    Raises:
        InputError: `output` has none of these forms.
    """
    if isinstance(output, Tensor):
        return output
    if hasattr(output, "logits"):
        return get_logits(output.logits)
    if isinstance(output, Mapping) and ("logits" in output or len(output) == 1):
        return get_logits(output.get("logits", next(iter(output.values()))))
    if isinstance(output, tuple | list) and output:
        return get_logits(output[0])
    raise InputError(
        f"The model returns a {type(output).__name__} without logits. Return a tensor, a tuple "
        "that starts with the logits, or an object or mapping with the entry 'logits'."
    )


def call_model(model: nn.Module, inputs: object) -> Tensor:
    """Return the main logits of `model` on `inputs`."""
    return get_logits(model(inputs))


def call_with_any_row_count(
    model: Callable[[Inputs], object], inputs: Inputs, buffers: Sequence[Tensor] = ()
) -> Tensor:
    """Return the main logits on a copy of `inputs`, which `model` may change in place.

    BatchNorm refuses a single row, and `squeeze()` drops its axis. Such a model gets it twice.

    Args:
        buffers: Restored before that second call.
    """
    if count(inputs) != 1:
        return get_logits(model(each(Tensor.clone, inputs)))
    saved = [buffer.clone() for buffer in buffers]
    with suppress(ValueError, RuntimeError, IndexError):
        logits = get_logits(model(each(Tensor.clone, inputs)))
        if logits.ndim > 1 and len(logits) == 1:
            return logits
    for buffer, initial in zip(buffers, saved, strict=True):
        buffer.data.copy_(initial)
    return get_logits(model(take(inputs, [0, 0])))[:1]
