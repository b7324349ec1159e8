"""The GPU's paths, as far as a CPU can take them, and on a GPU where there is one."""

import logging
from collections import defaultdict
from dataclasses import replace
from unittest.mock import MagicMock

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fednbo.federation import Federation, federate
from fednbo.training import (
    Augmentation,
    Engine,
    Member,
    Placement,
    Recipe,
    Rows,
    capture,
    loop,
    objective,
    pack,
    predict_members,
    resolve,
    train,
)
from fednbo.training.capture import CapturedFunction
from fednbo.training.feed import AnchorFeed, FitFeed, Table, place_anchors
from fednbo.training.guard import prepare
from fednbo.training.network import Network
from fednbo.training.pack import LossScales, Pack
from tests.training import zoo
from tests.training.zoo import EXACT, PACKED, UNPACKED, VECTOR, build, weights_of

CPU = torch.device("cpu")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SOME = [
    *("mlp", "layer-norm", "cnn", "residual", "temporal", "batch-norm", "frozen", "hook"),
    *("transformer", "lstm", "tokens", "towers", "inverted-residual"),
]
MODELS = PACKED | UNPACKED | zoo.RANDOM


def start_pack(name, placement, recipe, member_count=3):
    """Return a pack of ragged joint members, the function that takes a step, and its draws."""
    factory, shape = MODELS[name]
    members, anchors = zoo.members(shape)[2:5] * (member_count // 3), zoo.anchors(shape, count=30)
    network = Network(build(factory), anchors.fit.inputs, placement)
    table = Table([member.fit for member in members], True, network.input_placement)
    anchors = place_anchors(anchors, network.input_placement)
    anchor_feed = AnchorFeed(anchors, recipe, placement.device)
    fit_feed = FitFeed(table, range(member_count), range(member_count), recipe, recipe.fit_batch)
    started = Pack(network, members, recipe)

    def take_step(anchor_draw, fit_draw):
        started.step(anchor_feed.make_batch(anchor_draw), fit_feed.make_batch(fit_draw))

    draws = zip(anchor_feed.iterate_draws(), fit_feed.iterate_draws(), strict=True)
    return started, take_step, draws


class CallCounter(TorchDispatchMode):
    call_count = read_count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.call_count += 1
        self.read_count += operation is torch.ops.aten._local_scalar_dense.default
        return operation(*args, **(kwargs or {}))


class OnlyOnMeta(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        tensors = [one for one in tree_leaves((args, kwargs)) if isinstance(one, torch.Tensor)]
        assert all(one.is_meta or not one.ndim for one in tensors), operation
        return operation(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", [n for n in SOME if n != "transformer"] + ["dropout", "attention"])
@pytest.mark.parametrize(("dtype", "optimizer"), [(torch.float32, "sgd"), (torch.float16, "adamw")])
def test_a_step_reads_no_value_and_its_calls_do_not_grow_with_the_pack(name, dtype, optimizer):
    # Meta tensors have no values, so anything that would wait for a GPU raises.
    recipe, call_counts = Recipe(2, optimizer=optimizer, fit_batch=5), []
    for member_count in 3, 48:
        placement = Placement(torch.device("meta"), dtype)
        started, take_step, draws = start_pack(name, placement, recipe, member_count)
        take_step(*next(draws))
        draw = next(draws)
        with OnlyOnMeta(), CallCounter() as counter:
            take_step(*draw)
        call_counts.append(counter.call_count)
    assert started.network.packed
    assert call_counts[0] == call_counts[1]
    assert all(started.state[key].dtype == torch.float32 for key in started.network.learned)


@pytest.mark.parametrize("name", ["mlp", "cnn", "transformer", "gru", "inverted-residual"])
def test_the_calls_of_a_shards_predictions_do_not_grow_with_its_members(name):
    factory, shape = PACKED[name]
    model, call_counts = build(factory, torch.float32), []
    for member_count in 4, 4, 40:  # the first call also traces the model
        members = [Member("", 0, 0.1, zoo.rows(4, shape, seed)) for seed in range(member_count)]
        results = list(train(model, members, Recipe(1), engine=Engine(device="cpu")))
        inputs = [zoo.rows(9 + seed % 4, shape, seed).inputs for seed in range(member_count)]
        with CallCounter() as counter:
            list(predict_members(zip(results, inputs, strict=True)))
        call_counts.append((counter.call_count, counter.read_count))
    assert call_counts[1] == call_counts[2]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", ["bf16", "fp16", "float32"])
@pytest.mark.parametrize("name", [*SOME, "dropout", "attention"])
def test_lower_precision_follows_float64(name, precision, device, caplog):
    factory, shape = MODELS[name]
    model, members, anchors = build(factory), zoo.members(shape)[2:5], zoo.anchors(shape)
    engine, recipe = Engine(device=device, precision=precision), Recipe(3, optimizer="sgd")
    exact, rough = (weights_of(model, members, recipe, anchors, one) for one in (EXACT, engine))
    begun = model.state_dict()
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    for member in exact:
        buffers = [key for key, buffer in model.named_buffers() if buffer.isfinite().all()]
        for keys in ([*dict(model.named_parameters())], buffers):
            error = sum((rough[member][key] - exact[member][key]).square().sum() for key in keys)
            moved = sum((exact[member][key] - begun[key]).square().sum() for key in keys)
            assert error <= (0.2 if precision == "bf16" else 0.08) ** 2 * moved


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_learns_with_adamw(precision):
    fit = zoo.rows(32, VECTOR, 0)
    member = replace(zoo.members(VECTOR)[1], fit=fit)
    (one,) = train(build(zoo.mlp), [member], Recipe(40), engine=Engine(precision=precision))
    assert torch.equal(one(fit.inputs).argmax(1), fit.labels[:, 0])


def test_fp16_overflow_costs_one_member_some_steps_and_its_neighbour_none():
    model, calm = build(zoo.mlp), zoo.members(VECTOR)[1]
    loud = replace(calm, name="loud", fit=Rows(calm.fit.inputs * 3000, calm.fit.labels))
    engine = Engine(device="cpu", precision="fp16")
    found = {
        (o.name, o.step): o for o in train(model, [calm, loud], Recipe(12, (1,)), None, engine)
    }
    assert_close(found["loud", 1].weights, model.state_dict())
    assert not found["loud", 12].diverged
    assert (found["loud", 12].weights["0.weight"] - model[0].weight).abs().max() > 0.02
    assert_close(found["m1", 12].weights, weights_of(model, [calm], Recipe(12), None, engine)["m1"])


def test_loss_scales_halve_on_overflow_and_double_after_clean_steps():
    scales = LossScales(torch.zeros(2))
    for step in range(LossScales.GROWTH_STEPS):
        scales.adapt(torch.tensor([True, step != 7]))
    assert (scales.values / LossScales.FIRST).tolist() == [2, 0.5]


def test_half_precision_leaves_inputs_whole_if_the_model_computes_with_them():
    def run(_, x, embedding):
        return embedding(x[:, 0].long() % 4)

    model = build(lambda: zoo.Wrapped(run, nn.Embedding(4, 4)), torch.float32)
    codes = torch.arange(1000, 1032)  # bf16 would round these to multiples of four
    fit = Rows(codes[:, None].float(), codes[:, None] % 4)
    (result,) = train(model, [Member("", 0, 0.3, fit)], Recipe(20), engine=Engine(precision="bf16"))
    assert torch.equal(result(fit.inputs).argmax(1), codes % 4)


def prepare_in_bf16(name, monkeypatch):
    monkeypatch.setattr("fednbo.training.guard._passed", set())
    factory, shape = MODELS[name]
    return prepare(build(factory), zoo.rows(20, shape, 0).inputs, Placement(CPU, torch.bfloat16))


@pytest.mark.parametrize(
    ("module", "kernel", "broken"),
    [
        (
            objective,
            "distillation_loss",
            lambda *a, **k: (None, 2 * objective.reference_loss(*a, **k)[1]),
        ),
        (objective, "distillation_loss", lambda *args, **options: (None, args[0] * torch.nan)),
        (pack, "adamw_step", lambda *args: None),
        (pack, "adamw_step", lambda *args: 1 / 0),
    ],
)
def test_the_start_up_comparison_catches_a_broken_kernel(monkeypatch, module, kernel, broken):
    assert prepare_in_bf16("mlp", monkeypatch).fast
    monkeypatch.setattr(module, kernel, broken)
    network = prepare_in_bf16("mlp", monkeypatch)
    assert network.packed and not network.fast


@pytest.fixture
def engine_log(caplog):
    caplog.set_level(logging.INFO, "fednbo.engine")
    return caplog


@pytest.mark.parametrize(
    ("name", "precision"),
    [(name, "float32") for name in PACKED | zoo.RANDOM if name != "autograd-function"]
    + [("mlp", "fp16"), ("dropout", "bf16")],
)
def test_a_replayed_step_follows_new_batches_rates_and_draws(
    engine_log, monkeypatch, name, precision
):
    factory, shape = MODELS[name]
    recipe = Recipe(7, (4,), schedule="one-cycle", fit_batch=5, anchor_batch=8)
    problem = build(factory), zoo.members(shape)[2:5], recipe, zoo.anchors(shape, count=30)
    expected = weights_of(*problem, Engine(device="cpu", precision=precision))
    monkeypatch.setitem(loop.MIN_CAPTURED_STEPS, "cpu", 1)
    actual = weights_of(*problem, Engine(device="cpu", precision=precision))
    assert [text for text in engine_log.messages if text.startswith("No replay")] == []
    assert any(text.startswith("Replaying a step") for text in engine_log.messages)
    assert_close(actual, expected, rtol=0, atol=0)


def test_a_recorded_round_serves_every_cohort(monkeypatch, engine_log):
    clients = {f"c{size}": zoo.rows(size, VECTOR, size) for size in (2, 3, 7, 9, 12, 20)}
    model = build(zoo.RANDOM["dropout"][0])
    settings = Federation(rounds=6, clients_per_round=3, batch=8, local_steps=2)
    expected = federate(model, clients, settings, seed=0, engine=EXACT).weights
    monkeypatch.setattr("fednbo.federation.clients._uses_cuda_graphs", lambda *arguments: True)
    # As on a GPU, the clients' rows are one table.
    monkeypatch.setattr("fednbo.federation.clients.Table", lambda *args, joined: Table(*args))
    engine = EXACT.replace(pack_size=2)
    assert_close(federate(model, clients, settings, seed=0, engine=engine).weights, expected)
    assert sum("Replaying the clients' round" in text for text in engine_log.messages) == 2


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("fault", ["counts in Python", "reads a value"])
def test_a_function_that_cannot_be_replayed_runs_eagerly(engine_log, fault, device):
    total, increments = torch.zeros(8, device=device), []

    def add(ones):
        increment = 10.0 ** len(increments) if fault == "counts in Python" else float(total[0]) + 1
        increments.append(increment)
        total.add_(ones * increment)

    run = CapturedFunction(add, lambda: [total], "a sum", True)
    for _ in range(5):
        run(torch.ones(8, device=device))
    if device == "cuda" and fault == "counts in Python":
        del increments[1]  # of the capture, which runs no kernel
    assert len(increments) == 5
    assert total.tolist() == [sum(increments)] * 8
    assert engine_log.messages[-1].startswith("No replay for a sum")
    assert torch.rand(1, device=device) < 1  # a corrupted capture leaves the generator unusable


@pytest.mark.parametrize("outcome", ["Replaying", "differs", "capture failed"])
def test_the_cuda_route_checks_its_graph_and_falls_back(monkeypatch, engine_log, outcome):
    """With a stand-in whose capture, like CUDA's, computes nothing."""

    class OnDevice(torch.Tensor):
        is_cpu = False

    total, captured, graph = torch.zeros(4).as_subclass(OnDevice), [], MagicMock()

    def add(increment):
        if graph.capture_begin.call_count == graph.capture_end.call_count:
            total.add_(increment)
        elif outcome == "capture failed":
            raise RuntimeError("operation not permitted when stream is capturing")
        else:
            captured.append(increment)

    graph.replay = lambda: total.add_(captured[0] * (2 if outcome == "differs" else 1))
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: graph)
    monkeypatch.setattr(capture, "_resources", defaultdict(capture._CaptureResources))
    for name in "Stream", "stream", "get_sync_debug_mode", "set_sync_debug_mode":
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    run = CapturedFunction(add, lambda: [total], "a sum", True)
    for increment in 1.0, 10.0, 100.0, 1000.0:
        run(torch.full((4,), increment))
    assert total.tolist() == [1111] * 4
    assert outcome in engine_log.messages[-1]


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("name", ["mlp", "cnn", "batch-norm", "dropout", "gru", "towers"])
def test_a_cuda_graph_trains_as_the_eager_step_does(name, precision, caplog):
    caplog.set_level(logging.INFO, "fednbo.engine")
    factory, shape = MODELS[name]
    recipe = Recipe(70, (5,), schedule="one-cycle", fit_batch=5, anchor_batch=8, validate_every=3)
    noise = Augmentation(
        1, lambda rows, uniforms: (rows.flatten(1) + uniforms).view(rows.shape), capturable=True
    )
    recipe = replace(recipe, augment_anchors=noise, augment_fit=noise)
    problem = build(factory), zoo.members(shape), recipe, zoo.anchors(shape, count=30)
    eager, replayed = (
        weights_of(*problem, Engine(device="cuda", precision=precision, cuda_graph=graph))
        for graph in (False, True)
    )
    assert_close(replayed, eager, rtol=1e-2, atol=2e-3)
    assert any(text.startswith("Replaying") for text in caplog.messages)
    assert not any(text.startswith("No replay") for text in caplog.messages)


@pytest.mark.parametrize("device", DEVICES)
def test_an_undeclared_augmentation_runs_in_python_at_every_step(device):
    calls = []
    augmentation = Augmentation(1, lambda rows, uniforms: calls.append(None) or rows)
    recipe = Recipe(40, augment_fit=augmentation)
    list(train(zoo.mlp(), zoo.members(VECTOR)[:2], recipe, engine=Engine(device=device)))
    assert len(calls) == 40


@pytest.mark.gpu
def test_graphs_may_take_turns_and_give_their_memory_back():
    def results(name):
        factory, shape = PACKED[name]
        members, anchors = zoo.members(shape)[2:3], zoo.anchors(shape, count=30)
        recipe = Recipe(12, (5, 8), fit_batch=5, anchor_batch=8)
        for one in train(build(factory), members, recipe, anchors, Engine(cuda_graph=True)):
            torch.cuda.empty_cache()
            yield one.weights

    in_turns = list(zip(results("mlp"), results("layer-norm"), strict=True))
    alone = zip(list(results("mlp")), list(results("layer-norm")), strict=True)
    assert_close(in_turns, list(alone))
    reserved = torch.cuda.memory_reserved()
    for _ in range(20):
        list(results("mlp"))
    assert torch.cuda.memory_reserved() <= reserved


@pytest.mark.gpu
def test_a_pack_that_does_not_fit_the_gpu_is_halved():
    model = build(
        lambda: torch.nn.Sequential(
            torch.nn.Linear(VECTOR[0], 1 << 16),
            torch.nn.ReLU(),
            torch.nn.Linear(1 << 16, zoo.CLASSES),
        )
    )
    members = [replace(zoo.members(VECTOR)[1], name=str(number)) for number in range(128)]
    torch.cuda.empty_cache()
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + (1 << 29)) / total)
    try:
        found = {one.name: one.diverged for one in train(model, members, Recipe(4))}
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert found == {member.name: False for member in members}


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["mlp", "cnn"])
def test_a_step_never_waits_for_the_gpu(name):
    placement = resolve(Engine(device="cuda"))
    started, take_step, draws = start_pack(name, placement, Recipe(3, fit_batch=5))
    take_step(*next(draws))
    torch.cuda.set_sync_debug_mode("error")
    try:
        for draw in draws:
            take_step(*draw)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(tensor.isfinite().all() for tensor in started.state.values())
