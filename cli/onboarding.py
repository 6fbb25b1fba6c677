"""`txnflow init` and `check`: from a table to a config that is known to read it."""

import re
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from txnflow.cli import output
from txnflow.cli.options import ConfigArgument, HomeOption, JsonOption, SetOption
from txnflow.errors import ConfigError

if TYPE_CHECKING:
    from txnflow.config.data import DataConfig
    from txnflow.onboarding.check import CheckResult, ColumnCheck

_FORMATS = {"dmy": "day first", "mdy": "month first", "ymd": "year first", "comma": "with a decimal comma"}


def init(
    data: Annotated[str, typer.Argument(metavar="DATA", help="A file, a folder or a quoted glob.")],
    target: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="CONFIG", help="Where to write. By default DATA's name, .yaml."),
    ] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="A setting not to guess, such as data.entity=card."),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace CONFIG if it exists.")] = False,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write a config for a table."""
    from txnflow.onboarding.draft import show
    from txnflow.onboarding.init import draft_config, table_name
    from txnflow.store.files import write_text

    target = target or Path(f"{table_name(data)}.yaml")
    _refuse_to_replace(target, force)
    draft = draft_config(data, target.parent, overrides or ())
    _refuse_to_replace(target, force)  # profiling a large table takes a while
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        write_text(target, draft.text())
    except OSError as error:
        raise ConfigError(f"Cannot write {target}: {error.strerror}. Choose another place with -o.") from None

    output.emit(
        {
            "config": target.absolute(),
            "data": draft.ordered(),
            "split": draft.split,
            "targets": draft.targets,
            "guesses": draft.guesses,
            "left_out": draft.left_out,
            "warnings": draft.warnings,
        }
    )
    settings = draft.ordered() | {f"targets.{name}": each for name, each in draft.targets.items()} | draft.split
    output.echo_table([], [(key, show(value)) for key, value in settings.items()])
    for title, reasons in (("Guessed; please check", draft.guesses), ("Left out", draft.left_out)):
        if reasons:
            output.echo(f"\n{title}:", "bold")
            output.echo_table([], [(f"  {name}", reason) for name, reason in reasons.items()])
    output.echo()
    for note in (*draft.target_notes, *draft.split_notes):
        if note not in draft.warnings:
            output.echo(note)
    for warning in draft.warnings:
        output.warn(warning)
    output.echo(f"Wrote {target}. Next: {shlex.join(['txnflow', 'run', str(target)])}")


def _refuse_to_replace(target: Path, force: bool) -> None:
    if target.is_dir():
        raise ConfigError(f"{target} is a folder. Give -o the name of a file, such as {target / 'config.yaml'}.")
    if target.exists() and target.suffix.lower() not in (".yaml", ".yml"):
        raise ConfigError(f"{target} exists and is not a config. Choose another name with -o.")
    if target.exists() and not force:
        raise ConfigError(f"{target} exists. Choose another name with -o, or replace it with --force.")


def check(
    config: ConfigArgument, overrides: SetOption = None, home: HomeOption = None, as_json: JsonOption = False
) -> None:
    """Read the data and say what was understood."""
    from txnflow.config import load_config
    from txnflow.store.home import Home

    settings = load_config(config, overrides or ())
    from txnflow.onboarding.check import check_data

    result = check_data(settings, Home.find(home).path / "checks" / f"{config.stem}.bad_rows.csv")
    output.emit(result.model_dump(mode="json"))
    _say_totals(result, settings.data, bool(settings.targets))
    _say_columns(result)
    _say_periods(result, settings.data.labelled)
    _say_targets(result)
    for warning in result.warnings:
        output.warn(warning)


def _say_totals(result: "CheckResult", data: "DataConfig", has_targets: bool) -> None:
    skipped = f", and {result.skipped:,} skipped" if result.skipped else ""
    time = f"{result.first_time} to {result.last_time}" + (f" ({data.time_format})" if data.time_unit else "")
    lines = [
        ("events", f"{result.rows:,}{skipped}"),
        ("entities", f"{result.entities:,} ({', '.join(data.entity)})"),
        ("time", f"{time}; {result.tied_share:.1%} tied within an entity"),
    ]
    if data.labelled:
        share = result.positives / max(1, result.rows - result.unlabelled)
        lines.append(("positives", f"{result.positives:,} ({share:.2%}); {result.unlabelled:,} unlabelled"))
    elif not has_targets:
        lines.append(("labels", "none, so a run ends after pretraining"))
    if result.amount_sum is not None:
        lines.append(("amount", f"{result.amount_sum:,.2f} in all"))
    read_as = [
        f"{key.removeprefix('decimal:')} {_FORMATS[way]}" for key, way in result.formats.items() if way in _FORMATS
    ]
    if read_as:
        lines.append(("read", "; ".join(read_as)))
    for each in result.joins:
        counts = f"{each.unmatched:,} events unmatched, {each.repeated:,} of {each.rows:,} rows repeated"
        lines.append(("joined", f"{', '.join(each.columns)} from {each.name}: {counts}"))
    if result.bad_rows_file:
        lines.append(("bad rows", str(result.bad_rows_file)))
    output.echo_table([], lines)


def _say_columns(result: "CheckResult") -> None:
    def values(column: "ColumnCheck") -> str:
        if column.min is not None:
            return f"{column.min:,.10g} to {column.max:,.10g}, mean {column.mean:,.6g}"
        shown = [value if len(value) <= 20 else f"{value[:17]}..." for value in column.common]
        return ", ".join(shown + ["..."] * (column.distinct > len(shown)))

    if result.columns:
        output.echo()
        output.echo_table(
            ["column", "role", "missing", "distinct", "unseen", "values"],
            [
                (
                    column.name,
                    column.role,
                    f"{column.missing / result.rows:.1%}",
                    f"{column.distinct:,}",
                    "" if column.unseen_share is None else f"{column.unseen_share:.1%}",
                    values(column),
                )
                for column in result.columns
            ],
            right=(2, 3, 4),
        )


def _say_periods(result: "CheckResult", labelled: bool) -> None:
    def moment(time: object) -> str:
        return re.sub(r"(T00:00:00)?(\.\d+)?Z$", "", str(time)).replace("T", " ")

    if result.periods:
        shown = 6 if labelled else 4
        output.echo()
        output.echo_table(
            ["period", "from", "until", "events", "positives", "unlabelled"][:shown],
            [
                (name, moment(p.start), moment(p.end), f"{p.events:,}", f"{p.positives:,}", f"{p.unlabelled:,}")[:shown]
                for name, p in result.periods.items()
            ],
            right=(3, 4, 5),
        )


def _say_targets(result: "CheckResult") -> None:
    rows = []
    for name, found in result.targets.items():
        kind = f"{len(found['classes'])} classes" if found["classes"] else found["kind"]
        for part in ("train", "validation", "test"):
            own, first = found[part], part == "train"
            mean = "" if own["mean"] is None else f"{own['mean']:,.4f}"
            rows.append((name * first, kind * first, part, f"{own['examples']:,}", f"{own['entities']:,}", mean))
    if rows:
        output.echo()
        output.echo_table(["target", "kind", "part", "examples", "entities", "mean label"], rows, right=(3, 4, 5))
