"""Sending a stage to a work pool as a subflow, and waiting for it. `txnflow.flows.placement` is the other end."""

import re
import signal
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from uuid import UUID, uuid4

import httpx
from prefect import State, Task
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import StateType, TaskRunResult
from prefect.exceptions import ObjectNotFound
from prefect.runtime import flow_run, task_run
from prefect.states import Cancelled, Cancelling, Completed, Failed

from txnflow.errors import Stopped, TransientError, TxnflowError
from txnflow.pipeline.child import SerializedError, StopSignal
from txnflow.pipeline.plan import ProgressCallback, StagePlan, StageResult, stored_result
from txnflow.store.job import LiveStatus
from txnflow.store.runs import Run
from txnflow.tasks.observer import flow_run_status
from txnflow.tasks.server_calls import ask_server

STAGE_FLOW = "txnflow-stage"
_POLL_SECONDS = 1
_RETRY_WAIT_SECONDS = 120
"""How long the server has to schedule a crashed flow run again. It normally takes a second."""
# Crashed is here because the server is about to schedule such a flow run again.
_ALIVE = [StateType.SCHEDULED, StateType.PENDING, StateType.RUNNING, StateType.PAUSED, StateType.CRASHED]


def deployment_name(name: str, suffix: str | None = None) -> str:
    """A config's name and the suffix, without the characters that Prefect refuses or misreads."""
    return ".".join(re.sub(r"[/%&<>.#?]", "-", part) for part in (name, suffix) if part)


def state_of(outcome: StageResult | TxnflowError) -> State:
    """How a stage's flow run tells its parent the outcome. It needs no access to the home, which may be the fault."""
    if isinstance(outcome, StageResult):
        return Completed(name=outcome.status.capitalize(), message="\n".join(outcome.warnings))
    error = SerializedError.of(outcome)
    return Failed(name=error.kind, message=error.message)


def run_on_pool(
    run: Run, pool: str, plan: StagePlan, log: Path, on_live: ProgressCallback, stop_signal: StopSignal
) -> StageResult:
    """With its first two arguments bound, this takes the place of `run_in_child`."""
    try:
        subflow_id = ask_server(partial(_adopt_or_start, run=run, pool=pool, plan=plan, request_key=str(uuid4())))
        state = _wait_for(subflow_id, pool, on_live, stop_signal)
    except ObjectNotFound:
        raise TxnflowError(
            f"The deployment or the flow run of {plan.stage} on the work pool {pool} was deleted in Prefect. "
            "Resume the run, which registers what is missing."
        ) from None
    if state.is_cancelled():
        if status := flow_run_status.get():
            status.cancelled.set()
        raise Stopped(signal.SIGTERM)
    if not state.is_completed():
        if str(state.name).endswith("Error"):  # as `state_of` names it
            raise SerializedError(kind=state.name, message=state.message).error()
        raise TxnflowError(f"{plan.stage} failed on the work pool {pool}. {state.message}")
    result = stored_result(run.home, plan.folder)
    if result is None:
        raise TransientError(f"{plan.stage} ended on the work pool {pool}, but its output is not in {run.home}.")
    status_and_warnings = {"status": str(state.name).lower(), "warnings": (state.message or "").splitlines()}
    return result.model_copy(update=status_and_warnings)


def _adopt_or_start(client: SyncPrefectClient, run: Run, pool: str, plan: StagePlan, request_key: str) -> UUID:
    """A parent that was restarted finds the flow run that its predecessor started.

    If the call is repeated with the same `request_key`, the server creates nothing a second time.
    """
    deployment = client.read_deployment_by_name(f"{STAGE_FLOW}/{deployment_name(run.config.name, pool)}")
    name = f"{plan.stage} {plan.key[:8]} of {run.id}"
    alive = FlowRunFilter(
        deployment_id={"any_": [deployment.id]}, name={"any_": [name]}, state={"type": {"any_": _ALIVE}}
    )
    if subflows := client.read_flow_runs(flow_run_filter=alive):
        return subflows[0].id
    # Prefect links a subflow through a task run. `run_deployment` numbers those from 0 in every attempt of the
    # parent, and would give one task run to two subflows.
    link_name = f"{plan.stage} on {pool}"
    link = client.create_task_run(
        Task(lambda: None, name=link_name),
        flow_run_id=UUID(flow_run.id),
        dynamic_key=request_key,
        name=link_name,
        task_inputs={"__parents__": [TaskRunResult(id=task_run.id)]},
    )
    parameters = {"home": str(run.home), "run": run.id, "stage": plan.stage, "key": plan.key}
    return client.create_flow_run_from_deployment(
        deployment.id, parameters=parameters, name=name, parent_task_run_id=link.id, idempotency_key=request_key
    ).id


def _wait_for(subflow_id: UUID, pool: str, on_live: ProgressCallback, stop_signal: StopSignal) -> State:
    """The flow run's last state. The server gives a crashed one to another worker."""
    deadline = time.monotonic() + _RETRY_WAIT_SECONDS
    while not (signal_number := stop_signal()):
        state = ask_server(lambda client: client.read_flow_run(subflow_id)).state
        assert state
        if not state.is_crashed():
            deadline = time.monotonic() + _RETRY_WAIT_SECONDS
            if state.is_final():
                return state
        elif time.monotonic() > deadline:
            error = TransientError(f"{state.message} Prefect did not retry it: are txnflow's automations enabled?")
            ask_server(partial(SyncPrefectClient.set_flow_run_state, flow_run_id=subflow_id, state=state_of(error)))
        doing = "running on" if state.is_running() else "waiting for a worker of"
        on_live(LiveStatus(total=0, doing=f"{doing} the work pool {pool}"))
        time.sleep(_POLL_SECONDS)
    with suppress(httpx.HTTPError):
        ask_server(partial(_cancel, subflow_id=subflow_id))
    raise Stopped(signal_number)


def _cancel(client: SyncPrefectClient, subflow_id: UUID) -> None:
    """A parent that only loses its worker leaves the stage running, for its successor to adopt."""
    status = flow_run_status.get()
    parent_state = client.read_flow_run(UUID(flow_run.id)).state_type
    if status and status.is_handing_over() and parent_state not in (StateType.CANCELLING, StateType.CANCELLED):
        return
    state_type = client.read_flow_run(subflow_id).state_type
    if state_type in _ALIVE:
        has_worker = state_type in (StateType.PENDING, StateType.RUNNING)
        message = "The run that it is part of was stopped."
        client.set_flow_run_state(subflow_id, Cancelling(message=message) if has_worker else Cancelled(message=message))
