from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional

from fednbo.baselines import atp
from fednbo.baselines.atp import Adapter, Atp, AtpStage
from fednbo.baselines.fedavg import FedAvg
from fednbo.training import Engine, Rows
from tests.baselines.small_tasks import Task

DOUBLE = Engine(device="cpu", precision="float64")


def signals(sizes=(40, 40)):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv1d(2, 3, 3), nn.BatchNorm1d(3), nn.Tanh(), nn.Flatten(), nn.Linear(9, 2)
    )
    model(2 * torch.randn(50, 2, 5) + 1)  # so that the running statistics are not 0 and 1
    clients = [Rows(torch.randn(n, 2, 5).double(), torch.randint(2, (n, 1))) for n in sizes]
    return Task(model.double(), clients, clients, fit=40, engine=DOUBLE)


def plainly_adapted(model, rates, inputs):
    """The paper's step, with PyTorch's own BatchNorm."""
    model = deepcopy(model).eval()
    torch.distributions.Categorical(logits=model(inputs)).entropy().mean().backward()
    with torch.no_grad():
        variance, mean = torch.var_mean(model[0](inputs), (0, 2), correction=0)
        for name, parameter in model.named_parameters():
            parameter -= rates[name] * parameter.grad
        norm = model[1]
        norm.running_mean.lerp_(mean, float(rates["1.running_mean"]))
        norm.running_var.lerp_(variance, float(rates["1.running_var"])).clamp_(min=0)
    return model


def some_rates(task):
    names = Adapter(task.model, task.schema, DOUBLE).weights
    return {name: 0.3 * torch.randn((), dtype=torch.float64) for name in names}


def test_zero_rates_give_back_the_global_model():
    task = signals()
    for model in task.compile(Atp(), {name: 0 * r for name, r in some_rates(task).items()}):
        torch.testing.assert_close(model.weights, dict(task.model.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize("order", [[0, 1], [1, 0]])
def test_a_newcomer_gets_the_mean_of_its_batches_models_in_either_order(order, monkeypatch):
    task = signals()
    rates, inputs = some_rates(task), task.newcomers[0].inputs
    monkeypatch.setattr(atp, "epoch", lambda *_: torch.arange(40).view(2, 20)[order])
    one, other = (plainly_adapted(task.model, rates, b).state_dict() for b in inputs.split(20))
    mean = {name: (one[name] + other[name]) / 2 for name in one}
    torch.testing.assert_close(task.compile(Atp(), rates)[0].weights, mean, check_dtype=False)


def test_a_variance_stops_at_zero():
    task = signals()
    rates = some_rates(task) | {"1.running_var": torch.tensor(1e3)}
    assert task.compile(Atp(), rates)[0].weights["1.running_var"].min() == 0


def test_the_rates_slopes_match_finite_differences():
    task = signals()
    adapter, rates, rows = (
        Adapter(task.model, task.schema, DOUBLE),
        some_rates(task),
        task.sources[0],
    )
    slopes = adapter.slopes(rates, rows.inputs, rows.labels)
    assert len(slopes) == 8  # six parameters and two statistics

    def loss(name, change):
        model = plainly_adapted(task.model, rates | {name: rates[name] + change}, rows.inputs)
        return functional.cross_entropy(model(rows.inputs), rows.labels[:, 0]).item()

    for name, slope in slopes.items():
        fall = (loss(name, -1e-5) - loss(name, 1e-5)) / 2e-5
        assert slope.item() == pytest.approx(fall / adapter.weights[name].numel() ** 0.5, rel=1e-4)


def test_unequal_clients_side_by_side_match_a_plain_loop():
    task = signals(sizes=(45, 7, 20, 60))
    adapter, tuned = Adapter(task.model, task.schema, DOUBLE), []
    for place, rows in enumerate(task.sources):
        rates = dict.fromkeys(adapter.weights, 0.0)
        for picks in atp.epoch(len(rows), 20, 0, "client", place, 0):
            slopes = adapter.slopes(rates, rows.inputs[picks], rows.labels[picks])
            rates = {name: rate + 0.1 * slopes[name] for name, rate in rates.items()}
        tuned.append(rates)
    expected = {name: sum(rates[name] for rates in tuned) / 4 for name in adapter.weights}
    random = torch.get_rng_state()
    torch.testing.assert_close(AtpStage(rounds=1, participation=1).run(task.source), expected)
    assert torch.equal(random, torch.get_rng_state())


def test_it_beats_the_global_model_on_shifted_sensors_whose_rows_are_sorted_by_class():
    torch.manual_seed(0)

    def client():
        labels = (torch.arange(240) % 120 // 60)[:, None]
        return Rows(0.5 * torch.randn(240, 1) + 2 * labels + 2 * torch.randn(1), labels)

    model = nn.Sequential(nn.BatchNorm1d(1), nn.Linear(1, 2))
    task = Task(model, [client() for _ in range(8)], [client() for _ in range(8)], fit=120)
    [shared] = task.compile(FedAvg(source={"rounds": 10}))
    adapted = replace(task, model=shared.module()).compile(Atp(source={"rounds": 15}))
    assert task.accuracy(adapted) > task.accuracy([shared]) + 0.15


def test_a_normalisation_layer_with_its_own_activation_keeps_it():
    task = signals()
    norm = pytest.importorskip("timm.layers").BatchNormAct2d(2)
    model = nn.Sequential(nn.Unflatten(2, (5, 1)), norm, nn.Flatten(), nn.Linear(10, 2)).double()
    inputs = task.newcomers[0].inputs
    found = Adapter(model, task.schema, DOUBLE)._logits({}, inputs)
    torch.testing.assert_close(found[:, 0], model.eval()(inputs))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(5, 2, batch_first=True)

    def forward(self, signals):
        return self.gru(signals)[1][0]


def read_value(module, inputs, output):
    assert output.isfinite().all()  # which vmap cannot run


def test_a_model_that_cannot_be_packed_learns_the_same_rates_in_turn():
    source, stage = signals().source, AtpStage(rounds=2, participation=1)
    hooked = deepcopy(source.model)
    hooked[2].register_forward_hook(read_value)
    torch.testing.assert_close(stage.run(replace(source, model=hooked)), stage.run(source))
    assert all(stage.run(replace(source, model=Recurrent().double())).values())
