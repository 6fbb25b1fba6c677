"""Registering a config's deployments and automations on the user's Prefect server."""

from dataclasses import dataclass
from typing import Any

from prefect import Flow, get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentScheduleCreate
from prefect.client.schemas.objects import WorkPool
from prefect.client.schemas.responses import DeploymentResponse
from prefect.client.schemas.schedules import CronSchedule

from txnflow.config import Config
from txnflow.data.sources.source import sources_read
from txnflow.errors import ConfigError
from txnflow.flows import placement, scoring
from txnflow.flows.automations import register_automations
from txnflow.flows.retraining import retrain
from txnflow.ops.deployed_configs import publish_config
from txnflow.ops.retraining import Retraining
from txnflow.store.graph import INGEST, node_name
from txnflow.store.home import Home
from txnflow.tasks.work_pools import deployment_name

# How far back monitoring looks, beyond the time that labels take to mature.
_MONITORED_DAYS = 14


@dataclass(frozen=True)
class DeployOptions:
    pool: str
    image: str | None
    crons: dict[str, str | None]
    """For `retrain`, `score` and `monitor`. One without a schedule runs when it is asked to."""
    timezone: str


@dataclass(frozen=True)
class Deployed:
    config: str
    """The address of the config that the workers read."""
    deployments: dict[str, str]
    """By purpose, the names that `prefect deployment run` takes."""
    automations: list[str]
    removed: list[str]


def deploy(home: Home, config: Config, options: DeployOptions) -> Deployed:
    """Nothing is changed unless the pools can run the config."""
    with get_client(sync_client=True) as client:
        pool = placement.read_pool(client, options.pool, "--pool")
        stage_pools = {
            name: placement.read_pool(client, name, "runtime.work_pools") for name in placement.stage_pools(config)
        }
        _check_pools(home, config, pool, stage_pools, options.image)

        config_address = publish_config(home, config)
        Retraining(home, config.name, config.runtime.lease).remember_pin(config.pretrain.pinned)
        automations = register_automations(client, config)

        deployments = _register_flows(client, home, config, config_address, pool, options)
        for name, stage_pool in stage_pools.items():
            deployments[f"stage.{name}"] = placement.register_deployment(
                client, config, placement.stage, stage_pool, suffix=name, image=options.image
            )

        current_ids = {deployment.id for deployment in deployments.values()}
        stale = [found for found in placement.deployments_of(client, config) if found.id not in current_ids]
        for deployment in stale:
            client.delete_deployment(deployment.id)
        names = {purpose: _full_name(client, deployment) for purpose, deployment in deployments.items()}
        return Deployed(config_address, names, automations, [_full_name(client, deployment) for deployment in stale])


def _register_flows(
    client: SyncPrefectClient, home: Home, config: Config, config_address: str, pool: WorkPool, options: DeployOptions
) -> dict[str, DeploymentResponse]:
    """Retraining, and scoring and monitoring for each task."""
    deployments = {}

    def register(purpose: str, flow: Flow[..., Any], target: str | None, parameters: dict[str, Any]) -> None:
        cron = options.crons[purpose]
        schedule = CronSchedule(cron=cron, timezone=options.timezone) if cron else None
        deployments[node_name(purpose, target)] = placement.register_deployment(
            client,
            config,
            flow,
            pool,
            suffix=target,
            image=options.image,
            parameters=parameters | {"home": str(home)},
            schedules=[DeploymentScheduleCreate(schedule=schedule)] if schedule else [],
        )

    register("retrain", retrain, None, {"config": config_address})
    for target in config.tasks:
        register("score", scoring.score, target, _score_parameters(home, config, target))
        register("monitor", scoring.monitor, target, _monitor_parameters(home, config, target))
    return deployments


def _check_pools(
    home: Home, config: Config, pool: WorkPool, stage_pools: dict[str, WorkPool], image: str | None
) -> None:
    all_pools = [pool, *stage_pools.values()]
    if image and not any(map(placement.takes_an_image, all_pools)):
        raise ConfigError(
            f'--image: the work pool "{pool.name}" is of type {pool.type}, and runs no image. '
            "Leave it out, or give a Docker or Kubernetes pool."
        )
    for each_pool in all_pools:
        placement.require_visible(each_pool, "The home", str(home))
    ingest_pool = stage_pools.get(config.runtime.work_pool_of(INGEST) or "", pool)
    for role, source in sources_read(config).items():
        for reading_pool in (pool, ingest_pool):
            placement.require_visible(reading_pool, f"The table of {role}", source.name)
    if config.pretrain.pinned:
        placement.require_visible(pool, "pretrain.from", config.pretrain.pinned)


def _score_parameters(home: Home, config: Config, target: str | None) -> dict[str, Any]:
    """Yesterday's events for fraud, and for a target every entity as of its last event."""
    if target:
        return _model_parameters(config, target) | {
            "output": _output(home, config, "scores", target, "{today}.parquet")
        }
    output = _output(home, config, "scores", target, "{yesterday}.parquet")
    return _model_parameters(config, target) | {"since": "{yesterday}", "output": output}


def _monitor_parameters(home: Home, config: Config, target: str | None) -> dict[str, Any]:
    horizon = config.targets[target].horizon if target else None
    days = _MONITORED_DAYS + (horizon or config.data.label_delay).days
    output = _output(home, config, "monitoring", target, "{today}.html")
    return _model_parameters(config, target) | {"since": f"{{{days} days ago}}", "output": output}


def _model_parameters(config: Config, target: str | None) -> dict[str, Any]:
    return {"data": config.data.path, "model": f"{config.name}@champion", "target": target}


def _output(home: Home, config: Config, folder: str, target: str | None, file: str) -> str:
    """In the home, since a worker's own disk does not last."""
    return home.address(home.path / folder / deployment_name(config.name, target) / file)


def _full_name(client: SyncPrefectClient, deployment: DeploymentResponse) -> str:
    return f"{client.read_flow(deployment.flow_id).name}/{deployment.name}"
