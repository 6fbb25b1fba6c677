"""Keeping a flow run's state in Prefect correct, whether it is cancelled, stopped by a signal or killed."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import copy_context
from datetime import timedelta
from functools import partial
from pathlib import Path
from uuid import UUID

import httpx
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import FlowRun, StateType
from prefect.context import FlowRunContext
from prefect.exceptions import ObjectNotFound
from prefect.states import Crashed

from txnflow.background import NETWORK_EXIT_WAIT_SECONDS, BackgroundThread
from txnflow.errors import TxnflowError
from txnflow.flows.automations import is_recovered
from txnflow.store.home import Home
from txnflow.store.storage import DEFAULT_LEASE
from txnflow.tasks.observer import FlowRunStatus, flow_run_status, observer, raise_if_stopping, stop_signal
from txnflow.tasks.server_calls import ask_server

CANCELLED = (StateType.CANCELLING, StateType.CANCELLED)
_KILLED = "Its process was killed, or ended while this server was away."
_POLL_SECONDS = 2
_SETTLE_SECONDS = 3


def current_flow_run() -> FlowRun:
    """As it was when this attempt at it began."""
    context = FlowRunContext.get()
    assert context and context.flow_run
    return context.flow_run


@contextmanager
def watching() -> Iterator[FlowRunStatus]:
    """Around a whole flow: poll the server for a reason to stop."""
    status = FlowRunStatus(parent=flow_run_status.get())
    token = flow_run_status.set(status)
    try:
        with in_background("flow-run-state", partial(_poll, status)):
            yield status
    finally:
        flow_run_status.reset(token)


@contextmanager
def supervised(home: Home, lease: timedelta = DEFAULT_LEASE) -> Iterator[None]:
    """Around a flow's work: hold a lock that shows it is alive, and clear up after flow runs that are not."""
    attempt = current_flow_run()
    status = flow_run_status.get()
    assert status
    home.create()
    lock = home.storage.lock(_lock_folder(home) / str(attempt.id), lease)
    while not lock.acquire():  # an earlier attempt is still saving its work
        raise_if_stopping()
        time.sleep(0.2)
    try:
        status.has_reached_home = True
        if attempt.run_count > 1:
            ask_server(lambda client: _crash_task_runs(client, attempt.id))
        # In a bucket this waits for a sign from each lease, so it may outlast the flow.
        _start_thread("dead-runs", lambda _: _try_marking_dead_runs(home))
        context = copy_context()  # the storage asks from threads of its own
        giving_up = home.storage.giving_up_when(lambda: context.copy().run(stop_signal))
        with nullcontext() if status.parent else giving_up:  # subflows may run side by side, and stop one by one
            yield
    finally:
        _wait_for_last_task(status)
        # Otherwise the server misses the end, and `mark_dead_runs` must find this run. Or a successor needs the lock.
        if status.server_is_reachable and not status.is_handing_over():
            with suppress(TxnflowError, OSError):
                home.storage.delete(lock.path, lock)
        lock.release()


@contextmanager
def in_background(name: str, work: Callable[[threading.Event], None]) -> Iterator[None]:
    """`work` runs beside the block, in the flow's context. Its event is set when the block ends."""
    thread = _start_thread(name, work)
    try:
        yield
    finally:
        thread.stopping.set()


def _start_thread(name: str, work: Callable[[threading.Event], None]) -> BackgroundThread:
    context = copy_context()
    thread = BackgroundThread(name, lambda stopping: context.run(work, stopping), NETWORK_EXIT_WAIT_SECONDS)
    thread.start()
    return thread


def name_flow_run(name: str) -> None:
    with suppress(httpx.HTTPError), get_client(sync_client=True) as client:  # a name is not worth a failed run
        client.set_flow_run_name(current_flow_run().id, name)


def mark_dead_runs(home: Home) -> None:
    """A flow run that was killed, or lost its server, would stay Running for ever, and so would its task runs."""
    for path in home.storage.files(_lock_folder(home)):
        if path.name.startswith("."):
            continue
        flow_run_id = UUID(path.name)
        lock = home.storage.lock(path)
        with get_client(sync_client=True) as client:
            flow_run = _read_if_known(client, flow_run_id)
            if flow_run and is_recovered(flow_run) and not flow_run.end_time:
                continue  # the server watches it
            if lock.is_held() or not home.storage.exists(path):
                continue
            if flow_run := _read_if_known(client, flow_run_id):  # it may have ended since
                if flow_run.state_type in (StateType.RUNNING, StateType.CANCELLING):
                    mark_crashed(client, flow_run_id)
                else:
                    _crash_task_runs(client, flow_run_id)
        if lock.acquire():
            try:
                home.storage.delete(path, lock)
            finally:
                lock.release()


def _try_marking_dead_runs(home: Home) -> None:
    with suppress(httpx.HTTPError, TxnflowError, OSError):  # the next flow tries again
        mark_dead_runs(home)


def is_alive(home: Home, flow_run_id: UUID) -> bool:
    return home.storage.lock(_lock_folder(home) / str(flow_run_id)).is_held()


def mark_crashed(client: SyncPrefectClient, flow_run_id: UUID) -> None:
    _crash_task_runs(client, flow_run_id)
    client.set_flow_run_state(flow_run_id, Crashed(message=_KILLED), force=True)


def _crash_task_runs(client: SyncPrefectClient, flow_run_id: UUID) -> None:
    """But for those that stand for a subflow on another worker, which the server keeps in that subflow's state."""
    for task_run in client.read_task_runs(flow_run_filter=FlowRunFilter(id={"any_": [flow_run_id]})):
        state = task_run.state
        if not (state and (state.is_final() or state.state_details.child_flow_run_id)):
            client.set_task_run_state(task_run.id, Crashed(message=_KILLED), force=True)


def _read_if_known(client: SyncPrefectClient, flow_run_id: UUID) -> FlowRun | None:
    try:
        return client.read_flow_run(flow_run_id)
    except ObjectNotFound:
        return None


def _lock_folder(home: Home) -> Path:
    return home.path / "flow-runs"


def _poll(status: FlowRunStatus, done: threading.Event) -> None:
    """Only a worker turns a cancellation into a signal, and nothing tells an attempt that it has a successor."""
    attempt = current_flow_run()
    while not done.wait(_POLL_SECONDS):
        try:
            with get_client(sync_client=True) as client:
                latest = client.read_flow_run(attempt.id)
        except Exception:
            status.server_is_reachable = False
            observer().warn("The Prefect server does not answer. The work goes on without it.")
            continue
        status.server_is_reachable = True
        if latest.state_type in CANCELLED:
            status.cancelled.set()
        elif latest.run_count > attempt.run_count:
            status.handing_over.set()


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
