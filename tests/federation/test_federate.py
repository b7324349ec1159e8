import shutil
import subprocess
import sys
from copy import deepcopy
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from fednbo import progress
from fednbo.errors import InputError
from fednbo.federation import Federation, federate, rounds, server
from fednbo.training import Engine, Member, Recipe, Rows, Trained
from fednbo.training.network import Network
from fednbo.training.pack import Pack
from tests.training import zoo
from tests.training.zoo import EXACT, PACKED, UNPACKED, VECTOR, build

ALGORITHMS = ["fedavg", "fedsgd"]


def clients_of(*sizes, shape=VECTOR):
    return {f"c{index}": zoo.rows(size, shape, index) for index, size in enumerate(sizes)}


def run(model, clients, engine=EXACT, holdout=None, checkpoint=None, seed=0, **settings):
    settings = Federation(**{"rounds": 3, "local_steps": 2, **settings})
    options = {"holdout": holdout, "engine": engine, "checkpoint": checkpoint}
    return federate(model, clients, settings, seed=seed, **options)


@pytest.mark.parametrize(
    "name", ["mlp", "residual", "batch-norm", "frozen", "tied", "gru", "branch"]
)
def test_fedavg_is_the_weighted_mean_of_plain_local_runs(name):
    factory, shape = (PACKED | UNPACKED)[name]
    model, clients = build(factory), clients_of(3, 7, 20, shape=shape)
    expected, recipe = model.state_dict(), Recipe(2, optimizer="sgd", weight_decay=0)
    for _ in range(3):
        members = [Member("", 0, 0.05, rows, weights=expected) for rows in clients.values()]
        a, b, c = (zoo.plain_loop(model, member, recipe) for member in members)
        expected = {key: ((3 * a[key] + 7 * b[key] + 20 * c[key]) / 30).to(a[key]) for key in a}
    found = run(model, clients, EXACT.replace(pack_size=2))
    assert_close(found.weights, expected)
    assert (found.round, found.excluded) == (3, {})


@pytest.mark.parametrize("name", ["mlp", "residual", "hook"])
def test_fedsgd_with_everyone_is_adamw_on_the_pooled_rows(name):
    factory, shape = (PACKED | UNPACKED)[name]
    model, clients = build(factory), clients_of(1, 7, 20, shape=shape)
    inputs, labels = zip(*((rows.inputs, rows.labels) for rows in clients.values()), strict=True)
    pooled = Member("", 0, 0.05, Rows(torch.cat(inputs), torch.cat(labels)))
    found = run(model, clients, algorithm="fedsgd", weight_decay=0.01)
    assert_close(found.weights, zoo.plain_loop(model, pooled, Recipe(3)))


def test_classes_are_balanced_over_the_federation_even_if_each_client_has_only_one():
    model, rows = build(zoo.mlp), zoo.rows(40, VECTOR, 0)
    classes = rows.labels[:, 0]
    clients = {str(c): Rows(rows.inputs[classes == c], rows.labels[classes == c]) for c in range(4)}
    found = run(model, clients, algorithm="fedsgd", balanced=True, weight_decay=0.01)
    recipe = Recipe(3, fit_batch=40, balanced=True)
    assert_close(found.weights, zoo.plain_loop(model, Member("", 0, 0.05, rows), recipe))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_buffers_are_aggregated_from_each_clients_own_rows(algorithm):
    model = build(lambda: nn.Sequential(nn.BatchNorm1d(6, momentum=1), nn.Linear(6, 4)))
    rows = zoo.rows(8, VECTOR, 0)
    clients = {str(shift): Rows(rows.inputs + shift, rows.labels) for shift in (5, -5)}
    weights = run(model, clients, algorithm=algorithm).weights
    assert_close(weights["0.running_mean"], rows.inputs.mean(0))
    assert_close(weights["0.running_var"], rows.inputs.var(0))  # pooled rows would add 25


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("middle", [nn.BatchNorm1d(40), nn.Dropout()], ids=str)
def test_the_seed_matters_and_the_order_of_clients_does_not(algorithm, middle):
    model, clients = build(lambda: zoo.mlp(nn.ReLU(), middle)), clients_of(9, 4, 20, 12, 6)
    before = deepcopy((model.state_dict(), torch.get_rng_state()))
    settings = {"algorithm": algorithm, "clients_per_round": 3, "batch": 5}
    found = run(model, clients, **settings).weights
    backwards = dict(reversed(clients.items()))
    assert_close(run(model, backwards, **settings).weights, found, rtol=0, atol=0)
    assert_close(run(model, clients, EXACT.replace(pack_size=1), **settings).weights, found)
    assert not torch.allclose(
        run(model, clients, seed=1, **settings).weights["0.bias"], found["0.bias"]
    )
    assert_close((model.state_dict(), torch.get_rng_state()), before)


