from collections import Counter
from dataclasses import replace
from types import SimpleNamespace
from typing import ClassVar

import numpy as np
import pandas as pd
import pytest
import torch

from fednbo.data.features import FeatureCache, write_encoded_batches, write_features
from fednbo.data.splits import Split
from fednbo.data.store import Store
from fednbo.errors import InputError
from fednbo.models.dense import Linear
from fednbo.models.encoder import Encoder
from fednbo.schema import Modality
from fednbo_jobs.folder import RunFolder
from fednbo_jobs.planning import plan_study
from fednbo_jobs.report.costs import task_costs, unit_costs
from fednbo_jobs.sources import Source
from fednbo_jobs.study.load import load_study
from fednbo_jobs.tasks.data import load_population
from fednbo_jobs.tasks.features import encode_batches, features_of
from fednbo_jobs.worker import Context, Input, input_of, run_task

STUDY = """
seeds = [0, 1]
shard_size = 2
data = {{ reader = "digits", clients = 24 }}
roles = {{ source = 3, public = 3, validation = 3, test = 3 }}
splits = {{ fit = {{ per_class = 1 }}, selection = {{ rows = 4 }}, query = {{ rows = 20 }} }}
anchors = {{ count = 64 }}
federation = {{ rounds = 3 }}
teacher = {{ model = "{model}" }}
architectures = {{ one = {{ model = "{model}" }}, two = {{ model = "{model}" }} }}
policies = {{ local = {{ steps = 3 }}, joint = {{ steps = 3 }}, pure = {{ steps = 3 }} }}
"""


class Root(Encoder):
    reads = "image"
    encoded: ClassVar[list[bytes]] = []

    def fetch(self):
        raise InputError("asked for its weights")

    def encode(self, values, modality, device):
        self.encoded.extend(row.tobytes() for row in values)
        return torch.from_numpy(modality.scaled(values)).sqrt()


class Cached(Linear):
    @property
    def encoder(self):
        return Root()


class Uncached(Linear):
    def features(self, values, modality):
        return super().features(values, modality).sqrt()


def planned(tmp_path, model):
    (file := tmp_path / "study.toml").write_text(STUDY.format(model=f"{__name__}:{model}"))
    study = load_study(str(file))
    plan = plan_study(study, Source.locate(study.reader.value, None), has_gpu=False)
    return study, RunFolder(tmp_path / model, plan)


def test_each_row_in_use_is_encoded_once_and_test_rows_only_after_the_freeze(tmp_path):
    _, folder = planned(tmp_path, "Cached")
    stages = folder.plan.stages()
    for task in folder.plan.tasks.values():
        if task.stage != "report":
            before = len(Root.encoded)
            run_task(folder, task)
            assert (len(Root.encoded) > before) == (task.stage == "features"), task.label
    population = load_population(
        *(Input(folder.output(*stages[s]), s) for s in ("prepare", "roles"))
    )
    example = {
        row.tobytes() for row in population.store.inputs(population.example, ["image"])["image"]
    }
    counts = [n for row, n in Counter(Root.encoded).items() if row not in example]
    private = np.count_nonzero(~np.isin(population.splits, (Split.UNUSED, Split.PUBLIC)))
    assert set(counts) == {1}
    assert private + 64 - len(example) <= len(counts) <= private + 64
    for_test = [task for task in stages["features"] if task.settings["shard"]["role"] == "test"]
    assert [task.after for task in for_test] == [(stages["freeze"][0].key,)] * 2


def test_the_cache_changes_no_score(tmp_path, monkeypatch):
    # Initial weights follow from a model's name, which differs here.
    monkeypatch.setattr("fednbo_jobs.tasks.interface.stream_seed", lambda seed, *_: seed)
    scores = []
    for model in ("Cached", "Uncached"):
        _, folder = planned(tmp_path, model)
        for task in folder.pending()[:-1]:
            run_task(folder, task)
        scored = folder.output(folder.plan.stages()["score"][-1])
        scores.append(pd.read_parquet(scored / "scores.parquet"))
    assert scores[0].score.nunique() > 3
    pd.testing.assert_frame_equal(*scores)


def test_each_cost_includes_encoding_the_rows_that_it_reads(tmp_path, monkeypatch):
    _, folder = planned(tmp_path, "Cached")
    part_s = {"source": 50, "public": 7, "validation": 3, "test": 3}  # two parts to a client role

    def receipt(task):
        seconds = part_s[task.settings["shard"]["role"]] if task.stage == "features" else 0
        return SimpleNamespace(seconds=seconds, device="cpu")

    receipts = {key: receipt(task) for key, task in folder.plan.tasks.items()}
    monkeypatch.setattr(RunFolder, "finished", lambda _: receipts)
    facts = task_costs(folder) | {"seeds": [0, 1], "methods": {"joint": {"starts_from": "pure"}}}
    found = {
        cost["policy"]: (cost["bank_s"], cost["per_interface_s"], cost["per_arrival_s"])
        for cost in unit_costs(facts, {"one": 1})
    }
    assert found == {"local": (107, 0, 2), "joint": (107, 7, 2), "pure": (107, 7, 0)}


