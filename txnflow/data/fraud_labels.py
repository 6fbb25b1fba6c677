"""Labels: a column's spellings, and a file of frauds that became known later."""

from contextlib import AbstractContextManager
from functools import partial

from txnflow.config.data import DataConfig, LabelFile, LabelValues
from txnflow.data.database import Connection, literal, one
from txnflow.data.headers import loose, quoted
from txnflow.data.parsing.columns import other_time
from txnflow.data.parsing.date_order import check_trained_order, date_order
from txnflow.data.parsing.id_spellings import label_spelling_warnings
from txnflow.data.parsing.text import fold_spaces, read_key, read_text, trimmed
from txnflow.data.parsing.timestamps import read_time
from txnflow.data.shards import Shards
from txnflow.data.sources.source import Source
from txnflow.data.table import INTEGER_TYPES, BadRow, BadRows, RowParser, Table, parse_into
from txnflow.errors import DataError
from txnflow.features.periods import DAY, microseconds, show_time

POSITIVE = ("1", "yes", "y", "true", "t")
NEGATIVE = ("0", "no", "n", "false", "f")
_NOT_FRAUD = (*NEGATIVE, "legit", "legitimate", "genuine", "not fraud")
_LABEL_NAMES = ("label", "fraud", "fraud?", "is_fraud", "is_fraud?", "target", "class", "outcome", "verdict")


def read_label(parser: RowParser, name: str, values: LabelValues | None, setting: str = "data.label_values") -> str:
    """SQL for the label as 1, 0 or NULL."""
    column = parser.column(name)
    if values is None and (column.type in INTEGER_TYPES or column.type == "BOOLEAN"):
        text = column.sql
        label = f"CASE {column.sql}::HUGEINT WHEN 1 THEN 1 WHEN 0 THEN 0 END"
    else:
        text = read_text(parser, name)
        # A listed value may be one that otherwise means missing, such as "none" or the empty text.
        spelling = parser.let(f"lower(coalesce({text}, {trimmed(parser, name)}, ''))")
        label = yes_or_no_sql(spelling, values, column.folds_spaces)
    label = parser.let(label)
    if values is None:
        parser.refuse(
            f"{label} IS NULL AND {text} IS NOT NULL",
            name,
            "is not a label (0/1, yes/no or true/false)",
            f"Fix the row, list the spellings in {setting}",
        )
    return label


def yes_or_no_sql(spelling: str, values: LabelValues | None, folds_spaces: bool = True) -> str:
    """SQL for 1, 0 or NULL, from SQL for a text in lower case."""
    spell = fold_spaces if folds_spaces else str
    positive, negative = (
        ", ".join(rf"lower(regexp_replace(trim({literal(spell(v))}), '^(-?\d+)\.0+$', '\1'))" for v in words)
        for words in ((values.positive, values.negative) if values else (POSITIVE, NEGATIVE))
    )
    return f"CASE WHEN {spelling} IN ({positive}) THEN 1 WHEN {spelling} IN ({negative}) THEN 0 END"


def open_label_file(con: Connection, source: Source, label_file: LabelFile) -> AbstractContextManager[Table]:
    needed = {label_file.id: "data.label_file.id", label_file.known_at: "data.label_file.known_at"}
    labels = [name for name in _LABEL_NAMES if loose(name) not in map(loose, needed)]
    return source.open(con, needed | dict.fromkeys(labels, "data.label_file"), labels)


def read_label_file(
    table: Table, data: DataConfig, bad_rows: BadRows, order: str | None, scoring: bool
) -> tuple[list[str], str | None]:
    """Create `listed_frauds`. Returns warnings and the order of the file's dates; `order` is its fallback."""
    label_file = data.label_file
    assert label_file
    if not table.rows and not scoring:
        raise DataError(f"{table.name} lists no frauds, so there is nothing to learn from. Export it again.")
    _refuse_listed_negatives(table)
    time = other_time(label_file.known_at, label_file.time_format, "data.label_file.time_format", data)
    time, order_warnings = check_trained_order(table, time, None) if scoring else (time, [])
    order = date_order(table, time, order)
    warnings = table.warnings + order_warnings
    if not table.rows:
        table.con.execute("CREATE TABLE listed_frauds (id VARCHAR, known_at BIGINT, fault SMALLINT)")
        return [*warnings, f"{table.name} lists no frauds, so every event counts as not fraud."], order

    def select(parser: RowParser) -> list[str]:
        key = read_key(parser, [label_file.id], "id")
        return [f"{key} AS id", f"{read_time(parser, time, order)}::BIGINT AS known_at"]

    parse_into(table, "listed_frauds", select, bad_rows)
    return warnings, order


