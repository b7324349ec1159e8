"""Member-steps per second: FedNBO against the alternatives, and against its own settings."""

from pathlib import Path
from statistics import median

import torch

from fednbo.files import publishing
from fednbo_jobs.profiler.engines import EngineFactory, list_pack_sizes
from fednbo_jobs.profiler.machine import Limits, count_step_cost
from fednbo_jobs.profiler.sensors import Readings, gpu_uuid, watching
from fednbo_jobs.profiler.timing import Timing, TrainingCall, calibrate_step_count, interleave
from fednbo_jobs.profiler.workloads import WORKLOADS, build_fednbo_trainer

Row = dict[str, object]
TRACE_STEPS = 20
BUILT_IN_LOSS = "fednbo with the built-in loss"  # timed for a ratio; it has no row


def compare_engines(factory: EngineFactory, limits: Limits) -> list[Row]:
    """Time the engines in rotation, and return a row of throughput.csv for each that can run."""
    settings, problem = factory.settings, factory.problem
    workload = WORKLOADS[factory.workload]
    names = workload.select_engines(settings.engines)
    engines = {name: call for name in names if (call := factory.prepare_call(name))}
    calls = dict(engines)
    if calls and workload.uses_decoupled_loss:
        train = build_fednbo_trainer(problem, factory.engine)
        calls[BUILT_IN_LOSS] = TrainingCall(train, problem.member_count, factory.step_count)
        calls[BUILT_IN_LOSS]()
    readings, uuid = {name: Readings() for name in calls}, gpu_uuid(factory.device)
    timings = interleave(
        calls,
        factory.device,
        settings.repeats,
        settings.seconds,
        lambda name: watching(uuid, readings[name]),
    )
    rates = {name: call.compute_rate(timings[name]) for name, call in calls.items()}
    best_rate = max((rates[name] for name in engines if name != "fednbo"), default=None)
    cost = count_step_cost(problem)
    return [
        {
            "workload": factory.workload,
            "engine": name,
            "device": factory.device.type,
            "threads": torch.get_num_threads(),
            **_summarise_call(call, timings[name]),
            "speedup": _divide(rates[name], rates.get("loop")),
            "speedup_over_best": _divide(rates[name], best_rate if name == "fednbo" else None),
            "built_in_loss_share": _divide(rates[name], rates.get(BUILT_IN_LOSS)),
            "matrix_share": rates[name] * cost.flops / limits.flops_per_s,
            "memory_share": rates[name] * cost.bytes / limits.bytes_per_s,
            **readings[name].summary(call.member_count * timings[name].calls),
        }
        for name, call in engines.items()
    ]


def sweep_settings(factory: EngineFactory) -> list[Row]:
    """Time the default engine, then each other pack size and precision with the rest unchanged."""
    on_gpu, seconds = factory.device.type == "cuda", factory.settings.seconds / 2
    changes: list[tuple[str, object]] = [("pack_size", None)]
    changes += [("pack_size", size) for size in list_pack_sizes(factory.problem.member_count)]
    changes += [("precision", name) for name in (("float32", "fp16") if on_gpu else ("bf16",))]
    changes += [("cuda_graph", not factory.engine.cuda_graph)] * on_gpu
    calls: dict[tuple[str, object], TrainingCall] = {}
    for setting, value in changes:
        problem = factory.problem.take_members(4 * value) if type(value) is int else factory.problem
        train = factory.build_fednbo_trainer(problem, factory.engine.replace(**{setting: value}))
        # A slow setting takes fewer steps: a CPU that emulates bf16 is 20 times slower with it.
        step_count = calibrate_step_count(train, factory.device, 4 * seconds, factory.step_count)
        calls[setting, value] = TrainingCall(train, problem.member_count, step_count)
    timings = interleave(calls, factory.device, factory.settings.search_repeats, seconds)
    return [
        {
            "workload": factory.workload,
            "setting": "default" if value is None else setting,
            "value": value,
            **_summarise_call(call, timings[setting, value]),
        }
        for (setting, value), call in calls.items()
    ]


def write_trace(factory: EngineFactory, path: Path) -> None:
    """Write one short call of FedNBO's engine to `path`, for chrome://tracing or Perfetto."""
    train = factory.build_fednbo_trainer(factory.problem, factory.engine)
    train(1)
    with torch.profiler.profile(record_shapes=True) as profiler:
        train(min(TRACE_STEPS, factory.step_count))
    with publishing(path) as draft:
        profiler.export_chrome_trace(str(draft))


def _summarise_call(call: TrainingCall, timing: Timing) -> Row:
    return {
        "members": call.member_count,
        "member_steps_per_s": call.compute_rate(timing),
        "steps": call.step_count,
        "spread": timing.spread,
        "core_share": median(timing.core_shares),
    }


def _divide(rate: float, reference_rate: float | None) -> float | None:
    return None if reference_rate is None else rate / reference_rate
