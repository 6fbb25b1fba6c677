"""Starting the trackers of a run or a stage, and waiting for them no longer than is fair."""

import importlib.util
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from txnflow.config import Config
from txnflow.errors import DamagedError, Stopped
from txnflow.ops.tracking.client import UPLOAD_SECONDS, tracking_uri
from txnflow.ops.tracking.tracker import Assignment, Receipt, SinkName
from txnflow.store.home import Home
from txnflow.store.runs import Run
from txnflow.telemetry import TELEMETRY_OFF

# How long a tracker that has gone quiet is waited for, and how long any is after a signal.
_SILENT_SECONDS = 5
_LOCAL_SILENT_SECONDS = 60  # it may be waiting for another command to create the database
_WANDB_SECONDS = 30  # a helper process of W&B's does the sending
_STOPPING_SECONDS = 4
_LONGEST_SECONDS = 3600


def active_sinks() -> list[SinkName]:
    wanted: dict[SinkName, bool] = {"mlflow": True, "wandb": bool(os.environ.get("WANDB_API_KEY"))}
    return [sink for sink, is_on in wanted.items() if is_on and importlib.util.find_spec(sink)]


def run_assignments(run: Run, register: bool = True) -> list[Assignment]:
    return [
        Assignment(sink=sink, home=run.home.path, config=run.config, run=run.id, registers=register)
        for sink in active_sinks()
    ]


def stage_assignments(home: Home, config: Config, stage: str, key: str) -> list[Assignment]:
    return [Assignment(sink=sink, home=home.path, config=config, stage=stage, key=key) for sink in active_sinks()]


def links(assignments: list[Assignment]) -> dict[str, str]:
    found = {assignment.sink: _receipt(assignment.receipt_path).link for assignment in assignments}
    return {sink: link for sink, link in found.items() if link}


def registered_as(assignments: list[Assignment]) -> str | None:
    return next(filter(None, (_receipt(assignment.receipt_path).model for assignment in assignments)), None)


def unsent(assignments: list[Assignment]) -> list[Assignment]:
    return [assignment for assignment in assignments if not _receipt(assignment.receipt_path).complete]


@contextmanager
def mirroring(
    assignments: list[Assignment],
    warn: Callable[[str], None],
    is_stopping: Callable[[], object] = lambda: False,
) -> Iterator[None]:
    """Keep the sinks up to date during the block, and at its end. Their faults are only ever warnings."""
    trackers: list[_TrackerProcess] = []
    ending = "stopped"
    try:
        trackers.extend(_TrackerProcess(assignment, warn) for assignment in assignments)
        yield
        ending = "computed"
    except Exception as error:
        ending = "stopped" if isinstance(error, Stopped) else "failed"
        raise
    finally:
        try:
            for tracker in trackers:
                tracker.ask_to_end(ending)
            for tracker in trackers:
                tracker.wait(lambda: ending == "stopped" or is_stopping())
        finally:
            for tracker in trackers:
                tracker.kill()


class _TrackerProcess:
    def __init__(self, assignment: Assignment, warn: Callable[[str], None]) -> None:
        self.assignment, self.warn, self.asked = assignment, warn, 0.0
        assignment.folder.mkdir(parents=True, exist_ok=True)
        assignment.receipt_path.unlink(missing_ok=True)
        with (assignment.folder / f"{assignment.sink}.log").open("ab") as log:
            self.child = subprocess.Popen(
                [sys.executable, "-P", "-m", "txnflow.ops.tracking.tracker"],
                env=TELEMETRY_OFF | dict(os.environ),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
                start_new_session=True,  # it must outlive Ctrl-C, to record it
            )
        self._write(assignment.model_dump_json() + "\n")
        self.listener = threading.Thread(target=self._pass_warnings_on, daemon=True)
        self.listener.start()

    def ask_to_end(self, ending: str) -> None:
        assert self.child.stdin
        self._write(ending)
        self.child.stdin.close()
        self.asked = time.monotonic()

    def wait(self, is_stopping: Callable[[], object]) -> None:
        """Each answer wakes a tracker. One that neither wakes nor computes is waiting for a silent server."""
        seen, quiet_since = None, time.monotonic()
        while self.child.poll() is None and time.monotonic() - self.asked < _LONGEST_SECONDS:
            if is_stopping() and time.monotonic() - self.asked > _STOPPING_SECONDS:
                return
            patience = self._patience()  # first: an upload's end wakes the tracker before it removes its marker
            with suppress(psutil.Error):
                if (now := self._activity()) != seen:
                    seen, quiet_since = now, time.monotonic()
            if time.monotonic() - quiet_since > patience:
                break
            time.sleep(0.03)
        self.kill()
        if unsent([self.assignment]):
            cure = f" To send the rest later: txnflow resume {self.assignment.run}" if self.assignment.run else ""
            self.warn(f"{self.assignment.destination} did not receive everything.{cure}")

    def kill(self) -> None:
        if self.child.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self.child.pid, signal.SIGKILL)
        self.child.wait()
        self.listener.join(1)

    def _activity(self) -> tuple[float, int]:
        """W&B's client wakes to poll its helper, whether or not the server answers."""
        process = psutil.Process(self.child.pid)
        wakings = process.num_ctx_switches().voluntary if self.assignment.sink == "mlflow" else 0
        return round(sum(process.cpu_times()[:2]), 1), wakings

    def _patience(self) -> float:
        if self.assignment.sink == "wandb":
            return _WANDB_SECONDS
        if self.assignment.upload_marker.exists():
            return UPLOAD_SECONDS
        uri = tracking_uri(Home(self.assignment.home), self.assignment.config.tracking)
        return _LOCAL_SILENT_SECONDS if uri.startswith("sqlite:") else _SILENT_SECONDS

    def _write(self, text: str) -> None:
        assert self.child.stdin
        with suppress(BrokenPipeError):
            self.child.stdin.write(text.encode())

    def _pass_warnings_on(self) -> None:
        assert self.child.stdout
        with self.child.stdout as lines:
            for line in lines:
                self.warn(line.decode().strip())


def _receipt(path: Path) -> Receipt:
    try:
        return Receipt.read(path)
    except DamagedError:
        return Receipt()
