import os

import pytest

from support.commands import ask, read
from support.tables import SMALL
from txnflow.config.loading import parse_config
from txnflow.ops.cleaning import free, unneeded_items
from txnflow.ops.retraining import Retraining
from txnflow.store.home import Home
from txnflow.store.runs import Run, StageRecord


@pytest.fixture
def home(tmp_path):
    return Home(tmp_path)


def stage(home, name, key, is_old=False):
    folder = home.stage_folder(name, key)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "file").write_text("1234")
    if is_old:
        os.utime(folder, (0, 0))
    return folder


def run_with(home, *overrides, state="completed", **keys):
    run = Run.create(home, parse_config(SMALL, overrides))
    with run.editing() as record:
        record.state = state
        for name, key in keys.items():
            stage(home, name, key)
            record.stages[name] = StageRecord(status="computed", key=key)
    return run


def doomed(home, keep, aliased=()):
    return {item.path.name for item in unneeded_items(home, keep, set(aliased))}


def test_nothing_goes_without_yes_and_a_shared_stage_stays(home, capfd):
    old = run_with(home, prepare="shared", finetune="old")
    new = run_with(home, prepare="shared", finetune="new")

    code, text = read(capfd, "clean", "--home", home.path, "--keep", "1")
    assert code == 0 and old.id in text and "--keep 1 --yes" in text and old.folder.exists()

    code, answer = ask(capfd, "clean", "--home", home.path, "--keep", "1", "--yes")
    assert [item["path"] for item in answer["items"]] == [str(old.folder), str(home.stage_folder("finetune", "old"))]
    assert Run.all(home) == [new]
    assert {folder.name for folder in home.store.glob("*/[!.]*")} == {"shared", "new"}


def test_failures_and_other_names_do_not_push_out_a_finished_run(home):
    run_with(home)
    failed = run_with(home, state="failed")
    run_with(home, state="failed")
    run_with(home, "name=other")
    assert doomed(home, keep=1) == {failed.id}


def test_aliases_pins_and_live_runs_keep_what_they_need(home):
    aliased, pinned, scheduled, live, spare = (run_with(home, pretrain=key) for key in "abcde")
    folder = stage(home, "pretrain", "by-path", is_old=True)
    run_with(home, "name=nightly", f"pretrain.from={pinned.id}")
    run_with(home, "name=weekly", f"pretrain.from={folder}")
    Retraining(home, "monthly").remember_pin(str(scheduled.folder / "model"))
    run_with(home)

    with live.working():
        assert doomed(home, keep=1, aliased=[aliased.id]) == {spare.id, "e"}


def test_a_stage_run_on_its_own_stays_for_a_week_and_keeps_its_inputs_while_it_runs(home):
    stage(home, "prepare", "input", is_old=True)
    stage(home, "pretrain", "training", is_old=True)
    stage(home, "finetune", "recent")
    lock = home.lock_beside(home.stage_folder("pretrain", "training"))
    assert lock.acquire()
    assert doomed(home, keep=0) == set()
    lock.release()
    assert doomed(home, keep=0) == {"input", "training"}


def test_what_comes_into_use_after_it_was_listed_stays(home):
    resumed, spare = run_with(home, prepare="a"), run_with(home, prepare="b")
    items = unneeded_items(home, 0, set())
    run_with(home, prepare="b")
    with resumed.working():
        assert [item.path for item in free(home, items)] == [spare.folder]
