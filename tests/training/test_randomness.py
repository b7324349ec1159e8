"""Dropout and noise in a pack: PyTorch's distributions, from a stream for each member."""

import random

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn
from torch.testing import assert_close

from fednbo.training import Member, Recipe, find_unpackable_reason, train
from fednbo.training.pack import make_random_states
from fednbo_kernels.randomness import STATE_INCREMENT, RandomStreams
from fednbo_kernels.tracing import trace_forward
from tests.training import zoo
from tests.training.zoo import EXACT, RANDOM, VECTOR, build, plain_loop, weights_of

CPU = torch.device("cpu")


def draw_masks(seeds, step_count, shape, probability, dtype=torch.float32):
    """Return [steps, members, *shape]."""
    states, ones = make_random_states(seeds, CPU), torch.ones(1, *shape, dtype=dtype)
    streams = (
        RandomStreams(states + step * torch.tensor(STATE_INCREMENT).int())
        for step in range(step_count)
    )
    return torch.stack([stream.apply_dropout(ones, probability) for stream in streams])


@pytest.mark.parametrize("name", RANDOM)
def test_a_members_draws_do_not_depend_on_its_pack(name):
    factory, shape = RANDOM[name]
    model, members, anchors = build(factory), zoo.members(shape)[1:5], zoo.anchors(shape)
    assert find_unpackable_reason(model, anchors.fit.inputs) is None
    together = weights_of(model, members, Recipe(3), anchors, EXACT)
    assert_close(
        weights_of(model, members, Recipe(3), anchors, EXACT.replace(pack_size=1)), together
    )


def test_dropout_trains_as_a_plain_loop_with_the_same_masks():
    class Masked(nn.Module):
        def __init__(self, masks):
            super().__init__()
            self.masks = list(masks)

        def forward(self, x):
            return x * self.masks.pop(0)

    members = zoo.members(VECTOR)[:2]
    actual = weights_of(build(lambda: zoo.mlp(nn.Dropout(0.3))), members, Recipe(5), None, EXACT)
    for member in members:
        masks = draw_masks([member.seed], 5, (len(member.fit), 40), 0.3, torch.float64)[:, 0]
        model = build(lambda: zoo.mlp(Masked(masks)))  # noqa: B023
        assert_close(actual[member.name], plain_loop(model, member, Recipe(5)))


@pytest.mark.parametrize("probability", [0.003, 0.1, 0.5])
@pytest.mark.parametrize("shape", [(4096,), (64, 64), (16, 16, 16)], ids=str)
def test_masks_have_the_probability_and_no_correlation_along_any_axis(shape, probability):
    masks = draw_masks(range(16), 16, shape, probability)
    assert_close(masks.unique(), torch.tensor([0, 1 / (1 - probability)]))
    dropped = (masks == 0).double()
    assert stats.binomtest(int(dropped.sum()), dropped.numel(), probability).pvalue > 1e-4
    scores = (dropped - probability) / (probability * (1 - probability)) ** 0.5
    for axis in range(scores.ndim):
        assert abs((scores * scores.roll(1, axis)).mean()) < 5 / scores.numel() ** 0.5
    pairs = scores * scores.roll(1, -1)  # the corners of a rectangle share all their keys
    assert abs((pairs * pairs.roll(1, -2)).mean()) < 6 / scores.numel() ** 0.5


def test_a_mask_does_not_depend_on_the_layout_or_on_padding():
    states, x = make_random_states([3, 4], CPU), torch.randn(2, 9, 5, 6)
    expected = RandomStreams(states).apply_dropout(x, 0.4)
    transposed = x.transpose(0, 3).contiguous().transpose(0, 3)
    assert torch.equal(RandomStreams(states).apply_dropout(transposed, 0.4), expected)
    assert torch.equal(RandomStreams(states).apply_dropout(x[:, :4], 0.4), expected[:, :4])


@pytest.mark.parametrize(
    "draw",
    [
        torch.rand_like,
        torch.randn_like,
        lambda x: torch.rand(*x.shape),
        lambda x: torch.bernoulli(x.sigmoid()),
        lambda x: x.clone().uniform_(-2, 3),
        lambda x: x.clone().normal_(1, 3),
        nn.AlphaDropout(0.3),
        lambda x: nn.functional.dropout1d(x[:, None], 0.3)[:, 0],
    ],
)
def test_a_replaced_draw_has_pytorchs_distribution(draw):
    x = torch.randn(20000, 1, generator=torch.Generator().manual_seed(0))
    state = make_random_states([0], CPU)
    _, actual = trace_forward(nn.Identity(), lambda _, rows: draw(rows), x.clone(), state)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        expected = draw(x)
    assert (
        stats.ks_2samp(actual[:, 0].round(decimals=4), expected[:, 0].round(decimals=4)).pvalue
        > 1e-3
    )


@pytest.mark.parametrize(
    "draw", [random.random, np.random.rand, lambda: torch.poisson(torch.full((), 9.0))]
)
def test_other_draws_train_one_member_at_a_time_and_repeat(draw):
    model = build(lambda: zoo.head_after(lambda _, x: x * draw()))
    fit = zoo.rows(8, VECTOR, 0)
    assert "random numbers" in find_unpackable_reason(model, fit.inputs)
    members = [Member(name, seed, 0.1, fit) for name, seed in (("a", 1), ("b", 2), ("c", 1))]
    before = random.getstate()
    first, other, repeated = (
        result.weights for result in train(model, members, Recipe(3), None, EXACT)
    )
    assert random.getstate() == before
    assert_close(first, repeated, rtol=0, atol=0)
    assert not torch.equal(first["layers.0.weight"], other["layers.0.weight"])
