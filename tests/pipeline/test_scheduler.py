import threading

import pytest

from support.commands import wait_for
from support.shop import CHURN, SPEND, shop_config
from txnflow.config.root import RuntimeConfig
from txnflow.errors import DataError
from txnflow.pipeline import scheduler
from txnflow.pipeline.scheduler import run_graph, stages_at_once
from txnflow.store.home import Home
from txnflow.store.runs import Run


@pytest.fixture(scope="module")
def new_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("graph")
    targets = {"churn": CHURN, "spend": SPEND}
    return lambda *overrides: Run.create(Home(folder / "home"), shop_config(folder, *overrides, targets=targets))


@pytest.mark.parametrize(
    ("overrides", "together"),
    [
        (["runtime.parallel=3"], ["label.churn", "label.spend", "pretrain"]),
        (["runtime.parallel=2"], ["pretrain", "baseline.spend"]),
        (["runtime.parallel=2"], ["finetune.churn", "finetune.spend"]),
        (["runtime.parallel=1", "runtime.work_pools={pretrain: gpu}"], ["label.spend", "pretrain"]),
    ],
)
def test_independent_stages_run_side_by_side_and_each_after_its_inputs(new_run, overrides, together):
    run = new_run(*overrides)
    meeting = threading.Barrier(len(together), timeout=30)
    running = set()
    done = []

    def run_node(node, _):
        assert set(node.after.values()) <= set(done)
        running.add(node.name)
        assert len(running - set(run.config.runtime.work_pools)) <= run.config.runtime.parallel
        if node.name in together:
            meeting.wait()
        running.remove(node.name)
        done.append(node.name)

    run_graph(run, run_node)
    assert sorted(done) == sorted(run.record().stages) and done[-1] == "report"


def test_with_a_gpu_only_a_baseline_runs_beside_another_stage(new_run, monkeypatch):
    monkeypatch.setattr(scheduler.shutil, "which", lambda name: name)
    monkeypatch.setattr(scheduler, "_free_memory", lambda: 64 * 10**9)
    meeting = threading.Barrier(2, timeout=30)
    slots = {True: threading.Lock(), False: threading.Lock()}

    def run_node(node, _):
        slot = slots[node.stage.name == "baseline"]
        assert slot.acquire(blocking=False)
        if node.name in ("finetune.churn", "baseline.spend"):
            meeting.wait()
        slot.release()

    run_graph(new_run("runtime.device=auto"), run_node)


def test_training_never_waits_for_a_baseline_that_could_start_after_it(new_run):
    started = []
    run_graph(new_run("runtime.parallel=1"), lambda node, _: started.append(node.stage.name))
    assert started[4:] == ["pretrain", *["finetune"] * 2, *["baseline"] * 2, *["evaluate"] * 2, "report"]


@pytest.mark.parametrize(
    ("pools", "expected"),
    [
        ({"finetune": "gpu"}, None),
        ({"evaluate": "large"}, "large"),
        ({"evaluate": "large", "evaluate.churn": "small"}, "small"),
        ({"evaluate.churn": "gpu", "baseline": "cpu"}, "cpu"),
    ],
)
def test_a_baseline_runs_on_the_pool_of_its_evaluate_stage_unless_it_has_its_own(pools, expected):
    assert RuntimeConfig(work_pools=pools).work_pool_of("baseline.churn") == expected


def test_a_failure_stops_the_stages_beside_it_and_starts_no_more(new_run):
    ended = []

    def run_node(node, stop_signal):
        if node.name == "label.churn":
            raise DataError("no examples")
        if node.name == "label.spend":
            wait_for(stop_signal, "the request to stop", 30)
        ended.append(node.name)

    with pytest.raises(DataError, match="no examples"):
        run_graph(new_run("runtime.parallel=2"), run_node)
    assert ended == ["ingest", "prepare", "label.spend"]


@pytest.mark.parametrize(
    ("cores", "gigabytes", "settings", "expected"),
    [
        (16, 64, {}, 2),
        (1, 64, {}, 1),
        (16, 64, {"threads": 4}, 4),
        (16, 13, {"threads": 1}, 3),
        (16, 2, {}, 1),
        (16, 64, {"workers": 2}, 1),
    ],
)
def test_auto_keeps_within_the_cores_and_the_memory(monkeypatch, cores, gigabytes, settings, expected):
    monkeypatch.setattr(scheduler, "cores", lambda: cores)
    monkeypatch.setattr(scheduler, "_free_memory", lambda: gigabytes * 10**9)
    assert stages_at_once(RuntimeConfig(device="cpu", **settings)) == expected
