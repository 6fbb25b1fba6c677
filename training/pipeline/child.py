"""Running a planned stage in a child process, which can be killed without taking its parent along."""

import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from txnflow.training.errors import Stopped, TransientError, TxnflowError
from txnflow.training.pipeline import worker
from txnflow.training.pipeline.execution import OnLive, StageResult
from txnflow.training.pipeline.failures import DISK_FULL, Failure, LostWorker, disk_full
from txnflow.training.pipeline.plan import Plan
from txnflow.training.store.files import Lock
from txnflow.training.store.launch import LAUNCHER_VARIABLES, RENDEZVOUS
from txnflow.training.store.live import Live, read_live

StopSignal = Callable[[], int | None]
_POLL = 0.1
_GRACE = 20.0
"""Seconds that a child has to save. Prefect allows a cancelled flow 30."""


def run_in_child(plan: Plan, log: Path, on_live: OnLive, stop_signal: StopSignal) -> StageResult:
    """`log` takes whatever the child prints."""
    attempt = log.with_name(f".{log.stem}")
    shutil.rmtree(attempt, ignore_errors=True)
    alive = Lock(attempt / worker.PARENT_LOCK)
    alive.acquire()
    try:
        (attempt / worker.PLAN).write_text(plan.model_dump_json(), "utf-8")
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
        if (attempt / worker.RESULT).exists():
            return StageResult.read(attempt / worker.RESULT)
        on_live(_live(plan, started))
        if number := stop_signal():
            raise Stopped(number)
        raise _failure(plan, attempt, child.returncode, log)
    finally:
        alive.release()
        shutil.rmtree(attempt, ignore_errors=True)


def _command(plan: Plan, attempt: Path) -> tuple[list[str], dict[str, str]]:
    environment = {name: value for name, value in os.environ.items() if name not in LAUNCHER_VARIABLES}
    # The user's folder stays off the path: a `logging.py` or a `tasks/` of theirs must not shadow anything.
    environment |= {"PYTHONSAFEPATH": "1", "PYTHONUNBUFFERED": "1"}
    entry = ["-m", "txnflow.training.pipeline.worker", str(attempt)]
    if plan.workers == 1:
        return [sys.executable, *entry], environment
    # Meeting through files, and talking over loopback, leaves no port open to the network.
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback} | environment
    environment |= {RENDEZVOUS: str(attempt / "workers"), "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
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


def _live(plan: Plan, started: float) -> Live:
    """What a killed attempt left in the folder is no news."""
    live = read_live(plan.folder)
    return live if live and live.written >= started else Live()


def _stop(child: subprocess.Popen[bytes]) -> None:
    """Ask the child to save and go. A second signal to us, or a child that does not answer, ends it at once."""
    try:
        child.terminate()
        _has_ended(child, _GRACE)
    finally:
        child.kill()
        child.wait()


def _failure(plan: Plan, attempt: Path, code: int, log: Path) -> TxnflowError:
    errors = [Failure.read(path).error() for path in sorted(attempt.glob("failure-*.json"))]
    # When one worker fails, torchrun stops the others, and they lose their peer: the cause is what matters.
    if causes := [error for error in errors if not isinstance(error, Stopped | LostWorker)]:
        if type(causes[0]) is TxnflowError:
            return TxnflowError(f"{causes[0]}\nThe traceback is in {log}")
        return causes[0]
    if sum(isinstance(error, Stopped) for error in errors) == plan.workers:
        return errors[0]
    if code == DISK_FULL or shutil.disk_usage(log.parent).free == 0:
        return disk_full(plan.folder)
    how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"lost a process (exit code {code})"
    hint = " If memory ran out, lower runtime.memory_limit." if code == -signal.SIGKILL else ""
    return TransientError(f"{plan.stage} {how}; see {log}.{hint}")
