"""A model whose control flow depends on the data is named by every command, with the reason."""

import html
import json

import pytest
import torch
from torch import nn

from fednbo.data.readers.digits import Digits
from fednbo.training import find_unpackable_reason
from fednbo_jobs.executors.local import Local
from tests.jobs.command_line import fednbo


class Branching(nn.Module):
    def __init__(self, shape, outputs):
        super().__init__()
        self.linear = nn.Linear(torch.Size(shape).numel(), outputs)

    def forward(self, inputs):
        logits = self.linear(inputs.flatten(1))
        return logits / 2 if logits.abs().max() > 100 else logits


def build_packable_model(shape, outputs):
    return nn.Sequential(nn.Flatten(), nn.Linear(torch.Size(shape).numel(), outputs))


def build_faulty_model(shape, outputs):
    raise KeyError("width")


BRANCHING = f"{__name__}:Branching"
STUDENT = f"architectures.gated.model='{BRANCHING}'"
TEACHER = f"teacher.model='{BRANCHING}'"


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDNBO_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def reason():
    return find_unpackable_reason(Branching((64,), 10), torch.rand(2, 64))


@pytest.fixture
def run_study(tiny, tmp_path):
    def run_with_settings(*arguments):
        options = [each if each.startswith("--") else f"--set={each}" for each in arguments]
        result = fednbo("run", tiny, "--out", tmp_path / "run", "--workers=1", *options)
        return result.out + result.err

    return run_with_settings


def test_a_dry_run_names_only_the_models_that_do_not_pack(run_study, reason, tmp_path):
    packable = f"architectures.own.model='{__name__}:build_packable_model'"
    output = run_study("--dry-run", STUDENT, TEACHER, packable)
    assert "The architecture 'gated' cannot be packed" in output
    assert f"The teacher '{BRANCHING}' cannot be packed" in output
    assert output.count(reason) == 2
    assert "'own'" not in output
    assert not (tmp_path / "run").exists()


def test_a_dry_run_of_built_in_models_reads_no_data(run_study, monkeypatch):
    calls = []
    monkeypatch.setattr(Digits, "read", lambda *arguments: calls.append(arguments))
    assert "packed" not in run_study("--dry-run")
    assert not calls


def test_a_dry_run_prefers_prepared_data_to_the_reader(run_study, reason, fresh, monkeypatch):
    fresh("policies={local={steps=1}, pure={steps=1}}", "federation.rounds=1", test=False)
    monkeypatch.setattr(Digits, "read", None)
    assert run_study("--dry-run", STUDENT).count(reason) == 1


def test_a_dry_run_says_when_the_check_is_impossible(run_study, tmp_path):
    output = fednbo("run", "mnist-writers", "--dry-run", "--out", tmp_path, "--set", STUDENT).out
    assert "'gated' could not be checked for packing. The data is not prepared yet" in output
    output = run_study("--dry-run", f"architectures.own.model='{__name__}:build_faulty_model'")
    assert "'own' could not be checked for packing. It raised KeyError('width')." in output


def test_a_run_that_is_only_submitted_names_the_model(run_study, reason, monkeypatch):
    monkeypatch.setattr(Local, "run", lambda *_: False)
    assert run_study(STUDENT).count(reason) == 1


def test_a_run_its_summary_and_its_report_name_each_model_once(run_study, reason, tmp_path):
    for _ in range(2):  # the second call finds the run finished
        output = run_study(STUDENT, TEACHER)
        assert output.count("The architecture 'gated' cannot be packed") == 1
        assert output.count(reason) == 2
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    models = {model["kind"]: model for model in summary["unpackable_models"]}
    assert (models["teacher"]["name"], models["architecture"]["name"]) == (BRANCHING, "gated")
    assert [model["reason"] for model in summary["unpackable_models"]] == [reason] * 2
    page = html.unescape((tmp_path / "run" / "report.html").read_text())
    assert page.count(reason) == 2
    assert "Those with 'gated' were trained one at a time." in page
