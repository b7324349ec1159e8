"""A recipe's loss and its gradient: built-in terms in closed form, custom terms by autograd."""

import logging
import warnings
from collections.abc import Callable
from functools import lru_cache, partial

import torch
from torch import Tensor

from fednbo.errors import InputError
from fednbo.training.loss_operators import FastLossOperators
from fednbo.training.spec import CustomLoss, Recipe
from fednbo_kernels.loss import distillation_loss, reference_loss

logger = logging.getLogger("fednbo.engine")

MIN_PROBE_ROWS = 8


def compute_loss(
    recipe: Recipe,
    logits: Tensor,
    responses: Tensor,
    labels: Tensor,
    row_weights: Tensor,
    kd_weights: Tensor,
    with_loss: bool,
    fast: bool,
) -> tuple[Tensor | None, Tensor]:
    """Compute each member's loss and its gradient with respect to `logits`.

    The first call for a custom loss and a shape tests the loss on synthetic rows, which reads the
    device. Later calls do not, unless that test showed that it must run member by member.

    Args:
        recipe: Gives the temperature and the custom terms.
        logits: `[members, heads, classes, anchors + fit]`, contiguous, of any float type.
        responses: The teacher's logits, `[heads, classes, anchors]`.
        labels: `[members, heads, fit]`, a valid class in padding too.
        row_weights: `[members, heads, fit]`, zero in the padding that follows a member's rows.
        kd_weights: `[members]`.
        with_loss: False skips the loss, since a training step needs only the gradient.
        fast: False keeps the built-in terms off the Triton kernel.

    Returns:
        The loss `[members]` or None, and the gradient in the shape and type of `logits`.

    Raises:
        InputError: A custom loss does not return a float tensor `[rows, heads]`.
    """
    kernel = partial(
        distillation_loss if fast else reference_loss,
        kd_weights=kd_weights,
        temperature=recipe.temperature,
        with_loss=with_loss,
    )
    anchor_count, fit_count = responses.shape[-1], labels.shape[-1]
    distillation = recipe.distillation_loss if anchor_count else None
    supervised = recipe.supervised_loss if fit_count else None
    if distillation is None and supervised is None:
        return kernel(logits, responses, labels, row_weights)

    anchor_logits, fit_logits = logits.split_with_sizes([anchor_count, fit_count], -1)
    terms = []
    if distillation:
        weights = (kd_weights / (anchor_count * len(responses))).view(-1, 1, 1)
        terms.append(_differentiate(distillation, anchor_logits, responses, weights, with_loss))
    elif anchor_count:
        no_rows = labels[..., :0].contiguous(), row_weights[..., :0].contiguous()
        terms.append(kernel(anchor_logits.contiguous(), responses, *no_rows))
    if supervised:
        terms.append(_differentiate(supervised, fit_logits, labels, row_weights, with_loss))
    elif fit_count:
        no_anchors = responses[..., :0].contiguous()
        terms.append(kernel(fit_logits.contiguous(), no_anchors, labels, row_weights))
    losses = [loss for loss, _ in terms if loss is not None]
    gradient = torch.cat([gradient for _, gradient in terms], -1)
    return torch.stack(losses).sum(0) if with_loss else None, gradient


def _differentiate(
    loss: CustomLoss, logits: Tensor, targets: Tensor, weights: Tensor, with_loss: bool
) -> tuple[Tensor | None, Tensor]:
    """One custom term, whose `targets` are the shared responses or each member's labels."""
    is_supervised = not targets.is_floating_point()
    _, head_count, class_count, row_count = logits.shape
    shape = row_count, head_count, class_count
    leaf = logits.detach().to(weights.dtype).requires_grad_()
    with torch.enable_grad():
        # Views: rows stay last in memory, where they fill a vector.
        arguments = leaf.movedim(-1, 1), targets.movedim(-1, 1 if is_supervised else 0)
        if _can_vectorize(loss.function, is_supervised, shape, leaf.dtype, leaf.device):
            values = _apply_vectorized(loss.function, *arguments)
        else:
            values = _apply_by_member(loss.function, *arguments, weights)
        values = values.mT.to(weights.dtype)  # [members, heads, rows]
    if values.requires_grad:
        [gradient] = torch.autograd.grad(
            values, leaf, weights.expand_as(values), materialize_grads=True
        )
    else:
        gradient = torch.zeros_like(leaf)
    values = values.detach()
    if is_supervised:  # a zero weight does not cancel a NaN in the padding
        is_real = weights > 0
        gradient = gradient.where(is_real.unsqueeze(2), 0)
        values = values.where(is_real, 0) if with_loss else values
    return (values * weights).sum((1, 2)) if with_loss else None, gradient.to(logits.dtype)


