"""`txnflow deploy`."""

import shlex
from dataclasses import asdict
from typing import Annotated

import typer

from txnflow.cli import output
from txnflow.cli.options import ConfigArgument, SetOption, TimezoneOption, time_zone
from txnflow.config import Config, load_config
from txnflow.data.sources.source import local_files
from txnflow.errors import ConfigError
from txnflow.flows.connection import connect, quiet_prefect_logs
from txnflow.masking import may_hold_a_secret
from txnflow.ops.tracking.client import has_mlflow
from txnflow.store.home import Home


def deploy(
    home: Home,
    config: ConfigArgument,
    pool: Annotated[str, typer.Option(metavar="NAME", help="The Prefect work pool that runs the flows.")],
    cron: Annotated[str | None, typer.Option(metavar="EXPR", help='When to retrain, such as "0 2 * * *".')] = None,
    score_cron: Annotated[str | None, typer.Option(metavar="EXPR", help="When to score with the champion.")] = None,
    monitor_cron: Annotated[str | None, typer.Option(metavar="EXPR", help="When to monitor the champion.")] = None,
    timezone: TimezoneOption = "UTC",
    image: Annotated[
        str | None, typer.Option("--image", metavar="IMAGE", help="For Docker and Kubernetes pools.")
    ] = None,
    overrides: SetOption = None,
) -> None:
    """Set up retraining, scoring and monitoring on your Prefect server.

    Runs recover from lost workers by themselves. After changing CONFIG or the options, deploy again.
    """
    time_zone(timezone)
    settings = load_config(config, overrides or [])
    local_files(settings.data.path)  # reports a wrong path
    with quiet_prefect_logs():
        from prefect.settings import get_current_settings

        from txnflow.deployments import deploy as deploying
        from txnflow.deployments.schedule import next_tick
        from txnflow.ops.retraining import check_rolling_split

    check_rolling_split(settings)
    crons = {"retrain": cron, "score": score_cron, "monitor": monitor_cron}
    for option, expression in zip(("--cron", "--score-cron", "--monitor-cron"), crons.values(), strict=True):
        if expression is not None:
            next_tick(expression, timezone, option=option)  # refuses a wrong expression
    if not get_current_settings().api.url:
        raise ConfigError(
            "deploy needs your own Prefect server, which its workers reach. Set PREFECT_API_URL. "
            "To retrain on this machine without one: txnflow schedule"
        )
    with connect(home, configured=True) as server:
        deployed = deploying.deploy(home, settings, deploying.DeployOptions(pool, image, crons, timezone))

    warnings = _warnings(home, settings)
    url = f"{server.ui_url}/deployments"
    output.emit(asdict(deployed) | {"home": str(home), "url": url, "warnings": warnings})
    output.warn(*warnings)
    rows = [
        (purpose, name, crons.get(purpose.partition(".")[0]) or "")
        for purpose, name in sorted(deployed.deployments.items())
    ]
    output.echo_table(rows, header=("Purpose", "Deployment", f"Schedule ({timezone})"))
    for name in deployed.removed:
        output.echo(f"Removed {name}, which the config no longer needs.")
    output.echo(f"\nWorkers read {deployed.config}\nPrefect: {url}")
    output.echo(f"To retrain now: prefect deployment run {shlex.quote(deployed.deployments['retrain'])}")


def _warnings(home: Home, config: Config) -> list[str]:
    """About what the workers need and this command cannot check."""
    warnings = []
    uri = config.tracking.uri
    if uri and may_hold_a_secret(uri):
        warnings.append("The secret in tracking.uri is not stored. Set MLFLOW_TRACKING_URI to that URI on the workers.")
    elif not has_mlflow(home, config.tracking):
        warnings.append("Promotion needs an MLflow server. Set tracking.uri, or MLFLOW_TRACKING_URI on the workers.")
    if config.tasks and not config.promotion.enabled:
        warnings.append(
            "Scoring and monitoring use the champion, and promotion.enabled is off. "
            "Turn it on, or choose each champion with: txnflow promote RUN"
        )
    return warnings
