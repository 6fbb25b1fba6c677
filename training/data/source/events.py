"""The user's table as typed events."""

from dataclasses import dataclass, field
from pathlib import Path

from txnflow.training.config.data import DataConfig
from txnflow.training.data.source.database import Connection, identifier, literal, one
from txnflow.training.data.source.files import source_files, table_suffix
from txnflow.training.store.files import checksum


@dataclass(frozen=True)
class Loaded:
    rows: int
    skipped: int
    first_time: int
    last_time: int
    integer_ids: bool
    checksums: dict[str, list[str]]
    warnings: list[str] = field(default_factory=list)


def _scan(files: list[Path]) -> str:
    reader = "read_parquet" if table_suffix(files[0]) == ".parquet" else "read_csv"
    return f"{reader}([{', '.join(literal(str(file)) for file in files)}], union_by_name = true)"


def load_events(con: Connection, data: DataConfig, rejects: Path | None) -> Loaded:
    files = source_files(data.path)

    def text(name: str) -> str:
        return f"{identifier(name)}::VARCHAR"

    def time(name: str) -> str:
        if data.time_unit:
            return f"({identifier(name)}::DOUBLE * {data.time_unit})::BIGINT"
        return f"epoch_us({identifier(name)}::TIMESTAMP)"

    label = f"{identifier(data.label)}::BOOLEAN" if data.label else "0" if data.label_file else "NULL"
    columns = [
        "row_number() OVER () - 1 AS position",
        f"{text(data.id) if data.id else 'position::VARCHAR'} AS id",
        f"concat_ws('|', {', '.join(map(text, data.entity))}) AS entity",
        f"{time(data.time[0])} AS time",
        *(f"{identifier(name)}::DOUBLE AS n{i}" for i, name in enumerate(data.numbers)),
        *(f"{text(name)} AS c{i}" for i, name in enumerate(data.categorical)),
        *(f"{text(name)} AS p{i}" for i, name in enumerate(data.counterparties)),
        f"{label}::TINYINT AS label",
        "NULL::BIGINT AS known_at",
    ]
    con.execute(f"CREATE TABLE events AS SELECT {', '.join(columns)} FROM {_scan(files)}")
    labels = source_files(data.label_file.path) if data.label_file else []
    if data.label_file:
        con.execute(
            f"""UPDATE events SET label = 1, known_at = listed.known_at
            FROM (SELECT {text(data.label_file.id)} AS id, min({time(data.label_file.known_at)}) AS known_at
                  FROM {_scan(labels)} GROUP BY 1) listed WHERE listed.id = events.id"""
        )
    rows, first, last, integers = one(
        con,
        """SELECT count(*), min(time), max(time),
        bool_and(coalesce(try_cast(id AS BIGINT)::VARCHAR = id, false)) FROM events""",
    )
    checksums = {"data": [checksum(file) for file in files], "labels": [checksum(file) for file in labels]}
    return Loaded(rows, 0, first, last, integers, checksums)
