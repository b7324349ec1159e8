import random
import warnings
from copy import deepcopy

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import fednbo
from fednbo import InputError

QUICK = {"steps": 150, "rate": 1e-2}
POLICIES = {"refined": QUICK, "refined-fit": {}, "local": {"steps": 100, "rate": 1e-2}}


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(8, 32, batch_first=True), nn.Linear(32, 10)

    def forward(self, x):
        return self.head(self.gru(x.view(-1, 8, 8))[1][0])


class Negating(nn.Linear):
    def forward(self, x):
        return super().forward(x.neg_())


class Unnamed(nn.Linear):
    def forward(self, inputs):
        return {"scores": super().forward(inputs), "features": inputs}


def normed():
    with warnings.catch_warnings(action="ignore"):  # deprecated, and still in many models
        return nn.utils.weight_norm(nn.Linear(64, 10))


def mlp(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 32), *middle, nn.ReLU(), nn.Linear(32, 10))


@pytest.mark.parametrize(
    "model",
    [
        mlp(),
        mlp(nn.BatchNorm1d(32)),
        mlp(nn.Dropout(0.2)),
        Recurrent(),
        nn.LazyLinear(10),
        normed(),
    ],
    ids=["plain", "batchnorm", "dropout", "recurrent", "lazy", "weight_norm"],
)
def test_any_module_learns_from_the_file_alone(model, handoff, digits):
    trained = fednbo.compile(model, handoff, **QUICK)
    assert not trained.training
    assert digits.accuracy(trained) > 0.8


def test_a_frozen_backbone_keeps_its_weights_and_statistics(handoff, digits):
    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Linear(64, 128), nn.BatchNorm1d(128), nn.ReLU()).requires_grad_(
        False
    )
    trained = fednbo.compile(nn.Sequential(backbone, nn.Linear(128, 10)), handoff)
    torch.testing.assert_close(trained[0].state_dict(), backbone.state_dict(), rtol=0, atol=0)
    assert digits.accuracy(trained) > 0.85


def test_the_callers_model_random_state_and_threads_are_left_alone(handoff, digits):
    model = mlp(nn.BatchNorm1d(32), nn.Dropout(0.2))
    before = deepcopy(model.state_dict())
    states = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    threads = torch.get_num_threads()
    fednbo.onboard(model, handoff, fit=digits.fit, selection=digits.selection, policies=POLICIES)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training
    assert torch.equal(torch.get_rng_state(), states[0])
    assert (np.random.get_state()[1] == states[1]).all()
    assert (random.getstate(), torch.get_num_threads()) == (states[2], threads)


class Squeezing(nn.Linear):
    def forward(self, x):
        return super().forward(x).squeeze()


def test_doubles_a_last_squeeze_and_inference_mode_are_no_obstacle(handoff, digits):
    assert fednbo.compile(mlp().double(), handoff, policy="ridge")[0].weight.dtype == torch.float64
    model = Squeezing(64, 10)
    with torch.inference_mode():
        result = fednbo.onboard(model, handoff, policies={"refined": QUICK})
    assert result.predict(digits.public[:1]).tolist() == result.predict(digits.public)[:1].tolist()


def test_the_seed_alone_decides_the_result(handoff):
    model = mlp(nn.Dropout(0.2))
    first, again, other = (
        fednbo.compile(model, handoff, steps=10, rate=1e-2, seed=seed)[0].weight
        for seed in (1, 1, 2)
    )
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_a_good_teacher_helps(handoff, digits):
    result = fednbo.onboard(mlp(), handoff, fit=digits.fit, selection=digits.selection)
    assert result.verdict == "helps"
    assert result.policy.startswith("refined")
    assert list(result.evidence) == ["local", "refined", "refined-fit"]
    right = result.predict(digits.selection[0]) == digits.selection[1].astype(str)
    assert result.evidence[result.policy].score == pytest.approx(right.mean())
    assert digits.accuracy(result.model) > 0.9


def test_a_model_that_works_in_place_spoils_no_rows_for_the_next_candidate(handoff, digits):
    result = fednbo.onboard(
        Negating(64, 10), handoff, fit=digits.fit, selection=digits.selection, policies=POLICIES
    )
    assert min(own.score for own in result.evidence.values()) > 0.4


def test_an_encoder_is_run_in_eval_mode_and_may_give_any_array(handoff, digits):
    frozen = nn.Sequential(nn.BatchNorm1d(64), nn.Dropout(0.9))
    trained = fednbo.compile(mlp(), handoff, encode=lambda x: frozen(x).numpy()[:, ::-1], **QUICK)
    assert digits.accuracy(trained, lambda x: x.flip(1)) > 0.8
    assert (frozen.training, frozen[0].num_batches_tracked) == (True, 0)


