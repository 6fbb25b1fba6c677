"""The commands that take a trained model."""

import csv
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from txnflow.cli import output
from txnflow.cli.options import HomeOption, JsonOption, TargetOption
from txnflow.cli.status import task_figure
from txnflow.errors import ConfigError
from txnflow.store.home import Home

if TYPE_CHECKING:
    from txnflow.inference.summary import Summary

_UNHEALTHY = 3

DataArgument = Annotated[str, typer.Argument(metavar="DATA", help="The events: a file, folder or glob.")]
ModelOption = Annotated[str, typer.Option("--model", metavar="MODEL", help="A RUN, a model's folder, or NAME@ALIAS.")]
OutputOption = Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="Where to write: .parquet or .csv.")]
# Lists, so that a second one is refused and does not silently replace the first.
HistoryOption = Annotated[
    list[str] | None,
    typer.Option("--history", metavar="PATH", help="Earlier events, which inform and are not written."),
]
LabelsOption = Annotated[
    list[str] | None,
    typer.Option("--labels", metavar="PATH", help="The known frauds, by id and the time each became known."),
]
SinceOption = Annotated[
    str | None, typer.Option("--since", metavar="TIME", help="Treat the rows of DATA before TIME as history.")
]
AtOption = Annotated[
    str | None, typer.Option("--at", metavar="TIME", help="Ask about each entity as it was just before TIME.")
]
ReadingOption = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="Change how files are read, such as data.on_bad_rows=skip. Repeatable."
    ),
]


def score(
    data: DataArgument,
    model: ModelOption,
    file: OutputOption,
    history: HistoryOption = None,
    labels: LabelsOption = None,
    since: SinceOption = None,
    target: TargetOption = None,
    at: AtOption = None,
    entities: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="For a target: whom to ask about, with its label file's own columns."),
    ] = None,
    reasons: Annotated[
        int | None, typer.Option(metavar="N", help="Also say what is an alert, and give each up to N reasons.")
    ] = None,
    alerts: Annotated[bool, typer.Option("--alerts", help="Write a ranked queue of the alerts.")] = False,
    top: Annotated[int | None, typer.Option(metavar="K", help="Write a ranked queue of the K highest scores.")] = None,
    by_entity: Annotated[bool, typer.Option("--by-entity", help="In the queue, only each entity's highest.")] = False,
    columns: Annotated[
        list[str] | None,
        typer.Option(metavar="NAMES", help="Input columns for the queue, with commas between."),
    ] = None,
    overrides: ReadingOption = None,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Score events for fraud, or entities for a target."""
    from txnflow.cli.progress import Display
    from txnflow.inference.batch import write_file
    from txnflow.inference.request import ScoreRequest

    names = [name for given in columns or () for name in next(csv.reader([given], skipinitialspace=True), [])]
    request = ScoreRequest(
        data,
        history=only_one("--history", history),
        labels=only_one("--labels", labels),
        since=since,
        target=target,
        at=at,
        entities=entities,
        reasons=reasons,
        alerts=alerts,
        top=top,
        by_entity=by_entity,
        columns=names,
    )
    with Display() as display:
        display.waiting("Loading the model")
        summary = write_file(
            Home.find(home),
            model,
            request,
            file,
            overrides=overrides or (),
            on_live=lambda live: display.update("score", live),
        )
    show(summary, "score")


def only_one(option: str, given: list[str] | None) -> str | None:
    if given and len(given) > 1:
        raise ConfigError(f"{option} is given {len(given)} times. For several files, give a folder or a quoted glob.")
    return given[0] if given else None


def show(summary: "Summary", thing: str) -> None:
    for warning in summary.warnings:
        output.warn(warning)
    output.emit(summary.as_json())
    some = "" if summary.written in (None, summary.rows) else f"{summary.written:,} of "
    output.echo(f"Wrote {some}{summary.rows:,} {thing}{'s' * (summary.rows != 1)} to {summary.output}")
    if summary.rows:
        output.echo_table([], summary.facts())


class Per(StrEnum):
    event = "event"
    entity = "entity"


def embed(
    data: DataArgument,
    model: ModelOption,
    file: OutputOption,
    per: Annotated[
        Per | None, typer.Option(help="A vector per event, or per entity at its last event, as with --at.")
    ] = None,
    at: AtOption = None,
    history: HistoryOption = None,
    since: SinceOption = None,
    overrides: ReadingOption = None,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write the backbone's vector for each event or entity."""
    from txnflow.cli.progress import Display
    from txnflow.inference.batch import write_file
    from txnflow.inference.request import ScoreRequest

    last_event_only = per is Per.entity or (per is None and at is not None)
    request = ScoreRequest(data, only_one("--history", history), since=since, at=at, last_event_only=last_event_only)
    with Display() as display:
        display.waiting("Loading the model")
        summary = write_file(
            Home.find(home),
            model,
            request,
            file,
            embed=True,
            overrides=overrides or (),
            on_live=lambda live: display.update("embed", live),
        )
    show(summary, "vector")


