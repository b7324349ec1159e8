"""`compute_loss` against autograd on each member's unpadded rows."""

import logging

import pytest
import torch
from torch.nn import functional

from fednbo import InputError
from fednbo.training import Augmentation, CustomLoss, Recipe
from fednbo.training.objective import compute_loss

HEAD_COUNT, CLASS_COUNT = 2, 5
ROW_COUNTS = (6, 1, 4)


def compute_kl(student, teacher):
    expected = (teacher / 2).softmax(-1)
    return 4 * functional.kl_div((student / 2).log_softmax(-1), expected, reduction="none").sum(-1)


def compute_cross_entropy(logits, labels):
    return functional.cross_entropy(logits.movedim(-1, 1), labels, reduction="none")


def compute_squared_error(student, teacher):
    return (student - teacher).square().mean(-1)


def compute_centered_error(student, teacher):
    return compute_squared_error(student - student.mean(0), teacher - teacher.mean(0))


def compute_branching_error(student, teacher):
    return compute_squared_error(student, teacher) * (2 if student.sum() > 0 else 1)


def compute_normalized_cross_entropy(logits, labels):
    """NaN for the all-zero logits of a padding row."""
    return compute_cross_entropy(logits / logits.square().sum(-1, keepdim=True).sqrt(), labels)


def compute_centered_cross_entropy(logits, labels):
    return compute_cross_entropy(logits - logits.mean(0).detach() / 2, labels)


def compute_frequency_weighted_cross_entropy(logits, labels):
    return compute_cross_entropy(logits, labels) / (labels[:, None] == labels).sum(0)


def make_arguments(anchor_count=7, row_counts=ROW_COUNTS, device="cpu"):
    torch.manual_seed(0)
    member_count, width = len(row_counts), max(row_counts)
    logits = torch.randn(member_count, HEAD_COUNT, CLASS_COUNT, anchor_count + width).double()
    row_weights = torch.zeros(member_count, HEAD_COUNT, width).double()
    for member, row_count in enumerate(row_counts):
        logits[member, ..., anchor_count + row_count :] = 0
        row_weights[member, :, :row_count] = torch.rand(HEAD_COUNT, row_count) + 0.1
    responses = torch.randn(HEAD_COUNT, CLASS_COUNT, anchor_count).double()
    labels = torch.randint(CLASS_COUNT, row_weights.shape)
    kd_weights = torch.rand(member_count).double()
    return [tensor.to(device) for tensor in (logits, responses, labels, row_weights, kd_weights)]


def make_recipe(distillation, supervised):
    return Recipe(
        1,
        distillation_loss=distillation and CustomLoss(distillation),
        supervised_loss=supervised and CustomLoss(supervised),
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("anchor_count", "row_counts"), [(7, ROW_COUNTS), (0, (3, 2)), (7, (0,))])
@pytest.mark.parametrize(
    ("distillation", "supervised"),
    [
        (None, None),
        (compute_squared_error, None),
        (None, compute_normalized_cross_entropy),
        (compute_centered_error, compute_centered_cross_entropy),
        (compute_branching_error, compute_frequency_weighted_cross_entropy),
    ],
)
def test_loss_and_gradient_match_a_loop(distillation, supervised, anchor_count, row_counts, device):
    arguments = make_arguments(anchor_count, row_counts, device)
    recipe = make_recipe(distillation, supervised)
    loss, gradient = compute_loss(recipe, *arguments, with_loss=True, fast=False)

    logits, responses, labels, row_weights, kd_weights = arguments
    logits.requires_grad_()
    expected = logits.new_zeros(len(logits))
    for member, row_count in enumerate(row_counts):
        rows = logits[member].movedim(-1, 0)
        if anchor_count:
            values = (distillation or compute_kl)(rows[:anchor_count], responses.movedim(-1, 0))
            expected[member] += kd_weights[member] * values.mean()
        if row_count:
            values = (supervised or compute_cross_entropy)(
                rows[anchor_count:][:row_count], labels[member].T[:row_count]
            )
            expected[member] += (values * row_weights[member].T[:row_count]).sum()
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(gradient, torch.autograd.grad(expected.sum(), logits)[0])


def test_only_a_loss_that_needs_a_loop_is_logged(caplog):
    recipe = make_recipe(
        lambda *pair: compute_branching_error(*pair), lambda *pair: compute_cross_entropy(*pair)
    )
    with caplog.at_level(logging.INFO, "fednbo.engine"):
        for _ in range(2):
            compute_loss(recipe, *make_arguments(), with_loss=False, fast=True)
    [message] = caplog.messages
    assert "runs one member at a time: vmap cannot run it" in message


@pytest.mark.parametrize("reduce", [torch.mean, torch.t, torch.Tensor.long, lambda values: 1.0])
def test_a_loss_of_the_wrong_shape_or_type_is_refused(reduce):
    recipe = make_recipe(lambda *pair: reduce(compute_squared_error(*pair)), None)
    with pytest.raises(InputError, match=r"Return a float tensor \[rows, heads\]"):
        compute_loss(recipe, *make_arguments(), with_loss=False, fast=True)


def test_custom_terms_need_no_tensor_values():
    recipe = make_recipe(compute_squared_error, compute_cross_entropy)
    logits, *others = make_arguments(device="meta")
    _, gradient = compute_loss(recipe, logits.bfloat16(), *others, with_loss=True, fast=False)
    assert (gradient.shape, gradient.dtype, gradient.is_meta) == (
        logits.shape,
        torch.bfloat16,
        True,
    )


def test_a_recipe_is_capturable_only_if_every_part_declares_it():
    assert Recipe(1).is_capturable
    assert Recipe(1, supervised_loss=CustomLoss(compute_cross_entropy, True)).is_capturable
    assert not make_recipe(compute_kl, None).is_capturable
    assert not Recipe(1, augment_fit=Augmentation(1, torch.add)).is_capturable
