"""Which models pack, why the others do not, and that neither trains on wrong gradients."""

import re
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fednbo.federation import Federation, federate
from fednbo.models.base import load_architecture
from fednbo.training import (
    Member,
    Recipe,
    Rows,
    find_unpackable_reason,
    predict_members,
    resolve,
    train,
)
from fednbo.training.network import Network
from fednbo_kernels import rules
from tests.training import zoo
from tests.training.zoo import EXACT, PACKED, UNPACKED, VECTOR, build, plain_loop, weights_of


def assert_matches_plain_loop(model, members, recipe=Recipe(2, optimizer="sgd")):  # noqa: B008
    actual = weights_of(model, members, recipe, None, EXACT)
    for member in members:
        assert_close(actual[member.name], plain_loop(model, member, recipe))


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("branch", r"reads a tensor's value in Python \(`__bool__`\)"),
        ("selection", "dynamic shape"),
        ("cumulative", "changing buffer '2.num_batches_tracked'"),
        ("python-counter", "changes a Python attribute"),
        ("backward-hook", "hook on the backward pass"),
    ],
)
def test_the_reason_names_the_cause(name, reason):
    factory, shape = UNPACKED[name]
    assert re.search(reason, find_unpackable_reason(build(factory), zoo.rows(4, shape, 0).inputs))


@pytest.mark.parametrize(
    ("name", "expected"), [("batch-norm", True), ("transformer", True), ("mixes-rows", False)]
)
def test_padding_is_used_only_where_it_changes_nothing(name, expected):
    factory, shape = PACKED[name]
    identical_rows = zoo.rows(1, shape, 0).inputs
    assert Network(build(factory), identical_rows, resolve(EXACT)).tolerates_padding == expected


def test_a_faulty_packed_form_is_never_trained_with(monkeypatch):
    monkeypatch.setitem(rules.RULES, torch.erf, lambda context, node, x: x.erf().flip(0))
    model = build(lambda: zoo.head_after(lambda _, x: torch.erf(x)))
    assert "other results" in find_unpackable_reason(model, zoo.rows(4, VECTOR, 0).inputs)
    assert_matches_plain_loop(model, zoo.members(VECTOR)[:2])


@pytest.mark.parametrize(
    "run",
    [
        lambda _, x: x.tanh() if len(x) > 10 else x,
        lambda _, x: x * 2 if len(x) > 10 else x * 3,
        lambda _, x: torch.cat([part - part.mean(0) for part in x.split(8)]),
    ],
)
def test_a_forward_that_depends_on_the_row_count_is_exact(run):
    assert_matches_plain_loop(build(lambda: zoo.head_after(run)), zoo.members(VECTOR)[:2])


@pytest.mark.parametrize(
    "run",
    [
        lambda _, x: x if len(x) == 1 else x.tanh(),
        lambda _, x: x - x.sum(0),
        lambda _, x: x - x.sum(0) if x.isfinite().all() else x,
    ],
)
def test_a_member_with_one_row_trains_and_predicts_on_that_row_alone(run):
    model = build(lambda: zoo.head_after(run))
    members = [Member(str(n), n, 0.1, zoo.rows(n, VECTOR, n)) for n in (1, 2, 6)]
    assert_matches_plain_loop(model, members)
    results, row = list(train(model, members, Recipe(1), None, EXACT)), members[0].fit.inputs
    for result, logits in zip(results, predict_members((r, row) for r in results), strict=True):
        assert_close(logits, result.module()(row).float())


def test_long_trainings_of_padded_and_unpadded_packs_are_exact():
    model, members = build(PACKED["vector-batch-norm"][0]), zoo.members(VECTOR)[:2]
    for pack in members, members[1:]:
        assert_matches_plain_loop(model, pack, Recipe(40, optimizer="sgd"))


def test_mixed_precision_honours_a_request_for_float32():
    def run(_, x, first, second):
        hidden = (first(x).float() + 4096) - 4096  # bf16 would round this to a multiple of 32
        with torch.autocast("cpu", enabled=False):
            return second(hidden.to(x.dtype) + 100) - 100 * second.weight.sum(1)

    model = build(lambda: zoo.Wrapped(run, nn.Linear(6, 6), nn.Linear(6, zoo.CLASSES)))
    members, recipe = zoo.members(VECTOR)[:2], Recipe(1, optimizer="sgd", weight_decay=0)
    actual = weights_of(model, members, recipe, None, EXACT.replace(precision="bf16"))
    for member in members:
        assert_close(actual[member.name], plain_loop(model, member, recipe), rtol=0, atol=2e-4)


