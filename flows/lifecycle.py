"""Keeping a flow run's state in Prefect correct, whether it is cancelled, stopped by a signal or killed."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from pathlib import Path
from uuid import UUID

from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import StateType
from prefect.exceptions import ObjectNotFound
from prefect.runtime import flow_run
from prefect.states import Crashed

from txnflow.store.files import Lock
from txnflow.store.home import Home
from txnflow.tasks.observer import FlowRunStatus, flow_run_status, observer

_KILLED = "Its process was killed, or ended while this server was away."
_POLL_SECONDS = 2
_SETTLE_SECONDS = 3


@contextmanager
def supervised(home: Home) -> Iterator[None]:
    """Around a flow's work: hold a lock that shows it is alive, and poll for a cancellation."""
    flow_run_id = UUID(flow_run.id)
    status = FlowRunStatus(parent=flow_run_status.get())
    done = threading.Event()
    token = flow_run_status.set(status)
    try:
        with _holding_lock(_lock_folder(home) / str(flow_run_id), status):
            mark_dead_runs(home)
            threading.Thread(target=copy_context().run, args=(_poll, flow_run_id, status, done), daemon=True).start()
            try:
                yield
            finally:
                _wait_for_last_task(status)
    finally:
        done.set()
        flow_run_status.reset(token)


def name_flow_run(name: str) -> None:
    with get_client(sync_client=True) as client:
        client.set_flow_run_name(UUID(flow_run.id), name)


def mark_dead_runs(home: Home) -> None:
    """A flow run that was killed, or lost its server, would stay Running for ever."""
    for path in _lock_folder(home).glob("[0-9a-f]*"):
        if Lock(path).is_held() or not path.exists():
            continue
        with get_client(sync_client=True) as client, suppress(ObjectNotFound):
            state = client.read_flow_run(UUID(path.name)).state
            if state and state.type in (StateType.RUNNING, StateType.CANCELLING):
                mark_crashed(client, UUID(path.name))
        path.unlink(missing_ok=True)


def is_alive(home: Home, flow_run_id: UUID) -> bool:
    return Lock(_lock_folder(home) / str(flow_run_id)).is_held()


def mark_crashed(client: SyncPrefectClient, flow_run_id: UUID) -> None:
    for task_run in client.read_task_runs(flow_run_filter=FlowRunFilter(id={"any_": [flow_run_id]})):
        if not (task_run.state and task_run.state.is_final()):
            client.set_task_run_state(task_run.id, Crashed(message=_KILLED), force=True)
    client.set_flow_run_state(flow_run_id, Crashed(message=_KILLED), force=True)


def _lock_folder(home: Home) -> Path:
    return home.path / "flow-runs"


@contextmanager
def _holding_lock(path: Path, status: FlowRunStatus) -> Iterator[None]:
    lock = Lock(path.with_name(f".{path.name}"))
    lock.acquire()
    try:
        lock.path.replace(path)  # so that nobody sees the file before it is locked
        yield
    finally:
        if status.server_is_reachable:  # otherwise it misses the end, and `mark_dead_runs` must find this run
            path.unlink(missing_ok=True)
        lock.release()


def _poll(flow_run_id: UUID, status: FlowRunStatus, done: threading.Event) -> None:
    """Only a worker turns a cancellation into a signal. A flow that a command started has to poll for it."""
    while not done.wait(_POLL_SECONDS):
        try:
            with get_client(sync_client=True) as client:
                state = client.read_flow_run(flow_run_id).state
        except Exception:
            status.server_is_reachable = False
            observer().warn("The Prefect server does not answer. The work goes on without it.")
            continue
        status.server_is_reachable = True
        if state and state.type in (StateType.CANCELLING, StateType.CANCELLED):
            status.cancelled.set()


def _wait_for_last_task(status: FlowRunStatus) -> None:
    """Task states travel as events, and a server that stops forgets those it has not yet recorded."""
    deadline = time.monotonic() + _SETTLE_SECONDS
    try:
        with get_client(sync_client=True) as client:
            while status.last_task_id and status.server_is_reachable and time.monotonic() < deadline:
                with suppress(ObjectNotFound):
                    state = client.read_task_run(status.last_task_id).state
                    if state and state.is_final():
                        return
                time.sleep(0.05)
    except Exception:
        status.server_is_reachable = False
