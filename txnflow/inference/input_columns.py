"""Columns of the user's tables, as the tables have them, for the rows of a queue."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from txnflow.config.data import Column
from txnflow.data.database import Connection
from txnflow.data.sources.source import Source


def read_input_columns(
    con: Connection,
    source: Source,
    loaded_as: str,
    parsed: Sequence[Column],
    positions: np.ndarray,
    wanted: Mapping[str, str],
    optional: Sequence[str] = (),
) -> dict[str, pa.ChunkedArray]:
    """The `wanted` columns of some rows of a source, in the order of `positions`. An absent `optional` one is left out.

    The table `loaded_as` has the `parsed` columns of that source. It supplies those that come from a side table, and
    numbers that the source spells as text. `wanted` maps each column to the setting or argument that asks for it.
    """
    parsed_by_name = {column.name: column for column in reversed(parsed)}
    con.register("picked", pa.table({"position": positions, "rank": np.arange(len(positions))}))
    columns = {}
    with source.open(con, wanted, (parsed_by_name.keys() & wanted.keys()) | set(optional)) as table:
        for name in wanted:
            if name in table.absent and name not in parsed_by_name:
                continue
            is_text = all(batch.columns[name].type == "VARCHAR" for batch in table.batches)
            if name in table.absent or (is_text and name in parsed_by_name and parsed_by_name[name].is_number):
                parts = [f"SELECT position, {parsed_by_name[name].alias} AS value FROM {loaded_as}"]
            else:
                parts = [
                    f"SELECT position, {batch.columns[name].sql} AS value FROM ({batch.query})"
                    for batch in table.batches
                ]
            query = f"SELECT value FROM ({' UNION ALL '.join(parts)}) JOIN picked USING (position) ORDER BY rank"
            columns[name] = con.sql(query).to_arrow_table()["value"]
    return columns


def concatenate_column(parts: list[dict[str, pa.ChunkedArray]], name: str) -> pa.ChunkedArray:
    """One column of several sources in turn. Where no type holds the values of all, it is text."""
    tables = [pa.table({name: part[name]}) for part in parts]
    try:
        return pa.concat_tables(tables, promote_options="permissive")[name]
    except pa.ArrowException:
        return pa.concat_tables(table.cast(pa.schema({name: pa.string()})) for table in tables)[name]