LossFunction = Callable[[Tensor, Tensor], Tensor]


def _apply_vectorized(function: LossFunction, logits: Tensor, targets: Tensor) -> Tensor:
    in_dims = 0, None if targets.is_floating_point() else 0

    def apply(logits: Tensor, targets: Tensor) -> Tensor:
        with FastLossOperators():
            values = function(logits, targets)
        return _check_values(function, logits, values)

    values: Tensor = torch.func.vmap(apply, in_dims)(logits, targets.clone())
    return values


def _apply_by_member(
    function: LossFunction, logits: Tensor, targets: Tensor, weights: Tensor
) -> Tensor:
    """`_apply_vectorized` as a loop, in which `function` sees no padding row."""
    if targets.is_floating_point():
        return torch.stack([_apply_checked(function, member, targets) for member in logits])
    values = []
    row_counts = weights[:, 0].count_nonzero(-1).tolist()
    for member_logits, labels, row_count in zip(logits, targets, row_counts, strict=True):
        real_values = _apply_checked(function, member_logits[:row_count], labels[:row_count])
        values.append(torch.nn.functional.pad(real_values, (0, 0, 0, len(labels) - row_count)))
    return torch.stack(values)


def _apply_checked(function: LossFunction, logits: Tensor, targets: Tensor) -> Tensor:
    """Call `function` on contiguous copies, which it may view in any shape or change in place."""
    copies = (tensor.clone(memory_format=torch.contiguous_format) for tensor in (logits, targets))
    return _check_values(function, logits, function(*copies))


def _check_values(function: LossFunction, logits: Tensor, values: Tensor) -> Tensor:
    is_tensor = isinstance(values, Tensor)
    if not (is_tensor and values.is_floating_point() and values.shape == logits.shape[:2]):
        actual = f"{values.dtype} {list(values.shape)}" if is_tensor else type(values).__name__
        raise InputError(
            f"The loss {_get_name(function)} returned {actual} for logits {list(logits.shape)}. "
            f"Return a float tensor [rows, heads], here {list(logits.shape[:2])}: reduce over "
            "the classes only, since the engine weights the rows."
        )
    return values


@lru_cache(maxsize=256)
def _can_vectorize(
    function: LossFunction,
    is_supervised: bool,
    shape: tuple[int, int, int],
    dtype: torch.dtype,
    device: torch.device,
) -> bool:
    """Test `function` on synthetic logits of `shape`, and log why it needs a loop if it does."""
    probe_shape = 2, *shape[1:], max(shape[0], MIN_PROBE_ROWS)
    indices = torch.arange(torch.Size(probe_shape).numel(), dtype=dtype, device=device)
    logits = (3 * (indices.square() % 1009).sin()).view(probe_shape)
    targets = logits.flip(0).argmax(2).mT if is_supervised else logits[1].flip(1).movedim(-1, 0)
    try:
        # vmap warns where it loops over an operator, which is still correct.
        with warnings.catch_warnings(action="ignore"):
            logits = logits.requires_grad_().movedim(-1, 1)  # laid out like the real ones
            _apply_vectorized(function, logits, targets)
            # Anchors are never padded, so only a supervised loss must keep its rows apart.
            if not (is_supervised and _combines_rows(function, logits[0], targets[0])):
                return True
        reason = "its value for one row depends on the other rows, so it must not see padding"
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:  # one that is not caused by vmap is raised again in the loop
        reason = f"vmap cannot run it ({str(error).partition('.')[0]})"
    logger.warning("The loss %s runs one member at a time: %s.", _get_name(function), reason)
    return False


def _combines_rows(function: LossFunction, logits: Tensor, labels: Tensor) -> bool:
    if logits.is_meta:
        return False
    boundary = [len(logits) // 3]
    apply = partial(_apply_checked, function)
    parts = map(apply, logits.tensor_split(boundary), labels.tensor_split(boundary))
    separate, joint = torch.cat(list(parts)), apply(logits, labels)
    return not torch.allclose(separate, joint, rtol=1e-5, atol=1e-6, equal_nan=True)


def _get_name(function: LossFunction) -> str:
    return getattr(function, "__qualname__", None) or repr(function)
