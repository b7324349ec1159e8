"""The CREMA-D and MELD studies from files to scores, shrunk, with made-up data."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

from fednbo.data.readers.crema_d import CremaD
from fednbo.errors import InputError
from fednbo.federation import rounds
from fednbo.handoff import Handoff
from fednbo_jobs.folder import RunFolder
from fednbo_jobs.planning import plan_study
from fednbo_jobs.sources import Source
from fednbo_jobs.study.load import load_study
from fednbo_jobs.tasks import bank
from fednbo_jobs.tasks.freezing import SCORES
from fednbo_jobs.worker import run_task
from tests.data.task_files import crema_clips, crema_features, meld_table, write

SMALL = [
    "policies={local={steps=20}, pure={steps=60, rate=0.05}}",
    *("seeds=[0]", "architectures.mlp=false", "federation.rounds=6", "anchors.count=48"),
    *("roles.source=4", "roles.public=2", "roles.validation=2", "roles.test=2"),
    "splits.fit={per_class=1}",
]
TEACHERS = ["global", "cluster-0", "cluster-1", "uniform"]


def run(name, data, out, last, *changes):
    """Every task up to the first of the stage `last`, and that one's folder."""
    study = load_study(name, data, [*SMALL, *changes])
    plan = plan_study(study, Source.locate(study.reader.value, str(data)), has_gpu=False)
    folder = RunFolder(out, plan)
    for task in plan.tasks.values():
        run_task(folder, task)
        if task.stage == last:
            return folder.output(task)


@pytest.fixture(scope="module")
def crema(tmp_path_factory):
    clips = crema_clips(10, ("DFA", "IEO", "TIE", "IOM", "IWW"))
    files = {
        f"{m}_features.csv": crema_features(clips, n) for n, m in enumerate(("audio", "visual"))
    }
    return write(tmp_path_factory.mktemp("crema"), files)


def test_every_teacher_answers_and_is_scored_for_every_modality_subset(crema, tmp_path):
    path = run("crema-d", crema, tmp_path, "handoff") / bank.HANDOFF
    handoff = Handoff.load(path)
    assert b"_DFA_" not in path.read_bytes()
    for subset in (("visual",), ("visual", "audio")):
        *own, uniform = (softmax(handoff.responses(name, subset), -1) for name in TEACHERS)
        np.testing.assert_allclose(uniform, np.mean(own, axis=0), atol=1e-5)
        assert not np.allclose(own[1], own[2], atol=1e-2)
    scores = pd.read_parquet(run("crema-d", crema, tmp_path, "score") / SCORES)
    means = scores.groupby(["policy", "teacher", "modalities"])["score"].mean()
    for policy in ("teacher", "pure"):
        assert set(means[policy].index) == {
            (t, m) for t in TEACHERS for m in ("visual", "visual+audio")
        }
        assert means[policy]["global"].min() > 0.6  # chance is 1/6


class TwoHeads(CremaD):
    """The second head's class is the first's plus one."""

    def read(self, path):
        dataset = super().read(path)
        clients = [replace(c, labels=(c.labels + np.arange(2)) % 6) for c in dataset.clients]
        return replace(dataset, schema=dataset.schema.replace(heads=("a", "b")), clients=clients)


def test_several_teachers_keep_several_heads_apart(crema, tmp_path):
    out = run("crema-d", crema, tmp_path, "score", f"data.reader={__name__}:TwoHeads")
    scores = pd.read_parquet(out / SCORES).query("policy in ('teacher', 'pure')")
    means = scores.groupby(["policy", "teacher", "head"])["score"].mean()
    assert len(means) == 2 * 4 * 2 and means.min() > 0.6


def test_a_bank_that_is_killed_in_a_cluster_resumes_to_the_same_teachers(
    crema, tmp_path, monkeypatch
):
    whole = run("crema-d", crema, tmp_path / "whole", "bank")
    members = json.loads((whole / bank.BANK).read_text())["members"]
    assert sorted(members["cluster-0"] + members["cluster-1"]) == sorted(members["global"])
    done, one_round = [], rounds._RoundRunner.run_round

    def dying(*arguments):
        done.append(1)
        if len(done) == 10:
            raise KeyboardInterrupt
        return one_round(*arguments)

    monkeypatch.setattr(rounds, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(rounds._RoundRunner, "run_round", dying)
    with pytest.raises(KeyboardInterrupt):
        run("crema-d", crema, tmp_path / "killed", "bank")
    resumed = run("crema-d", crema, tmp_path / "killed", "bank")
    assert len(done) == 3 * 6 + 1
    for name in (f"{teacher}.safetensors" for teacher in TEACHERS[:3]):
        assert (resumed / name).read_bytes() == (whole / name).read_bytes()


def test_other_data_in_a_built_in_layout_cannot_lend_its_source_rows(crema, tmp_path):
    with pytest.raises(InputError, match="not recognised"):
        run("crema-d", crema, tmp_path, "handoff", "roles.public=0")


def test_the_handoff_carries_the_text_so_that_a_student_can_encode_it_its_own_way(tmp_path):
    words = {"neutral": "okay", "sadness": "alas", "joy": "hooray", "anger": "grr"}
    lines = [
        (f"{word} n{n}", f"Speaker{n % 10}", emotion, 4 * n + place, 0)
        for n in range(80)
        for place, (emotion, word) in enumerate(words.items())
    ]
    files = {
        f"{s}_sent_emo.csv": meld_table(lines[n::3]) for n, s in enumerate(("train", "dev", "test"))
    }
    student = "architectures.linear={model='bag-of-words-mlp', buckets=97, hidden=[]}"
    study = ("meld", write(tmp_path / "data", files), tmp_path / "run")
    handoff = Handoff.load(
        run(*study, "handoff", student, "splits.min_query_rows=8") / bank.HANDOFF
    )
    assert set(handoff.inputs["text"]) < {line[0] for line in lines}
    scores = pd.read_parquet(run(*study, "score", student, "splits.min_query_rows=8") / SCORES)
    assert scores[scores["policy"] == "pure"]["score"].min() > 0.9
