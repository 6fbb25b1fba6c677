"""Starting the trackers of a run or a stage, and waiting for them with timeouts."""

import atexit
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
from txnflow.errors import Stopped, TxnflowError
from txnflow.ops.tracking.client import UPLOAD_SECONDS, has_mlflow, tracking_uri
from txnflow.ops.tracking.tracker import Assignment, SinkName
from txnflow.store.home import Home
from txnflow.store.runs import Run
from txnflow.telemetry import TELEMETRY_OFF

# How long to wait for an idle tracker, for any tracker after a signal, and at most.
_SILENT_SECONDS = 5
_LOCAL_SILENT_SECONDS = 60  # It may be waiting for another command to create the database.
_WANDB_SECONDS = 30  # A child process of W&B's does the sending.
_STOPPING_SECONDS = 4
_MAX_SECONDS = 3600
_started_early: dict[Path, subprocess.Popen[bytes]] = {}
"""By the path of their receipts."""


def active_sinks(home: Home, config: Config) -> list[SinkName]:
    sinks: list[SinkName] = ["mlflow"] if has_mlflow(home, config.tracking) else []
    if os.environ.get("WANDB_API_KEY"):
        sinks.append("wandb")
    return [sink for sink in sinks if importlib.util.find_spec(sink)]


def run_assignments(run: Run, register: bool = True, flow_run_url: str | None = None) -> list[Assignment]:
    return [
        Assignment(
            sink=sink, home=run.home, config=run.config, run=run.id, registers=register, flow_run_url=flow_run_url
        )
        for sink in active_sinks(run.home, run.config)
        if not run.config.tune.trial  # its search's tracker mirrors it
    ]


def stage_assignments(home: Home, config: Config, stage: str, key: str) -> list[Assignment]:
    sinks = active_sinks(home, config)
    return [Assignment(sink=sink, home=home, config=config, stage=stage, key=key) for sink in sinks]


def publish_receipts(run: Run) -> None:
    """The trackers end after the work on a run. Their receipts give other machines its links and model version."""
    receipts = [path.relative_to(run.folder).as_posix() for path in run.folder.glob("tracking/*.json")]
    lock = run.lock
    with suppress(TxnflowError):
        if receipts and run.home.uri and lock.acquire():
            try:
                run.publish(*receipts)
            finally:
                lock.release()


def links(assignments: list[Assignment]) -> dict[str, str]:
    urls = {assignment.sink: assignment.read_receipt().link for assignment in assignments}
    return {sink: url for sink, url in urls.items() if url}


def registered_as(assignments: list[Assignment]) -> str | None:
    return next(filter(None, (assignment.read_receipt().model for assignment in assignments)), None)


def unsent(assignments: list[Assignment]) -> list[Assignment]:
    return [assignment for assignment in assignments if not assignment.read_receipt().complete]


@contextmanager
def mirroring(
    assignments: list[Assignment],
    warn: Callable[[str], None],
    is_stopping: Callable[[], object] = lambda: False,
) -> Iterator[None]:
    """Keep the sinks up to date during the block, and at its end. Their errors become warnings."""
    trackers: list[_TrackerProcess] = []
    outcome = "stopped"
    try:
        trackers.extend(_TrackerProcess(assignment, warn) for assignment in assignments)
        yield
        outcome = "computed"
    except Exception as error:
        outcome = "stopped" if isinstance(error, Stopped) else "failed"
        raise
    finally:
        try:
            for tracker in trackers:
                tracker.request_finish(outcome)
            for tracker in trackers:
                tracker.wait(lambda: outcome == "stopped" or is_stopping())
        finally:
            for tracker in trackers:
                tracker.kill()


def start_early(assignments: list[Assignment]) -> None:
    """Let the trackers load their libraries now. They send nothing until `mirroring` takes them over."""
    for assignment in assignments:
        child = _started_early[assignment.receipt_path] = _start(assignment)
        atexit.register(child.kill)  # the command may end before its flow begins


def _start(assignment: Assignment) -> subprocess.Popen[bytes]:
    assignment.folder.mkdir(parents=True, exist_ok=True)
    with (assignment.folder / f"{assignment.sink}.log").open("ab") as log:
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", "txnflow.ops.tracking.tracker"],
            env=TELEMETRY_OFF | dict(os.environ) | {"OPENBLAS_NUM_THREADS": "1"},  # idle threads spin at first
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            bufsize=0,
            start_new_session=True,  # It must outlive Ctrl-C in order to record it.
        )
    _write(child, assignment.model_dump_json() + "\n")
    return child


def _write(child: subprocess.Popen[bytes], text: str) -> None:
    assert child.stdin
    with suppress(BrokenPipeError):
        child.stdin.write(text.encode())


class _TrackerProcess:
    def __init__(self, assignment: Assignment, warn: Callable[[str], None]) -> None:
        self.assignment = assignment
        self.warn = warn
        assignment.receipt_path.unlink(missing_ok=True)
        early = _started_early.pop(assignment.receipt_path, None)
        self.child = early or _start(assignment)
        _write(self.child, assignment.model_dump_json() + "\n")
        self.listener = threading.Thread(target=self._forward_warnings, daemon=True)
        self.listener.start()

    def request_finish(self, outcome: str) -> None:
        assert self.child.stdin
        _write(self.child, outcome)
        self.child.stdin.close()
        self.finish_requested_at = time.monotonic()

    def wait(self, is_stopping: Callable[[], object]) -> None:
        """Each answer wakes a tracker. One that neither wakes nor computes is waiting for a silent server."""
        last_activity = None
        idle_since = time.monotonic()
        while self.child.poll() is None and time.monotonic() - self.finish_requested_at < _MAX_SECONDS:
            if is_stopping() and time.monotonic() - self.finish_requested_at > _STOPPING_SECONDS:
                return
            # This is read first, since the end of an upload wakes the tracker before it removes its marker.
            timeout = self._idle_timeout()
            with suppress(psutil.Error):
                activity = self._activity()
                if activity != last_activity:
                    last_activity = activity
                    idle_since = time.monotonic()
            if time.monotonic() - idle_since > timeout:
                break
            time.sleep(0.03)
        self.kill()
        if not self.assignment.read_receipt().complete:
            cure = f" To send the rest later: txnflow resume {self.assignment.run}" if self.assignment.run else ""
            self.warn(f"{self.assignment.destination} did not receive everything.{cure}")

    def kill(self) -> None:
        if self.child.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self.child.pid, signal.SIGKILL)
        self.child.wait()
        self.listener.join(1)

    def _activity(self) -> tuple[float, int]:
        """W&B's client wakes to poll its child process, whether or not the server answers."""
        process = psutil.Process(self.child.pid)
        wake_ups = process.num_ctx_switches().voluntary if self.assignment.sink == "mlflow" else 0
        return round(sum(process.cpu_times()[:2]), 1), wake_ups

    def _idle_timeout(self) -> float:
        if self.assignment.sink == "wandb":
            return _WANDB_SECONDS
        if self.assignment.upload_marker.exists():
            return UPLOAD_SECONDS
        uri = tracking_uri(self.assignment.home, self.assignment.config.tracking)
        return _LOCAL_SILENT_SECONDS if uri.startswith("sqlite:") else _SILENT_SECONDS

    def _forward_warnings(self) -> None:
        assert self.child.stdout
        with self.child.stdout as lines:
            for line in lines:
                self.warn(line.decode().strip())
