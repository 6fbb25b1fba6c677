"""`txnflow retrain` and `schedule`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from uuid import UUID

import typer

from txnflow.cli import output
from txnflow.cli.options import ConfigArgument, SetOption, TimezoneOption, time_zone
from txnflow.cli.progress import Display, run_flow, run_with_server
from txnflow.cli.status import run_json, show_results
from txnflow.config import Config, load_config
from txnflow.data.sources.source import local_files
from txnflow.errors import ConfigError, Stopped, TxnflowError
from txnflow.flows.connection import ServerUrls, quiet_prefect_logs
from txnflow.masking import without_secrets
from txnflow.store.home import Home
from txnflow.store.runs import Run

if TYPE_CHECKING:
    from prefect.client.schemas.objects import FlowRun


def retrain(home: Home, config: ConfigArgument, overrides: SetOption = None) -> None:
    """Retrain if anything changed, and compare with the champion.

    It does once what `txnflow schedule` does regularly. The alias moves only if promotion.enabled is set.
    """
    output.announce("a retraining", home)
    _load_config(config, overrides or [])
    try:
        result = run_flow(
            home, "txnflow.flows.retraining:retrain", config=str(config.absolute()), overrides=overrides or []
        )
    except TxnflowError as error:
        if error.retryable or isinstance(error, Stopped):
            error.add_note("To continue, run the same command again.")
        raise
    if result["run"]:
        run = Run(home, result["run"])
        result |= run_json(run)
        show_results(run)
        output.echo()
    output.emit(result)
    output.echo(result["message"])


def _load_config(config: Path, overrides: list[str]) -> Config:
    """Refuse now what would otherwise fail only when the flow runs."""
    from txnflow.ops.retraining import check_rolling_split

    for override in overrides:
        if without_secrets(override) != override:
            raise ConfigError(
                f"--set {without_secrets(override)}: Prefect would store this secret with the flow's parameters. "
                "Put it in MLFLOW_TRACKING_URI, or in the config."
            )
    settings = load_config(config, overrides)
    check_rolling_split(settings)
    local_files(settings.data.path)
    return settings


def schedule(
    home: Home,
    config: ConfigArgument,
    cron: Annotated[str, typer.Option(metavar="EXPR", help='When to retrain, such as "0 2 * * *" for 02:00 daily.')],
    timezone: TimezoneOption = "UTC",
    overrides: SetOption = None,
) -> None:
    """Retrain on a schedule until you stop the command.

    Each scheduled run is a `txnflow retrain CONFIG`, and reads CONFIG again.
    """
    zone = time_zone(timezone)
    output.announce("a schedule", home)
    with quiet_prefect_logs():
        from txnflow.deployments.schedule import Schedule, next_tick, serve
        from txnflow.ops.retraining import Retraining

    next_tick(cron, timezone)  # refuses a wrong expression
    settings = _load_config(config, overrides or [])

    def serve_schedule(server: ServerUrls, display: Display) -> None:
        def on_ready(deployment_id: UUID, deployment: str) -> None:
            display.stop_waiting()
            url = f"{server.ui_url}/deployments/deployment/{deployment_id}"
            first_tick = next_tick(cron, timezone)
            output.emit({"deployment": deployment, "next_tick": first_tick, "url": url, "api_url": server.api_url})
            output.echo(f"Retraining {settings.name} on {cron!r}, next at {first_tick:%Y-%m-%d %H:%M %Z}.")
            login = f"  (to log in: {output.command_line(home, 'ui')})" if server.is_embedded else ""
            output.echo(f"Prefect: {url}{login}\nLeave this running; Ctrl-C stops it.")

        def on_tick(tick: "FlowRun") -> None:
            assert tick.state
            time = f"{tick.state.timestamp.astimezone(zone):%Y-%m-%d %H:%M:%S}"
            display.note(f"{time}  {tick.name}: {tick.state.name}. {tick.state.message or ''}".strip())

        serve(Schedule(home, settings.name, config.absolute(), overrides or [], cron, timezone), on_ready, on_tick)

    retraining = Retraining(home, settings.name)
    home.create()
    lock = retraining.schedule_lock
    if not lock.acquire():
        raise TxnflowError(
            f'"{settings.name}" is already scheduled by another process in this home. Stop that one, '
            "or give this config another name."
        )
    try:
        retraining.remember_pin(settings.pretrain.pinned)
        run_with_server(home, serve_schedule)
    except Stopped as stop:
        stop.add_note("The schedule is paused. The same command continues it, and makes up for any tick lost.")
        raise
    finally:
        lock.release()
