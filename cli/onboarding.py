"""`txnflow init` and `check`: writing a config for a table, and checking how it reads the table."""

import re
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from txnflow.cli import output
from txnflow.cli.options import ConfigArgument, SetOption
from txnflow.config import load_config
from txnflow.config.addresses import local_path
from txnflow.config.data import DataConfig
from txnflow.errors import ConfigError
from txnflow.onboarding.draft import inline_yaml
from txnflow.store.files import write_text
from txnflow.store.home import Home

if TYPE_CHECKING:
    from txnflow.onboarding.check import CheckResult

_FORMATS = {"dmy": "day first", "mdy": "month first", "ymd": "year first", "comma": "with a decimal comma"}


def init(
    home: Home,
    data: Annotated[str, typer.Argument(metavar="DATA", help="A file, a folder or a quoted glob.")],
    path: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="CONFIG", help="The file to write. By default DATA.yaml.")
    ] = None,
    overrides: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Skip a guess, as in data.entity=card.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace CONFIG if it exists.")] = False,
) -> None:
    """Write a config for a table, guessing the role of each column."""
    from txnflow.onboarding.init import draft_config, table_name

    path = local_path(path or f"{table_name(data)}.yaml", "-o")
    _refuse_to_replace(path, force)
    draft = draft_config(data, path.parent, overrides or ())
    _refuse_to_replace(path, force)  # profiling a large table takes a while
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, draft.text())
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}. Choose another place with -o.") from None

    output.emit(
        {
            "config": path.absolute(),
            "data": draft.ordered(),
            "split": draft.split,
            "targets": draft.targets,
            "guesses": draft.guesses,
            "left_out": draft.left_out,
            "warnings": draft.warnings,
        }
    )
    settings = draft.ordered() | {f"targets.{name}": target for name, target in draft.targets.items()} | draft.split
    output.echo_table((key, inline_yaml(value)) for key, value in settings.items())
    for title, reasons in (("Guessed; please check", draft.guesses), ("Left out", draft.left_out)):
        if reasons:
            output.echo(f"\n{title}:", "bold")
            output.echo_table((f"  {name}", reason) for name, reason in reasons.items())
    output.echo()
    for note in (*draft.target_notes, *draft.split_notes):
        if note not in draft.warnings:
            output.echo(note)
    output.warn(*draft.warnings)
    output.echo(f"Wrote {path}. Next: {shlex.join(['txnflow', 'run', str(path)])}")


def _refuse_to_replace(path: Path, force: bool) -> None:
    if path.is_dir():
        raise ConfigError(f"{path} is a folder. Give -o the name of a file, such as {path / 'config.yaml'}.")
    if path.exists() and path.suffix.lower() not in (".yaml", ".yml"):
        raise ConfigError(f"{path} exists and is not a config. Choose another name with -o.")
    if path.exists() and not force:
        raise ConfigError(f"{path} exists. Choose another name with -o, or replace it with --force.")


def check(home: Home, config: ConfigArgument, overrides: SetOption = None) -> None:
    """Read the data with a config and summarise it, without training."""
    settings = load_config(config, overrides or ())
    from txnflow.onboarding.check import check_data

    home.create()
    result = check_data(settings, home.durable_path / "checks" / f"{config.stem}.bad_rows.csv")
    output.emit(result.model_dump(mode="json"))
    _show_totals(result, settings.data, bool(settings.targets))
    _show_columns(result)
    _show_periods(result, settings.data.labelled)
    _show_targets(result)
    output.warn(*result.warnings)


def _show_totals(result: "CheckResult", data: DataConfig, has_targets: bool) -> None:
    skipped = f", and {result.skipped:,} skipped" if result.skipped else ""
    time = f"{result.first_time} to {result.last_time}" + (f" ({data.time_format})" if data.time_unit else "")
    lines = [
        ("events", f"{result.rows:,}{skipped}"),
        ("entities", f"{result.entities:,} ({', '.join(data.entity)})"),
        ("time", f"{time}; {result.tied_share:.1%} tied within an entity"),
    ]
    if data.where:
        lines.append(("filtered", f"{result.filtered:,} rows, by data.where"))
    if data.on_repeated_ids == "latest":
        lines.append(("replaced", f"{result.superseded:,} rows, by a later one with the same id"))
    if data.labelled:
        share = result.positives / max(1, result.rows - result.unlabelled)
        lines.append(("positives", f"{result.positives:,} ({share:.2%}); {result.unlabelled:,} unlabelled"))
    elif not has_targets:
        lines.append(("labels", "none, so a run ends after pretraining"))
    if result.amount_sum is not None:
        lines.append(("amount", f"{result.amount_sum:,.2f} in all"))
    elif data.amount:
        lines.append(("amount", "in several currencies, so not added up"))
    formats = [
        f"{key.removeprefix('decimal:')} {_FORMATS[code]}" for key, code in result.formats.items() if code in _FORMATS
    ]
    if formats:
        lines.append(("read", "; ".join(formats)))
    for join in result.joins:
        counts = f"{join.unmatched:,} events unmatched, {join.repeated:,} of {join.rows:,} rows repeated"
        lines.append(("joined", f"{', '.join(join.columns)} from {join.name}: {counts}"))
    if result.bad_rows_file:
        lines.append(("bad rows", str(result.bad_rows_file)))
    output.echo_table(lines)


def _show_columns(result: "CheckResult") -> None:
    rows = []
    for column in result.columns:
        if column.min is not None:
            values = [f"{column.min:,.10g} to {column.max:,.10g}", f"mean {column.mean:,.6g}"]
        else:
            values = [value if len(value) <= 20 else f"{value[:17]}..." for value in column.common]
            if column.distinct > len(values):
                values.append("...")
        missing = f"{column.missing / result.rows:.1%}"
        unseen = "" if column.unseen_share is None else f"{column.unseen_share:.1%}"
        rows.append([column.name, column.role, missing, f"{column.distinct:,}", unseen, ", ".join(values)])
    _show_section(rows, ["column", "role", "missing", "distinct", "unseen", "values"], right=(2, 3, 4))


def _show_periods(result: "CheckResult", labelled: bool) -> None:
    counts = ["events", "positives", "unlabelled"] if labelled else ["events"]
    rows = []
    for name, period in result.periods.items():
        times = [
            re.sub(r"(T00:00:00)?(\.\d+)?Z$", "", str(time)).replace("T", " ") for time in (period.start, period.end)
        ]
        rows.append([name, *times, *(f"{getattr(period, count):,}" for count in counts)])
    _show_section(rows, ["period", "from", "until", *counts], right=(3, 4, 5))


def _show_targets(result: "CheckResult") -> None:
    rows = []
    for name, target in result.targets.items():
        kind = f"{len(target['classes'])} classes" if target["classes"] else target["kind"]
        for split in ("train", "validation", "test"):
            counts = target[split]
            heading = [name, kind] if split == "train" else ["", ""]
            mean = "" if counts["mean"] is None else f"{counts['mean']:,.4f}"
            rows.append([*heading, split, f"{counts['examples']:,}", f"{counts['entities']:,}", mean])
    _show_section(rows, ["target", "kind", "part", "examples", "entities", "mean label"], right=(3, 4, 5))


def _show_section(rows: list[list[str]], header: list[str], right: tuple[int, ...]) -> None:
    if rows:
        output.echo()
        output.echo_table(rows, header, right)