def test_a_data_frame_in_a_dict_is_matched_by_name_too(tmp_path):
    table = pd.DataFrame({"a": [1.0, 0.0], "b": [False, True]})
    fednbo.export(pd.DataFrame(-np.eye(2), columns=["u", "v"]), {"m": table}, tmp_path / "h.h5")
    result = fednbo.onboard(nn.Linear(2, 2), tmp_path / "h.h5", policies="ridge")
    assert result.predict({"m": table[["b", "a"]]}).tolist() == ["v", "u"]


def test_pixels_that_were_scaled_already_are_refused(digits, tmp_path):
    pixels = (digits.public * 255).astype(np.uint8)
    fednbo.export(mlp(), pixels, tmp_path / "h.h5", preprocessing={"scale": 255})
    with pytest.raises(InputError, match="seems scaled already"):
        fednbo.onboard(mlp(), tmp_path / "h.h5", fit=digits.fit)


def test_a_teacher_with_mixed_up_classes_harms_and_local_is_kept(digits, tmp_path):
    fednbo.export(
        np.roll(digits.teacher.predict_log_proba(digits.public), 1, 1),
        digits.public,
        tmp_path / "h.h5",
    )
    result = fednbo.onboard(
        mlp(), tmp_path / "h.h5", fit=digits.fit, selection=digits.selection, policies=POLICIES
    )
    assert (result.policy, result.verdict) == ("local", "harms")


@pytest.mark.parametrize("with_fit", [False, True])
def test_without_selection_labels_the_verdict_is_unknown(with_fit, handoff, digits):
    result = fednbo.onboard(mlp(), handoff, fit=digits.fit if with_fit else None, policies=POLICIES)
    assert (result.policy, result.verdict, result.evidence) == ("refined", "unknown", {})


def test_the_papers_recipes_keep_their_names(handoff, digits):
    policies = {
        "joint-1": {"steps": 50},
        "pure": {"epochs": 5},
        "ridge": {},
        "local": {"steps": 50},
    }
    result = fednbo.onboard(
        mlp(), handoff, fit=digits.fit, selection=digits.selection, policies=policies
    )
    assert set(result.evidence) == set(policies)


def test_a_newcomer_with_one_modality_and_its_own_encoding(digits, tmp_path):
    halves = {"top": digits.public[:, :32], "bottom": digits.public[:, 32:]}
    logits = digits.teacher.predict_log_proba(digits.public)
    fednbo.export({("top", "bottom"): logits, ("top",): logits}, halves, tmp_path / "h.h5")
    handoff = fednbo.Handoff.load(tmp_path / "h.h5")

    def joined(batch):
        return torch.cat([batch["top"], batch["bottom"]], 1)

    assert digits.accuracy(fednbo.compile(mlp(), handoff, encode=joined, **QUICK)) > 0.85
    top = fednbo.compile(nn.Linear(32, 10), handoff, modalities=["top"], encode=torch.neg, **QUICK)
    assert digits.accuracy(top, lambda x: -x[:, :32]) > 0.6
    with pytest.raises(InputError, match="no responses for the modalities 'bottom'"):
        fednbo.compile(nn.Linear(32, 10), handoff, modalities=["bottom"])
    with pytest.raises(InputError, match="given a dict of"):
        fednbo.compile(mlp(), handoff)
    with pytest.raises(InputError, match="modality 'bottom' is missing"):
        fednbo.onboard(
            mlp(), handoff, encode=joined, fit=({"top": digits.fit[0][:, :32]}, digits.fit[1])
        )


def test_token_ids_stay_integers_for_a_model_that_looks_them_up(tmp_path):
    tokens = np.random.default_rng(0).integers(6, size=(200, 1))
    fednbo.export(4.0 * np.eye(2)[tokens[:, 0] % 2] - 1, tokens, tmp_path / "h.h5")
    model = fednbo.compile(
        nn.Sequential(nn.Embedding(6, 2), nn.Flatten()), tmp_path / "h.h5", steps=100, rate=0.1
    )
    assert model(torch.arange(6)[:, None]).argmax(1).tolist() == [0, 1] * 3


