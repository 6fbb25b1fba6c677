"""A target's label file: a row per example, with its entity, its cutoff and what was known then."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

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
from txnflow.data.table import BadRows, Reading, Table, fill
from txnflow.errors import DataError

_PARTS = {
    **dict.fromkeys(("train", "training"), 0),
    **dict.fromkeys(("validation", "valid", "val", "dev"), 1),
    **dict.fromkeys(("test", "testing"), 2),
}
_FEW_VALUES = 10
_LIKE_A_NUMBER = re.compile(
    r"(?i)[-+(\s]*([^\w\s]|[a-z]{3})?\s*[-+]?[\d.,]*\d[\d.,'\s]*(e[-+]?\d+)?\s*([^\w+]|[a-z]{3})?\)?"
)


@dataclass(frozen=True)
class Listed:
    name: str
    kind: Kind | None
    formats: dict[str, str]
    warnings: list[str]


def own_columns(name: str, target: Target) -> list[Column]:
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
    trained: Mapping[str, str] | None = None,
    also: Sequence[Column] = (),
    with_labels: bool = False,
) -> Listed:
    """Create `listed`, without the bad rows:

        position BIGINT, entity VARCHAR, cutoff BIGINT, fn0.. DOUBLE, fc0.. VARCHAR
        known_at BIGINT, part TINYINT, answer VARCHAR, label DOUBLE      the label is NULL for a class

    With `trained`, a model's formats, the file only says who is asked about: it may lack cutoffs, and its labels are
    read only `with_labels`.
    `also` are further columns to read. A number among them predicts the label, so beside classes it is read as text.
    """
    has_labels = trained is None or with_labels
    file, setting = target.labels, f"targets.{name}.labels"
    entity, columns = (file and file.entity) or data.entity, [*own_columns(name, target), *also]
    cutoff = file.cutoff if file else "cutoff"
    wanted = dict.fromkeys(entity, f"{setting}.entity" if file else "data.entity")
    wanted |= {column.name: column.setting for column in columns} | ({cutoff: f"{setting}.cutoff"} if cutoff else {})
    if file and has_labels:
        wanted |= {
            getattr(file, key): f"{setting}.{key}" for key in ("label", "known_at", "part") if getattr(file, key)
        }
    with source.open(con, wanted, [cutoff] if cutoff and not has_labels else []) as opened:
        kind, warnings = _kind(opened, name, target) if has_labels else (None, [])
        if kind == "multiclass":
            columns = [column._replace(is_number=False) if column in also else column for column in columns]
        if file and kind == "regression":
            columns.append(Column("label", file.label, f"{setting}.label", True))
        read = Columns.survey(opened, columns, entity, data.decimal, trained)
        times = {"cutoff": None if cutoff in opened.absent else cutoff, "known_at": kind and file and file.known_at}
        spelt = {
            key: other_time(column, file.time_format if file else None, f"{setting}.time_format", data)
            for key, column in times.items()
            if column
        }
        orders: dict[str, str | None] = {}
        for key, time in spelt.items():
            orders[key] = date_order(read.table, time, orders.get("cutoff") or (trained or {}).get(key))

        def select(reading: Reading) -> list[str]:
            answer = _answer(reading, target, kind) if kind else []
            first = len(reading.faults)
            selected = [f"{read_key(reading, entity, 'entity')} AS entity", *read.select(reading), *answer[1:]]
            found = {
                key: (read_time if key == "cutoff" else read_time_or_null)(reading, time, orders[key])
                for key, time in spelt.items()
            }
            selected += [f"{found.get(key, 'NULL')}::BIGINT AS {key}" for key in times]
            if len(found) == 2:
                early = f"{found['known_at']} < {found['cutoff']}"
                reading.refuse(early, spelt["known_at"].names, "is before its cutoff, when the answer was not known")
            if kind and file:
                selected += [f"{answer[0]} AS answer", f"{_part(reading, file.part)}::TINYINT AS part"]
                excuse_faults(reading, first, f"{answer[0]} IS NULL")
            reading.faults[:] = [
                replace(f, reason=f.reason.replace("the event", "the example")) for f in reading.faults
            ]
            return selected

        if skipped := fill(read.table, "listed", select, bad_rows):
            con.execute("DELETE FROM listed WHERE fault IS NOT NULL")
            warnings.append(f"Skipped {skipped:,} bad rows of {opened.name}.")
        if not opened.rows and trained is None:
            raise DataError(f"{opened.name} has no rows, so the target {name} has no examples. Export it again.")
    formats = read.formats | {key: order for key, order in orders.items() if order}
    return Listed(opened.name, kind, formats, [*opened.warnings, *read.warnings, *warnings])


def _answer(reading: Reading, target: Target, kind: Kind) -> list[str]:
    """SQL for the label as text, NULL where there is none; then any `label` that is not read as a number."""
    assert target.labels
    if kind != "binary":
        text = read_text(reading, target.labels.label)
        return [text] if kind == "regression" else [text, "NULL::DOUBLE AS label"]
    label = read_label(reading, target.labels.label, target.label_values, "the target's label_values")
    return [f"{label}::VARCHAR", f"{label}::DOUBLE AS label"]


def _part(reading: Reading, column: str | None) -> str:
    if column is None:
        return "NULL"
    cases = " ".join(f"WHEN '{word}' THEN {part}" for word, part in _PARTS.items())
    part = reading.let(f"CASE lower({read_text(reading, column)}) {cases} END")
    reading.refuse(f"{part} IS NULL", column, "is not train, validation or test")
    return part


def _kind(table: Table, name: str, target: Target) -> tuple[Kind, list[str]]:
    if kind := target.kind or target.implied_kind:
        return kind, []
    assert target.labels
    column = target.labels.label
    fill(table, "answers", lambda reading: [f"{read_text(reading, column)} AS answer"], BadRows(True, None))
    query = "SELECT answer FROM answers WHERE answer IS NOT NULL GROUP BY answer ORDER BY count(*) DESC, 1 LIMIT 1000"
    values = [value for (value,) in table.con.execute(query).fetchall()]
    table.con.execute("DROP TABLE answers")
    numbers = sum(bool(_LIKE_A_NUMBER.fullmatch(value)) for value in values)
    are_codes = len(values) <= _FEW_VALUES and all(value.lstrip("-").isdigit() for value in values)
    if target.metric in METRICS["regression"]:
        return "regression", []
    if target.metric in ("roc_auc", "average_precision") or {v.lower() for v in values} <= {*POSITIVE, *NEGATIVE}:
        return ("multiclass" if target.metric == "accuracy" else "binary"), []
    if numbers > 0.9 * len(values) and not are_codes and not target.metric:
        return "regression", []
    listed = ", ".join(map(quoted, sorted(values[:_FEW_VALUES])))
    found = f"Column {quoted(column)} of {table.name} has the values {listed}, which are taken as classes."
    if len(values) == 2:
        return "multiclass", [f"{found} For a yes or no, set targets.{name}.label_values."]
    return "multiclass", [f"{found} If they are amounts, set targets.{name}.kind: regression."] if are_codes else []
