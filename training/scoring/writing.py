"""The output file of `score` and `embed`: Parquet or CSV, whole or not at all."""

import os
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from txnflow.training.errors import ConfigError
from txnflow.training.sources.files import source_files
from txnflow.training.store.files import replacing

_PARQUET = (".parquet", ".parq", ".pq")


def check_output(path: Path, *read: str | None) -> None:
    if not path.name.lower().endswith((*_PARQUET, ".csv", ".csv.gz")):
        raise ConfigError(f"-o {path}: the extension says which format to write. End it in .parquet or .csv.")
    if path.is_dir():
        raise ConfigError(f"-o {path} is a folder. Name a file.")
    for given in filter(None, read):
        if path.exists() and any(path.samefile(file) for file in source_files(given)):
            raise ConfigError(f"-o {path} is one of the files that are read, and would be lost. Write elsewhere.")
    folder = next(folder for folder in path.absolute().parents if folder.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise ConfigError(f"-o {path}: {folder} is not a folder that you may write to. Write elsewhere.")


def write_results(path: Path, results: pa.RecordBatchReader) -> list[str]:
    """Gives warnings."""
    path.parent.mkdir(parents=True, exist_ok=True)
    marked = 0
    with replacing(path) as temporary:
        if path.name.lower().endswith(_PARQUET):
            with pq.ParquetWriter(temporary, results.schema) as writer:
                for batch in results:
                    writer.write_batch(batch)
            return []
        schema = _flat(pa.RecordBatch.from_pylist([], results.schema))[0].schema
        compression = "gzip" if path.suffix.lower() == ".gz" else None
        with pa.output_stream(temporary, compression) as file:
            file.write(",".join(schema.names).encode() + b"\n")  # Arrow would quote the names
            with pyarrow.csv.CSVWriter(
                file, schema, write_options=pyarrow.csv.WriteOptions(include_header=False)
            ) as writer:
                for batch in results:
                    flat, count = _flat(batch)
                    writer.write_batch(flat)
                    marked += count
    note = f"{marked:,} values that a spreadsheet would run as formulas got a ' in front. Parquet keeps them exact."
    return [note] if marked else []


def _flat(batch: pa.RecordBatch) -> tuple[pa.RecordBatch, int]:
    """A column per element of a vector, and text that is safe to open; with how many values that changed."""
    columns: dict[str, pa.Array] = {}
    marked = 0
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if pa.types.is_fixed_size_list(column.type):
            matrix = column.flatten().to_numpy().reshape(-1, column.type.list_size)
            columns |= {f"{name}_{index}": pa.array(values) for index, values in enumerate(matrix.T)}
        elif pa.types.is_string(column.type):
            # Ids must still join, so those such as -xY_3 or +4917 stay: they can call nothing.
            runs = pc.match_substring_regex(column, r"^[=@]|^[-+].*[^\w.-]")
            columns[name] = pc.if_else(runs, pc.binary_join_element_wise("'", column, ""), column)
            marked += runs.true_count
        else:
            columns[name] = column
    return pa.record_batch(columns), marked
