"""Packed predictions equal those of each member's ordinary module."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from fednbo.training import Engine, Recipe, Trained, predict_members, train
from tests.training import zoo
from tests.training.zoo import PACKED, UNPACKED, VECTOR, build

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
MODELS = PACKED | {"branch": UNPACKED["branch"], "attention": zoo.RANDOM["attention"]}
ROW_COUNTS = 5, 0, 300, 1, 5, 130, 17


def assert_predictions_match(results, inputs, tolerance=1e-4):
    actual = list(predict_members(zip(results, inputs, strict=True)))
    assert [len(logits) for logits in actual] == [len(rows) for rows in inputs]
    for result, rows, logits in zip(results, inputs, actual, strict=True):
        with torch.no_grad():
            parts = [result.module()(part.clone()) for part in rows.split(128) if len(part)]
        if parts:
            assert_close(logits, torch.cat(parts).float(), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", MODELS)
def test_members_predict_their_own_ragged_rows(name, device):
    factory, shape = MODELS[name]
    members = [
        replace(member, fit=zoo.rows(6, shape, member.seed), kd_weight=0)
        for member in zoo.members(shape)
    ]
    engine = Engine(device=device, precision="float64" if device == "cpu" else "float32")
    results = list(train(build(factory), members, Recipe(2), None, engine))
    inputs = [zoo.rows(row_count, shape, row_count).inputs for row_count in ROW_COUNTS]
    assert_predictions_match(results[::-1], inputs, 1e-4 if device == "cpu" else 2e-2)


@pytest.mark.parametrize("name", ["mlp", "cnn", "mixes-rows", "tokens", "gru", "branch"])
def test_one_model_keeps_the_rows_of_its_clients_apart(name):
    factory, shape = MODELS[name]
    model = build(factory)
    weights = {key: 1.5 * tensor for key, tensor in model.state_dict().items()}
    shared = Trained(model, weights, engine=zoo.EXACT)
    inputs = [zoo.rows(row_count, shape, row_count).inputs for row_count in ROW_COUNTS]
    assert_predictions_match([shared] * len(inputs), inputs)


def test_snapshots_and_frozen_weights_of_a_members_own_are_predicted_too():
    model, members = build(zoo.frozen), zoo.members(VECTOR)[:2]
    start = {key: 2 * tensor for key, tensor in model.state_dict().items()}
    members[0] = replace(members[0], weights=start)
    results = list(train(model, members, Recipe(3, (1,)), None, zoo.EXACT))
    assert_predictions_match(results, [zoo.rows(9, VECTOR, 0).inputs] * 4)
