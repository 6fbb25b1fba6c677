"""Reading what is to be scored, its history and its labels into one table, in which each event is once.

given     the rows of DATA
chosen    the positions in `given` that get a result, each with its `place` in the output
history   the rows of the history
merged    both, as far as they can matter; `position` is the place in the output, or -1
"""

from dataclasses import dataclass, field
from datetime import date, datetime
from pathlib import Path
from zoneinfo import ZoneInfo

from txnflow.training.config import Config
from txnflow.training.config.data import DataConfig, LabelFile
from txnflow.training.config.values import parse_moment
from txnflow.training.errors import ConfigError, DataError
from txnflow.training.features.passes import Pass
from txnflow.training.features.periods import DAY, NEVER, show_time, time_of
from txnflow.training.features.windows import FORTNIGHT
from txnflow.training.sources.database import Connection, one
from txnflow.training.sources.events import Loaded, load_events
from txnflow.training.sources.headers import match_columns, quoted
from txnflow.training.sources.labels import apply_label_file, open_label_file
from txnflow.training.sources.pieces import Pieces
from txnflow.training.sources.source import Files, Source, table_suffix
from txnflow.training.sources.table import BadRows

Since = str | int | float | date


@dataclass(frozen=True)
class Request:
    data: Source
    history: Source | None = None
    labels: Source | None = None
    since: int | None = None
    last_only: bool = False
    """Only each entity's last event gets a result."""
    rejects: Path | None = None
    """Where the skipped rows of `data` are listed."""
    at: int | None = None
    """Only events before this time count."""

    @classmethod
    def of(
        cls,
        config: DataConfig,
        data: str | Source,
        history: str | Source | None = None,
        labels: str | Source | None = None,
        since: Since | None = None,
        last_only: bool = False,
        at: Since | None = None,
    ) -> "Request":
        """From what a user gives. A path's files are saved as the model's own table was, but for the labels."""
        return cls(
            Files.of(config, data) if isinstance(data, str) else data,
            Files.of(config, history) if isinstance(history, str) else history,
            Files(labels) if isinstance(labels, str) else labels,
            _time_of("--since", since, config),
            last_only,
            at=_time_of("--at", at, config),
        )

    def check(self, data: DataConfig) -> None:
        """Refuse what can be refused before anything slow is done."""
        if self.labels is not None and not data.id:
            raise ConfigError(
                "--labels lists events by id, and the model was trained without data.id. Put the labels in "
                "the label column, or name the id column: --set data.id=COLUMN"
            )
        for option, source in (("DATA", self.data), ("--history", self.history), ("--labels", self.labels)):
            if source and not source.name:
                raise ConfigError(f"{option} is empty. Give a file, a folder or a glob.")
            if source:
                source.files()


@dataclass(frozen=True)
class Gathered:
    source: Loaded
    """DATA as it was read."""
    rows: int = 0
    """How many rows are chosen, and the times of the first and the last."""
    first: int = 0
    last: int = 0
    warnings: list[str] = field(default_factory=list)
    labels: str = ""
    """The name of the list of frauds, if one was given."""


def _time_of(option: str, since: Since | None, data: DataConfig) -> int | None:
    try:
        moment = None if since is None else parse_moment(since)
        if isinstance(moment, str) and data.timezone:
            written = datetime.fromisoformat(since.isoformat() if isinstance(since, date) else str(since).strip())
            moment = parse_moment(written.replace(tzinfo=written.tzinfo or ZoneInfo(data.timezone)))
    except ValueError as error:
        raise ConfigError(f"{option} is {quoted(since)}: {error}.") from None
    if isinstance(moment, str) and data.time_format in ("day", "hour", "minute"):
        raise ConfigError(f"{option} is the date {moment}, but data.time counts {data.time_format}s. Give a number.")
    return None if moment is None else time_of(moment, data.time_unit, option)


