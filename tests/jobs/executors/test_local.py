import os
import pty
import signal
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pynvml
import pytest

from fednbo.errors import InputError
from fednbo_jobs.attempt import live_fraction
from fednbo_jobs.executors import TaskFailed, choose, hardware, local
from fednbo_jobs.executors.pool import Frontier
from tests.jobs import toys
from tests.jobs.toys import calls, eventually, fan, launch, task


def run(folder, workers=2):
    return choose("local", workers=workers).run(folder)


def test_every_task_runs_once_on_long_lived_workers(tmp_path):
    folder = fan(tmp_path, width=20)
    assert run(folder)
    assert toys.is_right(folder) and toys.each_ran_once(folder)
    assert len({call["pid"] for call in calls(folder)}) == 2


def test_a_finished_run_starts_no_worker_and_shows_its_results(tmp_path, monkeypatch):
    folder = fan(tmp_path)
    run(folder)
    (folder.path / "sum.txt").unlink()
    monkeypatch.delattr(local, "process_pool")
    assert run(folder) and toys.is_right(folder)


def test_quick_checks_go_first_and_then_the_longest_path(tmp_path):
    middling = task("middling", more={"member_steps": 50})
    short = task("short", more={"member_steps": 1})
    long = task("long", short, more={"member_steps": 100})
    folder = toys.folder_of(tmp_path, task("tiny"), middling, short, long)
    run(folder, workers=1)
    assert [call["label"] for call in calls(folder)] == ["tiny", "short", "long", "middling"]


def test_a_task_waits_for_what_it_comes_after(tmp_path):
    freeze = task("freeze")
    test = task("test", more={"after": (freeze.key,), "member_steps": 10**6})
    folder = toys.folder_of(tmp_path, freeze, test)
    run(folder)
    first, second = folder.finished().values()
    assert first.started + first.seconds <= second.started


def fake_machine(monkeypatch, gpus, core_count, workers_per_gpu):
    monkeypatch.setattr(hardware, "visible_gpus", lambda: gpus)
    monkeypatch.setattr(hardware, "usable_cores", lambda: core_count)
    monkeypatch.setattr(hardware, "count_workers_per_gpu", lambda _: workers_per_gpu)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def make_gpu_task(label, *inputs, member_steps=0, compilations=0, **settings):
    fields = {"uses_gpu": True, "member_steps": member_steps, "compilations": compilations}
    return task(label, *inputs, more=fields, **settings)


def test_each_gpu_gets_a_task_before_any_gets_two(tmp_path, monkeypatch):
    fake_machine(monkeypatch, ["3", "GPU-5f", "7"], core_count=16, workers_per_gpu=2)
    folder = toys.folder_of(tmp_path, *(make_gpu_task(f"shard{index}") for index in range(3)))
    run(folder, workers=None)
    assert sorted(call["gpu"] for call in calls(folder)) == ["3", "7", "GPU-5f"]


def test_workers_share_a_gpu_and_the_other_cores_run_the_cpu_tasks(tmp_path, monkeypatch):
    fake_machine(monkeypatch, ["3"], core_count=3, workers_per_gpu=2)
    gpu_tasks = [make_gpu_task(f"shard{index}") for index in range(6)]
    folder = toys.folder_of(tmp_path, *gpu_tasks, *(task(f"score{index}") for index in range(4)))
    run(folder, workers=None)
    workers = {(call["label"][:5], call["gpu"], call["pid"]) for call in calls(folder)}
    assert Counter(worker[:2] for worker in workers) == {("shard", "3"): 2, ("score", None): 1}


@pytest.mark.parametrize(
    ("core_count", "workers", "uses_gpu", "expected"),
    [
        (16, None, True, "8 worker(s) on GPU 0, 1 and 8 worker(s) on the CPU"),
        (5, None, True, "4 worker(s) on GPU 0, 1 and 1 worker(s) on the CPU"),
        (1, None, True, "2 worker(s) on GPU 0, 1"),
        (16, 3, True, "3 worker(s) on GPU 0, 1"),
        (16, None, False, "16 worker(s)"),
    ],
)
def test_gpu_workers_fit_the_cores(tmp_path, monkeypatch, core_count, workers, uses_gpu, expected):
    fake_machine(monkeypatch, ["0", "1"], core_count, workers_per_gpu=4)
    folder = toys.folder_of(tmp_path, task("only", more={"uses_gpu": uses_gpu}))
    description = choose("local", workers=workers).describe(folder)
    assert description == f"Local: {expected}, 1 thread(s) each."


@pytest.mark.parametrize(
    ("gpu", "memory_gib", "compute_mode", "expected"),
    [
        ("0", [80], pynvml.NVML_COMPUTEMODE_DEFAULT, 4),
        ("0", [80, 24], pynvml.NVML_COMPUTEMODE_DEFAULT, 2),
        ("0", [8], pynvml.NVML_COMPUTEMODE_DEFAULT, 1),
        ("0", [80], pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS, 1),
        ("MIG-5f", [80], pynvml.NVML_COMPUTEMODE_DEFAULT, 1),
    ],
)
def test_sharing_follows_the_cards_memory_and_mode(
    monkeypatch, gpu, memory_gib, compute_mode, expected
):
    functions = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: len(memory_gib),
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetComputeMode": lambda _: compute_mode,
        "nvmlDeviceGetMemoryInfo": lambda index: SimpleNamespace(total=memory_gib[index] << 30),
    }
    for name, function in functions.items():
        monkeypatch.setattr(pynvml, name, function)
    assert hardware.count_workers_per_gpu([gpu]) == expected


