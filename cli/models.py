"""The commands that use a trained model: `score`, `embed`, `monitor`, `models` and `promote`."""

import csv
from collections.abc import Sequence
from contextlib import nullcontext
from enum import StrEnum
from functools import partial
from typing import Annotated

import typer

from txnflow.cli import output
from txnflow.cli.options import TargetOption
from txnflow.cli.progress import Display
from txnflow.cli.status import task_score
from txnflow.errors import ConfigError
from txnflow.evaluation.report.wording import NOTHING, count, short_time
from txnflow.inference.network_process import network_process
from txnflow.inference.request import ScoreRequest
from txnflow.store.home import Home

_UNHEALTHY_EXIT_CODE = 3

DataArgument = Annotated[str, typer.Argument(metavar="DATA", help="The events: a file, folder or glob.")]
ModelOption = Annotated[str, typer.Option("--model", metavar="MODEL", help="A RUN, a model's folder, or NAME@ALIAS.")]
OutputOption = Annotated[str, typer.Option("--output", "-o", metavar="FILE", help="A .parquet or .csv file to write.")]
# These two are lists, so that a second value is refused and does not silently replace the first.
HistoryOption = Annotated[
    list[str] | None, typer.Option(metavar="PATH", help="Earlier events. They are used for features and not written.")
]
LabelsOption = Annotated[
    list[str] | None, typer.Option(metavar="PATH", help="The known frauds: their ids, and when each became known.")
]
SinceOption = Annotated[str | None, typer.Option(metavar="TIME", help="Treat the rows of DATA before TIME as history.")]
AtOption = Annotated[str | None, typer.Option(metavar="TIME", help="Take each entity as it was just before TIME.")]
ForceOption = Annotated[bool, typer.Option("--force", help="Go on although the input would give wrong results.")]
ReadSettingOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="How to read files, as in data.on_bad_rows=skip. Repeatable."),
]


def score(
    home: Home,
    data: DataArgument,
    model: ModelOption,
    file: OutputOption,
    history: HistoryOption = None,
    labels: LabelsOption = None,
    since: SinceOption = None,
    target: TargetOption = None,
    at: AtOption = None,
    entities: Annotated[
        str | None, typer.Option(metavar="PATH", help="For a target, a file of the entities to score.")
    ] = None,
    reasons: Annotated[int | None, typer.Option(metavar="N", help="Mark the alerts, with up to N reasons.")] = None,
    alerts: Annotated[bool, typer.Option("--alerts", help="Write a ranked queue of the alerts.")] = False,
    top: Annotated[int | None, typer.Option(metavar="K", help="Write a ranked queue of the K highest scores.")] = None,
    by_entity: Annotated[bool, typer.Option("--by-entity", help="Queue only each entity's highest score.")] = False,
    columns: Annotated[list[str] | None, typer.Option(metavar="A,B", help="Input columns to add to the queue.")] = None,
    force: ForceOption = False,
    overrides: ReadSettingOption = None,
) -> None:
    """Score events for fraud, or events or entities for a target."""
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
        columns=column_names(columns),
        force=force,
    )
    with nullcontext() if reasons else network_process():  # reasons need the network in this process
        _write_results(home, model, request, file, overrides or (), embed=False)


class EmbeddingUnit(StrEnum):
    event = "event"
    entity = "entity"


def embed(
    home: Home,
    data: DataArgument,
    model: ModelOption,
    file: OutputOption,
    per: Annotated[
        EmbeddingUnit | None, typer.Option(help="One vector per event, or per entity (the default with --at).")
    ] = None,
    at: AtOption = None,
    history: HistoryOption = None,
    since: SinceOption = None,
    force: ForceOption = False,
    overrides: ReadSettingOption = None,
) -> None:
    """Write an embedding for each event or entity."""
    per_entity = per is EmbeddingUnit.entity or (per is None and at is not None)
    request = ScoreRequest(
        data, only_one("--history", history), since=since, at=at, last_event_only=per_entity, force=force
    )
    _write_results(home, model, request, file, overrides or (), embed=True)


def column_names(lines: list[str] | None) -> list[str]:
    """Each use of `--columns` is a line of CSV."""
    return [name for line in lines or () for name in next(csv.reader([line], skipinitialspace=True), [])]


def only_one(option: str, values: list[str] | None) -> str | None:
    if values and len(values) > 1:
        raise ConfigError(f"{option} is given {len(values)} times. For several files, give a folder or a quoted glob.")
    return values[0] if values else None


def _write_results(
    home: Home, model: str, request: ScoreRequest, file: str, overrides: Sequence[str], embed: bool
) -> None:
    from txnflow.inference.batch import score_to_file

    with Display("Loading the model") as display:
        on_live = partial(display.update, "embed" if embed else "score")
        summary = score_to_file(home, model, request, file, embed=embed, overrides=overrides, on_live=on_live)
    output.warn(*summary.warnings)
    output.emit(summary.as_json())
    subset = "" if summary.written in (None, summary.rows) else f"{summary.written:,} of "
    output.echo(f"Wrote {subset}{count(summary.rows, 'vector' if embed else 'score')} to {summary.output}")
    if summary.rows:
        output.echo_table(summary.facts())


