"""Work pools on the shared Prefect server, and the flow runs on them."""

import uuid

from support.commands import api


def new_pool(url, kind="process", template=None):
    """Through the API: Prefect's own command asks GitHub for the kinds of worker."""
    name = f"{kind}-{uuid.uuid4().hex[:6]}"
    api(url, "work_pools/", {"name": name, "type": kind, "base_job_template": template or {}})
    return name


def new_name():
    """For a config, so that no two tests share deployments or automations."""
    return f"cards-{uuid.uuid4().hex[:6]}"


def start_deployment(url, name, **parameters):
    deployment = api(url, f"deployments/name/{name}")
    body = {"state": {"type": "SCHEDULED"}, "parameters": parameters}
    return api(url, f"deployments/{deployment['id']}/create_flow_run", body)["id"]


def set_state(url, flow_run, state_type):
    api(url, f"flow_runs/{flow_run}/set_state", {"state": {"type": state_type}})


def state_names(url, flow_run):
    """Oldest first, without the states that depend on how soon a worker comes."""
    names = [state["name"] for state in api(url, f"flow_run_states/?flow_run_id={flow_run}")]
    return [name for name in names if name not in ("Scheduled", "Late", "Pending", "Submitting")]


def flow_runs_on(url, pool):
    return api(url, "flow_runs/filter", {"work_pools": {"name": {"any_": [pool]}}, "sort": "EXPECTED_START_TIME_ASC"})


def events_of(url, name, resource_id):
    wanted = {"event": {"name": [name]}, "resource": {"id": [resource_id]}}
    return api(url, "events/filter", {"filter": wanted})["events"]
