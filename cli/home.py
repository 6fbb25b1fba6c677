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
from txnflow.cli.progress import Display
from txnflow.config.addresses import is_address
from txnflow.deployments.dashboards import dashboard, link_curves, login_page
from txnflow.errors import ConfigError
from txnflow.flows.connection import connect
from txnflow.flows.login import login_link, secret_file, using_secret
from txnflow.masking import without_secrets
from txnflow.ops.tracking.client import has_mlflow, is_database, tracking_uri
from txnflow.store.checkpoints import describe
from txnflow.store.home import Home
from txnflow.store.manifest import MANIFEST

_REFRESH_SECONDS = 5
_BUCKET_REFRESH_SECONDS = 60
_KEEP = 5


def inspect(
    home: Home,
    target: Annotated[
        str, typer.Argument(metavar="TARGET", help="A checkpoint, stage or model folder, a RUN, or NAME@ALIAS.")
    ],
) -> None:
    """Show a checkpoint's step, fingerprints and parent stages."""
    if "@" in target and not is_address(target) and not os.path.exists(target):  # noqa: PTH110 (Path.exists raises for a long name)
        from txnflow.ops.tracking.model_references import locate_model

        folder = locate_model(home, target)
        target = home.address(folder) if home.storage.exists(folder / MANIFEST) else str(folder)
    details = describe(home, target)
    output.emit(details)
    rows = [
        ("folder", details["path"]),
        ("stage", f"{details['stage']}, key {details['key']}"),
        ("step", details["step"]),
        ("tags", ", ".join(details["tags"])),
    ]
    for parent in details["parents"]:
        step = "" if parent["step"] is None else f", step {parent['step']}"
        rows.append(("parent", f"{parent['stage']}, key {parent['key']}{step}"))
    rows += [
        ("checkpoints", ", ".join(f"step {step}" for step in details["checkpoints"])),
        ("files", f"{len(details['files'])}, all intact" if details["whole"] else f"damaged: {details['damage']}"),
        ("written by", f"txnflow {details['version']}, format {details['format']}"),
    ]
    output.echo_table((label, value) for label, value in rows if value not in ("", None))
    for name, fingerprint in details["fingerprints"].items():
        output.echo(f"\n{name} fingerprint {fingerprint['digest']}", "bold")
        output.echo_table((f"  {field}", value) for field, value in fingerprint["fields"].items())


def ui(
    home: Home, browser: Annotated[bool, typer.Option(help="Open the pages in a browser, if there is one.")] = True
) -> None:
    """Open the Prefect, MLflow and TensorBoard dashboards.

    They listen on 127.0.0.1 until you stop the command, behind a login that it does for you.
    """
    if not home.path.is_dir():
        raise ConfigError(f"There is no home at {home.path}. Name one with --home DIR, or start one: txnflow run")
    output.announce("the dashboards", home)
    with ExitStack() as stack:
        secret = stack.enter_context(using_secret(home))
        with Display("starting Prefect, MLflow and TensorBoard"):
            dashboards = [stack.enter_context(dashboard(home, "tensorboard"))]
            if has_mlflow(home, None) and is_database(tracking_uri(home)):
                dashboards.append(stack.enter_context(dashboard(home, "mlflow")))
            server = stack.enter_context(connect(home))
            from txnflow.flows.lifecycle import mark_dead_runs

            mark_dead_runs(home)
            while not all(started.is_ready() for started in dashboards):
                time.sleep(0.2)
        urls = {"prefect": server.ui_url}
        if has_mlflow(home, None):
            urls["mlflow"] = without_secrets(tracking_uri(home))
        urls |= {started.name: started.url for started in dashboards}
        output.emit(urls | {"api_url": server.api_url, "secret_file": secret_file(home)})
        urls["tensorboard"] += "/?tagFilter=loss"  # otherwise it opens on pages of diagnostics
        if sys.stdout.isatty():  # anything else may be a log
            protected = [started.name for started in dashboards] + (["prefect"] if server.is_embedded else [])
            links = urls | {name: login_link(urls[name], secret) for name in protected}
            # Without a desktop, `webbrowser` would start a text browser in this terminal.
            has_desktop = sys.platform == "darwin" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
            if browser and has_desktop:
                for name, link in links.items():
                    webbrowser.open(login_page(home, name, link).as_uri())
            else:
                urls = links
        rows = [
            ("Prefect", urls["prefect"], "runs, their logs, reports and schedules"),
            ("MLflow", urls.get("mlflow", "none: set MLFLOW_TRACKING_URI"), "settings, metrics and registered models"),
            ("TensorBoard", urls["tensorboard"], "training curves"),
        ]
        output.echo_table(rows)
        output.echo(f"If a page asks you to log in, the USER:PASSWORD is in {secret_file(home)}\nCtrl-C stops them.")
        while True:
            time.sleep(_BUCKET_REFRESH_SECONDS if home.uri else _REFRESH_SECONDS)
            link_curves(home)
            for started in dashboards:
                started.check()


def clean(
    home: Home,
    keep: Annotated[
        int, typer.Option(min=0, metavar="N", help="Keep the newest N finished and N unfinished runs of each name.")
    ] = _KEEP,
    yes: Annotated[bool, typer.Option("--yes", help="Delete the files. Without this flag, only list them.")] = False,
) -> None:
    """List old runs and unused files, and delete them with --yes.

    It keeps the newest runs, and whatever an alias, a pretrain.from, a study, a search or a running process needs.
    """
    from txnflow.ops.cleaning import free, unneeded_items
    from txnflow.ops.tracking.model_references import runs_with_aliases

    items = unneeded_items(home, keep, set())
    if any(item.kind == "run" for item in items):  # asking MLflow takes seconds
        items = unneeded_items(home, keep, runs_with_aliases(home))
    if yes:
        items = free(home, items)
    total = sum(item.bytes for item in items)
    output.emit({"deleted": yes, "bytes": total, "items": [asdict(item) for item in items]}, home)
    if not items:
        output.echo(f"Nothing to free in {home}." + (" To keep fewer runs: --keep N" if keep > 1 else ""))
        return
    output.echo_table(
        [(item.kind, item.path.relative_to(home.path), output.size(item.bytes)) for item in items], right=[2]
    )
    keep_option = [] if keep == _KEEP else ["--keep", keep]
    command = output.command_line(home, "clean", *keep_option, "--yes")
    output.echo(f"Freed {output.size(total)}." if yes else f"To free these {output.size(total)}: {command}")
