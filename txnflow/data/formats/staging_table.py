"""The table that holds text files' values, in file order, until they are interpreted."""

from array import array
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import duckdb
import pyarrow as pa

from txnflow.data.database import Connection, literal
from txnflow.data.formats.delimited import Dialect
from txnflow.data.formats.detection import MAX_LINE_BYTES
from txnflow.data.headers import Row, TypedText

_CELLS_AT_ONCE = 400_000
_BYTES_AT_ONCE = 32_000_000


def per_file(values: Sequence[int | str | None]) -> str:
    """SQL for the value that belongs to a row's file, in a scan of as many files."""
    listed = ", ".join(str(value) if isinstance(value, int) else literal(value) for value in values)
    return f"[{listed}][file_index::BIGINT + 1]"


class StagingTable:
    """Columns `v0`, `v1`, ... hold the text; `t0`, `t1`, ... say where it is `TypedText`."""

    def __init__(self, con: Connection, name: str, width: int) -> None:
        self.con = con
        self.name = name
        columns = "".join(f", v{i} VARCHAR, t{i} BOOLEAN DEFAULT false" for i in range(width))
        con.execute("SET preserve_insertion_order = true")
        con.execute(f"CREATE TABLE {name} (file INTEGER, problem VARCHAR, unsplit VARCHAR{columns})")

    def add_clean_csv(
        self,
        files: Mapping[int, tuple[Path, Sequence[str | None]]],
        dialect: Dialect,
        picks: Sequence[int | None],
    ) -> bool:
        """Read files within DuckDB. False, with nothing added, if any line needs a closer look."""
        read = [pick for pick in picks if pick is not None]
        if not read or dialect.width < 2 or not dialect.plain_top or not dialect.delimiter.isascii():
            return False
        values = [
            per_file([constants[i] for _, constants in files.values()]) if pick is None else f"c{pick}"
            for i, pick in enumerate(picks)
        ]
        untidy = [
            " AND ".join(f"NOT regexp_matches(c{pick}, '[!-~]')" for pick in read),
            " AND ".join(f"contains(c{pick}, {literal(dialect.names[pick])})" for pick in read),
            *(f"trim(c{extra}) <> ''" for extra in range(len(dialect.names), dialect.width)),
            # DuckDB takes a quote after one space for a quote, but not after several.
            *(f"regexp_matches(c{pick}, {literal('^ +' + dialect.quote)})" for pick in read),
            # A value with a line break and a row's worth of delimiters may be rows between stray quotes.
            *(
                f"CASE WHEN contains(c{i}, chr(10)) "
                f"THEN len(split(c{i}, {literal(dialect.delimiter)})) >= {dialect.width} END"
                for i in range(dialect.width)
            ),
        ]
        # With the usual empty null, DuckDB lets an extra empty value pass, and so a shifted row.
        query = f"""
            INSERT INTO {self.name} (file, {", ".join(f"v{i}" for i in range(len(picks)))})
            SELECT CASE WHEN ({") OR (".join(untidy)}) THEN error('untidy')
                        ELSE {per_file(list(files))} END, {", ".join(values)}
            FROM read_csv(
                [{", ".join(literal(str(path)) for path, _ in files.values())}],
                columns = {{{", ".join(f"c{i}: 'VARCHAR'" for i in range(dialect.width))}}},
                delim = {literal(dialect.delimiter)}, quote = {literal(dialect.quote)},
                escape = {literal(dialect.quote)}, skip = {dialect.header_end}, header = false,
                nullstr = chr(30), allow_quoted_nulls = false, max_line_size = {MAX_LINE_BYTES},
                auto_detect = false, strict_mode = true, compression = 'none', hive_partitioning = false
            )"""
        try:
            self.con.execute(query).fetchall()
        except (duckdb.InvalidInputException, duckdb.ConversionException, duckdb.NotImplementedException):
            return False
        return True

    def add_rows(
        self, file: int, rows: Iterator[Row], picks: Sequence[int | None], constants: Sequence[str | None]
    ) -> Sequence[int]:
        """Add rows that Python has read, and return the line of each."""
        lines = array("I")
        pending = []
        size = 0
        for row in rows:
            lines.append(row.line)
            pending.append(row)
            size += sum(map(len, filter(None, row.cells)))
            if len(pending) * len(row.cells) >= _CELLS_AT_ONCE or size >= _BYTES_AT_ONCE:
                self._insert(file, pending, picks, constants)
                pending = []
                size = 0
        if pending:
            self._insert(file, pending, picks, constants)
        return lines

    def spans(self) -> dict[int, tuple[int, int]]:
        """For each file with rows, the `rowid` of its first and their number."""
        query = f"SELECT file, min(rowid), count(*) FROM {self.name} GROUP BY file"
        return {file: (first, rows) for file, first, rows in self.con.execute(query).fetchall()}

    def _insert(self, file: int, rows: list[Row], picks: Sequence[int | None], constants: Sequence[str | None]) -> None:
        columns = {
            "file": pa.repeat(file, len(rows)),
            "problem": _strings([row.problem for row in rows]),
            "unsplit": _strings([row.cells[0] if row.problem else None for row in rows]),
        }
        for i, pick in enumerate(picks):
            if pick is None:
                cells = [None if row.problem else constants[i] for row in rows]
            else:
                cells = [None if row.problem else row.cells[pick] for row in rows]
            columns[f"v{i}"] = _strings(cells)
            columns[f"t{i}"] = pa.array([type(cell) is TypedText for cell in cells], pa.bool_())
        self.con.register(f"{self.name}_rows", pa.table(columns))
        try:
            self.con.execute(f"INSERT INTO {self.name} BY NAME FROM {self.name}_rows")
        finally:
            self.con.unregister(f"{self.name}_rows")


def _strings(cells: list[str | None]) -> pa.Array:
    try:
        return pa.array(cells, pa.string())
    except UnicodeError:  # JSON can spell half of a character
        return pa.array([cell.encode(errors="replace") if cell else cell for cell in cells], pa.string())