def _refuse_listed_negatives(table: Table) -> None:
    """Every listed event counts as a fraud, so a column of the file must not say otherwise."""
    for name in table.columns:
        if name not in _LABEL_NAMES or name in table.absent or not table.rows:
            continue
        queries = []
        for parser in map(RowParser, table.batches):
            queries.append(parser.select("position", f"lower({read_text(parser, name)}) AS label"))
        negatives = f"FILTER (label IN ({', '.join(map(literal, _NOT_FRAUD))}))"
        rows = " UNION ALL ".join(queries)
        count, first = one(table.con, f"SELECT count(*) {negatives}, min(position) {negatives} FROM ({rows})")
        if count:
            raise DataError(
                f"{table.place(first)}: {quoted(table.value(name, first))} in column {quoted(name)} says that the "
                f"event is no fraud, but every row of a label file counts as one. Remove such rows ({count:,} in all), "
                "or rename the column if it means something else."
            )


def unread_label_warnings(table: Table) -> list[str]:
    names = (name for name in table.all_columns if table.rows and loose(name) in map(loose, _LABEL_NAMES))
    return [f"Every row of {table.name} counts as a fraud: its column {quoted(name)} is not read." for name in names]


def apply_label_file(
    table: Table, events: Shards, data: DataConfig, bad_rows: BadRows, order: str | None, scoring: bool
) -> tuple[list[str], str | None]:
    """Read it, and mark the listed events. One whose `known_at` is skipped as bad is known after `label_delay`."""
    before = bad_rows.count
    try:
        warnings, order = read_label_file(table, data, bad_rows, order, scoring)
        if table.rows:
            warnings += _mark_frauds(table, events, data, bad_rows, scoring)
    finally:
        table.con.execute("DROP TABLE IF EXISTS listed_frauds; DROP TABLE IF EXISTS listed_events")
    warnings += bad_report_warnings(table, bad_rows.count - before)
    return warnings + unread_label_warnings(table), order


def bad_report_warnings(table: Table, count: int) -> list[str]:
    fate = "Those with an id still count as frauds, known after data.label_delay."
    return [f"{table.name} has {count:,} bad rows. {fate}"] if count else []


def refuse_early_reports(table: Table, data: DataConfig, bad_rows: BadRows) -> None:
    """A row of `listed_frauds` is bad if it is known before its event. `listed_events` has their `id` and `time`."""
    assert data.label_file
    # A date without a time of day is midnight, which is before the events of that very day.
    # So a time up to a day early counts from a day later, and only an earlier one is bad.
    early = table.con.execute(
        f"""SELECT listed.position, listed.known_at, time FROM listed_frauds listed JOIN listed_events USING (id)
        WHERE fault IS NULL AND listed.known_at <= time - {DAY} ORDER BY 1"""
    ).fetchall()
    column = (data.label_file.known_at,)
    show = partial(show_time, unit=data.time_unit)
    early_rows = (
        BadRow(position, column, str(show(known_at)), f"is before its event, at {show(time)}", "Fix the row")
        for position, known_at, time in early
    )
    bad_rows.add(table, len(early), early_rows)


def _mark_frauds(table: Table, events: Shards, data: DataConfig, bad_rows: BadRows, scoring: bool) -> list[str]:
    con = table.con
    ids = events.broadcast("SELECT id FROM listed_frauds ORDER BY id")
    matches = events.map(f"SELECT id, time FROM events SEMI JOIN {ids} USING (id)")
    con.execute(f"CREATE TABLE listed_events AS FROM {matches}")
    refuse_early_reports(table, data, bad_rows)
    listed, distinct, absent, example = one(
        con,
        """SELECT count(*), count(DISTINCT id), count(DISTINCT id) FILTER (event.id IS NULL),
            arg_min(id, listed.position) FILTER (event.id IS NULL)
        FROM listed_frauds listed LEFT JOIN listed_events event USING (id) WHERE id IS NOT NULL""",
    )
    warnings = []
    if absent:
        warnings += label_spelling_warnings("FROM listed_frauds ANTI JOIN listed_events USING (id)", events, table.name)
    if absent and not scoring:
        if absent == distinct:
            firsts = events.map("SELECT id, position FROM events ORDER BY position LIMIT 1")
            (first_id,) = one(con, f"SELECT arg_min(id, position) FROM {firsts}")
            cure = warnings[0] if warnings else "Check data.label_file.id and data.id."
            raise DataError(
                f"None of the {distinct:,} ids in {table.name} is in the data: it lists {quoted(example)}, "
                f"and events have ids such as {quoted(first_id)}. {cure}"
            )
        warnings.append(
            f"{absent:,} of the {distinct:,} ids in {table.name} are not in the data, such as {quoted(example)}."
        )
    if listed > distinct:
        warnings.append(f"{listed - distinct:,} rows of {table.name} repeat an id. The earliest time counts.")
    events.report(
        f"""SELECT id, coalesce(
            min(CASE WHEN listed.known_at >= time THEN listed.known_at ELSE listed.known_at + {DAY} END)
                FILTER (fault IS NULL AND listed.known_at > time - {DAY}),
            min(time) + {microseconds(data.label_delay)}
        ) AS reported
        FROM listed_frauds listed JOIN listed_events USING (id) GROUP BY id"""
    )
    return warnings
