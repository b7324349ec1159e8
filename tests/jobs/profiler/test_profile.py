import json
import os
import subprocess
import sys

import pandas as pd
import pytest
import torch

from fednbo.errors import InputError
from fednbo_jobs.profiler import run, scaling
from fednbo_jobs.profiler.advice import doubts, recommend
from fednbo_jobs.profiler.engines import EngineFactory
from fednbo_jobs.profiler.precompile import list_compilations
from fednbo_jobs.profiler.settings import Profile
from fednbo_jobs.profiler.throughput import compare_engines
from fednbo_jobs.profiler.workloads import CPU

QUICK = Profile(workloads=("mlp-64",), device="cpu", seconds=0.001, repeats=1, steps=2)


def test_a_profile_without_ray_jax_or_a_compiler_says_so_and_writes_the_rest(
    tmp_path, monkeypatch, capsys
):
    def no_compiler(*args, **options):
        raise RuntimeError("No working C++ compiler found\nand a page of advice")

    monkeypatch.setattr(torch, "compile", no_compiler)
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setitem(sys.modules, "jax", None)
    settings = QUICK.replace(parts=("engines", "sweep", "gpu"), trace=True)
    run.run_profile(settings, tmp_path).show()

    table = pd.read_csv(tmp_path / "throughput.csv")
    assert (
        " ".join(table.columns[:6]) == "workload engine device threads members member_steps_per_s"
    )
    assert list(table.engine) == ["fednbo", "loop", "vmap"]
    speeds = table.member_steps_per_s
    assert list(table.speedup) == pytest.approx(list(speeds / speeds[1]), rel=1e-4)
    assert table.speedup_over_best[0] == pytest.approx(speeds[0] / speeds[1:].max(), rel=1e-4)
    assert table.speedup_over_best[1:].isna().all()
    assert set(table.threads) == {1} and table.gpu_power_w.isna().all()
    sweep = pd.read_csv(tmp_path / "sweep.csv")
    assert list(sweep.value[1:]) == ["1", "2", "8", "32", "128", "bf16"]
    assert (tmp_path / "throughput.png").read_bytes().startswith(b"\x89PNG")
    assert "aten::bmm" in (tmp_path / "trace-mlp-64.json").read_text()
    index = json.loads((tmp_path / "profile.json").read_text())
    assert index["machine"]["torch"] == torch.__version__
    assert index["skipped"].pop(1).startswith("jax cannot run mlp-64 here: This needs the package")
    assert index["skipped"] == [
        "compile cannot run mlp-64 here: No working C++ compiler found",
        "Not measured: GPU comparisons (no GPU in use).",
    ]
    assert index["skipped"][0] in capsys.readouterr().out

    run.run_profile(QUICK.replace(parts=("gpu",)), tmp_path)
    assert not (tmp_path / "throughput.csv").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from /proc")
def test_cores_and_memory_are_measured_in_worker_processes(tmp_path, monkeypatch):
    monkeypatch.setattr(run, "usable_cores", lambda: 2)
    monkeypatch.setattr(scaling, "CLIENTS", (3,))
    run.run_profile(QUICK.replace(parts=("cores", "memory")), tmp_path)
    figures = pd.read_csv(tmp_path / "figures.csv", index_col="measure").value
    assert figures["two cores against one"] > 0
    assert 50 < figures["peak memory, 3 clients"] < 10_000


def test_a_late_failure_keeps_what_was_measured(tmp_path, monkeypatch):
    def fail(factory):
        raise RuntimeError("CUDA error")

    monkeypatch.setattr(run, "sweep_settings", fail)
    with pytest.raises(RuntimeError, match="CUDA error"):
        run.run_profile(QUICK.replace(engines=("loop",)), tmp_path)
    assert list(pd.read_csv(tmp_path / "throughput.csv").engine) == ["loop"]
    assert "Stopped early: CUDA error" in (tmp_path / "profile.json").read_text()


def test_a_killed_profile_has_written_the_finished_workloads(tmp_path, monkeypatch):
    def compare_until_killed(factory, limits):
        if factory.workload == "linear":
            raise SystemExit
        return compare_engines(factory, limits)

    monkeypatch.setattr(run, "compare_engines", compare_until_killed)
    with pytest.raises(SystemExit):
        run.run_profile(QUICK.replace(workloads=("mlp-64", "linear"), engines=("loop",)), tmp_path)
    assert list(pd.read_csv(tmp_path / "throughput.csv").workload) == ["mlp-64"]