def monitor(
    data: DataArgument,
    model: ModelOption,
    file: Annotated[Path, typer.Option("--output", "-o", metavar="PAGE", help="Where to write: .html.")],
    history: HistoryOption = None,
    labels: Annotated[
        list[str] | None,
        typer.Option("--labels", metavar="PATH", help="The known frauds, or the label file of a target that has one."),
    ] = None,
    since: SinceOption = None,
    target: TargetOption = None,
    as_of: Annotated[
        str | None, typer.Option(metavar="TIME", help="When the labels were extracted. By default now.")
    ] = None,
    overrides: ReadingOption = None,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check a period's events, scores and labels against the model's test. Exits with 3 if unhealthy."""
    from txnflow.cli.progress import Display
    from txnflow.inference.request import ScoreRequest
    from txnflow.ops import monitoring

    request = ScoreRequest(data, only_one("--history", history), only_one("--labels", labels), since, target)
    with Display() as display:
        display.waiting("Loading the model")
        report = monitoring.monitor(
            Home.find(home),
            model,
            request,
            file,
            as_of=as_of,
            overrides=overrides or (),
            on_live=lambda live: display.update("monitor", live),
        )
    for note in report.notes:
        output.warn(note)
    output.emit(report.model_dump())
    output.echo("Nothing looks wrong." if report.healthy else "\n".join(report.findings))
    output.echo(f"Wrote {report.output}")
    if not report.healthy:
        raise typer.Exit(_UNHEALTHY)


def models(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="By default every name of the home.")] = None,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """List registered versions, their aliases and their figures."""
    from txnflow.ops.tracking.model_references import list_models

    versions = list_models(Home.find(home), name)
    output.emit({"models": versions})
    if not versions:
        output.echo("No model is registered. Train one: txnflow run")
        return
    rows = []
    for version in versions:
        metric = version["metric"]
        figures = [task_figure(None, metric, version["test"].get(metric))] if metric else []
        for target, by_metric in version["targets"].items():
            figures += [task_figure(target, metric, value) for metric, value in by_metric.items()]
        model = f"{version['name']}@v{version['version']}"
        rows.append((model, ", ".join(version["aliases"]), version["run"] or "", ", ".join(figures)))
    output.echo_table(["model", "aliases", "run", "test figures"], rows)


def promote(
    model: Annotated[
        str,
        typer.Argument(metavar="MODEL", help="A RUN, a model's folder, NAME@ALIAS or NAME@v3. With --rollback: NAME."),
    ],
    alias: Annotated[
        str | None, typer.Option("--alias", metavar="ALIAS", help="The alias to move. By default champion.")
    ] = None,
    rollback: Annotated[
        bool, typer.Option("--rollback", help="Return the alias to the version that had it before.")
    ] = False,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="Register it under this name. A folder needs one.")
    ] = None,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Give a model an alias by hand, or roll an alias back."""
    from txnflow.ops.tracking.model_references import roll_back, set_alias

    where = Home.find(home)
    move = roll_back(where, name or model, alias) if rollback else set_alias(where, model, alias, name)
    now, before = move.version, move.previous
    output.emit(
        {
            "name": now.name,
            "alias": move.alias,
            "version": now.number,
            "run": now.run,
            "previous_version": before and before.number,
        }
    )
    described = f"version {now.number}" + (f" (run {now.run})" if now.run else "")
    if before and before.number == now.number:
        output.echo(f"{now.name}@{move.alias} is already {described}.")
        return
    output.echo(
        f"{now.name}@{move.alias} is now {described}." + (f" It was version {before.number}." if before else "")
    )
    if before:
        other = [] if move.alias == "champion" else ["--alias", move.alias]
        output.echo(f"To undo: {output.command_line(where, 'promote', before, *other)}")
