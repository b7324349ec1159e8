import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from scipy.stats import trim_mean
from torch import nn
from torch.testing import assert_close

from fednbo.errors import InputError
from fednbo.federation import Federation
from fednbo.federation.aggregation import (
    aggregate_updates,
    compute_median,
    compute_trimmed_mean,
    select_krum_update,
)
from fednbo.federation.poison import faulty_clients, poisoned, stamped
from fednbo.federation.spec import Poison
from fednbo.schema import Modality, Schema
from fednbo.training import Engine, Member, Recipe, Rows
from tests.federation.test_federate import clients_of, run
from tests.training import zoo
from tests.training.zoo import build

ROBUST = ["clip", "median", "trimmed-mean", "krum"]
IMAGES = Schema(modalities={"x": Modality(kind="image", shape=(1, 14, 14))}, classes=tuple("abc"))


def by_numpy(aggregator, updates, faulty, clip):
    count = len(updates)
    if aggregator == "clip":
        return np.mean([one * min(1, clip / np.linalg.norm(one)) for one in updates], 0)
    if aggregator == "krum":
        squares = cdist(updates, updates, "sqeuclidean")
        others = [np.sort(np.delete(row, place)) for place, row in enumerate(squares)]
        return updates[np.argmin([row[: count - faulty - 2].sum() for row in others])]
    if aggregator == "median":
        return np.median(updates, 0)
    return trim_mean(updates, (faulty + 0.5) / count)


def aggregate_rows(updates, aggregator, shares=None, **settings):
    shares = torch.ones(len(updates)).to(updates) if shares is None else shares
    settings = Federation(aggregator=aggregator, **settings)
    return aggregate_updates({"w": updates}, shares, ["w"], settings)[0]["w"]


@pytest.mark.parametrize("seed", range(8))
def test_the_aggregators_agree_with_numpy_and_scipy(seed):
    random = np.random.default_rng(seed)
    faulty = int(random.integers(1, 9))
    updates = random.standard_t(2, (2 * faulty + 3 + int(random.integers(15)), 30))
    own = torch.from_numpy(updates.copy())
    for name in ROBUST:
        actual = aggregate_rows(own, name, tolerate=faulty, clip=9)
        np.testing.assert_allclose(actual, by_numpy(name, updates, faulty, 9), atol=1e-12)
    assert (own.numpy() == updates).all()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("nonfinite_count", [1, 3, 5, 9, 11, 12])
@pytest.mark.parametrize("aggregator", ["mean", *ROBUST])
def test_masking_non_finite_updates_equals_removing_them(aggregator, nonfinite_count, device):
    random = np.random.default_rng(nonfinite_count)
    updates, shares = random.standard_t(2, (12, 30)) + 5, random.uniform(1, 9, 12)
    nonfinite_rows = random.permutation(12)[:nonfinite_count]
    updates[nonfinite_rows, 7] = np.resize([np.nan, -np.inf, np.inf], nonfinite_count)
    finite_updates = np.delete(updates, nonfinite_rows, 0)
    if nonfinite_count == 12:
        expected = np.zeros(30)
    elif aggregator == "mean":
        expected = np.average(finite_updates, 0, np.delete(shares, nonfinite_rows))
    else:
        expected = by_numpy(aggregator, finite_updates, max(3 - nonfinite_count, 0), 9)
    tensor, share_tensor = (torch.tensor(array, device=device) for array in (updates, shares))
    actual = aggregate_rows(tensor, aggregator, share_tensor, tolerate=3, clip=9)
    np.testing.assert_allclose(actual.cpu(), expected, atol=1e-12)
    np.testing.assert_array_equal(tensor.cpu(), updates)


@pytest.mark.parametrize("size", [1e3, 3e38])
def test_outliers_cannot_pull_a_robust_aggregate_out_of_the_honest_range(size):
    honest = torch.randn(30, 50, generator=torch.Generator().manual_seed(0))
    updates = torch.cat([torch.full((3, 50), size), honest])
    finite, faulty_count = torch.ones(33, dtype=torch.bool), torch.tensor(3)
    for found in (
        compute_median(updates, finite),
        compute_trimmed_mean(updates, finite, faulty_count),
    ):
        assert ((honest.amin(0) <= found) & (found <= honest.amax(0))).all()
    assert (select_krum_update(updates, finite, faulty_count) == honest).all(1).any()


