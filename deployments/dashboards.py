"""The MLflow and TensorBoard servers of a home."""

import html
import os
import re
import signal
import subprocess
import sys
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from txnflow.errors import DamagedError, FormatError, TxnflowError
from txnflow.store.files import replacing
from txnflow.store.home import HOST, Home, Service, default_port, listen
from txnflow.store.runs import Run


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
        except OSError as error:
            return isinstance(error, urllib.error.HTTPError)  # it asks for the login
        return True


def link_curves(home: Home) -> Path:
    """A folder of links, so that TensorBoard names a curve by the run that trained it and not by a key."""
    folder = home.path / "ui" / "curves"
    folder.mkdir(parents=True, exist_ok=True)
    for stage_folder in home.stage_folders():
        is_trained = stage_folder.parent.name.startswith(("pretrain", "finetune"))
        if is_trained and not (stage_folder / "tensorboard").exists():
            with suppress(DamagedError, FormatError):
                home.storage.fetch_sealed(stage_folder, ())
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
def dashboard(home: Home, service: Service) -> Iterator[Dashboard]:
    """Start MLflow or TensorBoard. It ends with the block, or with this process."""
    log = home.path / "ui" / f"{service}.log"
    log.parent.mkdir(parents=True, exist_ok=True)
    module = "txnflow.deployments.dashboard_server"
    with listen(default_port(home, service)) as listener, log.open("wb") as file:
        port = listener.getsockname()[1]
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, service, str(home), str(listener.fileno())],
            pass_fds=[listener.fileno()],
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


def login_page(home: Home, service: str, link: str) -> Path:
    """A private file that leads to `link`. A browser gets its first address on a command line, which is public."""
    path = home.path / "ui" / f"{service}.html"
    with replacing(path, durable=False) as temporary:
        temporary.touch(mode=0o600)
        temporary.write_text(f'<!doctype html><meta http-equiv="refresh" content="0; url={html.escape(link)}">')
    return path
