"""The GPU comparisons, at sizes that a CPU finishes in a moment."""

import pytest
import torch

from fednbo_jobs.profiler import gpu
from fednbo_jobs.profiler.settings import Profile
from fednbo_kernels.loss import reference_loss


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def settings(request):
    return Profile(device=request.param, seconds=0.01, repeats=1)


def test_pure_distillation_is_timed_with_and_without_the_graph(settings):
    figures = gpu.pure_distillation(settings, "mlp-64", epochs=2)
    assert [figure.measure for figure in figures if figure.unit == "s" and figure.value > 0] == [
        "pure KD, 2 epochs, CUDA graph off",
        "pure KD, 2 epochs, CUDA graph on",
    ]


def test_the_eager_loss_computes_the_same_loss_and_gradient(settings):
    torch.manual_seed(0)
    logits, responses, labels = torch.randn(3, 1, 4, 7), torch.randn(1, 4, 5), torch.ones(3, 1, 2)
    arguments = logits, responses, labels.long(), torch.rand(3, 1, 2), torch.rand(3), 2.0
    torch.testing.assert_close(gpu.eager_loss(*arguments), reference_loss(*arguments))
    assert gpu.fused_loss(settings, members=2)[0].value > 0


def test_both_precisions_learn_the_digits(settings):
    full, mixed = gpu.precision_accuracy(settings, members=2)
    assert full.measure == "mean accuracy in float32" != mixed.measure
    assert full.value > 85
    assert mixed.value == pytest.approx(full.value, abs=1)
