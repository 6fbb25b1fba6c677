"""Running a planned stage in a child process, which can be killed without taking its parent along.

This module is also the entry point of that process, and of each worker that torchrun starts for it. Its
argument is a folder that holds the plan, and takes the result or the failure.
"""

import gc
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from txnflow import errors
from txnflow.errors import ConfigError, Stopped, TransientError, TxnflowError
from txnflow.pipeline.plan import ProgressCallback, StagePlan, StageResult, execute
from txnflow.pipeline.ray_train import train_on_ray_cluster, uses_ray_cluster
from txnflow.store.files import Document, Lock, no_space_errno
from txnflow.store.job import LAUNCHER_VARIABLES, RENDEZVOUS_VARIABLE, LiveStatus, launched_workers, read_live_status

DISK_FULL = 74
"""The exit code of a child that had no room to say why it failed."""
_LOST_PEER = (
    "connection closed by peer",
    "connection reset by peer",
    "broken pipe",
    "nccl",
    "timed out",
    "gloo",
)
StopSignal = Callable[[], int | None]
_POLL = 0.1
_GRACE = 20.0
"""Seconds that a child has to save. Prefect allows a cancelled flow 30."""
PLAN = "plan.json"
RESULT = "result.json"
PARENT_LOCK = "parent.lock"


def disk_full_error(folder: Path) -> TransientError:
    return TransientError(
        f"The disk is full: there is no room to write in {folder}. The last checkpoint is whole. "
        "Free some space (txnflow clean shows what can go), then resume."
    )


def as_txnflow_error(error: Exception, stage: str, folder: Path) -> TxnflowError | None:
    """None means a bug, whose traceback matters."""
    if isinstance(error, TxnflowError):
        return error
    kind, text = type(error).__name__, str(error)
    if no_space_errno(error):
        return disk_full_error(folder)
    if isinstance(error, OSError) or kind == "IOException":  # DuckDB's, named so that it need not be imported
        return TransientError(f"{stage} met an I/O fault: {text}. Check the disk, then resume.")
    if isinstance(error, MemoryError) or kind in ("OutOfMemoryException", "OutOfMemoryError"):
        return ConfigError(
            f"{stage} ran out of memory. Set runtime.memory_limit to what the machine can spare, "
            "or lower runtime.threads."
        )
    if isinstance(error, RuntimeError) and (
        kind.startswith("Dist") or any(sign in text.lower() for sign in _LOST_PEER)
    ):
        return LostWorkerError(f"A worker of {stage} was lost: {text.splitlines()[0]}")
    return None


class LostWorkerError(TransientError):
    """Seen by the ranks that remain. What happened to the lost one says more."""

    kind = "lostworker"


class SerializedError(Document):
    """An error on its way from a child process to its parent."""

    kind: str
    message: str
    signal_number: int | None = None

    @classmethod
    def of(cls, error: TxnflowError) -> "SerializedError":
        number = error.signal_number if isinstance(error, Stopped) else None
        known = next(kind for kind in type(error).__mro__ if kind is LostWorkerError or hasattr(errors, kind.__name__))
        return cls(kind=known.__name__, message=str(error), signal_number=number)

    def error(self) -> TxnflowError:
        if self.signal_number:
            return Stopped(self.signal_number)
        return (LostWorkerError if self.kind == "LostWorkerError" else getattr(errors, self.kind))(self.message)


def run_in_child(plan: StagePlan, log: Path, on_live: ProgressCallback, stop_signal: StopSignal) -> StageResult:
    """`log` takes whatever the child prints."""
    attempt = log.with_name(f".{log.stem}")
    shutil.rmtree(attempt, ignore_errors=True)
    alive = Lock(attempt / PARENT_LOCK)
    alive.acquire()
    try:
        (attempt / PLAN).write_text(plan.model_dump_json(), "utf-8")
        command, environment = _command(plan, attempt)
        with log.open("ab") as output:
            # In a session of its own, it hears of Ctrl-C once, from us, and not from the terminal too.
            child = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        started = time.time()
        try:
            while not _has_ended(child, _POLL) and not stop_signal():
                on_live(_live(plan, started))
        finally:
            _stop(child)
        if (attempt / RESULT).exists():
            return StageResult.read(attempt / RESULT)
        on_live(_live(plan, started))
        if number := stop_signal():
            raise Stopped(number)
        raise _failure(plan, attempt, child.returncode, log)
    finally:
        alive.release()
        shutil.rmtree(attempt, ignore_errors=True)


