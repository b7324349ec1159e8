"""A user's models, losses and random draws in a study."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch

from fednbo.errors import InputError
from fednbo.training import predict
from fednbo_jobs.study.load import load_study
from fednbo_jobs.tasks import training
from fednbo_jobs.tasks.shards import FILE, Predictions

ROOT = Path(__file__).parents[3]
EXAMPLES = ROOT / "docs" / "examples"


@pytest.fixture(autouse=True)
def add_import_paths(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tests" / "models")
    monkeypatch.syspath_prepend(EXAMPLES)


@pytest.mark.parametrize(
    ("teacher", "student"),
    [
        ("build_lazy", "LazyArchitecture"),
        ("build_weight_norm", "build_weight_norm"),
        ("TupleOutput", "ObjectOutput"),
    ],
)
def test_unusual_models_train_as_teachers_and_students(fresh, teacher, student):
    fresh(
        f"teacher.model=unusual_models:{teacher}",
        f"architectures.linear.model=unusual_models:{student}",
        "federation.rate=0.3",
        "policies.ridge={}",
    )
    scores = fresh.scores.groupby("policy").score.mean()
    assert scores["pure"] > 0.6
    assert scores["ridge"] > 0.4


@pytest.mark.parametrize("key", ["teacher", "architectures.linear"])
@pytest.mark.parametrize(
    ("factory", "cause"),
    [
        ("ExtraState", "get_extra_state"),
        ("build_complex", "complex"),
        ("build_gradient_hook", "hook"),
    ],
)
def test_unsupported_models_are_refused_when_the_study_is_loaded(tiny, key, factory, cause):
    with pytest.raises(InputError, match=f"{key}: .*{cause}"):
        load_study(str(tiny), None, [f"{key}.model=unusual_models:{factory}"])


def test_a_model_that_needs_real_rows_is_refused_before_it_trains(copy):
    assignment = "architectures.linear.model=unusual_models:build_hook_for_real_rows"
    copy.plan(assignment)
    with pytest.raises(InputError, match="gradient hook"):
        copy(assignment)


def test_standardising_two_logits_is_refused_when_the_study_is_loaded():
    with pytest.raises(InputError, match=r"policies\.pure: logit_standardization needs"):
        load_study("tcga-brca", None, ["policies.pure.logit_standardization=true"])


def test_global_draws_do_not_depend_on_what_a_worker_ran_before(copy, fresh):
    assignments = [
        "policies.noisy={method = 'unusual_models:Noisy'}",
        "policies.noisy-source={method = 'unusual_models:NoisySource'}",
    ]
    for seed, run in enumerate([copy, fresh]):
        for set_seed in torch.manual_seed, np.random.seed, random.seed:
            set_seed(seed)
        run(*assignments)
        assert random.random() == random.Random(seed).random()
    assert {"noisy", "noisy-source"} < set(copy.scores.policy)
    assert copy.scores.equals(fresh.scores)


def test_the_manuals_loss_scores_as_the_built_in_option(copy):
    page = (EXAMPLES.parent / "own-method.md").read_text()
    assert all((EXAMPLES / f"standardized.{end}").read_text() in page for end in ("py", "toml"))
    assert (
        len(load_study(str(EXAMPLES / "standardized.toml")).policies["standardized", "mlp"].grid)
        == 4
    )
    settings = "steps = 30, search = {rate = [0.001, 0.02]}"
    copy(
        f"policies.own={{method = 'standardized:Standardized', {settings}}}",
        f"policies.option={{method = 'joint', logit_standardization = true, {settings}}}",
    )
    scores = copy.scores.groupby("policy").score.mean()
    assert scores["own"] == pytest.approx(scores["option"], abs=0.005)
    assert scores["own"] > scores["local"]


@pytest.mark.parametrize(
    "limit", [("MAX_BATCH_CLIENTS", 1), ("MAX_BATCH_BYTES", 1), ("ARGMAX_BATCH_MEMBERS", 1)]
)
def test_predictions_equal_those_of_each_model_alone(copy, fresh, monkeypatch, limit):
    def predict_separately(pairs):
        return (predict(model.module(), inputs) for model, inputs in pairs)

    def load_predictions(run):
        directories = sorted(path.parent for path in (run.path / "tasks").rglob(FILE))
        return [Predictions.load([directory]).classes for directory in directories]

    monkeypatch.setattr(training, *limit)
    monkeypatch.setattr(training, "predict_members", predict_separately)
    fresh()
    assert load_predictions(copy)
    np.testing.assert_equal(load_predictions(fresh), load_predictions(copy))
