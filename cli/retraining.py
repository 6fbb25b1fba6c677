"""`txnflow retrain` and `schedule`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any
from uuid import UUID
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import typer

from txnflow.cli import output
from txnflow.cli.options import ConfigArgument, HomeOption, JsonOption, SetOption
from txnflow.config import Config, load_config
from txnflow.errors import ConfigError, Stopped, TxnflowError
from txnflow.masking import without_secrets
from txnflow.ops.retraining import Retraining, check_that_it_rolls
from txnflow.store.home import Home
from txnflow.store.runs import Run

if TYPE_CHECKING:
    from prefect.client.schemas.objects import FlowRun

    from txnflow.flows.connection import ServerUrls


def retrain(
    config: ConfigArgument, overrides: SetOption = None, home: HomeOption = None, as_json: JsonOption = False
) -> None:
    """Train if anything changed, and challenge the champion.

    It is one tick of `txnflow schedule`. The alias moves only if promotion.enabled is set.
    """
    from txnflow.cli.progress import attend
    from txnflow.cli.status import run_answer, say_results

    place = Home.find(home)
    output.announce("a retraining", place)
    load_for_retraining(config, overrides or [])

    def call_flow(_: object) -> dict[str, Any]:
        from txnflow.flows.retraining import retrain as retraining_flow

        return retraining_flow(str(config.absolute()), overrides or [], str(place.path))

    try:
        answer = attend(place, call_flow)
    except TxnflowError as error:
        if error.retryable or error.exit_code > 128:
            error.add_note("To continue, run the same command again.")
        raise
    if answer["run"]:
        run = Run(place, answer["run"])
        answer |= run_answer(run)
        say_results(run)
        output.echo()
    output.emit(answer)
    output.echo(answer["message"])


def load_for_retraining(config: Path, overrides: list[str]) -> Config:
    """Refuse now what would otherwise fail at the first tick."""
    from txnflow.data.sources.source import local_files

    for override in overrides:
        if without_secrets(override) != override:
            raise ConfigError(
                f"--set {without_secrets(override)}: Prefect would store this secret with the flow's parameters. "
                "Put it in MLFLOW_TRACKING_URI, or in the config."
            )
    settings = load_config(config, overrides)
    check_that_it_rolls(settings)
    local_files(settings.data.path)
    return settings


def schedule(
    config: ConfigArgument,
    cron: Annotated[str, typer.Option(metavar="EXPR", help='When to retrain, such as "0 2 * * *" for 02:00 daily.')],
    timezone: Annotated[str, typer.Option(metavar="TZ", help="The zone of --cron, such as Europe/Paris.")] = "UTC",
    overrides: SetOption = None,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Retrain on a schedule, until stopped.

    Each tick is a `txnflow retrain CONFIG`, and reads CONFIG afresh.
    """
    from txnflow.cli.progress import Display, attend
    from txnflow.flows.connection import quiet_prefect_logs

    place, zone, display = Home.find(home), _zone(timezone), Display()
    output.announce("a schedule", place)
    with quiet_prefect_logs():
        from txnflow.deployments.schedule import Schedule, next_tick, serve

    next_tick(cron, timezone)
    settings = load_for_retraining(config, overrides or [])
    retraining = Retraining(place, settings.name)

    def on_tick(tick: "FlowRun") -> None:
        assert tick.state
        when, message = tick.state.timestamp.astimezone(zone), tick.state.message or ""
        display.note(f"{when:%Y-%m-%d %H:%M:%S}  {tick.name}: {tick.state.name}. {message}".strip())

    def call_flow(connection: "ServerUrls") -> None:
        def on_ready(deployment_id: UUID, deployment: str) -> None:
            display.waiting(None)
            url, first = f"{connection.ui_url}/deployments/deployment/{deployment_id}", next_tick(cron, timezone)
            output.emit({"deployment": deployment, "next_tick": first, "url": url, "api_url": connection.api_url})
            output.echo(f"Retraining {settings.name} on {cron!r}, next at {first:%Y-%m-%d %H:%M %Z}.")
            output.echo(f"Prefect: {url}\nLeave this running; Ctrl-C stops it.")

        serve(Schedule(place, settings.name, config.absolute(), overrides or [], cron, timezone), on_ready, on_tick)

    lock = retraining.schedule_lock
    if not lock.acquire():
        raise TxnflowError(
            f'"{settings.name}" is already scheduled by another process in this home. Stop that one, '
            "or give this config another name."
        )
    try:
        retraining.remember_pin(settings.pretrain.pinned)
        attend(place, call_flow, display)
    except Stopped as stop:
        stop.add_note("The schedule is paused. The same command continues it, and makes up for any tick lost.")
        raise
    finally:
        lock.release()


def _zone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ConfigError(f'--timezone "{name}" is not a known zone. Write one such as UTC or Europe/Paris.') from None
