"""`txnflow serve` and `log`: online scoring, and exporting what the server has seen."""

import json
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from txnflow.cli import output
from txnflow.cli.models import (
    ForceOption,
    LabelsOption,
    ModelOption,
    OutputOption,
    ReadSettingOption,
    column_names,
    only_one,
)
from txnflow.errors import ConfigError
from txnflow.store.home import HOST, Home

if TYPE_CHECKING:
    from txnflow.inference.server.engine import Engine

StateOption = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Where the server keeps its events. By default in the home.")
]


def serve(
    home: Home,
    model: ModelOption,
    history: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH", help="Earlier events. Needed only the first time, or to correct them."),
    ] = None,
    labels: LabelsOption = None,
    state: StateOption = None,
    shadow: Annotated[str | None, typer.Option(metavar="MODEL", help="A model whose scores are only logged.")] = None,
    columns: Annotated[
        list[str] | None, typer.Option(metavar="A,B", help="Columns to store beside those that the model reads.")
    ] = None,
    archive: Annotated[
        str | None,
        typer.Option(
            metavar="DURATION", help="How long to keep events, scores and labels for the log. At first 1825d."
        ),
    ] = None,
    force: ForceOption = False,
    host: Annotated[str, typer.Option(help="Where to listen. Beyond this machine, set TXNFLOW_TOKEN.")] = HOST,
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="The port. 0 picks a free one.")] = 8700,
    overrides: ReadSettingOption = None,
) -> None:
    """Score events over HTTP as they happen."""
    from txnflow.inference.server import process
    from txnflow.inference.server.engine import Engine, watchers_by_role
    from txnflow.inference.server.options import ServerOptions, parse_archive

    models = watchers_by_role(home, model, shadow)
    options = ServerOptions(
        state=state,
        history=only_one("--history", history),
        labels=only_one("--labels", labels),
        columns=column_names(columns),
        archive=parse_archive(archive),
        force=force,
        overrides=["runtime.threads=1", *(overrides or ())],
    )

    def start() -> Engine:
        output.note("Loading the model and its history")
        return Engine(models, options, output.warn, output.note)

    process.serve(host, port, start, _announce)


def _announce(url: str, engine: "Engine") -> None:
    from txnflow.inference.server.engine import MAIN
    from txnflow.inference.server.tables import example_event

    main = engine.models[MAIN]
    events = len(main.features)
    output.emit({"url": url, "model": main.version, "model_key": main.key, "state": engine.folder, "events": events})
    event = example_event(main.config.data, main.parser.required_columns, engine.now)
    body = json.dumps({"events": [event], "reasons": 3})
    output.echo(f"Serving {main.version} at {url}, with {events:,} events in {engine.folder}")
    output.echo(f"To score an event, which is then kept:\n  curl {url}/score -d {shlex.quote(body)}")


def log(
    home: Home,
    file: OutputOption,
    model: Annotated[str | None, typer.Option(metavar="MODEL", help="The model that the server runs.")] = None,
    state: StateOption = None,
    since: Annotated[str | None, typer.Option(metavar="TIME", help="Leave out the events before TIME.")] = None,
) -> None:
    """Export a server's events, labels and scores."""
    from txnflow.inference.server.log import export_log
    from txnflow.inference.server.model_watcher import ModelWatcher

    if state is None and model is None:
        raise ConfigError("Say which server's log: give its --model, or its --state if it has one.")
    export = export_log(state or ModelWatcher(home, str(model)).default_state_folder(), file, since)
    output.warn(*export.warnings)
    output.emit(export.model_dump())
    period = f" from {export.since} on" if export.scored else ""
    output.echo(
        f"Wrote {export.rows:,} events to {export.output}, of which the server scored {export.scored:,}{period}"
    )
    if export.labels:
        output.echo(f"Wrote when each fraud became known to {export.labels}")
