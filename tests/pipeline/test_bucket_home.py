"""A home in a real S3 server. A worker is this process, or a command, with an empty cache."""

import json
import os
import select
import shutil
import signal
import socket
import socketserver
import threading
import time
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

import pytest

import txnflow
from support.commands import api, ask, started, wait_for
from support.ledger import ledger_config
from support.models import trained
from support.shop import CHURN, LOAN, shop_config
from support.stages import own_signal_handlers, run_here
from support.stores import objects_of
from support.tables import small_config, small_config_file
from txnflow.ops.tracking.client import open_client
from txnflow.pipeline.plan import execute
from txnflow.pipeline.runner import ensure_stage, run_stages
from txnflow.store import cache
from txnflow.store.graph import graph
from txnflow.store.home import Home
from txnflow.store.job import LIVE_STATUS, read_live_status
from txnflow.store.runs import Run

pytestmark = pytest.mark.networked
LONG = ["pretrain.steps=400", "pretrain.eval_every=400", "runtime.lease=3s"]


def in_this_process(plan, *_):
    with own_signal_handlers():
        return execute(plan)


def results_of(files, run):
    """What a run gives its user. The manifests and cards are left out, since they name the side tables' paths."""
    prefix = f"runs/{run.id}/"
    names = [name for name in files if name.startswith(prefix) and not name.endswith(("run.json", ".lock", ".html"))]
    return {name.removeprefix(prefix): files[name] for name in names if "/logs/" not in name}


def files_of(home):
    return {path.relative_to(home.path).as_posix(): path.read_bytes() for path in home.storage.files(home.runs)}


@pytest.fixture
def published(worker, tmp_path):
    """A finished run that only the bucket has."""
    home = worker()
    run = trained(home, small_config(tmp_path), "report")
    shutil.rmtree(home.path)
    return Run.open(worker(), run.id)


@pytest.mark.parametrize("table", ["fraud", "shop", "ledger"])
def test_each_stage_on_an_empty_disk_gives_the_files_of_a_local_run(worker, s3, tmp_path, table):
    if table == "fraud":
        config = small_config(tmp_path, "evaluate.slices=[channel, transaction_id]")
    elif table == "ledger":
        config = ledger_config(tmp_path, "targets.category.slices=[card]")
    else:
        config = shop_config(tmp_path, targets={"churn": CHURN | {"slices": ["aisle"]}, "loan": LOAN})
    local = trained(Home(tmp_path / "local"), config, "report")

    run = Run.create(worker(), config)
    fetched = {}
    for node in graph(config):
        run = Run.open(worker(), run.id)
        with run.working():
            ensure_stage(run, node, launch=in_this_process)
        fetched[node.name] = {path.name for path in Home(run.home.path).storage.files(run.home.store)}

    assert results_of(objects_of(s3, run.home), run) == results_of(files_of(local.home), local)
    assert [stage.key for stage in run.record().stages.values()] == [s.key for s in local.record().stages.values()]
    assert "sequences.arrow" in fetched["pretrain"]
    assert not [name for name in fetched["pretrain"] if name.endswith(".parquet") or name == "labels.arrow"]