def test_tiny_clients_train_or_are_excluded_with_the_reason():
    clients = clients_of(0, 1, 5)
    assert run(build(zoo.mlp), clients).excluded == {"c0": "it has no rows"}
    model = build(lambda: zoo.mlp(nn.BatchNorm1d(40)))
    found = run(model, clients)
    assert found.excluded["c1"] == "it has one row, and BatchNorm needs two"
    assert_close(found.weights, run(model, {"c2": clients["c2"]}).weights)


@pytest.mark.parametrize(
    ("factor", "reason"),
    [
        (torch.nan, "its inputs are not all finite"),
        (1e30, "its update was not finite in 3 round(s)"),
    ],
)
def test_a_non_finite_update_never_reaches_the_model(factor, reason):
    model, clients = build(zoo.mlp, torch.float32), clients_of(5, 9)
    bad = {"bad": Rows(clients["c0"].inputs * factor, clients["c0"].labels)}
    engine = Engine(device="cpu")
    found = run(model, clients | bad, engine)
    assert found.excluded == {"bad": reason}
    assert_close(found.weights, run(model, clients, engine).weights)
    with pytest.raises(InputError, match=r"No client.*'bad'"):
        run(model, bad, engine)


def test_the_round_with_the_lowest_holdout_loss_is_returned():
    model, clients, holdout = build(zoo.mlp), clients_of(4, 4), zoo.rows(40, VECTOR, 9)
    settings = {"algorithm": "fedsgd", "rate": 0.01}
    path = {
        count: run(model, clients, rounds=count, **settings).weights for count in range(3, 22, 3)
    }

    def loss(count):
        logits = Trained(model, path[count])(holdout.inputs)
        return functional.cross_entropy(logits, holdout.labels[:, 0])

    found = run(model, clients, holdout=holdout, rounds=21, validate_every=3, **settings)
    assert found.round == min(path, key=loss) < 21
    assert_close(found.weights, path[found.round])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_federation_learns_in_mixed_precision(algorithm, precision, device):
    model, holdout = build(zoo.mlp), zoo.rows(200, VECTOR, 9)

    def accuracy(engine):
        found = run(model, clients_of(60, 60, 60), engine, holdout, algorithm=algorithm, rounds=30)
        guesses = Trained(model, found.weights)(holdout.inputs).argmax(1)
        return (guesses == holdout.labels[:, 0]).float().mean().item()

    exact = accuracy(EXACT)
    assert exact > 0.75  # chance is 0.25
    assert accuracy(Engine(device=device, precision=precision)) == pytest.approx(exact, abs=0.02)


def test_kernels_that_failed_their_check_are_not_used_by_the_server_either(monkeypatch):
    model, clients = build(zoo.mlp), clients_of(5, 6, 7)
    expected = run(model, clients, algorithm="fedsgd").weights
    monkeypatch.setattr("fednbo.federation.rounds.prepare", partial(Network, fast=False))
    monkeypatch.delattr("fednbo.federation.server.adamw_step")
    assert_close(run(model, clients, algorithm="fedsgd").weights, expected)


def test_out_of_memory_halves_the_pack(monkeypatch):
    model, clients = build(zoo.mlp), clients_of(5, 6, 7, 8, 9)
    expected, step = run(model, clients).weights, Pack.step

    def limited(pack, *batch):
        if len(pack.rates) > 2:
            raise torch.OutOfMemoryError
        step(pack, *batch)

    monkeypatch.setattr(Pack, "step", limited)
    assert_close(run(model, clients).weights, expected)


