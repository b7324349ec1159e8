"""A comparison is only fair if every engine computes the same training."""

from copy import deepcopy
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from fednbo.training import Engine, take
from fednbo.training.inputs import join
from fednbo_jobs.profiler import alternatives
from fednbo_jobs.profiler.alternatives import Layout, build_compiled_trainer, build_vmap_trainer
from fednbo_jobs.profiler.engines import list_layouts
from fednbo_jobs.profiler.machine import count_step_cost
from fednbo_jobs.profiler.settings import WORKLOAD_GROUPS
from fednbo_jobs.profiler.workloads import CPU, WORKLOADS, build_fednbo_trainer, make_problem

STEP_COUNT = 2
RECURRENT = "gru", "lstm-text"
COMPARED = [name for name in WORKLOADS if name != "mlp-64-decoupled"]
JAX_WORKLOADS = [name for name in WORKLOAD_GROUPS["default"] if name in COMPARED]


def make_small_problem(workload, member_count=2, anchor_count=6):
    """Without dropout, and with all the anchors in every step, so that no random stream matters."""
    if workload.endswith("-blocks"):
        pytest.importorskip("timm")
    problem = make_problem(workload, member_count, anchor_count)
    generator = torch.Generator().manual_seed(0)
    for module in problem.model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        if isinstance(module, nn.MultiheadAttention):
            module.dropout = 0.0
        if isinstance(module, nn.BatchNorm2d):  # the initial values would hide an omitted layer
            for tensor in module.weight, module.running_var:
                tensor.data.uniform_(0.5, 1.5, generator=generator)
            for tensor in module.bias, module.running_mean:
                tensor.data.uniform_(-0.5, 0.5, generator=generator)
    if workload.endswith("-blocks"):
        for inputs in problem.anchors, problem.inputs:
            inputs["maps"] = inputs["maps"][..., :4, :4]
        del problem.model.blocks[0][2:]  # these repeat the block before them
    return problem


@cache
def compute_reference(workload):
    """Return a float64 problem, and each member's weights after textbook training."""
    problem, results = make_small_problem(workload).to(CPU, torch.float64), []
    anchor_count = len(problem.responses)
    for index, labels in enumerate(problem.labels):
        model = deepcopy(problem.model)
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(STEP_COUNT):
            logits = model(join([problem.anchors, take(problem.inputs, index)]))
            loss = F.cross_entropy(logits[anchor_count:], labels)
            if anchor_count:
                student = F.log_softmax(logits[:anchor_count] / 2, 1)
                teacher = F.softmax(problem.responses / 2, 1)
                loss = loss + 4 * F.kl_div(student, teacher, reduction="batchmean")
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        results.append(dict(model.state_dict()))
    return problem, results


def assert_trains_to(train, expected, tolerance=1e-8):
    actual = [dict(weights) for weights in train(STEP_COUNT)]
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


def test_every_workload_is_in_one_group():
    assert sorted(WORKLOADS) == sorted(WORKLOAD_GROUPS["default"] + WORKLOAD_GROUPS["held-out"])


@pytest.mark.parametrize("workload", COMPARED)
def test_fednbo_and_the_loop_train_the_reference_weights(workload):
    problem, expected = compute_reference(workload)
    engine = Engine(device="cpu", precision="float64")
    assert_trains_to(build_fednbo_trainer(problem, engine), expected)
    assert_trains_to(alternatives.build_loop_trainer(problem), expected)


@pytest.mark.parametrize("workload", COMPARED)
def test_vmap_trains_the_reference_weights_in_every_layout(workload):
    problem, expected = compute_reference(workload)
    for layout in [Layout(1)] if workload in RECURRENT else list_layouts(problem, CPU):
        train = build_vmap_trainer(problem, layout)
        train(1)  # a call must leave no state for the next
        assert_trains_to(train, expected[: layout.pack_size])