@pytest.mark.parametrize("name", ["Bert", "GPT2"])
def test_transformers_models_with_padding_masks_pack(name):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = getattr(transformers, f"{name}Config")(
        vocab_size=9, num_labels=4, pad_token_id=0, **sizes
    )
    inner = getattr(transformers, f"{name}ForSequenceClassification")(config)
    model = zoo.Wrapped(lambda _, x, network: network(x, attention_mask=x > 0), inner)
    assert find_unpackable_reason(model, torch.tensor([[3, 4, 5, 0], [6, 7, 8, 2]])) is None


def test_a_member_may_override_a_buffer_that_python_reads():
    model = build(lambda: zoo.head_after(lambda self, x: x * float(self.gain)))
    model.register_buffer("gain", torch.tensor(2.0).double())
    members = zoo.members(VECTOR)[:2]
    assert find_unpackable_reason(model, members[0].fit.inputs) is None
    members[0] = replace(
        members[0], weights=model.state_dict() | {"gain": torch.tensor(-1.0).double()}
    )
    assert_matches_plain_loop(model, members)


@pytest.mark.parametrize("branches", [False, True])
def test_a_sparse_embedding_trains_as_in_pytorch(branches):
    def run(_, x, embedding):
        return embedding(x[:, 0]) * (2 if branches and x.sum() > 0 else 1)

    model = build(lambda: zoo.Wrapped(run, nn.Embedding(9, 4, sparse=True)))
    fits = [Rows(torch.arange(n)[:, None], torch.arange(n)[:, None] % 4) for n in (5, 9)]
    members = [Member(str(len(fit)), 0, 0.1, fit) for fit in fits]
    assert_matches_plain_loop(model, members, Recipe(3, optimizer="sgd", weight_decay=0))


def test_a_token_past_the_table_never_reads_another_members():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Flatten())
    fits = [
        Rows(torch.tensor([[1], [2], [3], [4], [5], [last]]), torch.zeros(6, 1).long())
        for last in (9, 8)
    ]
    with pytest.raises((RuntimeError, IndexError), match=r"out of (bounds|range)"):
        list(train(model, [Member("", 0, 0.1, fit) for fit in fits], Recipe(1), None, EXACT))


@pytest.mark.parametrize("name", ["mixes-rows", "transformer", "buffer", "python-counter"])
def test_a_round_of_ragged_clients_is_the_mean_of_plain_loops(name):
    factory, shape = (PACKED | UNPACKED)[name]
    model, sizes = build(factory), (7, 3, 7, 4, 3)
    clients = {f"c{index}": zoo.rows(size, shape, index) for index, size in enumerate(sizes)}
    settings = Federation(rounds=1, local_steps=3, rate=0.1)
    recipe = Recipe(3, optimizer="sgd", weight_decay=0)
    results = [plain_loop(model, Member("", 0, 0.1, rows), recipe) for rows in clients.values()]
    expected = {
        key: sum(size * result[key] for size, result in zip(sizes, results, strict=True))
        / sum(sizes)
        for key in results[0]
    }
    assert_close(federate(model, clients, settings, seed=0, engine=EXACT).weights, expected)


@pytest.mark.parametrize(
    ("name", "shape"),
    [("mlp", (6,)), ("cnn", (1, 8, 8)), ("residual-cnn", (3, 8, 8)), ("temporal-cnn", (2, 32))],
)
def test_the_built_in_models_pack(name, shape):
    example = torch.randn(3, *shape)
    model = load_architecture(name, {}, "study.toml").build(example, 4)
    assert find_unpackable_reason(model, example) is None


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("test_efficientnet", {}),
        ("test_resnet", {}),
        ("test_convnext", {}),
        ("test_vit", {"img_size": 32, "depth": 2}),
    ],
)
def test_timm_models_pack_and_match_a_plain_loop(name, options):
    timm = pytest.importorskip("timm")
    model = build(lambda: timm.create_model(name, num_classes=zoo.CLASSES, **options))
    members = [Member(str(n), n, 0.01, zoo.rows(n, (3, 32, 32), n)) for n in (4, 6)]
    assert find_unpackable_reason(model, members[0].fit.inputs) is None
    assert_matches_plain_loop(model, members)
    regularized = timm.create_model(name, drop_rate=0.2, drop_path_rate=0.2, **options)
    assert find_unpackable_reason(regularized, members[0].fit.inputs) is None
