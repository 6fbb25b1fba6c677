"""The tracker's process, which copies a run's files to one sink.

Training only appends to local files, so no server can slow it. The first line of input is an Assignment to prepare
for, and the second is the one to work on. The end of input, which a killed parent causes too, asks for a last pass.
Each line of output is a warning.
"""

import gc
import importlib
import io
import os
import select
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal, Protocol

from filelock import FileLock
from pydantic import BaseModel

from txnflow.config import Config
from txnflow.errors import DamagedError, TxnflowError
from txnflow.masking import without_secrets
from txnflow.ops.tracking.client import tracking_uri, upload_timeout
from txnflow.ops.tracking.entries import Entry, entries_of_run, entry_of_stage
from txnflow.ops.tracking.sinks import MlflowSink, WandbSink
from txnflow.pipeline.study.state import Study, is_study
from txnflow.store.files import Document
from txnflow.store.graph import MODEL
from txnflow.store.home import Home
from txnflow.store.manifest import MANIFEST
from txnflow.store.runs import Run

SinkName = Literal["mlflow", "wandb"]
_PASS_SECONDS = 2
_FIRST_PAUSES = (0.05,) * 10
"""A run that reuses its stages is over in a second, and the command then waits for whatever is left to send."""
_RETRY_SECONDS = 15


class Sink(Protocol):
    def send(self, entry: Entry) -> None:
        """Send whatever of the entry is new. A parent comes before its children."""

    def link(self, entry: Entry) -> str | None: ...

    def close(self) -> None: ...


class Receipt(Document):
    """What a tracker has achieved."""

    link: str | None = None
    model: str | None = None
    """The version in the registry, as NAME@vN."""
    complete: bool = False


class Assignment(BaseModel):
    """What one tracker mirrors to its sink: a run or a search, or else one stage on its own."""

    sink: SinkName
    home: Home
    config: Config
    run: str | None = None
    stage: str = ""
    key: str = ""
    registers: bool = False
    flow_run_url: str | None = None

    @property
    def folder(self) -> Path:
        if self.run:
            return (Study if is_study(self.run) else Run)(self.home, self.run).folder / "tracking"
        return self.home.path / "tracking" / f"{self.stage}-{self.key}"

    @property
    def receipt_path(self) -> Path:
        return self.folder / f"{self.sink}.json"

    def read_receipt(self) -> Receipt:
        try:
            return Receipt.read(self.receipt_path)
        except DamagedError:
            return Receipt()

    @property
    def upload_marker(self) -> Path:
        return self.folder / f".{self.sink}.uploading"

    @contextmanager
    def uploading(self) -> Iterator[None]:
        """Tell the parent to wait longer, since the server has just answered and is now receiving a file."""
        self.upload_marker.touch()
        try:
            with upload_timeout():
                yield
        finally:
            self.upload_marker.unlink(missing_ok=True)

    @property
    def destination(self) -> str:
        if self.sink == "wandb":
            return "Weights & Biases"
        return f"MLflow at {without_secrets(tracking_uri(self.home, self.config.tracking))}"

    def entries(self, outcome: str | None) -> list[Entry]:
        if self.run and is_study(self.run):
            from txnflow.ops.tracking.search_entries import entries_of_search  # It imports the pipeline.

            return entries_of_search(self.home, self.run, self.config, self.flow_run_url)
        if self.run:
            return entries_of_run(Run(self.home, self.run), self.config, self.flow_run_url)
        folder = self.home.stage_folder(self.stage, self.key)
        if outcome and (folder / MANIFEST).exists():
            outcome = "computed"
        return [entry_of_stage(self.home, self.config, self.stage, folder, outcome or "running", None)]

    def register_model(self) -> str | None:
        """The tracker does this because it has MLflow loaded, and a server that is down delays nothing here."""
        if not (self.registers and self.run and self.sink == "mlflow"):
            return None
        from txnflow.ops.tracking.registry import Registry  # It imports numpy, which delays every command.

        run = Run(self.home, self.run)
        if not run.is_evaluated():
            return None
        run.home.storage.fetch_sealed(run.folder / MODEL)
        with self.uploading():
            return str(Registry(run.home, self.config.tracking, self.config.name).register(run.folder / MODEL, run.id))

    def open_sink(self) -> Sink:
        if self.sink == "wandb":
            return WandbSink(self.folder, self.config)
        return MlflowSink(self.home, self.config, self.uploading)