def test_a_refused_cpu_task_does_not_block_gpu_tasks():
    tasks = [task("score"), make_gpu_task("shard", member_steps=5)]
    frontier = Frontier(tasks)
    assert frontier.hand_out(lambda offered: offered.uses_gpu) == tasks[1:]
    assert frontier.hand_out(lambda _: True) == tasks[:1]
    assert not frontier.has_ready_task


def test_on_a_gpu_many_steps_of_one_member_go_before_few_steps_of_many():
    pack = make_gpu_task("pack", member_steps=300 * 10, compilations=300)
    single = make_gpu_task("single", member_steps=1000, compilations=1)
    assert Frontier([pack, single]).hand_out(lambda _: True) == [single, pack]


@pytest.mark.parametrize(
    ("allocated", "threads", "workers"), [("1", 1, 1), ("8", 2, 3), ("1", 4, 1), ("", 1, 6)]
)
def test_workers_fit_the_allocation(tmp_path, monkeypatch, allocated, threads, workers):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(6), raising=False)
    monkeypatch.setattr(hardware, "CONTAINER_QUOTA", tmp_path / "none")
    monkeypatch.setattr(hardware, "visible_gpus", list)
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", allocated)
    monkeypatch.delenv("SLURM_CPUS_ON_NODE", raising=False)
    folder = toys.folder_of(tmp_path, task("only"), threads=threads)
    assert f"{workers} worker" in choose("local").describe(folder)
    assert not folder.path.exists()


def blas_threads(context):
    import numpy  # noqa: F401
    import threadpoolctl

    counts = {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
    (context.out / "threads").write_text(str(counts))


def test_blas_gets_the_plans_threads(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    probe = replace(task("probe"), function="tests.jobs.executors.test_local:blas_threads")
    folder = toys.folder_of(tmp_path, probe, threads=1)
    run(folder)
    assert (folder.output(probe) / "threads").read_text() == "{1}"


def test_a_killed_workers_task_is_tried_again(tmp_path):
    folder = fan(tmp_path, fault="die", faults=2)
    assert run(folder)
    assert toys.is_right(folder) and toys.each_ran_once(folder, but="shard1")
    assert not list((folder.path / "work").iterdir())


def test_a_task_that_kills_every_worker_ends_the_run(tmp_path):
    with pytest.raises(TaskFailed, match=r"'shard1'.*lost its worker 3 times \(killed"):
        run(fan(tmp_path, fault="die", faults=99))


def test_a_failure_names_the_task_the_cause_and_the_log(tmp_path):
    folder = fan(tmp_path, fault="raise", faults=1)
    with pytest.raises(TaskFailed, match=r"'shard1'.*ZeroDivisionError") as failure:
        run(folder, workers=1)
    log = folder.work(toys.named(folder, "shard1")) / "failure.log"
    assert str(log) in str(failure.value) and "toys.py" in log.read_text()
    assert run(folder) and toys.each_ran_once(folder, but="shard1")


@pytest.mark.parametrize(
    ("fault", "message"),
    [("bad input", r"^study.toml: seeds: must not be empty.$"), ("full disk", "run: No space")],
)
def test_bad_input_and_a_full_disk_are_one_message(tmp_path, fault, message):
    folder = fan(tmp_path, fault=fault, faults=1)
    with pytest.raises(InputError, match=message):
        run(folder, workers=1)
    assert len(folder.finished()) == 2


@pytest.mark.parametrize("ending", ["SIGKILL", "Ctrl-C"])
def test_workers_end_with_the_run_and_it_resumes(tmp_path, ending):
    folder = fan(tmp_path, gate="gate")
    process = launch(folder, workers=2)
    eventually(lambda: len(folder.finished()) == 4 and calls(folder, "shard1"))
    if ending == "SIGKILL":
        process.kill()
    else:
        os.killpg(process.pid, signal.SIGINT)
    assert "Traceback" not in process.communicate(timeout=30)[1]
    eventually(lambda: not any(toys.is_alive(call["pid"]) for call in calls(folder)))
    toys.open_gate(folder)
    assert run(folder) and toys.is_right(folder) and toys.each_ran_once(folder, but="shard1")


def test_a_second_run_on_the_folder_waits_and_repeats_nothing(tmp_path):
    folder = fan(tmp_path, gate="gate")
    first = launch(folder)
    eventually(lambda: calls(folder, "shard1"))
    second = launch(folder)
    assert "Another run is using" in second.stderr.readline()
    toys.open_gate(folder)
    assert (first.wait(30), second.wait(30)) == (0, 0)
    assert toys.is_right(folder) and toys.each_ran_once(folder)


def test_a_terminal_shows_a_long_tasks_own_progress(tmp_path):
    long = task("bank", gate="gate")
    folder = toys.folder_of(tmp_path, long)
    screen, terminal = pty.openpty()
    process = launch(folder, stderr=terminal, env={"TERM": "xterm"})
    os.close(terminal)
    shown = b""
    while b"25%" not in shown:
        shown += os.read(screen, 4096)
    assert live_fraction(folder.work(long)) == 0.25
    toys.open_gate(folder)
    assert process.wait(30) == 0


def test_a_log_gets_one_plain_line_per_stage(tmp_path):
    lines = launch(fan(tmp_path, width=50)).communicate()[1].splitlines()
    assert [line.split("] ")[1] for line in lines] == [
        "source: 1/1 done",
        "shard: 50/50 done",
        "total: 1/1 done",
    ]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("locl", {}, "Did you mean 'local'"),
        ("local", {"address": "auto"}, "--address does not apply"),
        ("local", {"wait": True}, "--wait does not apply"),
        ("local", {"workers": 0}, "at least 1"),
    ],
)
def test_options_that_do_not_fit_are_refused(name, options, message):
    with pytest.raises(InputError, match=message):
        choose(name, **options)
