import base64
import os
import re
import subprocess
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest

from fednbo_jobs import report
from fednbo_jobs.commands.report import report as report_command
from fednbo_jobs.report import figures
from tests.evaluation.frames import gains, rows, table
from tests.jobs.report.studies import both_roles, facts_of

SAFE = {"pure": [0.1] * 3, "teacher": [0.2] * 3}


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed((folder / "report.html").read_text(encoding="utf-8"))
        self.text = " ".join(self.text.split())
        svgs = [base64.b64decode(link.split(",")[1]) for link in self.links]
        self.labels = {text for svg in svgs for text in ElementTree.fromstring(svg).itertext()}

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    test = {"pure": np.linspace(-0.1, 0.4, 40), "teacher": [0.3] * 40}
    scores = table(both_roles(SAFE, test), gains(test, role="test", condition="blur-4"))
    report.write(folder, scores, facts_of(scores, excluded={"w9": "has no rows"}))
    return folder


def test_the_page_opens_with_the_answer_and_needs_no_other_file(finished):
    page, html = Page(finished), (finished / "report.html").read_text(encoding="utf-8")
    assert re.search("<h1>(.*)</h1>", html)[1] == (
        "With pure, newcomers gain 15.0 points of accuracy against training alone: "
        "32 of 40 test clients are better off and 8 are harmed."
    )
    assert len(page.links) == 4 and all(link.startswith("data:") for link in page.links)
    assert "url(" not in html and not page.tags & {"script", "link"}
    assert {"better off (32)", "compiler harm (8)", "mean +15.0"} <= page.labels
    for text in ("f00d" * 16, "has no rows", "Clients are simulated.", "steps = 120", "blur-4"):
        assert text in page.text


def test_the_command_draws_the_same_page_again_and_saves_the_figures(finished, capsys):
    before = (finished / "report.html").read_bytes()
    (finished / "report.html").unlink()
    report_command(finished)
    assert (finished / "report.html").read_bytes() == before
    saved = {path.name: path.read_bytes()[:4] for path in (finished / "figures").iterdir()}
    kinds = ("gain", "scores", "decomposition", "cost")
    assert saved == {
        f"{kind}-mlp.{ending}": magic
        for kind in kinds
        for ending, magic in (("png", b"\x89PNG"), ("pdf", b"%PDF"))
    }
    assert "newcomers gain 15.0 points" in capsys.readouterr().out


def test_without_test_rows_the_page_says_that_nothing_is_confirmed(tmp_path):
    scores = gains({"pure": [0.1]})
    report.write(tmp_path, scores, facts_of(scores, costs=[]))
    assert "nothing is confirmed yet" in Page(tmp_path).text


def test_printing_the_summary_imports_no_heavy_library_and_fits_80_columns(finished):
    program = (
        "import sys, pathlib, fednbo.selection, fednbo_jobs.commands.report, fednbo_jobs.report\n"
        "fednbo_jobs.report.print_summary(pathlib.Path())\n"
        "print({'pandas', 'matplotlib', 'torch', 'scipy'} & set(sys.modules))"
    )
    environment = os.environ | {"COLUMNS": "80", "PYTHONPATH": os.pathsep.join(sys.path)}
    output = subprocess.check_output(
        [sys.executable, "-c", program], cwd=finished, env=environment, text=True
    )
    assert output.splitlines()[-1] == "set()"
    assert max(map(len, output.splitlines())) <= 80
    assert re.search(r"pure \* +65\.0% +\+15\.0 .* 20\.0%", output)


@pytest.mark.filterwarnings("error")
def test_users_text_stays_text_in_the_page_the_figures_and_the_terminal(tmp_path, capsys):
    markup, names = "<script>[/x]", [r"$\frac{$ & 中", "<i>\x1b[2J", "007"]
    test = {markup: [-0.1, -0.2, 0.4], "teacher": [0.2] * 3}
    scores = both_roles({markup: [0.1] * 3}, test, client=names, architecture=f"../{markup}")
    diverged = [{"client": markup, "architecture": markup, "policy": markup, "seed": 0}]
    texts = {"study": markup, "notes": [markup], "classes": [markup], "settings": {"a": markup}}
    facts = facts_of(scores, excluded={markup: markup}, diverged=diverged, **texts)
    report.write(tmp_path, scores, facts)
    report_command(tmp_path)
    page, printed = Page(tmp_path), capsys.readouterr().out
    assert not page.tags & {"script", "i"} and f"With {markup}, newcomers" in page.text
    assert {names[0], "007"} <= page.labels
    assert markup in printed and "\x1b" not in printed
    assert {path.parent.name for path in tmp_path.rglob("*.png")} == {"figures"}


def test_a_study_of_local_alone_still_has_a_report(tmp_path):
    scores = table(rows("local", [0.5]), rows("local", [0.5], role="test"))
    report.write(tmp_path, scores, facts_of(scores))
    assert "there was no other candidate" in Page(tmp_path).text


def test_each_bar_is_the_gain_of_the_client_named_beside_it():
    clients = rows("pure", [0.9, 0.3, 0.45]).assign(teacher_score=[0.9, 0.4, 0.8])
    clients["gain"] = clients["score"] - 0.5
    with figures.style():
        (axes,) = figures.client_gains("", clients, {"gain_pp": 5.0}, (-50, 50)).axes
    names = [label.get_text() for label in axes.get_yticklabels()]
    drawn = {
        names[round(bar.get_center()[1])]: (round(bar.get_width()), bars.get_label())
        for bars in axes.containers
        for bar in bars
    }
    assert drawn == {
        "c0": (40, "better off (1)"),
        "c1": (-20, "inherited harm (1)"),
        "c2": (-5, "compiler harm (1)"),
    }


@pytest.mark.parametrize(
    ("kind", "pack_size", "expected"),
    [
        ("architecture", None, "Newcomers were trained one at a time."),
        ("teacher", None, "Newcomers were trained in packs"),
        ("teacher", 1, "Newcomers were trained one at a time."),
    ],
)
def test_the_page_says_which_models_did_not_pack(tmp_path, kind, pack_size, expected):
    scores = both_roles(SAFE, SAFE)
    model = {"kind": kind, "name": "mlp", "condition": "base", "reason": "it reads <a> value"}
    settings = {"engine": {"pack_size": pack_size}}
    report.write(tmp_path, scores, facts_of(scores, unpackable_models=[model], settings=settings))
    text = Page(tmp_path).text
    assert f"The {kind} 'mlp' cannot be packed" in text and "it reads <a> value." in text
    assert expected in text
