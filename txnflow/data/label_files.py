"""A target's label file: a row per example, with its entity, its cutoff and what was known then."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from txnflow.config.data import Column, DataConfig
from txnflow.config.targets import METRICS, Kind, Target
from txnflow.data.database import Connection
from txnflow.data.fraud_labels import NEGATIVE, POSITIVE, read_label
from txnflow.data.headers import quoted
from txnflow.data.parsing.columns import Columns, excuse_faults, other_time, read_time_or_null
from txnflow.data.parsing.date_order import date_order
from txnflow.data.parsing.text import read_key, read_text
from txnflow.data.parsing.timestamps import read_time
from txnflow.data.sources.source import Source
from txnflow.data.table import BadRows, RowParser, Table, parse_into
from txnflow.errors import DataError
from txnflow.prediction.outputs import OUTPUT_TYPES, Binary, Multiclass, OutputType, Regression

_PARTS = {
    **dict.fromkeys(("train", "training"), 0),
    **dict.fromkeys(("validation", "valid", "val", "dev"), 1),
    **dict.fromkeys(("test", "testing"), 2),
}
_TIME_READERS = {"cutoff": read_time, "known_at": read_time_or_null}
_FEW_VALUES = 10
_LIKE_A_NUMBER = re.compile(
    r"(?i)[-+(\s]*([^\w\s]|[a-z]{3})?\s*[-+]?[\d.,]*\d[\d.,'\s]*(e[-+]?\d+)?\s*([^\w+]|[a-z]{3})?\)?"
)


@dataclass(frozen=True)
class LabelFileFacts:
    """What reading a label file showed."""

    name: str
    kind: Kind | None
    formats: dict[str, str]
    warnings: list[str]


def label_file_columns(name: str, target: Target) -> list[Column]:
    """The columns of the label file that are features."""
    return [
        *(Column(f"fn{i}", column, f"targets.{name}.numeric", True) for i, column in enumerate(target.numeric)),
        *(Column(f"fc{i}", column, f"targets.{name}.categorical") for i, column in enumerate(target.categorical)),
    ]


def load_examples(
    con: Connection,
    source: Source,
    data: DataConfig,
    name: str,
    target: Target,
    bad_rows: BadRows,
    model_formats: Mapping[str, str] | None = None,
    extra_columns: Sequence[Column] = (),
    with_labels: bool = False,
) -> LabelFileFacts:
    """Create the table `listed`, without the bad rows:

        position BIGINT, entity VARCHAR, cutoff BIGINT, fn0.. DOUBLE, fc0.. VARCHAR
        known_at BIGINT, part TINYINT, answer VARCHAR, label DOUBLE      the label is NULL for a class

    With `model_formats`, the file only says which entities to score: it may lack cutoffs, and its labels are read
    only `with_labels`. A number among the `extra_columns` is an incumbent's score.
    """
    file = target.labels
    labelled_file = file if model_formats is None or with_labels else None
    setting = f"targets.{name}.labels"
    entity = file.entity if file and file.entity else data.entity
    cutoff = file.cutoff if file else "cutoff"
    feature_columns = label_file_columns(name, target)
    wanted = dict.fromkeys(entity, f"{setting}.entity" if file else "data.entity")
    wanted |= {column.name: column.setting for column in [*feature_columns, *extra_columns]}
    named = {"cutoff": cutoff}
    if labelled_file:
        named |= {key: getattr(labelled_file, key) for key in ("label", "known_at", "part")}
    wanted |= {column: f"{setting}.{key}" for key, column in named.items() if column}

    with source.open(con, wanted, [cutoff] if cutoff and not labelled_file else []) as table:
        output = None
        warnings: list[str] = []
        if labelled_file:
            output, warnings = _infer_output_type(table, labelled_file.label, name, target)
            label = Column("label", labelled_file.label, f"{setting}.label")
            extra_columns = output.columns_to_parse(label, list(extra_columns))
        columns = Columns.survey(table, [*feature_columns, *extra_columns], entity, data.decimal, model_formats)
        times = {
            key: other_time(column, file.time_format if file else None, f"{setting}.time_format", data)
            for key, column in named.items()
            if key in _TIME_READERS and column and column not in table.absent
        }
        orders: dict[str, str | None] = {}
        for key, time in times.items():
            orders[key] = date_order(columns.table, time, orders.get("cutoff") or (model_formats or {}).get(key))

        def select(parser: RowParser) -> list[str]:
            sql = {}
            if output:
                sql = output.label_sql(
                    partial(read_text, parser, label.name),
                    partial(read_label, parser, label.name, target.label_values, "the target's label_values"),
                )
            label_faults = len(parser.faults)
            selected = [f"{read_key(parser, entity, 'entity')} AS entity", *columns.select(parser)]
            for key, read in _TIME_READERS.items():
                sql[key] = f"{read(parser, times[key], orders[key]) if key in times else 'NULL'}::BIGINT"
            if len(times) == 2:
                early = f"{sql['known_at']} < {sql['cutoff']}"
                parser.refuse(early, times["known_at"].names, "is before its cutoff, when the answer was not known")
            if labelled_file:
                sql["part"] = f"{_read_part(parser, labelled_file.part)}::TINYINT"
                excuse_faults(parser, label_faults, f"{sql['answer']} IS NULL")
            parser.faults[:] = [
                replace(fault, reason=fault.reason.replace("the event", "the example")) for fault in parser.faults
            ]
            return [*selected, *(f"{expression} AS {alias}" for alias, expression in sql.items())]

        if skipped := parse_into(columns.table, "listed", select, bad_rows):
            con.execute("DELETE FROM listed WHERE fault IS NOT NULL")
            warnings.append(f"Skipped {skipped:,} bad rows of {table.name}.")
        if not table.rows and model_formats is None:
            raise DataError(f"{table.name} has no rows, so the target {name} has no examples. Export it again.")
    formats = columns.formats | {key: order for key, order in orders.items() if order}
    warnings = table.warnings + columns.warnings + warnings
    return LabelFileFacts(table.name, output.kind if output else None, formats, warnings)


def _read_part(parser: RowParser, column: str | None) -> str:
    if column is None:
        return "NULL"
    cases = " ".join(f"WHEN '{word}' THEN {part}" for word, part in _PARTS.items())
    part = parser.let(f"CASE lower({read_text(parser, column)}) {cases} END")
    parser.refuse(f"{part} IS NULL", column, "is not train, validation or test")
    return part


def _infer_output_type(table: Table, column: str, name: str, target: Target) -> tuple[type[OutputType], list[str]]:
    """From the target's settings, or else from its labels. Also returns a warning if that was a guess."""
    if kind := target.kind or target.implied_kind:
        return OUTPUT_TYPES[kind], []
    if target.metric in METRICS["regression"]:
        return Regression, []
    parse_into(table, "answers", lambda parser: [f"{read_text(parser, column)} AS answer"], BadRows(True, None))
    query = "SELECT answer FROM answers WHERE answer IS NOT NULL GROUP BY answer ORDER BY count(*) DESC, 1 LIMIT 1000"
    values = [value for (value,) in table.con.execute(query).fetchall()]
    table.con.execute("DROP TABLE answers")
    if target.metric in ("roc_auc", "average_precision") or set(map(str.lower, values)) <= {*POSITIVE, *NEGATIVE}:
        return (Multiclass if target.metric == "accuracy" else Binary), []
    numbers = sum(bool(_LIKE_A_NUMBER.fullmatch(value)) for value in values)
    are_codes = len(values) <= _FEW_VALUES and all(value.lstrip("-").isdigit() for value in values)
    if numbers > 0.9 * len(values) and not are_codes and not target.metric:
        return Regression, []
    examples = ", ".join(map(quoted, sorted(values[:_FEW_VALUES])))
    guess = f"Column {quoted(column)} of {table.name} has the values {examples}, which are taken as classes."
    if len(values) == 2:
        return Multiclass, [f"{guess} For a yes or no, set targets.{name}.label_values."]
    if are_codes:
        return Multiclass, [f"{guess} If they are amounts, set targets.{name}.kind: regression."]
    return Multiclass, []
