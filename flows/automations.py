"""Recovery from a lost worker, as automations on the Prefect server, where no killed worker can stop it.

A flow run whose worker falls silent becomes Crashed. A Crashed flow run is scheduled again, under the same id, and
one that was scheduled again too often becomes GaveUp. They apply to the flow runs that have a config's tag.
"""

import glob
from datetime import timedelta
from typing import Any

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import FlowRun, StateType
from prefect.events.actions import ChangeFlowRunState
from prefect.events.schemas.automations import AutomationCore, EventTrigger, Posture

from txnflow.config import Config
from txnflow.config.values import format_duration
from txnflow.tasks.work_pools import deployment_name

HEARTBEAT = "prefect.flow-run.heartbeat"
HEARTBEAT_SECONDS = 5
ATTEMPT_ENDED = "txnflow.attempt.ended"
"""Follows the last heartbeat where no new state will, as when the run was rescheduled or suspended while it saved."""
_TAG_PREFIX = "txnflow:"
_SHORTEST_SILENCE = timedelta(seconds=3 * HEARTBEAT_SECONDS)
# The time from a worker taking a flow run to the flow's first heartbeat. A container's image may have to be pulled.
_PROCESS_START = timedelta(seconds=45)
_CONTAINER_START = timedelta(minutes=30)
_LONGEST_RUN = timedelta(days=90)


def tag_of(config: Config) -> str:
    """The tag of a config's deployments, which their flow runs inherit."""
    return f"{_TAG_PREFIX}{deployment_name(config.name)}"


def is_recovered(flow_run: FlowRun) -> bool:
    """Whether the server will start this flow run again if it loses its worker."""
    return bool(flow_run.deployment_id) and any(tag.startswith(_TAG_PREFIX) for tag in flow_run.tags)


def register_automations(client: SyncPrefectClient, config: Config) -> list[str]:
    """Create or update them, and return their names."""
    automations = _automations(config)
    compared = {"trigger", "actions", "enabled"}
    for automation in automations:
        existing = client.read_automations_by_name(automation.name)
        if [found.model_dump(include=compared) for found in existing] == [automation.model_dump(include=compared)]:
            continue  # a new one would know nothing of the flow runs that this one is watching
        client.create_automation(automation)
        for outdated in existing:
            client.delete_automation(outdated.id)
    return [automation.name for automation in automations]


def _automations(config: Config) -> list[AutomationCore]:
    tag = tag_of(config)
    recoveries = config.runtime.recoveries
    silence = max(config.runtime.lease, _SHORTEST_SILENCE)

    def automation(purpose: str, action: ChangeFlowRunState, pool_type: str = "", **trigger: Any) -> AutomationCore:
        related = [{"prefect.resource.id": f"prefect.tag.{glob.escape(tag)}"}]
        if pool_type:  # only the server's own events have it, and heartbeats do not
            related.append({"prefect.work-pool.type": pool_type})
        return AutomationCore(
            name=f"{tag}: {purpose}",
            description="Part of txnflow's recovery from lost workers. `txnflow deploy` updates it.",
            tags=[tag],
            trigger=EventTrigger.model_validate(
                {
                    "match": {"prefect.resource.id": "prefect.flow-run.*"},
                    "match_related": related,
                    "for_each": {"prefect.resource.id"},
                    **trigger,
                }
            ),
            actions=[action],
        )

    def crash_unless(purpose: str, within: timedelta, pool_type: str, **events: set[str]) -> AutomationCore:
        message = f"Its worker was silent for {format_duration(within)}."
        crash = ChangeFlowRunState(state=StateType.CRASHED, message=message)
        return automation(purpose, crash, pool_type, posture=Posture.Proactive, within=within, **events)

    running = {"after": _state_events("Running") | {HEARTBEAT}, "expect": {"prefect.flow-run.*", ATTEMPT_ENDED}}
    # InfrastructurePending is a pod that waits for a node. That may take any time, and Prefect reports its failure.
    # A heartbeat does not count here, since it is an earlier attempt's.
    taken = _state_events("Pending", "Submitting")
    moved_on = _state_events("InfrastructurePending", "Running", "Crashed", "AwaitingRetry")
    starting = {"after": taken, "expect": taken | moved_on}
    # Prefect gives this name to a run whose pod was evicted, so those count too.
    retried = _state_events("AwaitingRetry")
    retry = ChangeFlowRunState(state=StateType.SCHEDULED, name="AwaitingRetry", message="It goes to another worker.")
    give_up = ChangeFlowRunState(
        state=StateType.FAILED,
        name="GaveUp",
        message=f"It lost its worker, or could not start, more than {recoveries} times (runtime.recoveries). "
        "Its earlier states and its log say why.",
    )
    return [
        crash_unless("notice a lost worker", silence, "", **running),
        crash_unless("notice a process that never starts", silence + _PROCESS_START, "process", **starting),
        crash_unless("notice a container that never starts", silence + _CONTAINER_START, "!process", **starting),
        automation("retry a crashed run", retry, expect=_state_events("Crashed")),
        # The event that opens the window is not counted, so this fires at the one after the last that is allowed.
        automation("give up", give_up, after=retried, expect=retried, threshold=recoveries, within=_LONGEST_RUN),
    ]


def _state_events(*names: str) -> set[str]:
    return {f"prefect.flow-run.{name}" for name in names}