def test_a_study_asks_its_encoders_for_their_weights(tmp_path):
    study, _ = planned(tmp_path, "Cached")
    with pytest.raises(InputError, match="asked for its weights"):
        study.fetch_weights()


def test_a_changed_input_or_modality_never_gets_a_cached_result(tmp_path):
    text, asked = Modality(kind="text", storage="text"), []

    def lengths(values, modality):
        asked.extend(values)
        return np.array([[len(row), 1 / 3] for row in values], np.float32)

    for name, rows in {"a": ["one", "three"], "b": ["", "four"]}.items():
        write_features(tmp_path / name, [(np.array(rows, object), text)], lengths)
    cache, rows = FeatureCache(tmp_path.iterdir()), np.array(["four", "One", "", "one", ""], object)
    expected = lengths(rows, text)
    asked.clear()
    np.testing.assert_array_equal(cache.read(rows, text, lengths), expected)
    cache.read(rows[:1], text.replace(description="another"), lengths)
    assert asked == ["One", "four"]


class Doubling(Encoder):
    reads = "table"

    def preprocess(self, values):
        return values.astype(np.float32)

    def encode(self, values, modality, device):
        return 2 * torch.from_numpy(values).to(device)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_batches_from_several_threads_are_cached_in_their_precision(tmp_path, device, dtype):
    table, is_bfloat16 = Modality(kind="table", shape=(3,)), dtype == torch.bfloat16
    values = np.random.default_rng(0).normal(size=(700, 3)) * [1e-9, 1, 1e9]
    batches = [(batch, table) for batch in np.split(values, 10)]
    encoded = encode_batches(Doubling(), batches, torch.device(device), 3, is_bfloat16)
    write_encoded_batches(tmp_path / "features.h5", encoded, is_bfloat16=is_bfloat16)
    actual = FeatureCache([tmp_path / "features.h5"]).read(values[::-3], table, encode=None)
    expected = torch.from_numpy(2 * values).float().to(dtype).float().numpy()
    np.testing.assert_array_equal(actual, expected[::-3], strict=True)


@pytest.mark.parametrize(
    ("has_gpu", "settings", "expected"),
    [(False, [], 64), (True, [], 384), (True, ["shard_size=64"], 64)],
)
def test_a_gpu_trains_larger_shards_unless_their_size_is_set(tmp_path, has_gpu, settings, expected):
    text = STUDY.format(model=f"{__name__}:Cached").replace("shard_size = 2", "")
    (file := tmp_path / "study.toml").write_text(text)
    study = load_study(str(file), None, ["roles.test=500", *settings])
    plan = plan_study(study, Source.locate(study.reader.value, None), has_gpu=has_gpu)

    def list_test_clients(task):
        shard = task.settings.get("shard") or {"role": None}
        return range(shard["start"], min(shard["stop"], 500)) if shard["role"] == "test" else []

    tasks = [task for task in plan.stages()["compile"] if list_test_clients(task)]
    assert max(len(list_test_clients(task)) for task in tasks) == expected
    for task in tasks:
        inputs = [plan.tasks[key] for key in task.inputs.values()]
        encoded = [client for each in inputs for client in list_test_clients(each)]
        assert encoded == list(list_test_clients(task))


class Unscaled(Linear):
    def features(self, values, modality):
        return torch.from_numpy(values)


def test_gpu_tasks_read_rows_once_and_each_gets_its_own_copy(tmp_path, monkeypatch):
    _, run = planned(tmp_path, "Uncached")
    stages = run.plan.stages()
    for stage in ("prepare", "roles"):
        run_task(run, *stages[stage])
    inputs = {"data": input_of(run, *stages["prepare"]), "roles": input_of(run, *stages["roles"])}
    context = Context(run, replace(stages["bank"][0], uses_gpu=True), inputs, tmp_path, tmp_path)
    store, rows = load_population(*inputs.values()).store, np.array([9, 3, 200])
    expected, read_inputs, reads = store.inputs(rows, ["image"])["image"], Store.inputs, []
    monkeypatch.setattr(Store, "inputs", lambda *call: reads.append(call) or read_inputs(*call))
    for _ in range(2):
        images = features_of(context, Unscaled(), rows, ["image"])["image"]
        np.testing.assert_array_equal(images, expected)
        images.zero_()
    assert len(reads) == 1
