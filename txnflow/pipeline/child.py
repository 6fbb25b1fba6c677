"""Running a planned stage in a child process, which can be killed without taking its parent along.

This module is also the entry point of that process, whether it is forked or new, and of each worker that torchrun
starts for it. Its argument is a folder that holds the plan, and receives the result or the failure.
"""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO

from txnflow import errors
from txnflow.errors import ConfigError, LocalFaultError, Stopped, TransientError, TxnflowError
from txnflow.imports import speed_up_imports
from txnflow.pipeline.fork_server import ForkedProcess, fork_server
from txnflow.pipeline.plan import ProgressCallback, StagePlan, StageResult, execute
from txnflow.pipeline.ray_train import train_on_ray_cluster
from txnflow.store import cache
from txnflow.store.executors import uses_ray_cluster
from txnflow.store.files import Document, Lock, no_space_errno
from txnflow.store.graph import Node, Stage
from txnflow.store.job import LAUNCHER_VARIABLES, RENDEZVOUS_VARIABLE, LiveStatus, launched_workers, read_live_status

StopSignal = Callable[[], int | None]
_Child = subprocess.Popen[bytes] | ForkedProcess
_ENTRY = "txnflow.pipeline.child"
PROCESS_NAME = "txnflow-stage"
"""What `top` shows on Linux. A forked child has its server's command line."""
_DISK_FULL_EXIT_CODE = 74
"""The exit code of a child that had no room to say why it failed."""
_LOST_PEER_TEXTS = ("connection closed by peer", "connection reset by peer", "broken pipe", "nccl", "timed out", "gloo")
_POLL_SECONDS = 0.1
_GRACE_SECONDS = 20.0
"""How long a child has to save. Prefect allows a cancelled flow 30 seconds."""
_LATE_IMPORTS = ("pandas",)
_LATE_TRAINING_IMPORTS = ("scipy.optimize", "torch.utils.tensorboard", "torch.fx.experimental.symbolic_shapes")
"""What stages, Arrow and torch import only on first use, which would otherwise happen again in each child."""
PLAN = "plan.json"
RESULT = "result.json"
PARENT_LOCK = "parent.lock"


def _disk_full_error(folder: Path) -> TransientError:
    cure = "Free some space (txnflow clean shows what can go)"
    if cache.holds(folder):
        cure = "Lower TXNFLOW_CACHE_LIMIT, or set TXNFLOW_CACHE to a larger disk"
    return LocalFaultError(
        f"The disk is full: there is no room to write in {folder}. The last checkpoint is intact. {cure}, then resume."
    )


def as_txnflow_error(error: Exception, stage: str, folder: Path) -> TxnflowError | None:
    """An error that names the cause and the cure. None means a bug, whose traceback matters."""
    if isinstance(error, TxnflowError):
        return error
    type_name = type(error).__name__  # compared by name, so that DuckDB and torch need not be imported
    if no_space_errno(error):
        return _disk_full_error(folder)
    if isinstance(error, OSError) or type_name == "IOException":
        return TransientError(f"{stage} met an I/O fault: {error}. Check the disk, then resume.")
    if isinstance(error, MemoryError) or type_name in ("OutOfMemoryException", "OutOfMemoryError"):
        return ConfigError(
            f"{stage} ran out of memory. Set runtime.memory_limit to what the machine can spare, "
            "or lower runtime.threads."
        )
    has_lost_peer = type_name.startswith("Dist") or any(text in str(error).lower() for text in _LOST_PEER_TEXTS)
    if isinstance(error, RuntimeError) and has_lost_peer:
        return LostWorkerError(f"A worker of {stage} was lost: {str(error).splitlines()[0]}")
    return None


class LostWorkerError(LocalFaultError):
    """Raised in the ranks that remain. The lost rank's own error, if it has one, is more informative."""

    kind = "lostworker"


class SerializedError(Document):
    """An error on its way from a child process to its parent."""

    kind: str
    message: str
    signal_number: int | None = None

    @classmethod
    def of(cls, error: TxnflowError) -> "SerializedError":
        signal_number = error.signal_number if isinstance(error, Stopped) else None
        base = next(base for base in type(error).__mro__ if base is LostWorkerError or hasattr(errors, base.__name__))
        return cls(kind=base.__name__, message=str(error), signal_number=signal_number)

    def error(self) -> TxnflowError:
        if self.signal_number:
            return Stopped(self.signal_number)
        error_type = LostWorkerError if self.kind == "LostWorkerError" else getattr(errors, self.kind)
        return error_type(self.message)


def run_in_child(
    plan: StagePlan, log: Path, on_live: ProgressCallback, stop_signal: StopSignal = lambda: None
) -> StageResult:
    """`log` receives whatever the child prints."""
    attempt = log.with_name(f".{log.stem}")
    shutil.rmtree(attempt, ignore_errors=True)
    parent_lock = Lock(attempt / PARENT_LOCK)
    parent_lock.acquire()
    try:
        (attempt / PLAN).write_text(plan.model_dump_json(), "utf-8")
        started = time.time()
        with log.open("ab") as output:
            child = _start(plan, attempt, output)
        try:
            while not _has_ended(child, _POLL_SECONDS) and not stop_signal():
                on_live(_live_status(plan, started))
        finally:
            _stop(child)
        if (attempt / RESULT).exists():
            return StageResult.read(attempt / RESULT)
        on_live(_live_status(plan, started))
        if signal_number := stop_signal():
            raise Stopped(signal_number)
        raise _failure(plan, attempt, child.wait(), log)
    finally:
        parent_lock.release()
        shutil.rmtree(attempt, ignore_errors=True)