@pytest.mark.parametrize(
    ("workload", "shares_anchors"),
    [*((name, False) for name in JAX_WORKLOADS), ("mlp-64", True)],
)
def test_jax_trains_the_reference_weights(workload, shares_anchors):
    jax = pytest.importorskip("jax")
    from fednbo_jobs.profiler.jax_engine import build_jax_trainer

    problem, expected = compute_reference(workload)
    # Even in float64, the gradient of PyTorch's hardsigmoid is 1/6 rounded to float32.
    tolerance = 1e-7 if workload == "mobilenet-blocks" else 1e-8
    with jax.enable_x64():
        train = build_jax_trainer(problem, Layout(2, shares_anchors), CPU)
        assert_trains_to(train, expected, tolerance)


@pytest.mark.parametrize("workload", ["cnn", "mobilenet-blocks", "gru"])
def test_the_jax_forms_for_a_gpu_compute_the_torch_logits(workload):
    jax = pytest.importorskip("jax")
    from fednbo_jobs.profiler.jax_models import ForwardPass

    def convert(tensor, axes):
        return (tensor.permute(axes) if tensor.ndim == 4 else tensor).detach().numpy()

    problem, _ = compute_reference(workload)
    inputs, tensors = take(problem.inputs, 0), problem.model.state_dict(keep_vars=True).values()
    arrays = {id(tensor): convert(tensor, (2, 3, 1, 0)) for tensor in tensors}
    with jax.enable_x64():
        forward = ForwardPass(arrays, jax.random.key(0), on_cpu=False)
        compute_logits = jax.jit(lambda converted: forward(problem.model, converted))
        actual = compute_logits(jax.tree.map(lambda x: convert(x, (0, 2, 3, 1)), inputs)).tolist()
    torch.testing.assert_close(actual, problem.model(inputs).tolist())


@pytest.mark.parametrize("engine", ["vmap", "jax"])
def test_members_with_equal_rows_differ_by_their_dropout(engine):
    problem = make_problem("mlp-dropout", 2, anchor_count=6)
    problem.inputs[1], problem.labels[1] = problem.inputs[0], problem.labels[0]
    if engine == "jax":
        pytest.importorskip("jax")
        from fednbo_jobs.profiler.jax_engine import build_jax_trainer

        first, second = build_jax_trainer(problem, Layout(2), CPU)(STEP_COUNT)
    else:
        first, second = build_vmap_trainer(problem, Layout(2))(STEP_COUNT)
    assert (first["0.weight"] - second["0.weight"]).abs().max() > 1e-3


def test_shared_anchors_take_one_product_for_the_whole_pack():
    train = build_vmap_trainer(make_problem("linear", 3, anchor_count=5), Layout(3, True))
    with FlopCounterMode(display=False) as counter:
        train(1)
    # Forward and the weights' gradient, but not the anchors' own.
    assert counter.get_flop_counts()["Global"][torch.ops.aten.mm] == 2 * (2 * 3 * 6 * 768 * 5)


@pytest.fixture
def skip_code_generation(monkeypatch):
    """The whole step is still traced as one graph; only the slow C++ build is left out."""
    compile_function = torch.compile
    monkeypatch.setattr(
        torch,
        "compile",
        lambda step, **options: compile_function(step, backend="aot_eager", **options),
    )


@pytest.mark.parametrize(
    ("workload", "layout"),
    [
        ("mlp-64", Layout(2, shares_anchors=True)),
        ("transformer", Layout(2)),
        ("residual-cnn", Layout(2)),
        ("gru", Layout(1)),
    ],
)
def test_the_compiled_step_trains_the_reference_weights(skip_code_generation, workload, layout):
    problem, expected = compute_reference(workload)
    train = build_compiled_trainer(problem, layout)
    train(1)
    assert_trains_to(train, expected[: layout.pack_size])