def test_special_workloads_report_their_ratio_or_their_reason(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "timm", None)
    workloads = "mobilenet-blocks", "mlp-64-decoupled", "gru"
    settings = QUICK.replace(parts=("engines",), workloads=workloads, engines=("fednbo", "vmap"))
    results = run.run_profile(settings, tmp_path)
    results.show()

    table = pd.read_csv(tmp_path / "throughput.csv", index_col=["workload", "engine"])
    assert list(table.index) == [("mlp-64-decoupled", "fednbo"), ("gru", "fednbo"), ("gru", "vmap")]
    assert list(table.built_in_loss_share > 0) == [True, False, False]
    assert table.members["gru", "vmap"] == 1
    missing_package, unpackable = results.skipped
    assert (
        missing_package.startswith("Not measured: mobilenet-blocks.") and "timm" in missing_package
    )
    assert unpackable.startswith("vmap trains gru one model at a time: Batching rule")
    assert "of the rate with the built-in loss" in capsys.readouterr().out


def test_the_decoupled_workload_trains_with_another_loss():
    weights = []
    for workload in "mlp-64", "mlp-64-decoupled":
        factory = EngineFactory(workload, QUICK, CPU, pytest.fail)
        weights.append(next(factory.prepare_call("fednbo").train(2))["0.weight"])
    assert (weights[0] - weights[1]).abs().max() > 1e-3


def test_workload_groups_expand_and_held_out_workloads_are_not_default():
    assert len(Profile().list_workloads("engines")) == 12
    assert Profile().list_workloads("sweep") == ["linear", "mlp-64", "mlp-pixel", "cnn"]
    held_out = Profile(workloads=("tabular", "held-out")).list_workloads("sweep")
    assert len(held_out) == 5 and not {*held_out} & {*Profile().list_workloads("engines")}


def test_on_a_gpu_every_layout_is_precompiled_separately():
    settings = Profile(workloads=("gru", "mlp-64-decoupled"), engines=("fednbo", "loop", "compile"))
    compilations = list_compilations(settings, torch.device("cuda"))
    assert [(workload, engine, len(layouts)) for workload, engine, layouts in compilations] == [
        ("gru", "fednbo", 3),
        *[("gru", "compile", 1)] * 3,
        ("mlp-64-decoupled", "fednbo", 2),
    ]


def test_after_compile_only_a_timed_run_finds_its_jax_programs_cached(tmp_path):
    pytest.importorskip("jax")
    environment = os.environ | {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "jax"),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }

    def list_programs_after(part):
        options = "--workload=linear --engine=jax --device=cpu --steps=4 --seconds=0.1 --repeats=3"
        command = [sys.executable, "-m", "fednbo_jobs", "profile", f"--part={part}"]
        subprocess.run([*command, *options.split()], cwd=tmp_path, env=environment, check=True)
        return set(tmp_path.glob("jax/jit_train_pack*"))

    programs = list_programs_after("compile-only")
    assert len(programs) == 6 and not (tmp_path / "runs").exists()
    assert list_programs_after("engines") == programs
    assert pd.read_csv(tmp_path / "runs/profile/throughput.csv").core_share[0] < 1.1


def test_a_users_own_files_are_never_replaced(tmp_path):
    (tmp_path / "sweep.csv").write_text("mine")
    with pytest.raises(InputError, match=r"overwrite its sweep\.csv"):
        run.run_profile(QUICK, tmp_path)
    with pytest.raises(InputError, match="cannot be made"):
        run.run_profile(QUICK, tmp_path / "sweep.csv")
    assert (tmp_path / "sweep.csv").read_text() == "mine"


def test_advice_needs_a_gain_beyond_the_noise():
    rows = [
        ("steady", "default", None, 100, 0.02),
        ("steady", "pack_size", 8, 150, 0.02),
        ("steady", "cuda_graph", True, 200, 0.02),
        ("noisy", "default", None, 100, 0.6),
        ("noisy", "pack_size", 8, 150, 0.6),
        ("noisy", "precision", "bf16", 105, 0.6),
    ]
    columns = ["workload", "setting", "value", "member_steps_per_s", "spread"]
    sweep = pd.DataFrame(rows, columns=columns).assign(core_share=1)
    assert recommend(sweep) == [
        "steady: --set engine.cuda_graph=true is 100% faster.",
        "noisy: keep the default engine settings.",
    ]
    assert not doubts(sweep[:3])
    assert "busy" in doubts(sweep[3:])[0]
    assert "busy" in doubts(sweep[:3].assign(core_share=0.5))[0]
