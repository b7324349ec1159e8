"""Rounds leave the device alone: counted on the meta device, and enforced on a GPU."""

import logging
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from fednbo import progress
from fednbo.errors import InputError
from fednbo.federation import Federation, privacy, rounds
from fednbo.federation.clients import Clients
from fednbo.federation.continual.sequence import learn_tasks
from fednbo.federation.continual.spec import Continual
from fednbo.federation.poison import faulty_clients
from fednbo.federation.server import ServerStep
from fednbo.handoff import Guarantee
from fednbo.training import Engine, Placement
from fednbo.training.feed import Table
from fednbo.training.network import Network
from tests.federation.test_federate import clients_of, run
from tests.federation.test_sequence import REMEDIES, dealt
from tests.training import zoo
from tests.training.zoo import VECTOR, build

AGGREGATORS = ["mean", "clip", "median", "trimmed-mean", "krum"]
PRIVATE = {"privacy": {"epsilon": 4}, "clip": 0.05}
OVERFLOWING = {"poison": {"attack": "scale", "scale": 1e39, "share": 0.2}}
SETTINGS = {
    **{aggregator: {"aggregator": aggregator} for aggregator in AGGREGATORS},
    **{f"{name}-non-finite": {"aggregator": name, **OVERFLOWING} for name in AGGREGATORS},
    "fedsgd": {"algorithm": "fedsgd"},
    "fedsgd-non-finite": {"algorithm": "fedsgd", **OVERFLOWING},
    "poison": {"poison": {"attack": "scale", "scale": -2, "share": 0.2}},
    "privacy": PRIVATE,
    "privacy-fedsgd": {"algorithm": "fedsgd", **PRIVATE},
}
CPU = Engine(device="cpu")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def inject_guarantee(monkeypatch):
    """A GPU node may lack dp-accounting."""

    def calibrate(settings, client_count):
        sampling = settings.cohort(client_count) / client_count
        mechanism = {"rounds": settings.rounds, "clip": settings.clip, "noise_multiplier": 1}
        return Guarantee(epsilon=4, delta=1e-5, sampling=sampling, **mechanism)

    monkeypatch.setattr(rounds, "calibrate", calibrate)
    monkeypatch.setattr(rounds, "CHECKPOINT_SECONDS", float("inf"))


def build_model():
    return build(lambda: zoo.mlp(nn.Tanh()), torch.float32)


class OperatorCounter(TorchDispatchMode):
    """Also counts transfers that would block a GPU. A read of a meta tensor raises anyway."""

    def __init__(self):
        super().__init__()
        self.calls, self.blocking_calls = Counter(), Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        output = operator(*args, **kwargs)
        tensors = torch.utils._pytree.tree_leaves((args, output))
        devices = {t.device.type for t in tensors if isinstance(t, torch.Tensor) and t.ndim}
        if "meta" in devices:
            self.calls[str(operator)] += 1
            if "cpu" in devices and not kwargs.get("non_blocking"):
                self.blocking_calls[str(operator)] += 1
        return output


def count_round_calls(monkeypatch, client_count, settings):
    """Return the counter of rounds 3 and 4 of 5 on the meta device, which holds no values."""
    placement, counter = Placement(torch.device("meta"), torch.float32), OperatorCounter()
    monkeypatch.setattr(
        rounds, "prepare", lambda model, sample, _: Network(model, sample, placement)
    )
    # As on a GPU, the clients' rows form one tensor.
    monkeypatch.setattr(
        "fednbo.federation.clients.Table", lambda *arguments, joined: Table(*arguments, joined=True)
    )
    # The setup may read the device, and any values will do. The rounds may not.
    copy_to_cpu = torch.Tensor.cpu
    monkeypatch.setattr(
        torch.Tensor, "cpu", lambda t: torch.ones_like(t, device="cpu") if t.is_meta else t
    )

    def listen(fraction):
        if fraction == 1 / 5:
            monkeypatch.setattr(torch.Tensor, "cpu", copy_to_cpu)
        elif fraction == 2 / 5:
            counter.__enter__()
        elif fraction == 4 / 5:
            counter.__exit__(None, None, None)
            raise KeyboardInterrupt

    engine = CPU.replace(pack_size=client_count)
    with progress.listening(listen), pytest.raises(KeyboardInterrupt):
        run(build_model(), clients_of(*[6] * client_count), engine, rounds=5, batch=4, **settings)
    return counter