def preload(nodes: Iterable[Node]) -> None:
    """Start importing the code of stages that will run, in the background."""
    if server := fork_server(_ENTRY, _environment()):
        server.preload([_ENTRY, *(module for node in nodes for module in _modules(node.stage))])


def _modules(stage: Stage) -> list[str]:
    return [stage.module, *_LATE_IMPORTS, *(_LATE_TRAINING_IMPORTS if stage.trains else ())]


def _start(plan: StagePlan, attempt: Path, output: IO[bytes]) -> _Child:
    """In a session of its own, the child gets Ctrl-C once, from this process, and not from the terminal too."""
    if plan.workers == 1 and (server := fork_server(_ENTRY, _environment())):
        return server.fork(_modules(plan.definition), attempt, output)
    command, environment = _command(plan, attempt)
    return subprocess.Popen(
        command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
    )


def _environment() -> dict[str, str]:
    environment = {name: value for name, value in os.environ.copy().items() if name not in LAUNCHER_VARIABLES}
    # The user's folder stays off the path: a `logging.py` or a `tasks/` in it must not shadow anything.
    return environment | {"PYTHONSAFEPATH": "1", "PYTHONUNBUFFERED": "1"}


def _command(plan: StagePlan, attempt: Path) -> tuple[list[str], dict[str, str]]:
    environment = _environment()
    entry = ["-m", _ENTRY, str(attempt)]
    if plan.workers == 1 or uses_ray_cluster(plan.config.runtime):
        return [sys.executable, *entry], environment
    # With a file for the rendezvous and loopback for the traffic, no port is open to the network.
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback} | environment
    environment |= {RENDEZVOUS_VARIABLE: str(attempt / "workers"), "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    torchrun = [
        *("-m", "torch.distributed.run", f"--nproc-per-node={plan.workers}"),
        *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={attempt / 'torchrun'}"),
        *("--local-addr=127.0.0.1", f"--log-dir={attempt}"),
    ]
    return [sys.executable, *torchrun, *entry], environment


def _has_ended(child: _Child, within: float) -> bool:
    with suppress(subprocess.TimeoutExpired):
        child.wait(within)
    return child.returncode is not None


def _live_status(plan: StagePlan, started: float) -> LiveStatus:
    """A status that a killed attempt left in the folder is ignored."""
    live = read_live_status(plan.folder)
    return live if live and live.written >= started else LiveStatus()


def _stop(child: _Child) -> None:
    """Ask the child to save and exit. It is killed if it takes too long, or if this process gets a second signal."""
    try:
        child.send_signal(signal.SIGTERM)
        _has_ended(child, _GRACE_SECONDS)
    finally:
        child.send_signal(signal.SIGKILL)
        child.wait()


def _failure(plan: StagePlan, attempt: Path, code: int, log: Path) -> TxnflowError:
    failures = [SerializedError.read(path).error() for path in sorted(attempt.glob("failure-*.json"))]
    # When one worker fails, torchrun stops the others, and they lose their peer: the cause is what matters.
    if causes := [error for error in failures if not isinstance(error, Stopped | LostWorkerError)]:
        if type(causes[0]) is TxnflowError:
            return TxnflowError(f"{causes[0]}\nThe traceback is in {log}")
        return causes[0]
    if sum(isinstance(error, Stopped) for error in failures) == plan.workers:
        return failures[0]
    if code == _DISK_FULL_EXIT_CODE or shutil.disk_usage(log.parent).free == 0:
        return _disk_full_error(plan.folder)
    cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"lost a process (exit code {code})"
    hint = " If memory ran out, lower runtime.memory_limit." if code == -signal.SIGKILL else ""
    return LocalFaultError(f"{plan.stage} {cause}; see {log}.{hint}")


def main(attempt: Path) -> int:
    # Until a stage asks to save first, a signal ends it at once: nothing that it has half written counts.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with suppress(OSError):
        Path("/proc/self/comm").write_text(PROCESS_NAME)
    threading.Thread(target=_end_with_parent, args=(Lock(attempt / PARENT_LOCK), os.getppid()), daemon=True).start()
    speed_up_imports()
    return _run_plan(attempt)


def _run_plan(attempt: Path) -> int:
    plan = StagePlan.model_validate_json((attempt / PLAN).read_bytes())

    def run_ray_worker() -> int:
        from txnflow.pipeline import child  # this module is `__main__` here

        os.environ[RENDEZVOUS_VARIABLE] = str(attempt / "workers")
        return child._run_plan(attempt)

    try:
        if plan.workers > launched_workers():
            train_on_ray_cluster(plan.config.runtime, run_ray_worker, attempt)
        elif result := execute(plan):
            result.write(attempt / RESULT, durable=False)
        return 0
    except Exception as error:
        explained = as_txnflow_error(error, plan.stage, plan.folder)
        failure = explained or TxnflowError(f"{plan.stage} failed with {type(error).__name__}: {error}")
        try:
            rank = os.environ.get("RANK", "parent")
            SerializedError.of(failure).write(attempt / f"failure-{rank}.json", durable=False)
            if explained is not error:
                traceback.print_exc()
        except OSError:
            return _DISK_FULL_EXIT_CODE
        return failure.exit_code


def _end_with_parent(lock: Lock, parent: int) -> None:
    """Under torchrun the parent is torchrun, so the lock shows whether the process that started it is alive."""
    while lock.is_held() and os.getppid() == parent:
        time.sleep(0.1)
    os._exit(1)


if __name__ == "__main__":
    # A normal exit would spend most of a second tearing torch down, when everything is already on disk.
    os._exit(main(Path(sys.argv[1])))
