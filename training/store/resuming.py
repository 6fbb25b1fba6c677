"""Which run to resume, and what may change when it is."""

import os
from collections.abc import Sequence

from txnflow.training.config import Config
from txnflow.training.config.loading import dump_config, load_stored_config
from txnflow.training.errors import ConfigError, DamagedError, FormatError, TxnflowError
from txnflow.training.store.files import write_text
from txnflow.training.store.graph import node_of
from txnflow.training.store.home import Home
from txnflow.training.store.manifest import verify
from txnflow.training.store.runs import Run


def newest_unfinished(home: Home) -> Run | None:
    """Runs that another process is working on do not count."""
    for run in reversed(Run.all(home)):
        try:
            record = run.record()
        except (DamagedError, FormatError):
            continue
        if (record.state != "completed" or record.until) and not run.lock.is_held():
            return run
    return None


def is_finished(run: Run) -> bool:
    """Whether every stage is done, and its output is still whole."""
    record = run.record()
    if record.state != "completed" or record.until:
        return False
    try:
        for stage, folder in run.outputs().items():
            verify(folder)
            if not all((run.folder / name).exists() for name in node_of(run.config, stage).stage.publishes):
                return False
    except DamagedError:
        return False
    return True


def reopen(run: Run, overrides: Sequence[str] = ()) -> Run:
    """The run, ready to go on: with the overrides, and past an `--until` that it has reached."""
    for override in overrides:
        if not override.strip().startswith(("runtime.", "tracking.")):
            raise ConfigError(
                f"--set {override.partition('=')[0]}: a run keeps its config, so only runtime.* and "
                "tracking.* can change. For other settings start a new run, which reuses the stages that "
                "they do not affect."
            )
    return reopen_with(run, load_stored_config(run.folder / "config.yaml", overrides))


def reopen_with(run: Run, config: Config) -> Run:
    """`config` may differ from the run's only in settings that shape no result."""
    path, lock = run.folder / "config.yaml", run.lock
    if not lock.acquire():
        raise TxnflowError(f"Run {run.id} is running in another process. Wait for it, or stop that one.")
    try:
        if config != run.config:
            written = path.stat()
            write_text(path, dump_config(config))
            os.utime(path, ns=(written.st_atime_ns, written.st_mtime_ns))  # runs are ordered by it
        with run.editing() as record:
            if record.state == "completed" and record.until:
                record.state, record.until = "created", None
    finally:
        lock.release()
    return Run(run.home, run.id)
