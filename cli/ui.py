"""`txnflow ui`."""

import os
import sys
import time
import webbrowser
from contextlib import ExitStack
from typing import Annotated

import typer

from txnflow.cli import output
from txnflow.cli.options import HomeOption, JsonOption
from txnflow.training.errors import ConfigError
from txnflow.training.store.home import Home

_REFRESH_SECONDS = 5


def ui(
    browser: Annotated[bool, typer.Option(help="Open the pages in a browser, where there is a desktop.")] = True,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Serve Prefect, MLflow and TensorBoard for a home.

    They listen on 127.0.0.1, until stopped.
    """
    from txnflow.cli.progress import Display
    from txnflow.deployments.connection import connect
    from txnflow.deployments.dashboards import link_curves, mlflow_dashboard, tensorboard_dashboard
    from txnflow.training.tracking.location import is_database, tracking_uri, without_secrets

    place = Home.find(home)
    if not place.path.is_dir():
        raise ConfigError(f"There is no home at {place.path}. Name one with --home DIR, or start one: txnflow run")
    with ExitStack() as stack:
        with Display() as display:
            display.waiting("starting Prefect, MLflow and TensorBoard")
            dashboards = [stack.enter_context(tensorboard_dashboard(place))]
            if is_database(tracking_uri(place)):
                dashboards.append(stack.enter_context(mlflow_dashboard(place)))
            connection = stack.enter_context(connect(place))
            from txnflow.flows.lifecycle import mark_dead_runs

            mark_dead_runs(place)
            while not all(dashboard.is_ready() for dashboard in dashboards):
                time.sleep(0.2)
        urls = {"prefect": connection.ui_url, "mlflow": without_secrets(tracking_uri(place))}
        urls |= {dashboard.name: dashboard.url for dashboard in dashboards}
        output.emit(urls | {"api_url": connection.api_url})
        urls["tensorboard"] += "/?tagFilter=loss"  # else it opens on pages of diagnostics
        output.say_table(
            [],
            [
                ("Prefect", urls["prefect"], "runs, their logs, reports and schedules"),
                ("MLflow", urls["mlflow"], "settings, metrics and registered models"),
                ("TensorBoard", urls["tensorboard"], "training curves"),
            ],
        )
        output.say("Ctrl-C stops them.")
        if browser and sys.stdout.isatty() and _has_desktop():
            for url in urls.values():
                webbrowser.open(url)
        while True:
            time.sleep(_REFRESH_SECONDS)
            link_curves(place)
            for dashboard in dashboards:
                dashboard.check()


def _has_desktop() -> bool:
    """Without one, `webbrowser` would start a text browser in this terminal."""
    return sys.platform == "darwin" or bool(os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))