@pytest.mark.parametrize("aggregator", ROBUST)
def test_an_attacked_federation_is_a_plain_loop(aggregator):
    model, clients = build(zoo.mlp), clients_of(3, 7, 20, 5, 9, 11)
    poison = Poison(attack="scale", scale=-10, share=0.17)
    [faulty] = faulty_clients(poison, clients)
    vector, recipe = nn.utils.parameters_to_vector, Recipe(2, optimizer="sgd", weight_decay=0)
    plain = build(zoo.mlp)
    for _ in range(3):
        start, updates = vector(plain.parameters()).detach(), []
        for name, rows in clients.items():
            after = zoo.plain_loop(plain, Member("", 0, 0.05, rows), recipe)
            updates.append((vector(after.values()) - start).numpy() * (1, -10)[name == faulty])
        step = torch.from_numpy(by_numpy(aggregator, np.array(updates), 1, 0.1))
        nn.utils.vector_to_parameters(start + step, plain.parameters())
    found = run(model, clients, aggregator=aggregator, clip=0.1, poison=poison)
    assert_close(found.weights, plain.state_dict())


@pytest.mark.parametrize("algorithm", ["fedavg", "fedsgd"])
@pytest.mark.parametrize("aggregator", ["mean", *ROBUST])
def test_a_non_finite_update_is_dropped_and_its_client_named(aggregator, algorithm):
    model, clients = build(zoo.mlp, torch.float32), clients_of(5, 9, 7, 8, 6)
    poison = Poison(attack="scale", scale=1e39, share=0.2)  # infinite in float32
    [faulty] = faulty_clients(poison, clients)
    how = {"aggregator": aggregator, "algorithm": algorithm, "poison": poison}
    found = run(model, clients, Engine(device="cpu"), **how)
    assert found.excluded == {faulty: "its update was not finite in 3 round(s)"}
    assert found.round == 3
    assert all(tensor.isfinite().all() for tensor in found.weights.values())


@pytest.mark.parametrize("rounds", [2, 9])
def test_an_attack_that_wrecks_the_model_leaves_its_last_sound_round(rounds):
    model, clients = build(zoo.mlp, torch.float32), clients_of(5, 9, 7)
    poison = Poison(attack="scale", scale=-1e25, share=0.3)
    found = run(model, clients, Engine(device="cpu"), rounds=rounds, poison=poison)
    assert found.round < rounds
    assert all(tensor.isfinite().all() for tensor in found.weights.values())


def test_a_robust_aggregator_takes_the_median_of_buffers():
    model = build(lambda: nn.Sequential(nn.BatchNorm1d(6, momentum=1), nn.Linear(6, 4)))
    rows = zoo.rows(8, zoo.VECTOR, 0)
    clients = {str(shift): Rows(rows.inputs + shift, rows.labels) for shift in (-1, 0, 1000)}
    weights = run(model, clients, aggregator="clip").weights
    assert_close(weights["0.running_mean"], rows.inputs.mean(0))


def test_only_faulty_rows_are_poisoned_and_the_originals_stay():
    raw, labels = {"x": np.zeros((6, 1, 14, 14), np.uint8)}, np.array([[0, 1, 2, 0, 1, 2]]).T
    faulty, example = np.arange(6) >= 2, {"x": np.array([7, 200])}
    same, flipped = poisoned(Poison(attack="label-flip"), raw, labels, faulty, IMAGES, example)
    assert flipped[:, 0].tolist() == [0, 1, 0, 1, 2, 0] and not same["x"].any()
    backdoor = Poison(attack="backdoor", target=0)
    marked, renamed = poisoned(backdoor, raw, labels, faulty, IMAGES, example)
    expected = np.zeros_like(raw["x"])
    expected[[2, 4], :, -2:, -2:] = 200
    assert renamed[:, 0].tolist() == [0, 1, 0, 0, 0, 2] and (marked["x"] == expected).all()
    assert not raw["x"].any() and labels[:, 0].tolist() == [0, 1, 2, 0, 1, 2]
    with pytest.raises(InputError, match="numbered from 0 to 2"):
        poisoned(backdoor.replace(target=3), raw, labels, faulty, IMAGES, example)


def test_a_table_has_no_place_for_a_trigger():
    schema, raw = IMAGES.replace(modalities={"x": Modality(kind="table")}), {"x": np.zeros((2, 3))}
    with pytest.raises(InputError, match="needs images or signals"):
        stamped(raw, schema, raw, 1)


@pytest.mark.parametrize(("aggregator", "least"), [("median", 5), ("trimmed-mean", 5), ("krum", 7)])
def test_too_few_updates_are_refused(aggregator, least):
    settings = Federation(aggregator=aggregator, tolerate=2)
    settings.check_cohort(least)
    with pytest.raises(InputError, match=f"needs {least} clients"):
        run(build(zoo.mlp), clients_of(0, *[4] * (least - 1)), aggregator=aggregator, tolerate=2)


@pytest.mark.parametrize("aggregator", ["trimmed-mean", "krum"])
def test_by_default_a_fifth_of_a_round_may_be_faulty(aggregator):
    updates = torch.rand(30, 4, generator=torch.Generator().manual_seed(0))
    updates[:6] = 1e6
    assert aggregate_rows(updates, aggregator).max() < 1
