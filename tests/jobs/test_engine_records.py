"""The engine's log records reach the receipt, and `run` names a model that does not pack once."""

import json
import logging
from dataclasses import replace

import pytest

from fednbo import engine_log
from fednbo.engine_log import MAX_RECORD_COUNT, EngineRecord, collect_engine_records, logger
from fednbo_jobs.display import watch_unpackable_models
from fednbo_jobs.executors import choose
from fednbo_jobs.receipt import RECEIPT
from fednbo_jobs.report.packing import find_unpackable_models
from fednbo_jobs.worker import run_task
from tests.jobs import toys


@pytest.fixture(autouse=True)
def reset_shown_warnings(monkeypatch):
    monkeypatch.setattr(engine_log, "_shown_warnings", set())


def log_unpackable(reason):
    logger.warning("Net does not pack: %s.", reason, extra={"unpackable_reason": reason})


def log_choices(context):
    for _ in range(3):
        logger.debug("Timings.")
        logger.info("Pack size %d.", 8)
        log_unpackable(context.task.settings["reason"])


def make_task(label, *inputs, reason="it branches", **fields):
    task = toys.task(label, *inputs, reason=reason)
    return replace(task, function=f"{__name__}:log_choices", **fields)


def test_every_receipt_holds_its_tasks_distinct_records(tmp_path, caplog):
    first, second = make_task("first"), make_task("second")
    folder = toys.folder_of(tmp_path, first, second)
    for task in (first, second):
        run_task(folder, task)
        assert folder.receipt(task).engine_records == (
            EngineRecord("INFO", "Pack size 8."),
            EngineRecord("WARNING", "Net does not pack: it branches.", "it branches"),
        )
    assert not caplog.records
    assert logger.level == logging.NOTSET


def test_a_receipt_without_records_has_the_keys_of_version_0_1_0(tmp_path):
    folder = toys.folder_of(tmp_path, task := toys.task("only"))
    run_task(folder, task)
    stored = json.loads((folder.output(task) / RECEIPT).read_text())
    assert stored.keys() == {"version", "files", "inputs", "started", "seconds", "device"}
    assert folder.receipt(task).engine_records == ()


def test_records_are_bounded_and_cannot_displace_a_warning():
    with collect_engine_records() as records:
        for index in range(2 * MAX_RECORD_COUNT):
            logger.info("Kernel %d.", index)
        log_unpackable("it branches")
    assert len(records) == MAX_RECORD_COUNT + 1
    assert records[-1].unpackable_reason == "it branches"


def test_collecting_keeps_other_records_visible_at_the_configured_level(caplog):
    caplog.set_level(logging.INFO, logger.name)
    with collect_engine_records():
        logger.info("Pack size 8.")
        logger.warning("A kernel failed.")
    assert caplog.messages == ["Pack size 8.", "A kernel failed."]


def test_a_library_user_sees_each_warning_once_and_a_collector_always(caplog):
    for reason in ("it branches", "it loops", "it branches"):
        log_unpackable(reason)
    with collect_engine_records() as records:
        log_unpackable("it loops")
    assert [record.unpackable_reason for record in caplog.records] == ["it branches", "it loops"]
    assert [record.unpackable_reason for record in records] == ["it loops"]


def test_the_teachers_reason_is_not_attributed_to_a_student(tmp_path):
    settings = {"teacher": {"name": "models:Gated"}, "reason": "it branches"}
    bank = make_task("bank", stage="bank", settings=settings)
    student = replace(make_task("student", tags={"architecture": "mlp"}), inputs={"bank": bank.key})
    folder = toys.folder_of(tmp_path, bank, student)
    for task in (bank, student):
        run_task(folder, task)
    assert find_unpackable_models(folder.plan, folder.finished()) == [
        {"kind": "teacher", "name": "models:Gated", "condition": "base", "reason": "it branches"}
    ]


def test_a_model_is_named_once_during_a_run_and_once_on_the_finished_run(tmp_path, capfd):
    first = make_task("first", tags={"architecture": "gated"}, stage="search")
    second = make_task("second", first, tags={"architecture": "gated"}, stage="compile")
    folder, errors = toys.folder_of(tmp_path, first, second), []
    for _ in range(2):
        with watch_unpackable_models(folder):
            choose("local", workers=1).run(folder)
        errors.append(capfd.readouterr().err)
    for error in errors:
        assert error.count("it branches") == error.count("The architecture 'gated'") == 1
    assert errors[0].index("'gated'") < errors[0].index("compile: 1/1 done")
