"""A member of a pack ends where a plain PyTorch loop would, whoever trains beside it."""

import math
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fednbo.training import Augmentation, Engine, Member, Recipe, Rows, resolve, train
from fednbo.training.network import Network
from tests.training import zoo
from tests.training.zoo import EXACT, PACKED, UNPACKED, VECTOR, build, plain_loop, weights_of

NOISE = Augmentation(1, lambda inputs, uniforms: inputs + uniforms)


@pytest.mark.parametrize("name", [*PACKED, *UNPACKED])
def test_every_architecture_matches_a_plain_loop_buffers_included(name):
    factory, shape = (PACKED | UNPACKED)[name]
    model, members, anchors = build(factory), zoo.members(shape), zoo.anchors(shape)
    network = Network(model, anchors.fit.inputs, resolve(EXACT))
    assert network.packed == (name in PACKED), network.unpackable_reason

    found = weights_of(model, members, Recipe(4), anchors, EXACT)
    for member in members:
        assert_close(found[member.name], plain_loop(model, member, Recipe(4), anchors))


@pytest.mark.parametrize("name", ["cnn", "residual", "batch-norm"])
def test_a_pack_of_one_matches_too(name):
    factory, shape = PACKED[name]
    model, member, anchors = build(factory), zoo.members(shape)[3], zoo.anchors(shape)
    (found,) = train(model, [member], Recipe(4), anchors, EXACT)
    assert_close(found.weights, plain_loop(model, member, Recipe(4), anchors))


@pytest.mark.parametrize(
    "recipe",
    [Recipe(5, optimizer="sgd"), Recipe(5, balanced=True), Recipe(70, temperature=4)],
    ids=["sgd", "balanced", "long"],
)
@pytest.mark.parametrize("last", [nn.Identity(), nn.Unflatten(1, (2, 2))], ids=["flat", "split"])
def test_recipes_with_two_heads_match_a_plain_loop(recipe, last):
    model = build(lambda: nn.Sequential(zoo.mlp(nn.ReLU()), last))
    members, anchors = zoo.members(VECTOR, heads=2)[1:4], zoo.anchors(VECTOR, heads=2)
    found = weights_of(model, members, recipe, anchors, EXACT)
    for member in members:
        assert_close(found[member.name], plain_loop(model, member, recipe, anchors))


def test_one_cycle_rises_for_three_tenths_and_then_falls():
    def rate_at(step):
        if step < 3:
            return 0.04 + 0.96 * (1 - math.cos(math.pi * step / 3)) / 2
        return (1 + math.cos(math.pi * (step - 3) / 7)) / 2

    model, member = build(zoo.mlp), zoo.members(VECTOR)[1]
    recipe = Recipe(10, schedule="one-cycle")
    (found,) = train(model, [member], recipe, engine=EXACT)
    assert_close(found.weights, plain_loop(model, member, recipe, rate_at=rate_at))


@pytest.mark.parametrize("factory", [zoo.mlp, zoo.frozen, zoo.tied, zoo.hooked])
def test_members_may_start_from_weights_of_their_own(factory):
    model, members = build(factory), zoo.members(VECTOR)[:2]
    start = {key: tensor * 2 for key, tensor in model.state_dict().items()}
    members[0] = replace(members[0], weights=start)
    found = weights_of(model, members, Recipe(3), engine=EXACT)
    for member in members:
        assert_close(found[member.name], plain_loop(model, member, Recipe(3)))


@pytest.mark.parametrize("middle", [nn.ReLU(), nn.BatchNorm1d(40), nn.Dropout(0.3)], ids=str)
def test_neighbours_and_pack_size_change_nothing(middle):
    model = build(lambda: zoo.mlp(nn.Tanh(), middle))
    members, anchors = zoo.members(VECTOR), zoo.anchors(VECTOR, count=30)
    recipe = Recipe(6, fit_batch=5, anchor_batch=8, augment_anchors=NOISE, augment_fit=NOISE)
    together = weights_of(model, members, recipe, anchors, EXACT)
    in_pairs = weights_of(model, members[::-1], recipe, anchors, EXACT.replace(pack_size=2))
    assert_close(in_pairs, together)
    for member in members[1:4]:
        assert_close(
            weights_of(model, [member], recipe, anchors, EXACT),
            {member.name: together[member.name]},
        )


@pytest.mark.parametrize("middle", [nn.ReLU(), nn.Dropout(0.3)], ids=str)
def test_a_run_repeats_to_the_bit_and_another_seed_differs(middle):
    model, member = build(lambda: zoo.mlp(middle), torch.float32), zoo.members(VECTOR)[1]
    recipe = Recipe(5, fit_batch=32 if isinstance(middle, nn.Dropout) else 5)
    members = [member, replace(member, name="other", seed=99)]
    first, second = (weights_of(model, members, recipe, engine=Engine(device="cpu")) for _ in "12")
    assert_close(first, second, rtol=0, atol=0)
    assert not torch.allclose(first["m1"]["0.weight"], first["other"]["0.weight"], atol=1e-3)


@pytest.mark.parametrize("name", ["mlp", "cnn", "residual", "batch-norm"])
def test_a_member_that_diverges_is_named_and_disturbs_nobody(name):
    factory, shape = PACKED[name]
    model, healthy = build(factory), zoo.members(shape)[:2]
    fit = healthy[1].fit
    broken = Member("broken", 9, 0.015, Rows(fit.inputs[:5] * math.inf, fit.labels[:5]))
    found = {one.name: one for one in train(model, [*healthy, broken], Recipe(3), engine=EXACT)}
    assert [name for name, one in found.items() if one.diverged] == ["broken"]
    for member in healthy:
        assert_close(found[member.name].weights, plain_loop(model, member, Recipe(3)))


def test_an_epoch_shows_every_row_once():
    seen = []

    def watch(inputs, uniforms):
        seen.append(inputs[:, 0].tolist())
        return inputs

    fit = Rows(torch.arange(12.0)[:, None].expand(12, 6), torch.zeros(12, 1, dtype=torch.long))
    recipe = Recipe(69, fit_batch=4, augment_fit=Augmentation(1, watch))
    list(train(zoo.mlp(), [Member("a", 0, 0.01, fit)], recipe))
    epochs = torch.tensor(seen).view(-1, 12)
    assert (epochs.sort().values == torch.arange(12)).all()
    assert len(epochs.unique(dim=0)) == 23
