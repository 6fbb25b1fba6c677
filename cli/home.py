"""`txnflow inspect`, `ui` and `clean`: looking into a home, and freeing its space."""

import os
import sys
import time
import webbrowser
from contextlib import ExitStack
from dataclasses import asdict
from typing import Annotated

import typer

from txnflow.cli import output
from txnflow.cli.options import HomeOption, JsonOption
from txnflow.errors import ConfigError
from txnflow.ops.cleaning import free, unneeded
from txnflow.store.checkpoints import describe
from txnflow.store.home import Home

_REFRESH_SECONDS = 5
_KEEP = 5


def inspect(
    target: Annotated[
        str, typer.Argument(metavar="TARGET", help="A checkpoint, stage or model folder, a RUN, or NAME@ALIAS.")
    ],
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show a checkpoint's step, fingerprints and parents."""
    place = Home.find(home)
    if "@" in target and not os.path.exists(target):  # noqa: PTH110 (Path.exists raises for a long name)
        from txnflow.ops.tracking.model_references import locate_model

        target = str(locate_model(place, target))
    found = describe(place, target)
    output.emit(found)
    rows = [
        ("folder", found["path"]),
        ("stage", f"{found['stage']}, key {found['key']}"),
        ("step", "" if found["step"] is None else found["step"]),
        ("tags", ", ".join(found["tags"])),
        *(
            ("parent", f"{parent['stage']}, key {parent['key']}{_at_step(parent['step'])}")
            for parent in found["parents"]
        ),
        ("checkpoints", ", ".join(f"step {step}" for step in found["checkpoints"])),
        ("files", f"{len(found['files'])}, all whole" if found["whole"] else f"damaged: {found['damage']}"),
        ("written by", f"txnflow {found['version']}, format {found['format']}"),
    ]
    output.echo_table([], [row for row in rows if row[1] != ""])
    for name, fingerprint in found["fingerprints"].items():
        output.echo(f"\n{name} fingerprint {fingerprint['digest']}", "bold")
        output.echo_table([], [(f"  {field}", value) for field, value in fingerprint["fields"].items()])


def _at_step(step: int | None) -> str:
    return "" if step is None else f", step {step}"


def ui(
    browser: Annotated[bool, typer.Option(help="Open the pages in a browser, where there is a desktop.")] = True,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Serve Prefect, MLflow and TensorBoard for a home.

    They listen on 127.0.0.1, until stopped.
    """
    place = Home.find(home)
    if not place.path.is_dir():
        raise ConfigError(f"There is no home at {place.path}. Name one with --home DIR, or start one: txnflow run")
    output.announce("the dashboards", place)
    from txnflow.cli.progress import Display
    from txnflow.deployments.dashboards import link_curves, mlflow_dashboard, tensorboard_dashboard
    from txnflow.flows.connection import connect
    from txnflow.masking import without_secrets
    from txnflow.ops.tracking.client import is_database, tracking_uri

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
        output.echo_table(
            [],
            [
                ("Prefect", urls["prefect"], "runs, their logs, reports and schedules"),
                ("MLflow", urls["mlflow"], "settings, metrics and registered models"),
                ("TensorBoard", urls["tensorboard"], "training curves"),
            ],
        )
        output.echo("Ctrl-C stops them.")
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


def clean(
    keep: Annotated[
        int, typer.Option(min=0, metavar="N", help="How many finished, and unfinished, runs of each name to keep.")
    ] = _KEEP,
    yes: Annotated[bool, typer.Option("--yes", help="Delete it. Without this, nothing is changed.")] = False,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show, and with --yes free, what nothing needs any more.

    The newest runs stay, as does whatever an alias, a pretrain.from, a study or a live process needs.
    """
    from txnflow.ops.tracking.model_references import runs_with_aliases

    place = Home.find(home)
    items = unneeded(place, keep, set())
    if any(item.kind == "run" for item in items):  # asking MLflow takes seconds
        items = unneeded(place, keep, runs_with_aliases(place))
    if yes:
        items = free(place, items)
    total = sum(item.bytes for item in items)
    output.emit({"deleted": yes, "bytes": total, "items": [asdict(item) for item in items]})
    if not items:
        output.echo(f"Nothing to free in {place.path}." + (" To keep fewer runs: --keep N" if keep > 1 else ""))
        return
    rows = [(item.kind, item.path.relative_to(place.path), output.size(item.bytes)) for item in items]
    output.echo_table([], rows, right=[2])
    command = output.command_line(place, "clean", *([] if keep == _KEEP else ["--keep", keep]), "--yes")
    output.echo(f"Freed {output.size(total)}." if yes else f"To free these {output.size(total)}: {command}")