def assert_follows_the_loop(train, problem, pack_size):
    """In 16 bits, the last member's update is within 30% of the float32 loop's."""
    initial = dict(problem.model.named_parameters())
    train(4)
    results = list(train(10))[-1], list(alternatives.build_loop_trainer(problem)(10))[pack_size - 1]
    actual, expected = (
        torch.cat([(weights[name].cpu() - initial[name].cpu()).flatten() for name in initial])
        for weights in results
    )
    assert (actual - expected).norm() < 0.3 * expected.norm()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("engine", "workload", "layout"),
    [
        ("vmap", "mlp-64", Layout(2)),
        ("vmap", "cnn", Layout(2, shares_anchors=True)),
        ("vmap", "embedding", Layout(2)),
        ("vmap", "transformer", Layout(2)),
        ("vmap", "gru", Layout(1)),
        ("compile", "mlp-64", Layout(2, shares_anchors=True)),
        ("jax", "two-towers", Layout(2)),
    ],
)
def test_in_mixed_precision_the_alternatives_follow_the_loop(
    engine, workload, layout, device, request, monkeypatch
):
    problem, device = make_small_problem(workload, anchor_count=8), torch.device(device)
    if device.type == "cpu":
        request.getfixturevalue("skip_code_generation")
        monkeypatch.setattr(alternatives, "get_compute_dtype", lambda device: torch.bfloat16)
    if engine == "jax":
        pytest.importorskip("jax")
        from fednbo_jobs.profiler import jax_engine

        monkeypatch.setattr(jax_engine, "get_compute_dtype", alternatives.get_compute_dtype)
        train = jax_engine.build_jax_trainer(problem, layout, device)
    else:
        build = build_vmap_trainer if engine == "vmap" else build_compiled_trainer
        train = build(problem.to(device), layout)
    assert_follows_the_loop(train, problem, layout.pack_size)


@pytest.mark.gpu
@pytest.mark.parametrize("workload", ["mlp-dropout", "transformer", "mobilenet-blocks"])
def test_vmap_replays_a_cuda_graph(workload, monkeypatch):
    if workload.endswith("-blocks"):
        pytest.importorskip("timm")
    train = build_vmap_trainer(make_problem(workload, 2).to(torch.device("cuda")), Layout(2))
    replays = []
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(graph))
    train(3)
    assert len(replays) == 3


@pytest.mark.parametrize(
    ("workload", "multiply_adds"),
    [
        # A first layer needs no gradient for its input: two products there, three elsewhere.
        ("mlp-pixel", 148 * (2 * 784 * 128 + 3 * 128 * 10)),
        ("cnn", 148 * (2 * 784 * 9 * 16 + 3 * (196 * 9 * 16 * 32 + 1568 * 64 + 640))),
        ("embedding", 52 * 3 * 160),
        ("transformer", 52 * (12 * (2 * 96 + 3 * (4 * 256 + 2 * 12 * 16 + 2 * 512)) + 3 * 160)),
        # The initial state needs no gradient either.
        ("gru", 52 * (12 * 2 * 6 * 48 + (12 * 3 - 1) * 16 * 48 + 3 * 160)),
        ("lstm-text", 52 * (2 * (20 * 3 * 24 * 128 + (20 * 3 - 1) * 32 * 128) + 3 * 640)),
    ],
)
def test_the_flop_count_matches_a_count_by_formula(workload, multiply_adds):
    assert count_step_cost(make_problem(workload, 1)).flops == 2 * multiply_adds


def test_the_cost_counts_depthwise_convolutions_and_only_learned_weights():
    pytest.importorskip("timm")
    problem = make_problem("mobilenet-blocks", 1)
    first_block = 49 * 288 * (25 + 96) + 2 * 288 * 72  # after its expansion at 14 × 14
    later_block = 49 * 576 * (96 + 25 + 96) + 2 * 576 * 144
    later_layers = first_block + 2 * later_block + 49 * 96 * 576 + 576 * 2
    cost = count_step_cost(problem)
    assert cost.flops == 2 * 8 * (2 * 196 * 48 * 288 + 3 * later_layers)
    layers = [m for m in problem.model.modules() if isinstance(m, nn.Conv2d | nn.Linear)]
    assert cost.bytes == 32 * sum(p.numel() for layer in layers for p in layer.parameters())
