"""The MLflow and TensorBoard servers of a home."""

import os
import re
import signal
import subprocess
import sys
import urllib.request
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from txnflow.errors import DamagedError, FormatError, TxnflowError
from txnflow.ops.tracking.client import mlflow_folder, open_client, tracking_uri
from txnflow.store.home import HOST, Home, Service, default_port, listen
from txnflow.store.runs import Run

# Runs a server, and kills its process group once standard input closes, as it does even if the parent is killed.
_SUPERVISOR_SCRIPT = """
import os, signal, subprocess, sys, threading
server = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL)
end = lambda: os.killpg(0, signal.SIGKILL)
threading.Thread(target=lambda: (server.wait(), end()), daemon=True).start()
sys.stdin.read()
end()
"""


@dataclass(frozen=True)
class Dashboard:
    name: str
    url: str
    process: subprocess.Popen[bytes]
    log: Path

    def check(self) -> None:
        if self.process.poll() is not None:
            last_line = (self.log.read_text(errors="replace").strip().splitlines() or ["it was killed"])[-1]
            raise TxnflowError(f"The {self.name} server ended: {last_line}\nIts log is {self.log}.")

    def is_ready(self) -> bool:
        self.check()
        try:
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(self.url, timeout=2).close()
        except OSError:
            return False
        return True


def mlflow_dashboard(home: Home) -> AbstractContextManager[Dashboard]:
    open_client(home)  # creates the database safely, if no run has yet
    artifacts = (mlflow_folder(home) / "artifacts").as_uri()
    command = ["mlflow", "server", "--workers", "1", "--no-serve-artifacts", "--default-artifact-root", artifacts]
    # The URI is in the environment, because it may hold a password and any user can read a command line.
    environment = {
        "MLFLOW_BACKEND_STORE_URI": tracking_uri(home),
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "MLFLOW_ENABLE_AI_GATEWAY": "false",
    }
    return _serving(home, "mlflow", command, environment)


def tensorboard_dashboard(home: Home) -> AbstractContextManager[Dashboard]:
    curves = link_curves(home)
    command = ["tensorboard.main", "--logdir", str(curves), "--load_fast", "false", "--reload_multifile", "true"]
    return _serving(home, "tensorboard", command, {})


def link_curves(home: Home) -> Path:
    """A folder of links, so that TensorBoard names a curve by the run that trained it and not by a key."""
    folder = home.path / "ui" / "curves"
    folder.mkdir(parents=True, exist_ok=True)
    names = {
        path.parent: f"{path.parent.parent.name} {path.parent.name}" for path in home.store.glob("*/*/tensorboard")
    }
    for run in reversed(Run.all(home)):
        with suppress(DamagedError, FormatError):
            record = run.record()
            for stage, stage_record in record.stages.items():
                stage_folder = home.stage_folder(stage, stage_record.key or "")
                if stage_folder in names:
                    names[stage_folder] = " ".join([re.sub(r"[^\w-]+", "_", record.name)[:40], run.id, stage])
    targets = {folder / name: stage_folder / "tensorboard" for stage_folder, name in names.items()}
    for link in folder.iterdir():
        if link.is_symlink() and targets.get(link) != link.readlink():
            link.unlink(missing_ok=True)
    for link, target in targets.items():
        with suppress(FileExistsError):
            link.symlink_to(target)
    return folder


@contextmanager
def _serving(home: Home, service: Service, command: list[str], environment: dict[str, str]) -> Iterator[Dashboard]:
    with listen(default_port(home, service)) as probe:
        port = probe.getsockname()[1]
    log = home.path / "ui" / f"{service}.log"
    log.parent.mkdir(parents=True, exist_ok=True)
    server = [sys.executable, "-P", "-m", *command, "--host", HOST, "--port", str(port)]
    with log.open("wb") as file:
        process = subprocess.Popen(
            [sys.executable, "-I", "-c", _SUPERVISOR_SCRIPT, *server],
            env=os.environ | environment,
            stdin=subprocess.PIPE,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    with process:
        try:
            yield Dashboard(service, f"http://{HOST}:{port}", process, log)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
