import json
import os
import time
from types import SimpleNamespace

import numpy as np
import pynvml
import pytest
import typer
from sklearn.linear_model import RidgeClassifier

from benchmarks.generate_inputs import write_fedemnist
from benchmarks.gpu_check import format_table, select_steps
from benchmarks.measurements import sample_utilisation
from benchmarks.runner import Runner
from benchmarks.steps import STUDY_DIRECTORY, Step, build_steps
from fednbo.data.readers.fedemnist import FedEmnist
from fednbo_jobs.study.load import load_study


@pytest.fixture
def runner(tmp_path, monkeypatch):
    """Its steps can run the module `evaluate`, which is found only through PYTHONPATH."""
    (tmp_path / "evaluate.py").write_text("import os, sys, time\nexec(sys.argv[1])")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    for name in ("output", "scratch"):
        (tmp_path / name).mkdir()
    return Runner(tmp_path / "output", tmp_path / "scratch", None, time.monotonic() + 120)


def make_step(name, code, timeout_s=60, **fields):
    return Step(name, ("evaluate", code), timeout_s, **fields)


def test_every_step_writes_its_result_whatever_the_others_do(runner):
    steps = [
        make_step("fails", "1 / 0"),
        make_step("hangs", "time.sleep(600)", timeout_s=0.5),
        make_step("optional", "pass", required_modules=("absent_package",)),
        make_step("no-run", "pass", is_study=True),
        make_step("last", "print(os.environ['FEDNBO_CACHE'])", dependencies=("fails",)),
    ]
    runner.run_steps(steps, core_count=2)
    files = {path.name: path.read_text() for path in runner.output_directory.iterdir()}
    results = {step.name: json.loads(files[f"{step.name}.json"]) for step in steps}
    statuses = [result["status"] for result in results.values()]
    assert statuses == ["failed", "timeout", "skipped", "failed", "passed"]
    assert "| optional | skipped: absent_package is not installed |" in format_table(results, 1)
    assert "ZeroDivisionError" in files["fails.log"]
    assert files["last.log"] == f"SCRATCH{os.sep}steps/last/cache\n"
    assert [step.name for step in steps if runner.has_passed_before(step.name)] == ["last"]


def test_dependencies_end_first_and_timed_steps_run_alone(runner, tmp_path):
    def log_interval(name, **fields):
        append = f"open({str(tmp_path / 'events')!r}, 'a').write('{name} ')"
        return make_step(name, f"{append}; time.sleep(0.2); {append}", **fields)

    steps = [
        log_interval("timed", is_timed=True),
        log_interval("second", dependencies=("first",)),
        log_interval("first"),
    ]
    runner.run_steps(steps, core_count=4)
    assert (tmp_path / "events").read_text() == "first first second second timed timed "


def test_no_step_starts_after_the_total_timeout(runner):
    runner.deadline = time.monotonic()
    runner.run_steps([make_step("late", "pass")], core_count=1)
    assert runner.results["late"]["status"] == "timeout"
    assert not (runner.output_directory / "late.log").exists()


def test_a_named_step_brings_the_dependencies_that_have_not_passed(tmp_path):
    steps = build_steps(tmp_path, tmp_path, is_miniature=False)
    selected = select_steps(steps, ["celeba"], lambda name: name == "inputs-celeba")
    assert [step.name for step in selected] == ["inputs-backbones", "pretrained", "celeba"]
    assert selected[-1].arguments[1:] == ("run", "celeba", "--data", f"{tmp_path}/inputs/celeba")
    with pytest.raises(typer.BadParameter, match="Did you mean 'celeba'"):
        select_steps(steps, ["celeb"], lambda _: False)


def test_the_table_gives_the_difference_between_the_precisions():
    results = {
        "precision-bf16": {"status": "passed", "score_pct": {"local": 80.0, "pure": 90.0}},
        "precision-float32": {"status": "passed", "score_pct": {"local": 80.5, "pure": 90.0}},
    }
    assert "85.00% in bf16 and 85.25% in float32 (-0.25 points)" in format_table(results, 1)


def test_utilisation_is_polled_from_the_named_card(monkeypatch):
    rates = {"GPU-a": SimpleNamespace(gpu=5), "GPU-b": SimpleNamespace(gpu=72)}
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlShutdown", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", lambda uuid: uuid)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUtilizationRates", rates.get)
    with sample_utilisation("GPU-b") as utilisation_pct:
        time.sleep(1)
    assert set(utilisation_pct) == {72}


def test_the_precision_study_has_no_search_to_differ_in():
    study = load_study(str(STUDY_DIRECTORY / "precision.toml"))
    assert {len(policy.grid) for policy in study.policies.values()} == {1}


def test_generated_digits_are_read_as_fedemnist_and_are_learnable(tmp_path):
    write_fedemnist(tmp_path, writer_count=20)
    clients = list(FedEmnist().read(tmp_path).clients)
    assert [(len(client.labels), client.query.sum()) for client in clients] == [(110, 10)] * 20
    pixels = np.concatenate([client.inputs["image"] for client in clients]).reshape(-1, 784) / 255
    labels = np.concatenate([client.labels[:, 0] for client in clients])
    classifier = RidgeClassifier().fit(pixels[:1650], labels[:1650])
    assert 0.5 < classifier.score(pixels[1650:], labels[1650:]) < 0.99