@pytest.mark.parametrize("case", SETTINGS)
def test_a_round_makes_no_blocking_call_and_no_call_per_client(monkeypatch, case):
    # Above 25 rows, `cdist` changes its algorithm.
    small, large = (count_round_calls(monkeypatch, count, SETTINGS[case]) for count in (28, 84))
    assert small.calls.total() > 0
    assert large.calls == small.calls
    assert not large.blocking_calls


def test_failures_are_read_only_at_holdout_checks_and_the_end(monkeypatch):
    read_failures, read_rounds, fractions = ServerStep.read_failures, [], []

    def record_read(step):
        read_rounds.append(len(fractions) + 1)
        return read_failures(step)

    monkeypatch.setattr(ServerStep, "read_failures", record_read)
    clients, holdout = clients_of(5, 9, 7, 8, 6), zoo.rows(9, VECTOR, 9)
    with progress.listening(fractions.append):
        result = run(
            build_model(), clients, CPU, holdout, rounds=9, validate_every=4, **OVERFLOWING
        )
    assert read_rounds == [4, 8, 9]
    assert list(result.excluded.values()) == ["its update was not finite in 9 round(s)"]


def inject_nonfinite_updates(monkeypatch, indices_by_round):
    """Make the updates at these cohort indices NaN. Round numbers start at 1."""
    compute_updates, round_numbers = Clients.updates, iter(range(1, 100))

    def compute_faulty_updates(*arguments):
        updates = compute_updates(*arguments)
        for index in indices_by_round.get(next(round_numbers), ()):
            next(iter(updates.values()))[index].fill_(torch.nan)
        return updates

    monkeypatch.setattr(Clients, "updates", compute_faulty_updates)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("aggregator", AGGREGATORS)
def test_the_error_names_the_first_failed_round(monkeypatch, aggregator, device):
    inject_nonfinite_updates(monkeypatch, {4: range(5), 6: range(5)})
    engine, clients = Engine(device=device, cuda_graph=True), clients_of(5, 9, 7, 8, 6)
    with pytest.raises(InputError, match=r"finite in round 4 \('c0'"):
        run(build_model(), clients, engine, rounds=8, aggregator=aggregator)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("algorithm", ["fedavg", "fedsgd"])
def test_rounds_after_a_failed_round_leave_no_trace(monkeypatch, algorithm, device):
    engine = Engine(device=device, precision="float32", cuda_graph=True)
    settings = {"algorithm": algorithm, "poison": {"attack": "scale", "scale": 2, "share": 0.3}}
    run_rounds = partial(run, build_model(), clients_of(5, 9, 7), engine, **settings)
    with monkeypatch.context() as patch:
        inject_nonfinite_updates(patch, {2: [1]})
        expected = run_rounds(rounds=3)
    # Round 5 fails on the weights of round 4, so round 3 is the last that is known to be usable.
    inject_nonfinite_updates(monkeypatch, {2: [1], 5: range(3), 7: [2]})
    actual = run_rounds(rounds=9)
    assert (actual.round, actual.excluded) == (3, {"c1": "its update was not finite in 1 round(s)"})
    assert_close(actual.weights, expected.weights)


@pytest.mark.parametrize("device", DEVICES)
def test_every_private_round_draws_its_cohort_and_noise_from_the_os(monkeypatch, device):
    read_entropy, uniforms = privacy.os.urandom, []

    def record_entropy(byte_count):
        entropy = read_entropy(byte_count)
        if byte_count in (8 * 6, 8 * weight_count):
            uniforms.append(((np.frombuffer(entropy, np.uint64) >> np.uint64(12)) + 0.5) / 2**52)
        return entropy

    def record_cohort(pool, weights, cohort, seeds):
        sampled_clients.extend(cohort)
        return compute_updates(pool, weights, cohort, seeds)

    model, compute_updates, sampled_clients = build_model(), Clients.updates, []
    initial = nn.utils.parameters_to_vector(model.parameters()).detach()
    weight_count = len(initial)
    monkeypatch.setattr(privacy.os, "urandom", record_entropy)
    monkeypatch.setattr(Clients, "updates", record_cohort)
    # At this rate, only the noise changes the weights.
    settings = {"rounds": 8, "clients_per_round": 3, "rate": 1e-30, **PRIVATE}
    result = run(model, clients_of(*[4] * 6), Engine(device=device, cuda_graph=True), **settings)
    assert [len(draw) for draw in uniforms] == [6, weight_count] * 8
    assert sampled_clients == [i for draw in uniforms[::2] for i in np.flatnonzero(draw < 0.5)]
    noise = torch.distributions.Normal(0.0, 0.05).icdf(torch.tensor(np.array(uniforms[1::2])))
    actual = nn.utils.parameters_to_vector(result.weights.values())
    assert_close(actual, initial + (noise.sum(0) / 3).float())


