"""Recovery from a lost worker, as the flow sees it. `automations` has the server's side.

A flow run keeps its id when the server starts it again, so two attempts at it may be alive: one that was frozen or cut
off, and its successor. Prefect counts each start in `run_count`, and the attempt with the lower count gives way.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Any

import httpx
from prefect.client.schemas.objects import FlowRun, StateType
from prefect.events import emit_event
from prefect.exceptions import Abort, CancelledRun, TerminationSignal
from prefect.states import Crashed

from txnflow.errors import LeaseLostError, Stopped, TransientError
from txnflow.flows.automations import ATTEMPT_ENDED, HEARTBEAT, HEARTBEAT_SECONDS, is_recovered
from txnflow.flows.lifecycle import CANCELLED, current_flow_run, in_background
from txnflow.tasks.observer import FlowRunStatus
from txnflow.tasks.server_calls import ask_server


def run_on_worker(work: Callable[[], Any], status: FlowRunStatus) -> Any:
    """Do the work of a deployed flow run. If it is interrupted, the run ends Crashed and the server starts it again."""
    attempt = current_flow_run()
    with in_background("heartbeats", partial(_send_heartbeats, attempt)):
        outcome, termination = _run_until_saved(work, status)
        error = termination or outcome.exception()
        is_interrupted = bool(termination) or (is_recovered(attempt) and _is_interruption(error, status))
        latest = _read_again(attempt)
    if latest.state_type != StateType.RUNNING:
        emit_event(ATTEMPT_ENDED, _as_resource(attempt))

    # With Abort, Prefect's engine exits without setting a state.
    if latest.run_count > attempt.run_count:
        raise Abort("Another worker has taken over this flow run.")
    is_cancelled = status.is_cancelled() or latest.state_type in CANCELLED
    if is_interrupted and not is_cancelled and latest.state_type != StateType.RUNNING:
        raise Abort("The server has already given this flow run to another worker.")
    if termination:
        raise termination
    if is_interrupted and not is_cancelled:
        return Crashed(message=str(error))
    return outcome.result()


def _run_until_saved(work: Callable[[], Any], status: FlowRunStatus) -> tuple[Future[Any], BaseException | None]:
    """Prefect raises SIGTERM in the main thread. The work has a thread of its own, so that it can save first."""
    termination = None
    with ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(copy_context().run, work)
        while not outcome.done():
            try:
                wait([outcome])
            except (TerminationSignal, KeyboardInterrupt) as received:
                termination = received
                status.handing_over.set()
    return outcome, termination


def _is_interruption(error: BaseException | None, status: FlowRunStatus) -> bool:
    """Whether the error says nothing about the work itself, so that another worker may finish it."""
    if isinstance(error, TransientError):  # later ones have had their retries
        return not status.has_reached_home
    return isinstance(error, Stopped | CancelledRun | LeaseLostError | httpx.HTTPError)


def _read_again(attempt: FlowRun) -> FlowRun:
    """It waits out an outage of the server, which would otherwise never learn how the run ended."""
    if is_recovered(attempt):
        with suppress(httpx.HTTPError, Stopped):
            return ask_server(lambda client: client.read_flow_run(attempt.id))
    return attempt


def _send_heartbeats(attempt: FlowRun, done: threading.Event) -> None:
    """Prefect's own heartbeats are three minutes apart, and cannot be set below 30 seconds."""
    while is_recovered(attempt) and not done.wait(HEARTBEAT_SECONDS):
        emit_event(HEARTBEAT, _as_resource(attempt))


def _as_resource(attempt: FlowRun) -> dict[str, str]:
    return {"prefect.resource.id": f"prefect.flow-run.{attempt.id}", "prefect.resource.name": attempt.name}
