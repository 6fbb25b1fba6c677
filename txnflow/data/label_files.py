"""A target's label file: a row per example, with its entity, its cutoff and what was known then."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from txnflow.config.data import Column, DataConfig
from txnflow.config.targets import Kind, Labels, Target
from txnflow.data.database import Connection
from txnflow.data.fraud_labels import read_label
from txnflow.data.headers import loose, quoted
from txnflow.data.label_kinds import infer_output_type
from txnflow.data.label_rows import LabelRowCheck
from txnflow.data.parsing.columns import Columns, excuse_faults, other_time, read_time_or_null
from txnflow.data.parsing.date_order import date_order
from txnflow.data.parsing.text import read_key, read_text
from txnflow.data.parsing.timestamps import read_time
from txnflow.data.sources.source import Source
from txnflow.data.table import BadRows, RowParser, Table, parse_into
from txnflow.data.time_line import TimeLine
from txnflow.errors import DataError

_PARTS = {
    **dict.fromkeys(("train", "training"), 0),
    **dict.fromkeys(("validation", "valid", "val", "dev"), 1),
    **dict.fromkeys(("test", "testing"), 2),
}
_TIME_READERS = {"cutoff": read_time, "known_at": read_time_or_null}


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
    time_line: TimeLine | None = None,
) -> LabelFileFacts:
    """Create the table `listed`, without the bad rows:

        position BIGINT, entity VARCHAR, cutoff BIGINT, fn0.. DOUBLE, fc0.. VARCHAR
        known_at BIGINT, part TINYINT, answer VARCHAR, label DOUBLE      the label is NULL for a class

    With `model_formats`, the file only says which entities to score: it may lack cutoffs, and its labels are read
    only `with_labels`. A number among the `extra_columns` is an incumbent's score. Training gives the events'
    `time_line`, and then rows that clash with it or with each other are bad too.
    """
    file = target.labels
    labelled_file = file if model_formats is None or with_labels else None
    setting = f"targets.{name}.labels"
    entity = file.entity if file and file.entity else data.entity
    cutoff = file.cutoff_column if file else "cutoff"
    feature_columns = label_file_columns(name, target)
    wanted = dict.fromkeys(entity, f"{setting}.entity" if file else "data.entity")
    wanted |= {column.name: column.setting for column in [*feature_columns, *extra_columns]}
    named = {"cutoff": cutoff}
    if labelled_file:
        named |= {"label": labelled_file.label, "known_at": labelled_file.known_at_column, "part": labelled_file.part}
    wanted |= {column: f"{setting}.{key}" for key, column in named.items() if column}
    # A column that has its default name may be absent, and so may the cutoff of entities to score.
    optional = [named[key] for key in _TIME_READERS if named.get(key) and not getattr(labelled_file, key, None)]

    with source.open(con, wanted, list(filter(None, optional))) as table:
        if not table.rows and model_formats is None:
            raise DataError(f"{table.name} has no rows, so the target {name} has no examples. Export it again.")
        output = None
        warnings: list[str] = []
        if labelled_file:
            _require_cutoffs(table, labelled_file, setting)
            output, warnings = infer_output_type(table, labelled_file.label, name, target)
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

        earlier_bad_rows = bad_rows.count
        parse_into(columns.table, "listed", select, bad_rows)
        con.execute("DELETE FROM listed WHERE fault IS NOT NULL")
        if labelled_file and time_line:
            warnings += LabelRowCheck(table, labelled_file, data, bad_rows).run(feature_columns, time_line)
            warnings += _unread_column_warnings(table, labelled_file, setting)
        if skipped := bad_rows.count - earlier_bad_rows:
            warnings.append(f"Skipped {skipped:,} bad rows of {table.name}. The first: {bad_rows.first}")
    formats = columns.formats | {key: order for key, order in orders.items() if order}
    warnings = table.warnings + columns.warnings + warnings
    return LabelFileFacts(table.name, output.kind if output else None, formats, warnings)


def _require_cutoffs(table: Table, labels: Labels, setting: str) -> None:
    if labels.cutoff_column in table.absent:
        columns = ", ".join(map(quoted, table.all_columns[:30]))
        raise DataError(
            f'{table.name} has no column "cutoff", so its examples would see events that came after their outcome. '
            f"It has {columns}. Name the column with the time of each prediction in {setting}.cutoff. If the labels do "
            f"not depend on what happened later, as an age group does not, set {setting}.static: true."
        )


def _unread_column_warnings(table: Table, labels: Labels, setting: str) -> list[str]:
    """Of columns whose names suggest a role that they do not have."""
    warnings = []
    for column in table.all_columns:
        name = loose(column)
        if name == "part" and not labels.part:
            cure = f"To split by it, set {setting}.part."
        elif name in ("cutoff", "knownat") and not labels.cutoff_column:
            cure = f"Each example sees all of its entity's events, since {setting}.static is set."
        elif "known" in name and "unknown" not in name and labels.known_at_column in table.absent:
            cure = f"If it says when the label became known, name it in {setting}.known_at."
        else:
            continue
        warnings.append(f"Column {quoted(column)} of {table.name} is not read. {cure}")
    return warnings


def _read_part(parser: RowParser, column: str | None) -> str:
    if column is None:
        return "NULL"
    cases = " ".join(f"WHEN '{word}' THEN {part}" for word, part in _PARTS.items())
    part = parser.let(f"CASE lower({read_text(parser, column)}) {cases} END")
    parser.refuse(f"{part} IS NULL", column, "is not train, validation or test")
    return part
