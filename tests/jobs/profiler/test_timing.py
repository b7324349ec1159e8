from types import SimpleNamespace

import pytest

from fednbo_jobs.profiler import timing
from fednbo_jobs.profiler.workloads import CPU


@pytest.fixture
def spend(monkeypatch):
    """A clock that moves only when told to."""
    spent = []
    clocks = SimpleNamespace(perf_counter=lambda: sum(spent), process_time=lambda: sum(spent) / 2)
    monkeypatch.setattr(timing, "time", clocks)
    return spent.append


def test_functions_alternate_and_one_disturbed_turn_does_not_count(spend):
    order, costs = [], {"a": iter([2, 50, 2]), "b": iter([3, 3, 3])}

    def call(name):
        order.append(name)
        spend(next(costs[name]))

    timings = timing.interleave({"a": lambda: call("a"), "b": lambda: call("b")}, CPU, 3, 1)
    assert order == list("ababab")
    assert (timings["a"].median_s, timings["b"].median_s) == (2, 3)
    assert (timings["a"].spread, timings["b"].spread) == (24, 0)


def test_short_calls_are_repeated_to_fill_a_turn(spend):
    timings = timing.interleave({"a": lambda: spend(1)}, CPU, 2, 100)["a"]
    assert (timings.median_s, timings.core_shares) == (1, [0.5, 0.5])
    assert 200 <= timings.calls <= 250


@pytest.mark.parametrize(("step_s", "steps"), [(0.01, 100), (1e-4, 200), (5, 1)])
def test_steps_fill_the_time_whatever_the_first_call_costs(spend, step_s, steps):
    warm_up = [60]
    assert steps == timing.calibrate_step_count(
        lambda count: spend(count * step_s + (warm_up.pop() if warm_up else 0)), CPU, 1, 200
    )
