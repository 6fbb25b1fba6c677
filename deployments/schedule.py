"""Serving the retraining flow on a schedule, from this process. A tick is one scheduled flow run."""

import asyncio
import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from uuid import UUID

from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import FlowRun, StateType
from prefect.client.schemas.responses import DeploymentResponse
from prefect.client.schemas.schedules import CronSchedule as ClientCronSchedule
from prefect.client.schemas.sorting import FlowRunSort
from prefect.deployments.runner import RunnerDeployment
from prefect.exceptions import ObjectNotFound
from prefect.runner import Runner
from prefect.schedules import Cron
from prefect.server.schemas.schedules import CronSchedule
from prefect.types.entrypoint import EntrypointType
from pydantic import ValidationError

from txnflow.errors import ConfigError
from txnflow.flows.lifecycle import is_alive, mark_crashed, mark_dead_runs
from txnflow.flows.retraining import retrain
from txnflow.ops.retraining import Retraining
from txnflow.store.home import Home
from txnflow.tasks.observer import raise_if_stopping, stop_signal
from txnflow.tasks.work_pools import deployment_name

_POLL_SECONDS = 3


@dataclass(frozen=True)
class Schedule:
    home: Home
    name: str
    config: Path
    overrides: list[str]
    cron: str
    timezone: str


def next_tick(cron: str, timezone: str, after: datetime | None = None, option: str = "--cron") -> datetime:
    """Prefect's scheduler computes it, since cron parsers disagree, above all on days of the month with weekdays."""
    try:
        if len(cron.split()) != 5:
            reason = "it needs five fields"
        else:
            start = after + timedelta(seconds=1) if after else None
            return asyncio.run(CronSchedule(cron=cron, timezone=timezone).get_dates(1, start))[0]
    except ValidationError:
        reason = "Prefect cannot read it"
    except (ValueError, IndexError):
        reason = "it never falls due"
    raise ConfigError(
        f'{option} "{cron}": {reason}. Write minute, hour, day of the month, month and weekday, in quotes: '
        '"0 2 * * *" is 02:00 every day, "0 2 L * *" on the last day of a month, and "0 2 * * L5" on its last Friday.'
    )


def serve(schedule: Schedule, on_ready: Callable[[UUID, str], None], on_tick: Callable[[FlowRun], None]) -> None:
    """Run each tick in a child process until `stop_signal` says to stop. The caller holds the schedule's lock.

    `on_ready` gets the deployment's id and name. `on_tick` gets a tick whenever its state changes.
    """
    os.environ["PYTHONSAFEPATH"] = "1"  # a module in the user's folder must not shadow one that a tick imports
    deployment = _deployment(schedule)
    with get_client(sync_client=True) as client:
        mark_dead_runs(schedule.home)
        try:
            existing = client.read_deployment_by_name(deployment.full_name)
        except ObjectNotFound:
            missed = False
        else:
            missed = _clear_backlog(client, schedule.home, existing) or _missed_a_tick(client, existing)
        runner = Runner(name="txnflow-schedule", query_seconds=_POLL_SECONDS, prefetch_seconds=0, limit=None)
        deployment_id = runner.add_deployment(deployment, _sync=True)  # type: ignore[call-arg]
        assert isinstance(deployment_id, UUID)
        started = datetime.now(UTC)
        if missed or Retraining(schedule.home, schedule.name).interrupted():
            client.create_flow_run_from_deployment(deployment_id)
    on_ready(deployment_id, deployment.full_name)
    asyncio.run(_run(runner, deployment_id, started, on_tick))
    raise_if_stopping()


def _deployment(schedule: Schedule) -> RunnerDeployment:
    return RunnerDeployment.from_flow(
        retrain,
        name=deployment_name(schedule.name),
        description="Served by `txnflow schedule`, and paused while that command is not running.",
        schedules=[Cron(schedule.cron, timezone=schedule.timezone)],
        parameters={"config": str(schedule.config), "overrides": schedule.overrides, "home": str(schedule.home.path)},
        # Prefect ends a run that loses the lease on its slot, as after a laptop's sleep. The flow has a lock instead.
        concurrency_limit=None,
        entrypoint_type=EntrypointType.MODULE_PATH,
    )


def _clear_backlog(client: SyncPrefectClient, home: Home, deployment: DeploymentResponse) -> bool:
    """End what a killed scheduler left half started, and drop overdue ticks. Return whether there were any."""
    unfinished = [StateType.SCHEDULED, StateType.PENDING, StateType.RUNNING, StateType.CANCELLING]
    overdue = FlowRunFilter(
        deployment_id={"any_": [deployment.id]},
        state={"type": {"any_": unfinished}},
        expected_start_time={"before_": datetime.now(UTC)},
    )
    missed = False
    while ticks := [tick for tick in client.read_flow_runs(flow_run_filter=overdue) if not is_alive(home, tick.id)]:
        missed = True
        for tick in ticks:
            if tick.state_type == StateType.SCHEDULED:
                client.delete_flow_run(tick.id)
            else:
                mark_crashed(client, tick.id)
    return missed


def _missed_a_tick(client: SyncPrefectClient, deployment: DeploymentResponse) -> bool:
    """Whether a tick was due since the last one that ran to its end. Prefect plans none for a paused deployment."""
    ended = FlowRunFilter(
        deployment_id={"any_": [deployment.id]}, state={"type": {"any_": [StateType.COMPLETED, StateType.FAILED]}}
    )
    last = client.read_flow_runs(flow_run_filter=ended, sort=FlowRunSort.START_TIME_DESC, limit=1)
    since = last[0].start_time if last else deployment.created
    return any(
        next_tick(entry.schedule.cron, entry.schedule.timezone or "UTC", since) <= datetime.now(UTC)
        for entry in deployment.schedules
        if entry.active and isinstance(entry.schedule, ClientCronSchedule)
    )


async def _run(runner: Runner, deployment_id: UUID, since: datetime, on_tick: Callable[[FlowRun], None]) -> None:
    serving = asyncio.create_task(runner.start())
    reporting = asyncio.create_task(_report_ticks(deployment_id, since, on_tick))
    while not serving.done() and not (stop_signal() and runner.started):
        await asyncio.sleep(0.1)
    reporting.cancel()
    if not serving.done():
        await runner.astop()  # cancels the tick in progress, which saves first
    await serving


async def _report_ticks(deployment_id: UUID, since: datetime, on_tick: Callable[[FlowRun], None]) -> None:
    started = FlowRunFilter(
        deployment_id={"any_": [deployment_id]},
        state={"type": {"not_any_": [StateType.SCHEDULED, StateType.PENDING]}},
    )
    known_states: dict[UUID, str | None] = {}
    async with get_client() as client:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            try:
                ticks = await client.read_flow_runs(
                    flow_run_filter=started, sort=FlowRunSort.START_TIME_DESC, limit=200
                )
            except Exception:  # the runner decides when a server has been unreachable for too long
                continue
            for tick in reversed(ticks):
                if tick.state and tick.state.timestamp > since and known_states.get(tick.id) != tick.state_name:
                    on_tick(tick)
            known_states = {tick.id: tick.state_name for tick in ticks}
