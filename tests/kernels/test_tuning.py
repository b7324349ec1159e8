"""Choosing kernels by timing, with simulated times; and whole steps on every Triton route."""

import logging
from contextlib import ExitStack
from unittest.mock import patch

import pytest
import torch

pytest.importorskip("triton")

from fednbo.training import Engine, Placement, Recipe
from fednbo.training.guard import take_trial_step
from fednbo.training.network import Network
from fednbo_kernels import convolution, dense, normalization, randomness, tuning
from tests.training import zoo

X = torch.arange(1.0, 7.0)


@pytest.fixture
def run_routes(monkeypatch, tmp_path):
    """Runs routes given as {name: (milliseconds, function)}, and returns the names called."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "_choices", {})
    monkeypatch.setattr(tuning, "_describe_environment", lambda device: "a card")

    def run(routes, x=X, **options):
        called = []

        def measure_ms(call):
            call()
            return routes[called[-1]][0]

        def make_route(name):
            return lambda x: called.append(name) or routes[name][1](x)

        monkeypatch.setattr(tuning, "measure_ms", measure_ms)
        tuning.run_fastest("test", (2, 3), (), {n: make_route(n) for n in routes}, x, **options)
        return called

    return run


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        ((1, torch.sqrt), "kernel"),
        ((3, torch.sqrt), "library"),
        ((1, torch.square), "library"),
        ((1, lambda x: x * torch.nan), "library"),
        ((1, lambda x: 1 / 0), "library"),
        ((1, lambda x: x.sqrt().detach() + x - x.detach()), "library"),
    ],
    ids=["faster", "slower", "wrong", "not finite", "failing", "wrong gradient"],
)
def test_a_kernel_is_chosen_only_if_it_is_right_and_faster(run_routes, kernel, expected):
    routes = {"library": (2, torch.sqrt), "kernel": kernel}
    assert run_routes(routes, X.clone().requires_grad_())[-1] == expected


def test_a_choice_is_stored_for_the_card(run_routes, monkeypatch):
    routes = {"library": (2, torch.sqrt), "kernel": (1, torch.sqrt)}
    run_routes(routes)
    tuning._choices.clear()
    assert run_routes(routes) == ["kernel"]
    tuning._choices.clear()
    monkeypatch.setattr(tuning, "_describe_environment", lambda device: "another card")
    assert "library" in run_routes(routes)


def test_trials_of_an_update_leave_exactly_one_update(run_routes):
    total = torch.zeros(6)
    run_routes({"library": (2, total.add_), "kernel": (1, total.add_)}, mutated=[total])
    assert torch.equal(total, X)


def compare_routes(name, device_name):
    """Return the relative error of a step that takes every Triton route, and the routes' names."""
    factory, shape = (zoo.PACKED | zoo.RANDOM)[name]
    sample, device = zoo.rows(8, shape, 0).inputs, torch.device(device_name)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float16
    network, operations = Network(zoo.build(factory), sample, Placement(device, dtype)), set()

    def run_last_route(operation, batch_shape, shape, routes, *arguments, mutated=()):
        operations.add(operation.removesuffix(" silu").removesuffix(" hardswish"))
        return [*routes.values()][-1](*arguments)

    with ExitStack() as stack:
        stack.enter_context(patch("fednbo.training.guard.ROWS", 6))
        network.fast = False
        expected, _ = take_trial_step(network, sample)
        for module in convolution, dense, normalization, randomness:
            stack.enter_context(patch.object(module, "run_fastest", run_last_route))
            stack.enter_context(patch.object(module, "triton_takes", lambda tensor: True))
        network.fast = True
        actual, _ = take_trial_step(network, sample)
    return float((actual - expected).norm() / expected.norm()), operations


@pytest.mark.parametrize(
    ("name", "operations"),
    [
        ("cnn", {"convolution", "linear", "linear input"}),
        ("inverted-residual", {"convolution", "affine", "linear", "linear input"}),
        ("attention", {"dropout", "linear", "linear input"}),
        ("towers", {"linear", "linear input"}),
    ],
)
def test_a_step_on_the_triton_routes_has_the_librarys_gradient(request, launch, name, operations):
    device = "cuda" if request.node.callspec.params["launch"] == "gpu" else "cpu"
    error, used = launch(compare_routes, name, device)
    assert error < (0.1 if device == "cuda" else 0.02)
    assert used >= operations


@pytest.mark.gpu
def test_a_gpu_rejects_no_route_and_logs_its_choices(caplog):
    caplog.set_level(logging.INFO, "fednbo.engine")
    for name in "cnn", "inverted-residual", "dropout":
        factory, shape = (zoo.PACKED | zoo.RANDOM)[name]
        zoo.weights_of(
            zoo.build(factory), zoo.members(shape), Recipe(2), zoo.anchors(shape), Engine()
        )
    assert any(text.startswith("Kernel for linear update") for text in caplog.messages)
    assert not [text for text in caplog.messages if text.startswith("Rejected")]