def _command(plan: StagePlan, attempt: Path) -> tuple[list[str], dict[str, str]]:
    environment = {name: value for name, value in os.environ.items() if name not in LAUNCHER_VARIABLES}
    # The user's folder stays off the path: a `logging.py` or a `tasks/` of theirs must not shadow anything.
    environment |= {"PYTHONSAFEPATH": "1", "PYTHONUNBUFFERED": "1"}
    entry = ["-m", "txnflow.pipeline.child", str(attempt)]
    if plan.workers == 1 or uses_ray_cluster(plan.config.runtime):
        return [sys.executable, *entry], environment
    # Meeting through files, and talking over loopback, leaves no port open to the network.
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback} | environment
    environment |= {RENDEZVOUS_VARIABLE: str(attempt / "workers"), "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    torchrun = [
        *("-m", "torch.distributed.run", f"--nproc-per-node={plan.workers}"),
        *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={attempt / 'torchrun'}"),
        *("--local-addr=127.0.0.1", f"--log-dir={attempt}"),
    ]
    return [sys.executable, *torchrun, *entry], environment


def _has_ended(child: subprocess.Popen[bytes], within: float) -> bool:
    with suppress(subprocess.TimeoutExpired):
        child.wait(within)
    return child.returncode is not None


def _live(plan: StagePlan, started: float) -> LiveStatus:
    """What a killed attempt left in the folder is no news."""
    live = read_live_status(plan.folder)
    return live if live and live.written >= started else LiveStatus()


def _stop(child: subprocess.Popen[bytes]) -> None:
    """Ask the child to save and go. A second signal to us, or a child that does not answer, ends it at once."""
    try:
        child.terminate()
        _has_ended(child, _GRACE)
    finally:
        child.kill()
        child.wait()


def _failure(plan: StagePlan, attempt: Path, code: int, log: Path) -> TxnflowError:
    errors = [SerializedError.read(path).error() for path in sorted(attempt.glob("failure-*.json"))]
    # When one worker fails, torchrun stops the others, and they lose their peer: the cause is what matters.
    if causes := [error for error in errors if not isinstance(error, Stopped | LostWorkerError)]:
        if type(causes[0]) is TxnflowError:
            return TxnflowError(f"{causes[0]}\nThe traceback is in {log}")
        return causes[0]
    if sum(isinstance(error, Stopped) for error in errors) == plan.workers:
        return errors[0]
    if code == DISK_FULL or shutil.disk_usage(log.parent).free == 0:
        return disk_full_error(plan.folder)
    how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"lost a process (exit code {code})"
    hint = " If memory ran out, lower runtime.memory_limit." if code == -signal.SIGKILL else ""
    return TransientError(f"{plan.stage} {how}; see {log}.{hint}")


def main(attempt: Path) -> int:
    # Until a stage asks to save first, a signal ends it at once: nothing that it has half written counts.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, args=(Lock(attempt / PARENT_LOCK), os.getppid()), daemon=True).start()
    # Importing torch makes a million objects that stay, and by default they are searched for cycles again and again.
    gc.set_threshold(100_000)
    return _work(attempt)


def _work(attempt: Path) -> int:
    plan = StagePlan.model_validate_json((attempt / PLAN).read_bytes())

    def as_a_worker() -> int:
        from txnflow.pipeline import child  # this module is `__main__` here

        os.environ[RENDEZVOUS_VARIABLE] = str(attempt / "workers")
        return child._work(attempt)

    try:
        if plan.workers > launched_workers():
            train_on_ray_cluster(plan.config.runtime, as_a_worker, attempt)
        elif result := execute(plan):
            result.write(attempt / RESULT, durable=False)
        return 0
    except Exception as error:
        explained = as_txnflow_error(error, plan.stage, plan.folder)
        failure = explained or TxnflowError(f"{plan.stage} failed with {type(error).__name__}: {error}")
        try:
            SerializedError.of(failure).write(
                attempt / f"failure-{os.environ.get('RANK', 'parent')}.json", durable=False
            )
            if explained is not error:
                traceback.print_exc()
        except OSError:
            return DISK_FULL
        return failure.exit_code


def _end_with_parent(lock: Lock, parent: int) -> None:
    """Under torchrun the parent is torchrun, and the lock tells of the process that started that."""
    while lock.is_held() and os.getppid() == parent:
        time.sleep(0.1)
    os._exit(1)


if __name__ == "__main__":
    code = main(Path(sys.argv[1]))
    # Everything is on disk, and tearing torch down takes most of a second.
    os._exit(code)