class TestCheckpoint:
    @pytest.fixture(autouse=True)
    def _interrupted(self, monkeypatch, tmp_path):
        monkeypatch.setattr(rounds, "CHECKPOINT_SECONDS", 0)
        self.path, self.clients = tmp_path / "state.safetensors", clients_of(9, 12, 20, 7)
        self.model = build(lambda: zoo.mlp(nn.BatchNorm1d(40), nn.Dropout()), torch.float32)

    def run(self, path, stop_at=None, **changes):
        """The result, and how many rounds it took."""
        seen = []

        def listen(done):
            seen.append(done)
            if len(seen) == stop_at:
                raise KeyboardInterrupt

        settings = {"rounds": 8, "clients_per_round": 2, "batch": 5, "validate_every": 2, **changes}
        holdout, engine = zoo.rows(20, VECTOR, 9), Engine(device="cpu")
        with progress.listening(listen):
            return run(self.model, self.clients, engine, holdout, path, **settings), len(seen)

    def interrupt(self, **changes):
        with pytest.raises(KeyboardInterrupt):
            self.run(self.path, stop_at=5, **changes)

    @pytest.mark.parametrize("rate", [0.01, 0.5], ids=["best-is-later", "best-is-earlier"])
    @pytest.mark.parametrize("algorithm", ALGORITHMS)
    def test_a_restart_ends_on_the_same_bits(self, algorithm, rate):
        self.interrupt(algorithm=algorithm, rate=rate)
        resumed, taken = self.run(self.path, algorithm=algorithm, rate=rate)
        unbroken, _ = self.run(None, algorithm=algorithm, rate=rate)
        assert (taken, resumed.round) == (3, unbroken.round)
        assert_close(resumed.weights, unbroken.weights, rtol=0, atol=0)

    def test_other_settings_other_rows_or_a_cut_file_start_afresh(self):
        self.interrupt()
        assert self.run(self.path, rate=0.02)[1] == 8
        self.clients["c0"].inputs[0, 0] += 1
        assert self.run(self.path, rate=0.02)[1] == 8
        self.path.write_bytes(self.path.read_bytes()[:-10])
        assert self.run(self.path, rate=0.02)[1] == 8

    def test_a_newer_format_is_refused(self, monkeypatch):
        self.interrupt()
        monkeypatch.setattr(server, "FORMAT_VERSION", 0)
        with pytest.raises(InputError, match="Upgrade FedNBO"):
            self.run(self.path)


def run_stored_federation(checkpoint):
    """Free of random numbers from PyTorch, which may change between its versions."""
    model = nn.Linear(2, 2)
    model.register_buffer("constant", torch.ones(2))
    nn.utils.vector_to_parameters(torch.arange(6.0) / 8, model.parameters())
    inputs, labels = torch.arange(8.0).view(4, 2) / 8, torch.tensor([[0], [1], [1], [0]])
    clients = {f"c{index}": Rows(inputs - index / 4, labels) for index in range(5)}
    poison = {"attack": "scale", "scale": 1e39, "share": 0.2}
    settings = Federation(algorithm="fedsgd", rounds=6, poison=poison, validate_every=2)
    options = {"holdout": clients["c0"], "engine": Engine(device="cpu"), "checkpoint": checkpoint}
    return federate(model, clients, settings, seed=0, **options)


def test_a_checkpoint_of_version_0_1_0_is_resumed(tmp_path):
    """The file is that version's checkpoint of `run_stored_federation` after round 4."""
    path, fractions = tmp_path / "state.safetensors", []
    shutil.copy(Path(__file__).with_name("checkpoint-0.1.0.safetensors"), path)
    with progress.listening(fractions.append):
        resumed = run_stored_federation(path)
    expected = run_stored_federation(None)
    assert fractions == [5 / 6, 1]
    assert list(resumed.excluded.values()) == ["its update was not finite in 6 round(s)"]
    assert resumed.round == expected.round
    assert_close(resumed.weights, expected.weights)


def test_the_settings_import_without_pytorch():
    code = "import sys; from fednbo.federation import Federation; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