def gather(con: Connection, config: Config, formats: dict[str, str], request: Request, reach: int) -> Gathered:
    """`reach` is how far back an event can matter."""
    data = config.data
    source = _load_given(con, data, formats, request)
    warnings = list(source.warnings)
    latest = "QUALIFY row_number() OVER (PARTITION BY entity ORDER BY time DESC, length(id) DESC, id DESC) = 1"
    con.execute(
        f"""CREATE TABLE chosen AS SELECT position, time, row_number() OVER (ORDER BY position) - 1 AS place
        FROM (SELECT position, time FROM given WHERE time >= ? AND time < ? {latest if request.last_only else ""})""",
        [source.first_time if request.since is None else request.since, NEVER if request.at is None else request.at],
    )
    rows, first, last = one(con, "SELECT count(*), min(time), max(time) FROM chosen")
    if not rows:
        ending = show_time(source.last_time, data.time_unit)
        cause = f"its last event, at {ending}, is before --since" if source.rows else "it has no events"
        cause = "none is before --at" if source.rows and request.at is not None else cause
        return Gathered(source, warnings=[*warnings, f"No row of {Path(request.data.name).name} was taken: {cause}."])

    warnings += _load_history(con, data, formats, request, source)
    _merge(con, data, first - reach, last)
    if request.labels is None:
        return Gathered(source, rows, first, last, warnings)
    warnings += _apply_labels(con, data, request.labels, formats | source.formats)
    return Gathered(source, rows, first, last, warnings, Path(request.labels.name).name)


def gather_before(
    con: Connection, config: Config, formats: dict[str, str], request: Request, reach: int, earliest: int | None
) -> tuple[Gathered, int]:
    """For a target: the events within `reach` before `request.at`, or before an `earliest` cutoff; and that time.

    The last day's are chosen, only so that they can be compared with what is usual.
    """
    data = config.data
    source = _load_given(con, data, formats, request)
    if request.at is None and not source.rows:
        raise DataError(f"{request.data.name} has no events, so there is no time to ask at. Give one: --at TIME")
    at = source.last_time + (data.time_unit or 1) if request.at is None else request.at
    warnings = source.warnings + _load_history(con, data, formats, request, source)
    con.execute("CREATE TABLE chosen AS SELECT position, position AS place FROM given LIMIT 0")
    _merge(con, data, (at if earliest is None else earliest) - reach, at - 1)
    con.execute(f"UPDATE merged SET position = 0 WHERE time > (SELECT max(time) FROM merged) - {DAY}")
    rows, first, last = one(con, "SELECT count(*), min(time), max(time) FROM merged WHERE position = 0")
    return Gathered(source, rows, first or 0, last or 0, warnings), at


def _load(
    con: Connection, data: DataConfig, formats: dict[str, str], table: str, given: Source, rejects: Path | None
) -> Loaded:
    own = data.model_copy(update={"label_file": None})
    return load_events(con, own, rejects, table=table, given=given, scoring=True, formats=formats)


def _load_given(con: Connection, data: DataConfig, formats: dict[str, str], request: Request) -> Loaded:
    source = _load(con, data, formats, "given", request.data, request.rejects)
    if not source.rows:
        _refuse_blank_files(request.data.files())
    return source


def _load_history(
    con: Connection, data: DataConfig, formats: dict[str, str], request: Request, source: Loaded
) -> list[str]:
    notes = []
    if request.history is None:
        con.execute("CREATE TABLE history AS FROM given LIMIT 0")
    else:
        notes = _load(con, data, formats, "history", request.history, None).warnings
    return [*(f"In the history: {note}" for note in notes), *_find_twins(con, data, source)]


def _refuse_blank_files(files: list[Path]) -> None:
    """A quiet day's file still has its header, unless it is JSON Lines. A failed export has nothing."""
    if files and not any(file.stat().st_size or "json" in table_suffix(file) for file in files):
        raise DataError(f"{files[0]} is empty, without even the names of its columns. Export it again.")


def _find_twins(con: Connection, data: DataConfig, source: Loaded) -> list[str]:
    """Pair the rows of `given` with those of `history` that are the same event."""
    columns = "mine.position AS mine, theirs.position AS theirs, theirs.label"
    if data.id:
        con.execute(
            f"""CREATE TABLE twins AS SELECT {columns}, id, mine.entity <> theirs.entity AS clashes
            FROM given mine JOIN history theirs USING (id)"""
        )
        count, example = one(con, "SELECT count(*), arg_min(id, mine) FROM twins WHERE clashes")
        clash = (
            f"{count:,} ids, such as {quoted(example)}, belong to another entity in the history. Those rows of "
            "the history are left out. If each file numbers its rows anew, use --set data.id=null."
        )
        return [clash] if count else []
    # Without ids, equal rows are paired off one to one: two equal payments in one file stay two.
    content = ["entity", "time", *data.field_columns]
    numbered = f"SELECT *, row_number() OVER (PARTITION BY {', '.join(content)} ORDER BY position) AS copy"
    equal = " AND ".join(f"mine.{name} IS NOT DISTINCT FROM theirs.{name}" for name in [*content, "copy"])
    con.execute(
        f"""CREATE TABLE twins AS SELECT {columns}
        FROM ({numbered} FROM history WHERE time BETWEEN $first AND $last) theirs
        JOIN ({numbered} FROM given WHERE time <= (SELECT max(time) FROM history)) mine ON {equal}""",
        {"first": source.first_time, "last": source.last_time},
    )
    return []


