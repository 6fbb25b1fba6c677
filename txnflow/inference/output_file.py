"""Writing results to a Parquet or CSV file, atomically."""

import csv
import io
import os
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from txnflow.data.sources.source import local_files
from txnflow.errors import ConfigError, argument
from txnflow.inference.ablation import REASONS
from txnflow.store.files import replacing
from txnflow.text import escape_formula

_PARQUET = (".parquet", ".parq", ".pq")


def check_output(path: Path, *inputs: object, suffixes: tuple[str, ...] = (*_PARQUET, ".csv", ".csv.gz")) -> None:
    """Refuse a path that cannot be written, or that is among the `inputs`."""
    output = argument("output", str(path))
    if not path.name.lower().endswith(suffixes):
        common = " or ".join(suffix for suffix in (".parquet", ".csv", ".html") if suffix in suffixes)
        raise ConfigError(f"{output}: the extension says which format to write. End it in {common}.")
    if path.is_dir():
        raise ConfigError(f"{output} is a folder. Name a file.")
    for table in inputs:
        if table and isinstance(table, str) and path.exists() and any(map(path.samefile, local_files(table))):
            raise ConfigError(f"{output} is one of the files that are read, and would be lost. Write elsewhere.")
    folder = next(folder for folder in path.absolute().parents if folder.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise ConfigError(f"{output}: {folder} is not a folder that you may write to. Write elsewhere.")


def write_results(path: Path, results: pa.RecordBatchReader) -> list[str]:
    """Returns warnings."""
    path.parent.mkdir(parents=True, exist_ok=True)
    escaped = 0
    with replacing(path) as temporary:
        if path.name.lower().endswith(_PARQUET):
            with pq.ParquetWriter(temporary, results.schema) as writer:
                for batch in results:
                    writer.write_batch(batch)
            return []
        schema = _for_csv(pa.RecordBatch.from_pylist([], results.schema))[0].schema
        compression = "gzip" if path.suffix.lower() == ".gz" else None
        with pa.output_stream(temporary, compression) as file:
            header = io.StringIO()  # Arrow would quote every name
            csv.writer(header, lineterminator="\n").writerow(map(escape_formula, schema.names))
            file.write(header.getvalue().encode())
            options = pyarrow.csv.WriteOptions(include_header=False)
            with pyarrow.csv.CSVWriter(file, schema, write_options=options) as writer:
                for batch in results:
                    flattened, count = _for_csv(batch)
                    writer.write_batch(flattened)
                    escaped += count
    note = f"{escaped:,} values that a spreadsheet would run as formulas got a ' in front. Parquet keeps them exact."
    return [note] if escaped else []


def _for_csv(batch: pa.RecordBatch) -> tuple[pa.RecordBatch, int]:
    """Make vectors into columns and reasons into one text, and escape formulas. Also returns how many there were."""
    columns: dict[str, pa.Array] = {}
    escaped = 0
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if column.type == REASONS:
            texts = ["; ".join(reason["text"] for reason in reasons) for reasons in column.to_pylist()]
            column = pa.array(texts, pa.string())
        if pa.types.is_fixed_size_list(column.type):
            matrix = column.flatten().to_numpy().reshape(-1, column.type.list_size)
            columns |= {f"{name}_{index}": pa.array(values) for index, values in enumerate(matrix.T)}
        elif pa.types.is_string(column.type):
            # Ids must still join, so those such as -xY_3 or +4917 stay: they can call nothing.
            is_formula = pc.match_substring_regex(column, r"^[=@]|^[-+].*[^\w.-]")
            columns[name] = pc.if_else(is_formula, pc.binary_join_element_wise("'", column, ""), column)
            escaped += is_formula.true_count
        else:
            columns[name] = column
    return pa.record_batch(columns), escaped
