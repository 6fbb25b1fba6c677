"""Several processes training together, over gloo on the loopback interface."""

import os
import shutil
import socket
import sys
import threading
from contextlib import ExitStack, suppress

import psutil
import pytest
from torch.distributed import TCPStore

from support.commands import started
from support.stages import run_here
from support.tables import small_config
from support.training import Trained, largest_difference
from txnflow.errors import Stopped
from txnflow.pipeline.runner import ensure_stage, run_stages
from txnflow.store.checkpoints import checkpoints_in
from txnflow.store.graph import graph
from txnflow.store.home import Home
from txnflow.store.runs import Run

# A batch of 7 does not divide among two workers.
SETTINGS = [
    *(f"{stage}.{setting}" for stage in ("pretrain", "finetune") for setting in ("batch_size=7", "dropout=0.1")),
    *("pretrain.steps=150", "pretrain.eval_every=50", "finetune.steps=10", "runtime.micro_batch=2"),
]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    results = run_here(Home(folder / "home"), small_config(folder, *SETTINGS), until="finetune")
    return {stage: result.path for stage, result in results.items()}


def home_with(tmp_path, *folders):
    home = Home(tmp_path / "home")
    for folder in folders:
        shutil.copytree(folder, home.stage_folder(folder.parent.name, folder.name))
    return home


def assert_alike(folder, other):
    assert Trained(folder).column("loss") == pytest.approx(Trained(other).column("loss"), rel=1e-4)
    assert Trained(folder).metric("validation/loss") == pytest.approx(
        Trained(other).metric("validation/loss"), rel=1e-4
    )
    assert largest_difference(Trained(folder).weights(), Trained(other).weights()) < 1e-3


def ranks():
    found = {}
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error, KeyError):
            found[int(process.environ()["RANK"])] = process
    return found


@pytest.mark.slow
def test_a_killed_rank_means_a_retry_and_the_checkpoint_goes_on_under_one_worker(alone, tmp_path):
    home = home_with(tmp_path, alone["ingest"], alone["prepare"])
    run = Run.create(home, small_config(tmp_path, *SETTINGS, "runtime.workers=2"), until="pretrain")
    ingest, prepare, pretrain, *_ = graph(run.config)
    killed, listening, stop = [], set(), threading.Event()

    def meddle(live):
        checkpoints = checkpoints_in(run.stage_folder("pretrain"))
        if checkpoints and not killed:
            for process in psutil.Process().children(recursive=True):
                listening.update(link.laddr.ip for link in process.net_connections() if link.status == "LISTEN")
            killed.append(ranks()[1])
            killed[0].kill()
        elif killed and "resumed from" in (run.stage_folder("pretrain") / "stage.log").read_text():
            stop.set()

    with run.working():
        with pytest.raises(Exception, match="pretrain lost a process") as failure:
            ensure_stage(run, ingest)
            ensure_stage(run, prepare)
            ensure_stage(run, pretrain, meddle)
        assert failure.value.retryable
        with pytest.raises(Stopped):
            ensure_stage(run, pretrain, meddle, lambda: 15 if stop.is_set() else None)
    assert listening <= {"127.0.0.1", "::1"}
    assert ranks() == {}

    result = run_here(home, small_config(tmp_path, *SETTINGS), until="pretrain")["pretrain"]
    assert result.status == "resumed"
    assert "workers was 2 and is 1" in result.warnings[0]
    assert_alike(result.path, alone["pretrain"])


@pytest.mark.slow
def test_two_nodes_match_one_worker(alone, tmp_path):
    """Each node is a `txnflow stage` with the environment that torchrun gives it."""
    home = home_with(tmp_path, alone["ingest"], alone["prepare"], alone["pretrain"])
    small_config(tmp_path)
    # Left to themselves, torch's stores listen on every interface.
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach(), wait_for_workers=False)
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "WORLD_SIZE": "2", "LOCAL_RANK": "0"}
    shared |= {
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    arguments = ["stage", "finetune", "config.yaml", "--home", home.path, "--json", *(f"--set={s}" for s in SETTINGS)]
    with ExitStack() as stack:
        nodes = [stack.enter_context(started(tmp_path, *arguments, RANK=rank, **shared)) for rank in "01"]
        assert [node.finish() for node in nodes] == [0, 0], [node.err.read_text() for node in nodes]
    assert (nodes[0].answer()["status"], nodes[1].out.read_text()) == ("computed", "")
    folder = home.stage_folder("finetune", alone["finetune"].name)
    assert Trained(folder).progress.environment["workers"] == 2
    assert_alike(folder, alone["finetune"])


@pytest.mark.slow
def test_a_worker_that_runs_out_of_memory_halves_its_own_micro_batch(alone, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("""
import os
if os.environ.get("RANK") == "0":
    import torch
    def crowd(module, inputs, output):
        if type(module).__name__ == "Lfm2" and output.requires_grad and len(output) > 1:
            torch.empty(2**60, dtype=torch.uint8)
    torch.nn.modules.module.register_module_forward_hook(crowd)
""")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    home = home_with(tmp_path, alone["ingest"], alone["prepare"])
    config = small_config(
        tmp_path, "pretrain.steps=4", "runtime.workers=2", "runtime.micro_batch=2", "runtime.retries=0"
    )
    run = Run.create(home, config, until="pretrain")
    run_stages(run)
    assert "the micro-batch is now 1" in run.record().stages["pretrain"].warnings[0]
    assert Trained(run.stage_folder("pretrain")).progress.windows == 4 * 8
