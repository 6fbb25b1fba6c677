"""No result depends on the partitions or on where their tasks run, and finished ones are not lost."""

import errno
import os
import sys
from itertools import count

import psutil
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import txnflow
from support.commands import started
from support.cutting import cut_small
from support.models import shipping, trained
from support.stages import run_here
from support.training import Trained
from support.transfers import transfers_config
from txnflow.config import dump_config
from txnflow.data.encoding import partition_tasks, segments
from txnflow.errors import ConfigError
from txnflow.pipeline.runner import run_stages
from txnflow.store.home import Home
from txnflow.store.manifest import read_manifest
from txnflow.store.runs import Run

pytestmark = pytest.mark.filterwarnings("ignore::txnflow.ScoringWarning")
FINISHED = "home/store/prepare/*/.partitions/*/by_entity-*.done"
LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0", "GLOO_SOCKET_IFNAME": "lo"}


@pytest.fixture(scope="module")
def whole(tmp_path_factory, trained_once):
    """The table's folder, and a run of it in one partition."""
    folder = tmp_path_factory.mktemp("whole")
    return folder, trained_once(Home(folder / "home"), transfers_config(folder))


def files_of(folder):
    return read_manifest(folder).files


def test_many_partitions_on_threads_give_the_same_bytes_and_a_failed_attempt_keeps_its_finished_ones(
    whole, tmp_path, monkeypatch
):
    config, home = transfers_config(whole[0], "runtime.partitions=9", "runtime.threads=2"), Home(tmp_path)
    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):
        patched.setattr(partition_tasks.PartitionTasks, "by_entity", lambda *_: 1 / 0)
        run_here(home, config, "prepare")
    for owner, done in (
        (segments, "_sort"),
        (partition_tasks.PartitionTasks, "by_time"),
        (partition_tasks.PartitionTasks, "by_counterparty"),
    ):
        monkeypatch.setattr(owner, done, lambda *_: 1 / 0)
    prepared = run_here(home, config, "prepare")["prepare"].path
    assert files_of(prepared) == files_of(whole[1].stage_folder("prepare"))
    assert not (prepared / ".partitions").exists()


def test_after_a_write_to_the_disk_has_failed_the_stage_fails_and_no_task_counts_as_finished(
    whole, tmp_path, monkeypatch
):
    calls = count()

    def fail_once(path):  # as the kernel does, whichever task's write it was
        if next(calls) == 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(partition_tasks, "sync", fail_once)
    with pytest.raises(OSError, match="No space left"):
        run_here(Home(tmp_path), transfers_config(whole[0], "runtime.partitions=3", "runtime.threads=2"), "prepare")
    assert [marker.name for marker in tmp_path.glob("store/prepare/*/.partitions/*/*.done")] == ["created.done"]


def test_without_ray_the_error_names_the_extra(whole, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ConfigError, match=r"txnflow\[ray\]"):
        txnflow.load_model(whole[1].folder, overrides=["runtime.engine=ray"]).score(whole[1].config.data.path)


@pytest.fixture
def cluster(monkeypatch):
    """A head without cores, and two nodes with one each."""
    for name, value in LOOPBACK.items():
        monkeypatch.setenv(name, value)
    from ray.cluster_utils import Cluster

    small = {"object_store_memory": 100_000_000, "node_ip_address": "127.0.0.1"}
    found = Cluster(True, head_node_args=small | {"num_cpus": 0, "include_dashboard": False})
    try:
        nodes = [found.add_node(num_cpus=1, **small) for _ in range(2)]
        monkeypatch.setenv("RAY_ADDRESS", found.address)
        yield found, nodes
    finally:
        found.shutdown()


@pytest.mark.networked
@pytest.mark.slow
def test_a_cluster_that_loses_a_node_gives_the_same_predictions_scores_and_vectors(whole, cluster, tmp_path):
    (folder, run), on_ray = whole, ["runtime.engine=ray", "runtime.partitions=40"]
    (tmp_path / "ray.yaml").write_text(dump_config(config := transfers_config(folder, *on_ray)))
    with started(tmp_path, "stage", "prepare", "ray.yaml", "--home", "home") as command:
        command.wait_for(lambda: len(list(tmp_path.glob(FINISHED))) > 3, "some partitions")
        cluster[0].remove_node(cluster[1][0], allow_graceful=False)
        assert command.finish() == 0, command.err.read_text()
    again = trained(Home(tmp_path / "home"), config)
    assert files_of(again.stage_folder("prepare")) == files_of(run.stage_folder("prepare"))
    assert (again.folder / "predictions.parquet").read_bytes() == (run.folder / "predictions.parquet").read_bytes()
    model = shipping(run, "fused", tmp_path / "model")
    here, there = (
        txnflow.load_model(model, overrides=own) for own in ([], ["runtime.engine=ray", "runtime.partitions=3"])
    )
    assert there.score(config.data.path).equals(here.score(config.data.path))
    assert there.embed(config.data.path).equals(here.embed(config.data.path))


@pytest.mark.networked
@pytest.mark.slow
def test_ray_train_runs_the_same_stage_on_two_nodes(whole, cluster, tmp_path):
    config = transfers_config(whole[0], "runtime.engine=ray", "runtime.workers=2", "runtime.retries=0")
    run_stages(run := Run.create(Home(tmp_path), config, "pretrain"))
    there, here = (Trained(own.stage_folder("pretrain")) for own in (run, whole[1]))
    assert there.progress.environment["workers"] == 2
    assert there.column("loss") == pytest.approx(here.column("loss"), rel=1e-4)


@pytest.mark.networked
@pytest.mark.slow
def test_without_an_address_a_cluster_is_started_on_loopback_and_ended(whole, tmp_path):
    (tmp_path / "ray.yaml").write_text(
        dump_config(transfers_config(whole[0], "runtime.engine=ray", "runtime.partitions=9"))
    )
    with started(tmp_path, "stage", "prepare", "ray.yaml", "--home", "home", "--json") as command:
        command.wait_for(lambda: list(tmp_path.glob(FINISHED)), "a partition")
        ours = {process.pid for process in psutil.Process(command.process.pid).children(recursive=True)} | {
            command.process.pid
        }
        listening = {own.laddr.ip for own in psutil.net_connections() if own.status == "LISTEN" and own.pid in ours}
        assert command.finish() == 0, command.err.read_text()
    assert listening and listening <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert not psutil.wait_procs([psutil.Process(pid) for pid in ours if psutil.pid_exists(pid)], 20)[1]


@pytest.mark.networked
@pytest.mark.slow
def test_nodes_that_parse_a_file_each_and_write_segments_give_the_same_results(whole, cluster, tmp_path, monkeypatch):
    cut_small(monkeypatch, 700, 500)
    table = pq.read_table(whole[1].config.data.path)
    for start in range(0, len(table), 1000):
        pyarrow.csv.write_csv(table[start : start + 1000], tmp_path / f"part-{start:04}.csv")
    config = transfers_config(whole[0], f"data.path={tmp_path}/part-*.csv", "runtime.engine=ray")
    found = run_here(Home(tmp_path / "home"), config, "evaluate")
    assert "context/0005.arrow" in files_of(found["prepare"].path)
    for name in ("predictions.parquet", "metrics.json"):
        assert (found["evaluate"].path / name).read_bytes() == (whole[1].folder / name).read_bytes(), name