@pytest.mark.parametrize(
    ("classes", "labels", "expected"),
    [
        (["cat", "dog"], ["dog", "cat"], ["dog", "cat"]),
        (["cat", "dog"], [1, 0], ["dog", "cat"]),
        ([1, 2], [2.0, 1.0], ["2", "1"]),
        ([1, 0], [0, 1], ["0", "1"]),
        (["1.0", "2.0"], [2, 1], ["2.0", "1.0"]),
        (["True", "False"], [True, False], ["True", "False"]),
        (["7", "007"], ["007", "7"], ["007", "7"]),
        ([False, True], [True, False], ["1", "0"]),
    ],
)
def test_labels_are_names_or_unambiguous_indices(classes, labels, expected, tmp_path):
    x = np.eye(2, dtype=np.float32)
    fednbo.export(-x, x, tmp_path / "h.h5", classes=classes)
    local = {"local": {"steps": 50, "rate": 0.1}}
    result = fednbo.onboard(nn.Linear(2, 2), tmp_path / "h.h5", fit=(x, labels), policies=local)
    assert result.predict(x).tolist() == expected


def bad_calls(x, y):
    nan = x.copy()
    nan[3, 0] = np.nan
    return {
        "model cannot read these inputs.*shape .64.": {"model": nn.Linear(60, 10)},
        "handoff has 10 classes": {"model": nn.Linear(64, 9)},
        "Remove its last softmax": {"model": nn.Sequential(nn.Linear(64, 10), nn.Softmax(1))},
        "returns a dict without logits": {"model": Unnamed(64, 10)},
        "Give the plain module": {"model": nn.DataParallel(mlp())},
        "Pad them": {"encode": lambda rows: rows[:, : 63 if len(rows) == 256 else 64]},
        "no parameter to train": {"model": nn.Linear(64, 10).requires_grad_(False)},
        "no class '10'": {"fit": (x, np.where(y == y[0], 10, y))},
        "no class '-1'": {"selection": (x + 1, y * 0 - 1)},
        "not one-hot": {"fit": (x, np.eye(10)[y])},
        r"of shape \(8, 8\), but the handoff's rows are of shape \(64,\)": {
            "fit": (x.reshape(-1, 8, 8), y)
        },
        "row 3 of 'x'": {"fit": (nan, y)},
        "also fit rows": {"selection": (x, y)},
        "Pass fit too": {"fit": None, "selection": (x, y)},
        "no modality 'audio'": {"modalities": ["audio"]},
        "no teacher 'globl'. Did you mean": {"teacher": "globl"},
        "no policy 'refind'": {"policies": ["refind"]},
        "unknown key 'epoch'": {"policies": {"refined": {"epoch": 1}}},
        "Unknown metric": {"metric": "f1", "selection": (x + 1, y)},
    }


def test_bad_input_is_refused_with_its_cause(handoff, digits):
    for message, change in bad_calls(*digits.fit).items():
        with pytest.raises(InputError, match=message):
            fednbo.onboard(**{"model": mlp(), "handoff": handoff, "fit": digits.fit} | change)


def test_a_saved_model_predicts_the_same_with_its_names_and_preprocessing(digits, tmp_path):
    names, pixels = list("abcdefghij"), (digits.public * 16).astype(np.uint8)
    fednbo.export(
        digits.teacher.predict_log_proba,
        pixels,
        tmp_path / "h.h5",
        classes=names,
        preprocessing={"scale": 16},
    )
    handoff, path = fednbo.Handoff.load(tmp_path / "h.h5"), tmp_path / "model.safetensors"
    trained = fednbo.compile(mlp(nn.BatchNorm1d(32)), handoff, **QUICK)
    fednbo.save(trained, path, handoff)
    expected = trained(torch.from_numpy(digits.public)).argmax(1)
    assert fednbo.load(path, mlp(nn.BatchNorm1d(32))).predict(pixels).tolist() == [
        names[i] for i in expected
    ]
    with pytest.raises(InputError, match="exists"):
        fednbo.save(trained, path, handoff)
    with pytest.raises(InputError, match="does not fit this model"):
        fednbo.load(path, mlp())
    with pytest.raises(InputError, match="no code"):
        fednbo.load(path)
    whole = path.read_bytes()
    for damaged in (whole[:-9], whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:]):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match="damaged"):
            fednbo.load(path, trained)


def test_a_model_saved_with_an_encoding_is_not_used_without_it(handoff, tmp_path):
    fednbo.save(mlp(), tmp_path / "m.safetensors", handoff, encode=torch.neg)
    with pytest.raises(InputError, match="Pass the same one"):
        fednbo.load(tmp_path / "m.safetensors", mlp())