def monitor(
    home: Home,
    data: DataArgument,
    model: ModelOption,
    file: Annotated[str, typer.Option("--output", "-o", metavar="PAGE", help="The .html report to write.")],
    history: HistoryOption = None,
    labels: Annotated[
        list[str] | None, typer.Option(metavar="PATH", help="The known frauds, or the target's label file.")
    ] = None,
    since: SinceOption = None,
    until: Annotated[str | None, typer.Option(metavar="TIME", help="When the period ends, if not at --as-of.")] = None,
    target: TargetOption = None,
    as_of: Annotated[
        str | None, typer.Option(metavar="TIME", help="When the events and labels were exported, if not now.")
    ] = None,
    overrides: ReadSettingOption = None,
) -> None:
    """Check new data for drift and for worse model performance.

    It compares the events, scores and labels with the model's test period, and exits with 3 if it finds a problem.
    """
    from txnflow.ops import monitoring

    request = ScoreRequest(
        data, only_one("--history", history), only_one("--labels", labels), since, target, until=until
    )
    with Display("Loading the model") as display:
        on_live = partial(display.update, "monitor")
        report = monitoring.monitor(home, model, request, file, as_of=as_of, overrides=overrides or (), on_live=on_live)
    output.warn(*report.notes)
    output.emit(report.model_dump())
    output.echo("Nothing looks wrong." if report.healthy else "\n".join(report.findings))
    output.echo(f"Wrote {report.output}")
    if not report.healthy:
        raise typer.Exit(_UNHEALTHY_EXIT_CODE)


def models(
    home: Home, name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="List only this model.")] = None
) -> None:
    """List the registered models, with their aliases, test metrics and test periods."""
    from txnflow.ops.tracking.model_references import list_models

    versions = list_models(home, name)
    output.emit({"models": versions})
    if not versions:
        output.echo("No model is registered. Train one: txnflow run")
        return
    rows = []
    for version in versions:
        metric = version["metric"]
        tests = [(None, metric, version["test"].get(metric), version["test_period"])] if metric else []
        for target, by_metric in version["targets"].items():
            period = version["target_test_periods"].get(target)
            tests += [(target, metric, value, period) for metric, value in by_metric.items()]
        cells = [(task_score(task, metric, value), _show_period(period)) for task, metric, value, period in tests]
        model = (f"{version['name']}@v{version['version']}", ", ".join(version["aliases"]), version["run"] or "")
        for line, figure_and_period in enumerate(cells or [("", "")]):
            rows.append((*(("", "", "") if line else model), *figure_and_period))
    output.echo_table(rows, ["model", "aliases", "run", "test figure", "test period"])
    if len({row[-1] for row in rows} - {"", NOTHING}) > 1:
        output.echo(
            "Compare figures only within one test period. `txnflow retrain` compares models on the same examples."
        )


def _show_period(period: dict[str, int | float | str] | None) -> str:
    return f"{short_time(period['start'])} to {short_time(period['end'])}" if period else NOTHING


def promote(
    home: Home,
    model: Annotated[
        str,
        typer.Argument(metavar="MODEL", help="A RUN, a model's folder, NAME@ALIAS or NAME@v3. With --rollback: NAME."),
    ],
    alias: Annotated[
        str | None, typer.Option("--alias", metavar="ALIAS", help="The alias to move. By default champion.")
    ] = None,
    rollback: Annotated[bool, typer.Option("--rollback", help="Return the alias to its previous version.")] = False,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="Register it under this name. A folder needs one.")
    ] = None,
) -> None:
    """Point an alias at a model, or roll the alias back."""
    from txnflow.ops.tracking.model_references import roll_back, set_alias

    move = roll_back(home, name or model, alias) if rollback else set_alias(home, model, alias, name)
    version = move.version
    result = {"name": version.name, "alias": move.alias, "version": version.number, "run": version.run}
    output.emit(result | {"previous_version": move.previous.number if move.previous else None})
    reference = f"{version.name}@{move.alias}"
    description = f"version {version.number}" + (f" (run {version.run})" if version.run else "")
    if move.previous is None:
        output.echo(f"{reference} is now {description}.")
    elif move.previous.number == version.number:
        output.echo(f"{reference} is already {description}.")
    else:
        output.echo(f"{reference} is now {description}. It was version {move.previous.number}.")
        alias_option = [] if move.alias == "champion" else ["--alias", move.alias]
        output.echo(f"To undo: {output.command_line(home, 'promote', move.previous, *alias_option)}")