class Tracker:
    def __init__(self, assignment: Assignment, sink: Sink | None = None) -> None:
        self.assignment = assignment
        self.sink = sink

    def send_all(self, outcome: str | None) -> None:
        """After an error, such as a deleted run, start over by asking the sink what it has."""
        if self.sink:
            try:
                return self._send(self.sink, outcome)
            except Exception:
                self.sink = None
        sink = self.assignment.open_sink()
        self._send(sink, outcome)
        self.sink = sink

    def _send(self, sink: Sink, outcome: str | None) -> None:
        entries = self.assignment.entries(outcome)
        for entry in entries:
            sink.send(entry)
        if outcome:
            sink.close()
        model = self.assignment.register_model() if outcome and entries[0].status == "FINISHED" else None
        receipt = Receipt(link=sink.link(entries[0]), model=model, complete=bool(outcome))
        if receipt != self.assignment.read_receipt():
            receipt.write(self.assignment.receipt_path, durable=False)


def _prepare(assignment: Assignment) -> Sink | None:
    """Do what needs no server. An error comes again with the first pass, which reports it."""
    with suppress(Exception):
        importlib.import_module(assignment.sink)
        if assignment.sink == "mlflow":
            importlib.import_module("txnflow.ops.tracking.registry")
            if tracking_uri(assignment.home, assignment.config.tracking).startswith("sqlite:"):
                return assignment.open_sink()
    return None


def track(assignment: Assignment, warn: Callable[[str], None], sink: Sink | None = None) -> None:
    tracker = Tracker(assignment, sink)
    outcome = None
    has_warned = False
    first_pauses = list(_FIRST_PAUSES)
    while True:
        started = time.monotonic()
        try:
            tracker.send_all(outcome)
            # A long journal is read less often, so that the tracker stays a small share of one core.
            pause = first_pauses.pop() if first_pauses else max(_PASS_SECONDS, 10 * (time.monotonic() - started))
        except Exception as error:
            pause = max(_RETRY_SECONDS, 10 * (time.monotonic() - started))
            if not has_warned:
                has_warned = True
                print(without_secrets(traceback.format_exc()), file=sys.stderr, flush=True)
                warn(f"Cannot write to {assignment.destination}: {_root_cause(error)}. Training is not affected.")
        if outcome:
            return
        if select.select([sys.stdin], [], [], min(60, pause))[0]:
            outcome = sys.stdin.read().strip() or "stopped"


def _root_cause(error: BaseException) -> str:
    while not isinstance(error, TxnflowError) and (cause := error.__cause__ or error.__context__):
        error = cause
    return without_secrets(str(error).partition("\n")[0] or type(error).__name__)[:400].rstrip(".")


def main() -> None:
    gc.set_threshold(100_000)  # Garbage collection is a fifth of the time that MLflow takes to load.
    to_parent = os.dup(1)
    os.dup2(2, 1)

    def warn(message: str) -> None:
        with suppress(BrokenPipeError):
            os.write(to_parent, f"{message}\n".encode(errors="replace"))

    lines = io.FileIO(0, closefd=False)  # Unbuffered, so that `select` sees whatever follows.
    sink = _prepare(Assignment.model_validate_json(lines.readline()))
    if not (line := lines.readline()):  # The command ended before its work began.
        os._exit(0)
    assignment = Assignment.model_validate_json(line)
    with FileLock(assignment.folder / f".{assignment.sink}.lock"):  # An earlier tracker may still be running.
        assignment.receipt_path.unlink(missing_ok=True)
        assignment.upload_marker.unlink(missing_ok=True)
        track(assignment, warn, sink)
    os._exit(0)  # Unloading MLflow would take most of a second.


if __name__ == "__main__":
    main()