def test_every_command_works_with_only_the_bucket(published, worker, s3, tmp_path, capfd):
    uri = published.home.uri
    data = tmp_path / "payments.parquet"

    def answer(*arguments):
        worker()
        code, result = ask(capfd, *arguments, "--home", uri)
        assert code == 0 and "bucket-homes" not in json.dumps(result), result
        return result

    listing = answer("status")
    assert (listing["home"], [run["run"] for run in listing["runs"]]) == (uri, [published.id])
    status = answer("status", published.id)
    assert status["report"] == f"{uri}/runs/{published.id}/report.html" and status["test"]
    assert f"runs/{published.id}/predictions.parquet" in objects_of(s3, published.home)
    assert answer("resume")["run"] is None
    assert answer("resume", published.id)["state"] == "completed"
    for target in (published.id, status["stages"]["finetune"]["path"]):
        details = answer("inspect", target)
        assert (details["path"], details["whole"]) == (status["stages"]["finetune"]["path"], True)
        assert details["checkpoints"][-1] == 20
    assert answer("stage", "finetune", tmp_path / "config.yaml")["status"] == "reused"
    assert answer("score", data, "--model", published.id, "-o", tmp_path / "scores.csv")["rows"] == 3000
    for address in (status["run_dir"], f"{status['run_dir']}/model"):
        worker()
        assert len(txnflow.load_model(address).score(data)) == 3000
    with started(
        tmp_path, "serve", "--model", published.id, "--history", data, "--port", 0, "--home", uri, "--json"
    ) as server:
        assert server.wait_for_answer()["state"].startswith(os.environ["XDG_STATE_HOME"])

    for command in (["promote", published.id], ["models"], ["score", data, "--model", "a@b", "-o", tmp_path / "x.csv"]):
        code, result = ask(capfd, *command, "--home", uri)
        assert code == 2 and "MLFLOW_TRACKING_URI" in result["error"]["message"]

    assert answer("clean", "--yes")["items"] == []
    freed = answer("clean", "--keep", 0, "--yes")["items"]
    assert [item["kind"] for item in freed] == ["run", *["stage"] * 7]
    assert [name for name in objects_of(s3, published.home) if not name.startswith(".")] == ["summary.csv"]
    assert answer("status")["runs"] == []


def test_a_damaged_object_is_never_used_and_its_stage_is_built_again(published, worker, s3, tmp_path):
    weights = published.home.address(published.stage_folder("pretrain") / "model.safetensors").removeprefix("s3://")
    intact = s3.open_input_stream(weights).read()
    with s3.open_output_stream(weights) as file:
        file.write(intact[:-1] + bytes([intact[-1] ^ 1]))

    run = Run.create(worker(), small_config(tmp_path, "finetune.lr=0.002"), "finetune")
    run_stages(run)

    assert run.record().stages["finetune"].status == "computed"
    assert s3.open_input_stream(weights).read() == intact


def test_a_backbone_is_registered_and_pinned_from_other_machines(worker, tracked_home, tmp_path, capfd, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tracked_home.path}/mlflow/mlflow.db")
    backbone = trained(worker(), small_config(tmp_path), "pretrain")
    weights = (backbone.stage_folder("pretrain") / "model.safetensors").read_bytes()

    code, answer = ask(capfd, "promote", backbone.id, "--alias", "backbone", "--home", worker())
    assert code == 0, answer
    shutil.rmtree(os.environ["XDG_STATE_HOME"])  # MLflow's copy was on that worker's disk
    details = ask(capfd, "inspect", f"{backbone.config.name}@backbone", "--home", worker())[1]
    assert details["path"] == backbone.home.address(backbone.folder / "model")
    for pin in (f"{backbone.config.name}@backbone", backbone.id, backbone.home.address(backbone.folder)):
        results = run_here(worker(), small_config(tmp_path, f"pretrain.from={pin}"), "pretrain")
        home = worker()
        home.storage.fetch_sealed(folder := home.stage_folder("pretrain", results["pretrain"].key))
        assert (folder / "model.safetensors").read_bytes() == weights


def test_the_cache_drops_what_was_used_longest_ago_but_nothing_in_use(published, monkeypatch):
    folders = published.outputs()
    storage = published.home.storage
    with cache.using():
        for name in ("prepare", "pretrain", "finetune"):
            storage.fetch_sealed(folders[name])
    sizes = {name: Home(published.home.path).storage.usage(folder).bytes for name, folder in folders.items()}
    monkeypatch.setenv("TXNFLOW_CACHE_LIMIT", f"{(sizes['pretrain'] + sizes['finetune'] + 1000) / 1e6:f}MB")
    cache.evict()
    assert [name for name, folder in folders.items() if folder.exists()] == ["pretrain", "finetune"]

    monkeypatch.setenv("TXNFLOW_CACHE_LIMIT", "0.001MB")
    with cache.using():
        storage.fetch_sealed(folders["prepare"])
        assert [name for name, folder in folders.items() if folder.exists()] == ["prepare"]
    assert published.record().state == "completed"


