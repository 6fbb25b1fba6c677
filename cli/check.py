"""`txnflow check`."""

import re
from typing import TYPE_CHECKING

from txnflow.cli import output
from txnflow.cli.options import ConfigArgument, HomeOption, JsonOption, SetOption

if TYPE_CHECKING:
    from txnflow.training.config.data import DataConfig
    from txnflow.training.onboarding.check import CheckResult, ColumnCheck

_FORMATS = {"dmy": "day first", "mdy": "month first", "ymd": "year first", "comma": "with a decimal comma"}


def check(
    config: ConfigArgument, overrides: SetOption = None, home: HomeOption = None, as_json: JsonOption = False
) -> None:
    """Read the data and say what was understood."""
    from txnflow.training.config import load_config
    from txnflow.training.onboarding.check import check_data
    from txnflow.training.store.home import Home

    settings = load_config(config, overrides or ())
    result = check_data(settings, Home.find(home).path / "checks" / f"{config.stem}.bad_rows.csv")
    output.emit(result.model_dump(mode="json"))
    _say_totals(result, settings.data)
    _say_columns(result)
    _say_periods(result, settings.data.labelled)
    for warning in result.warnings:
        output.warn(warning)


def _say_totals(result: "CheckResult", data: "DataConfig") -> None:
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
    else:
        lines.append(("labels", "none, so a run ends after pretraining"))
    if result.amount_sum is not None:
        lines.append(("amount", f"{result.amount_sum:,.2f} in all"))
    read_as = [
        f"{key.removeprefix('decimal:')} {_FORMATS[way]}" for key, way in result.formats.items() if way in _FORMATS
    ]
    if read_as:
        lines.append(("read", "; ".join(read_as)))
    if result.bad_rows_file:
        lines.append(("bad rows", str(result.bad_rows_file)))
    output.say_table([], lines)


def _say_columns(result: "CheckResult") -> None:
    def values(column: "ColumnCheck") -> str:
        if column.min is not None:
            return f"{column.min:,.10g} to {column.max:,.10g}, mean {column.mean:,.6g}"
        shown = [value if len(value) <= 20 else f"{value[:17]}..." for value in column.common]
        return ", ".join(shown + ["..."] * (column.distinct > len(shown)))

    if result.columns:
        output.say()
        output.say_table(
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
        output.say()
        output.say_table(
            ["period", "from", "until", "events", "positives", "unlabelled"][:shown],
            [
                (name, moment(p.start), moment(p.end), f"{p.events:,}", f"{p.positives:,}", f"{p.unlabelled:,}")[:shown]
                for name, p in result.periods.items()
            ],
            right=(3, 4, 5),
        )
