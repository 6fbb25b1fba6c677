"""Stages on work pools: the flow that runs one stage, and the deployments and checks that it needs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from prefect import Flow, State, get_run_logger
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentScheduleCreate
from prefect.client.schemas.filters import DeploymentFilter
from prefect.client.schemas.objects import WorkPool
from prefect.client.schemas.responses import DeploymentResponse
from prefect.exceptions import ObjectNotFound
from prefect.settings import get_current_settings

from txnflow import __version__
from txnflow.config import Config
from txnflow.errors import ConfigError, LeaseLostError, MismatchError, Stopped, TxnflowError, did_you_mean
from txnflow.flows.automations import register_automations, tag_of
from txnflow.flows.connection import EmbeddedServer
from txnflow.flows.decorator import home_flow
from txnflow.flows.lifecycle import supervised
from txnflow.pipeline.child import run_in_child
from txnflow.pipeline.plan import StageResult, plan_stage
from txnflow.store import cache
from txnflow.store.graph import graph
from txnflow.store.home import Home
from txnflow.store.runs import Run
from txnflow.tasks.attempts import progress_callback
from txnflow.tasks.observer import stop_signal
from txnflow.tasks.server_calls import ask_server
from txnflow.tasks.work_pools import STAGE_FLOW, deployment_name, state_of

_LOG_LINES = 50


@home_flow(STAGE_FLOW)
def stage(home: str, run: str, stage: str, key: str) -> State:
    """Run one stage of a run. The run's own flow starts this, and records the result.

    Args:
        home: Where the run is stored.
        run: The run's id.
        stage: The stage, such as pretrain or finetune.churn.
        key: The stage's cache key, as the run's own flow computed it.
    """
    training_run = Run.open(Home.find(home), run)
    cache.use(training_run.folder)  # the stage's process reports to this one through it
    with supervised(training_run.home, training_run.config.runtime.lease):
        try:
            return state_of(_compute(training_run, stage, key))
        except (Stopped, LeaseLostError):  # another worker goes on from here
            raise
        except TxnflowError as error:
            return state_of(error)


def _compute(run: Run, stage: str, key: str) -> StageResult:
    # Not `run.outputs()`: a parent that was restarted marks each stage as running again while it checks it.
    folders = {name: run.home.stage_folder(name, done.key) for name, done in run.record().stages.items() if done.key}
    plan = plan_stage(run.home, run.config, stage, folders)
    if plan.key != key:
        raise MismatchError(
            f"{stage} would give another result on this work pool than where run {run.id} started. Install the "
            f"same txnflow on all workers (this one has {__version__}), and let them see the same data."
        )
    log = run.folder / "logs" / f"{stage}.log"
    try:
        return run_in_child(plan, log, progress_callback(stage), stop_signal)
    except TxnflowError:
        if log.exists():  # it is on a disk that may be thrown away
            get_run_logger().error("%s", "\n".join(log.read_text(errors="replace").splitlines()[-_LOG_LINES:]))
        raise


def stage_pools(config: Config) -> list[str]:
    """The work pools that the config's stages go to."""
    pools = (config.runtime.work_pool_of(node.name) for node in graph(config) if not node.skipped)
    return sorted(set(filter(None, pools)))


def prepare_pools(home: Home, config: Config) -> None:
    """Before any stage runs, refuse pools that cannot be used, and register the deployments that are missing."""
    if not stage_pools(config):
        return
    if get_current_settings().home == EmbeddedServer(home).folder:
        raise ConfigError(
            "runtime.work_pools needs a Prefect server that the pools' workers reach, and this run has only the "
            "embedded one. Set PREFECT_API_URL, or run every stage here: --set runtime.work_pools={}"
        )

    def register(client: SyncPrefectClient) -> None:
        pools = [read_pool(client, name, "runtime.work_pools") for name in stage_pools(config)]
        existing = deployments_of(client, config)
        for pool in pools:
            require_visible(pool, "The home", str(home))
            if not any(_is_stage(found) and found.work_pool_name == pool.name for found in existing):
                register_deployment(client, config, stage, pool, suffix=pool.name)
        if all(map(_is_stage, existing)):  # otherwise `txnflow deploy` has set them, for the scheduled runs too
            register_automations(client, config)

    ask_server(register)


def _is_stage(deployment: DeploymentResponse) -> bool:
    return deployment.entrypoint == _entrypoint(stage)


def _entrypoint(flow: Flow[..., Any]) -> str:
    return f"{flow.fn.__module__}.{flow.fn.__name__}"


def read_pool(client: SyncPrefectClient, name: str, setting: str) -> WorkPool:
    try:
        return client.read_work_pool(name)
    except ObjectNotFound:
        suggestion = did_you_mean(name, [pool.name for pool in client.read_work_pools()])
        raise ConfigError(
            f'{setting}: the Prefect server has no work pool "{name}".{suggestion} '
            f"To create it: prefect work-pool create {name}"
        ) from None


def require_visible(pool: WorkPool, subject: str, location: str) -> None:
    """Refuse a local path that the pool's containers do not mount."""
    template = pool.base_job_template
    if pool.type == "docker":
        volumes = template["variables"]["properties"].get("volumes", {}).get("default") or []
        mounts = [volume.split(":")[1] for volume in volumes if ":" in volume]
    elif pool.type == "kubernetes":
        containers = template["job_configuration"]["job_manifest"]["spec"]["template"]["spec"]["containers"]
        mounts = [mount["mountPath"] for mount in containers[0].get("volumeMounts", [])]
    else:
        return
    path = Path(location.removeprefix("sqlite:///"))
    if path.is_absolute() and not any(path.is_relative_to(mount) for mount in mounts):
        raise ConfigError(
            f'{subject} is {location}, on this machine, which the containers of the work pool "{pool.name}" cannot '
            "see. Move it to a bucket, such as s3://bucket/prefix, or mount it at that path in the pool's job template."
        )


def takes_an_image(pool: WorkPool) -> bool:
    return "image" in pool.base_job_template.get("variables", {}).get("properties", {})


def deployments_of(client: SyncPrefectClient, config: Config) -> list[DeploymentResponse]:
    return client.read_deployments(deployment_filter=DeploymentFilter(tags={"all_": [tag_of(config)]}))


def register_deployment(
    client: SyncPrefectClient,
    config: Config,
    flow: Flow[..., Any],
    pool: WorkPool,
    suffix: str | None = None,
    image: str | None = None,
    parameters: dict[str, Any] | None = None,
    schedules: Sequence[DeploymentScheduleCreate] = (),
) -> DeploymentResponse:
    """Create or replace a deployment of a flow that is installed on the workers."""
    deployment_id = client.create_deployment(
        client.create_flow(flow),
        deployment_name(config.name, suffix),
        version=__version__,
        description=(flow.description or "").partition("\n")[0],
        tags=[tag_of(config)],
        entrypoint=_entrypoint(flow),
        # Without a pull step, Prefect would first copy the whole folder in which the worker starts.
        pull_steps=[{"prefect.deployments.steps.set_working_directory": {"directory": "."}}],
        parameter_openapi_schema=flow.parameters.model_dump_for_openapi(),
        parameters=parameters,
        schedules=list(schedules),
        paused=False,
        work_pool_name=pool.name,
        job_variables={"image": image} if image and takes_an_image(pool) else {},
    )
    return client.read_deployment(deployment_id)