@contextmanager
def switchable_route_to(endpoint):
    """A proxy on loopback. While the event is cleared, it drops every connection."""
    is_up = threading.Event()
    is_up.set()

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(OSError), socket.create_connection(("127.0.0.1", urlsplit(endpoint).port)) as store:
                other = {store: self.request, self.request: store}
                while is_up.is_set():
                    for side in select.select(list(other), [], [], 0.1)[0]:
                        if not (data := side.recv(1 << 16)):
                            return
                        other[side].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_address[1]}", is_up
        finally:
            is_up.clear()
            proxy.shutdown()


def test_a_run_outlasts_a_destroyed_worker_a_sigterm_and_an_outage(
    worker, s3, s3_server, tracked_home, prefect_url, own_server, tmp_path
):
    local = run_here(Home(tmp_path / "local"), small_config(tmp_path, *LONG), "pretrain")["pretrain"]
    mlflow = f"sqlite:///{tracked_home.path}/mlflow/mlflow.db"
    services = {"MLFLOW_TRACKING_URI": mlflow}
    home = worker()

    def newest_step():
        manifests = home.storage.files(home.stage_folder("pretrain", local.key) / "checkpoints")
        return max((int(file.parent.name[5:]) for file in manifests if file.name == "manifest.json"), default=0)

    disks = []

    def on_a_new_worker(*arguments, **environment):
        disks.append(tmp_path / f"disk-{len(disks)}")
        return started(
            tmp_path, *arguments, "--home", home, "--json", TXNFLOW_CACHE=str(disks[-1]), **services, **environment
        )

    def has_trained_past(step):
        """The printed progress is too rare for so short a stage."""
        files = disks[-1].glob(f"*/*/store/pretrain/{local.key}/{LIVE_STATUS}")
        statuses = (read_live_status(file.parent) for file in files)
        return any(live and live.doing == "training" and live.done > step for live in statuses)

    overrides = [word for setting in LONG for word in ("--set", setting)]
    with on_a_new_worker("run", small_config_file(tmp_path), "--until", "pretrain", *overrides) as command:
        command.wait_for(lambda: newest_step() >= 20, "a checkpoint in the bucket")
    after_kill = newest_step()
    wait_for(lambda: Run.all(home)[0].record().state == "crashed", "the lease to expire", 30)

    with on_a_new_worker("resume", "--set", "runtime.checkpoint_every=1000") as command:
        command.wait_for(lambda: has_trained_past(after_kill), "training")
        command.process.terminate()
        assert command.finish() == 128 + signal.SIGTERM
    after_sigterm = newest_step()
    assert after_kill < after_sigterm < 400

    with (
        switchable_route_to(s3_server[0]) as (route, is_up),
        on_a_new_worker("resume", AWS_ENDPOINT_URL=route, TXNFLOW_CACHE_LIMIT="1KB") as command,
    ):
        command.wait_for(lambda: has_trained_past(after_sigterm), "training")
        is_up.clear()
        time.sleep(12)
        is_up.set()
        assert command.finish() == 0, command.err.read_text()
    answer = command.answer()

    stage = answer["stages"]["pretrain"]
    assert stage["status"] == "resumed"
    stored = s3.open_input_stream(f"{stage['path'].removeprefix('s3://')}/model.safetensors").read()
    assert stored == (local.path / "model.safetensors").read_bytes()
    assert len(home.storage.files(home.path / "flow-runs")) <= 1  # the destroyed worker's may be left
    flow_run = Run.open(home, answer["run"]).record().flow_runs[-1]
    artifacts = api(prefect_url, "artifacts/filter", {"artifacts": {"flow_run_id": {"any_": [flow_run]}}})
    assert stage["path"] in json.dumps(artifacts) and answer["links"].get("mlflow", "") in json.dumps(artifacts)
    client = open_client(tracked_home)
    mirrors = client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])
    assert {mirror.info.status for mirror in mirrors} == {"FINISHED"}
    assert [flow_run in mirror.data.tags.get("txnflow.flow_run", "") for mirror in mirrors].count(True) == 1
