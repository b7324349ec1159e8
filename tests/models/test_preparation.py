"""Models from outside the project train as in plain PyTorch, or are refused with the cause."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from torch import nn

import fednbo
from fednbo import Engine, Given, InputError, Need, Source
from fednbo.baselines.atp import AtpStage
from fednbo.baselines.meta_bank import MetaBank
from fednbo.compilers.base import as_trained
from fednbo.compilers.controls import SoftPrototypes, TargetOnly
from fednbo.compilers.warm import LocalFromRidge
from fednbo.models.dense import Mlp
from fednbo.models.preparation import prepare_model
from fednbo.models.text import BagOfWordsMlp, TextMlp
from fednbo.schema import Modality, Schema
from fednbo.training import Anchors, Answered, Rows, get_logits
from tests.models import unusual_models as models

INPUTS, LABELS = load_digits(return_X_y=True)
INPUTS = (INPUTS / 16).astype(np.float32)
EXAMPLE = torch.from_numpy(INPUTS[:40])
ENGINE = Engine(device="cpu", precision="float64")
QUICK = {"policy": "pure", "steps": 12, "rate": 0.02, "engine": ENGINE}
WRAPPED = models.TupleOutput, models.TrainingTupleOutput, models.ObjectOutput, models.MappingOutput


@pytest.fixture(scope="module")
def handoff(tmp_path_factory):
    path = tmp_path_factory.mktemp("handoff") / "handoff.h5"
    fednbo.export(
        LogisticRegression(max_iter=300).fit(INPUTS[:500], LABELS[:500]), INPUTS[500:900], path
    )
    return fednbo.Handoff.load(path)


def get_random_states():
    return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()


@pytest.mark.parametrize("policy", ["pure", "ridge"])
@pytest.mark.parametrize("build", [*WRAPPED, models.Checkpointed, models.ReentrantCheckpointed])
def test_output_forms_and_checkpointing_do_not_change_the_weights(build, policy, handoff, tmp_path):
    settings = QUICK if policy == "pure" else {"policy": policy}
    actual, expected = (fednbo.compile(b(), handoff, **settings) for b in (build, models.Wrapped))
    assert type(actual) is build
    torch.testing.assert_close(actual.state_dict(), expected.state_dict())
    assert not torch.equal(actual.head.weight, build().head.weight)
    fednbo.save(actual, tmp_path / "model.safetensors", handoff)
    probabilities = fednbo.load(tmp_path / "model.safetensors", build()).probabilities(EXAMPLE)
    np.testing.assert_allclose(probabilities, expected(EXAMPLE).softmax(1).detach(), atol=1e-5)


@pytest.mark.parametrize("build", WRAPPED)
def test_a_teacher_may_wrap_its_logits(build, tmp_path):
    fednbo.export(build(), EXAMPLE, tmp_path / "handoff.h5")
    exported = fednbo.Handoff.load(tmp_path / "handoff.h5")
    expected = models.Wrapped()(torch.from_numpy(exported.inputs["x"])).detach()
    np.testing.assert_allclose(exported.responses()[:, 0], expected, atol=1e-6)


def test_sparse_embeddings_train_as_dense_ones(handoff):
    sparse, dense = (
        fednbo.compile(models.Tokens(flag), handoff, encode=lambda rows: rows, **QUICK)
        for flag in (True, False)
    )
    torch.testing.assert_close(sparse.state_dict(), dense.state_dict())
    assert sparse.embedding.sparse


def run_other_methods(model):
    """Every built-in method and stage that calls the model itself, outside the engine."""
    schema = Schema(modalities={"x": Modality(shape=(64,))}, classes=tuple("0123456789"))
    rows = Rows(EXAMPLE, torch.from_numpy(LABELS[:40, None]))
    anchors = Anchors(Answered(EXAMPLE, EXAMPLE[:, None, :10]), None, 0)
    granted = {Need.HANDOFF: anchors, Need.FIT_LABELS: [rows], Need.TARGET_INPUTS: [EXAMPLE]}
    given = Given(prepare_model(model, EXAMPLE, 0), schema, 0, ENGINE, ["a"], granted)
    methods = TargetOnly(steps=2, adaptation_steps=2), LocalFromRidge(steps=2), SoftPrototypes()
    results = [as_trained(m)(EXAMPLE) for method in methods for m in method.compile(given)]
    source = Source(given.model, schema, 0, ENGINE, {"a": rows}, EXAMPLE)
    stages = AtpStage(rounds=1), MetaBank(digest_steps=1, revisit_steps=1, prox_weight=0.1)
    return results + [stage.run(replace(source)) for stage in stages]


@pytest.mark.parametrize(
    ("build", "build_plain"),
    [
        (models.TupleOutput, models.Wrapped),
        (models.ObjectOutput, models.Wrapped),
        (lambda: models.Tokens(sparse=True), models.Tokens),
    ],
)
def test_controls_and_competing_methods_accept_them_too(build, build_plain):
    torch.testing.assert_close(run_other_methods(build()), run_other_methods(build_plain()))


def test_competing_methods_copy_a_weight_norm_model_after_training_it():
    *_, tables = run_other_methods(models.build_weight_norm())
    assert not torch.equal(tables["base"], tables["adapted"])


@pytest.mark.parametrize("build", [models.Checkpointed, models.ReentrantCheckpointed])
@pytest.mark.parametrize("stage", [AtpStage(rounds=1), MetaBank()])
def test_second_order_methods_refuse_checkpointing(build, stage):
    schema = Schema(modalities={"x": Modality(shape=(64,))}, classes=tuple("0123456789"))
    clients = {"a": Rows(EXAMPLE, torch.from_numpy(LABELS[:40, None]))}
    with pytest.raises(InputError, match="activation checkpointing"):
        stage.run(Source(build(), schema, 0, ENGINE, clients, EXAMPLE))


@pytest.mark.parametrize(
    "build", [models.build_lazy, models.LazyAuxiliary, models.CreatedInForward]
)
def test_lazy_layers_are_initialised_under_the_seed(build, handoff):
    model = build()
    keys, states = list(model.state_dict(keep_vars=True)), get_random_states()
    first, again, other = (prepare_model(model, EXAMPLE, seed).state_dict() for seed in (0, 0, 1))
    torch.testing.assert_close(first, again)
    assert any(not torch.equal(first[key], other[key]) for key in first)
    assert not any(first[key].any() for key in first if key.endswith(("mean", "tracked")))
    trained = fednbo.compile(model, handoff, **QUICK | {"steps": 60})
    predicted = get_logits(trained(torch.from_numpy(INPUTS[900:]))).argmax(1)
    assert (predicted.numpy() == LABELS[900:]).mean() > 0.7
    assert (list(model.state_dict(keep_vars=True)), get_random_states()) == (keys, states)


def test_a_saved_model_loads_into_lazy_layers(handoff, tmp_path):
    trained = fednbo.compile(models.build_lazy(), handoff, **QUICK)
    fednbo.save(trained, tmp_path / "model.safetensors", handoff)
    loaded = fednbo.load(tmp_path / "model.safetensors", models.build_lazy())
    torch.testing.assert_close(loaded.model(EXAMPLE), trained(EXAMPLE))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (models.ExtraState, "get_extra_state.*register_buffer"),
        (lambda: models.build_complex((64,), 10), "'phase' is complex.*view_as_real"),
        (models.build_gradient_hook, "'head.weight' has a gradient hook"),
        (models.build_accumulation_hook, "'head.weight' has a gradient hook"),
        (models.Closure, "reaches 'block.0.weight' through a lambda"),
        (models.PlainList, "reaches 'block.0.weight' through .* plain list"),
        (models.UnusedLazy, "'unused.weight' belongs to a lazy module"),
        (lambda: nn.Sequential(nn.Linear(3, 3), nn.LazyLinear(10)), "lazy layers have no size"),
        (lambda: nn.Linear(64, 10, device="meta"), "meta device"),
    ],
)
def test_unsupported_models_are_refused(build, message, handoff):
    with pytest.raises(InputError, match=message):
        fednbo.compile(build(), handoff, **QUICK)


def test_a_method_that_draws_globally_repeats_and_keeps_the_callers_state(handoff):
    model, weights = nn.Linear(64, 10), []
    for seed in 0, 0, 1:
        models.draw_noise((3,))
        states = get_random_states()
        result = fednbo.onboard(model, handoff, policies={"noisy": models.Noisy()}, seed=seed)
        assert get_random_states() == states
        weights.append(result.model.weight)
    assert torch.equal(weights[0], weights[1])
    assert not torch.equal(weights[0], weights[2])


@pytest.mark.parametrize("kind", [Mlp, TextMlp, BagOfWordsMlp])
def test_mlp_dropout_adds_layers_only_when_it_is_positive(kind):
    plain, dropping = (kind(hidden=(8, 8), dropout=p).initial(EXAMPLE, 10, 0) for p in (0, 0.25))
    assert list(plain.state_dict())[::2] == ["1.weight", "3.weight", "5.weight"]
    assert [layer.p for layer in dropping if isinstance(layer, nn.Dropout)] == [0.25, 0.25]
    assert not torch.equal(dropping(EXAMPLE), plain(EXAMPLE))
    assert torch.equal(dropping.eval()(EXAMPLE), plain(EXAMPLE))