def test_checks_before_the_first_round_take_few_calls_per_client():
    class CallCounter(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            self.count += 1
            return operator(*args, **(kwargs or {}))

    counts = []
    for client_count in (10, 10, 300):  # the first call fills caches
        model, clients = build(zoo.mlp), clients_of(*[3] * client_count)
        with CallCounter() as counter:
            rounds.enlist(model, clients, CPU)
        counts.append(counter.count)
    assert counts[1] == counts[2]


@pytest.fixture
def forbid_synchronization(monkeypatch):
    """Make a blocking CUDA call an error from round 4 on, after the graphs are verified."""
    run_round = rounds._RoundRunner.run_round

    def run_strict_round(runner):
        if runner._server.round >= 3:
            torch.cuda.set_sync_debug_mode("error")
        try:
            run_round(runner)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(rounds._RoundRunner, "run_round", run_strict_round)


def count_server_graphs(caplog):
    return sum("Replaying the server's" in message for message in caplog.messages)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.usefixtures("forbid_synchronization")
@pytest.mark.parametrize("case", SETTINGS)
def test_gpu_rounds_never_synchronize_and_agree_with_the_cpu(monkeypatch, caplog, case):
    caplog.set_level(logging.INFO, "fednbo.engine")
    clients, settings = clients_of(5, 9, 7, 8, 6, 12, 4, 9, 10, 11), SETTINGS[case]

    def run_on(device, cuda_graph):
        random = np.random.default_rng(0)

        def draw_uniforms(count):
            # Cohorts vary but keep their size, since a new size tunes kernels, which synchronises.
            is_cohort = count == len(clients)
            ranks = random.permutation(count) if is_cohort else count * random.random(count) - 0.5
            return torch.from_numpy((ranks + 0.5) / count)

        monkeypatch.setattr(privacy, "secret_uniforms", draw_uniforms)
        engine = Engine(device=device, precision="float32", cuda_graph=cuda_graph)
        return run(
            build_model(), clients, engine, rounds=8, clients_per_round=7, batch=4, **settings
        )

    expected, eager = run_on("cpu", False), run_on("cuda", False)
    assert count_server_graphs(caplog) == 0
    replayed = run_on("cuda", True)
    assert count_server_graphs(caplog) == 1
    assert_close(replayed.weights, eager.weights, rtol=1e-3, atol=1e-4)
    assert_close(eager.weights, expected.weights, rtol=1e-2, atol=2e-3)
    assert replayed.excluded == eager.excluded == expected.excluded
    if "non-finite" in case:
        assert set(expected.excluded) == faulty_clients(Federation(**settings).poison, clients)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.usefixtures("forbid_synchronization")
@pytest.mark.parametrize("remedy", REMEDIES)
def test_continual_gpu_rounds_never_synchronize_and_agree_with_the_cpu(caplog, remedy):
    caplog.set_level(logging.INFO, "fednbo.engine")
    settings = Federation(rounds=5, local_steps=2, continual=Continual(remedy=remedy))
    model, rows = build_model(), dealt(VECTOR)

    def learn_on(device, cuda_graph):
        engine = Engine(device=device, precision="float32", cuda_graph=cuda_graph)
        return learn_tasks(model, rows, rows, settings, 0.5, seed=0, engine=engine)[0].weights

    expected, eager = learn_on("cpu", False), learn_on("cuda", False)
    assert_close(learn_on("cuda", True), eager, rtol=1e-3, atol=1e-4)
    assert count_server_graphs(caplog) == settings.continual.tasks
    assert_close(eager, expected, rtol=1e-2, atol=2e-3)