def _merge(con: Connection, data: DataConfig, start: int, end: int) -> None:
    # Ids order simultaneous events. Positions do so as in one file with the history first.
    after = "(SELECT coalesce(max(position), -1) + 1 FROM history)"
    own_id = "id" if data.id else f"coalesce(theirs, given.position + {after})::VARCHAR"
    fields = "".join(f", {name}" for name in data.field_columns)
    con.execute(
        f"""CREATE TABLE merged AS
        SELECT coalesce(place, -1) AS position, {"given." * bool(data.id)}{own_id} AS id, entity, given.time,
            coalesce(given.label, twins.label) AS label, known_at{fields}
        FROM given LEFT JOIN chosen USING (position) LEFT JOIN twins ON mine = given.position
        WHERE given.time BETWEEN $start AND $end
        UNION ALL
        SELECT -1, id, entity, time, label, known_at{fields}
        FROM history ANTI JOIN twins ON theirs = position WHERE time BETWEEN $start AND $end""",
        {"start": start, "end": end},
    )


def _apply_labels(con: Connection, data: DataConfig, source: Source, formats: dict[str, str]) -> list[str]:
    """A listed event is a fraud from its `known_at`. The others are not, unless a label column says so."""
    con.execute("UPDATE merged SET label = 0 WHERE label IS NULL")
    listing = label_listing(con, data, source)
    with open_label_file(con, source, listing) as table:
        bad_rows = BadRows(data.on_bad_rows == "skip", None)
        order = formats.get("known_at") or formats.get("time")
        listed = data.model_copy(update={"label_file": listing})
        return apply_label_file(table, Pieces.whole(con, "merged"), listed, bad_rows, order, scoring=True)[0]


def label_listing(con: Connection, data: DataConfig, source: Source) -> LabelFile:
    """A model that was trained on a label column takes a list with the table's id column, or with `id`."""
    if data.label_file:
        return data.label_file
    with source.open(con, {(own := str(data.id)): "data.id"}, optional=[own]) as table:
        return LabelFile(
            path=source.name, id="id" if match_columns(table.all_columns, [own], table.name) == [None] else own
        )


def select_past(con: Connection, config: Config, context: list[Pass]) -> None:
    """Create `events` from `merged`: the chosen events, and those in their windows or their context.

    Only those are encoded, so a day costs the same after any history.
    """
    # A pass by several columns sees no more than one by the first of them would.
    groups = dict.fromkeys(["entity", *(each.by[0] for each in context)])
    for group in groups:
        con.execute(
            f"""CREATE TABLE span_{group} AS SELECT {group}, min(time) AS first, max(time) AS last,
                min(time) - (min(time) % {FORTNIGHT} + {FORTNIGHT}) % {FORTNIGHT} AS fortnight
            FROM merged WHERE position >= 0 AND {group} IS NOT NULL GROUP BY {group}"""
        )
    # A window takes at most half of its events from before the fortnight. One more gives the first its gap.
    depth = max(config.model.window - config.model.window // 2 + 1, *(each.depth or 0 for each in context))
    con.execute(
        """CREATE TABLE opening AS SELECT entity, min(time) AS time FROM (
            SELECT entity, time FROM merged JOIN span_entity USING (entity) WHERE time < fortnight
            QUALIFY row_number() OVER (PARTITION BY entity ORDER BY time DESC) <= ?
        ) GROUP BY entity""",
        [depth],
    )
    matters = ["merged.time BETWEEN coalesce(opening.time, span_entity.fortnight) AND span_entity.last"]
    joins = {"": "LEFT JOIN span_entity ON span_entity.entity = merged.entity"}
    for each in (each for each in context if each.depth is None):
        reach = f"CASE WHEN label = 1 THEN {each.reach + each.late_reach} ELSE {each.reach} END"
        span, own = (f"payee_{each.by[0]}", "entity") if each.as_entity else (f"of_{each.by[0]}", each.by[0])
        matters.append(f"merged.time BETWEEN {span}.first - {reach} AND {span}.last")
        joins[span] = f"LEFT JOIN span_{each.by[0]} {span} ON {span}.{each.by[0]} = merged.{own}"
    con.execute(
        f"""CREATE TABLE events AS SELECT merged.* FROM merged {" ".join(joins.values())}
        LEFT JOIN opening ON opening.entity = merged.entity WHERE {" OR ".join(matters)}"""
    )
    con.execute("DROP TABLE merged")
