"""Writing an output file, on this machine or in a bucket: atomically, and never over an input."""

import csv
import io
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from txnflow.config.addresses import BucketAddress, is_address, resolve
from txnflow.data.sources.source import Files
from txnflow.errors import ConfigError, DataError, argument
from txnflow.inference.ablation import REASONS
from txnflow.store.buckets import open_store, translating_errors
from txnflow.store.files import replacing
from txnflow.text import FORMULA_THAT_CAN_CALL, escape_formula

_PARQUET = (".parquet", ".parq", ".pq")
_TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary())


def check_output(given: str | Path, *inputs: object, suffixes: tuple[str, ...] = (*_PARQUET, ".csv", ".csv.gz")) -> str:
    """The output's address or absolute path. One that cannot be written, or is a part of the `inputs`, is refused."""
    location = resolve(given, argument("output"))
    output = argument("output", location)
    if not location.lower().endswith(suffixes):
        common = " or ".join(suffix for suffix in (".parquet", ".csv", ".html", ".yaml") if suffix in suffixes)
        raise ConfigError(f"{output}: the extension says which format to write. End it in {common}.")
    if is_address(location):
        if not BucketAddress.parse(location).key:
            raise ConfigError(f"{output} is a bucket. Name a file in it.")
    else:
        path = Path(location).absolute()
        if path.is_dir():
            raise ConfigError(f"{output} is a folder. Name a file.")
        folder = next(folder for folder in path.parents if folder.exists())
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise ConfigError(f"{output}: {folder} is not a folder that you may write to. Write elsewhere.")
        location = str(path)
    for table in inputs:
        source = Files(table) if table and isinstance(table, str) else table
        with suppress(DataError):  # a table that cannot be found is reported when it is read
            if isinstance(source, Files) and source.includes(location):
                raise ConfigError(f"{output} is one of the files that are read, and would be lost. Write elsewhere.")
    return location


@contextmanager
def writing_output(location: str) -> Iterator[Path]:
    """A local file to write, which becomes the output when the block succeeds. `location` is from `check_output`."""
    if not is_address(location):
        Path(location).parent.mkdir(parents=True, exist_ok=True)
        with replacing(Path(location)) as temporary:
            yield temporary
        return
    with tempfile.TemporaryDirectory(prefix="txnflow-") as folder:
        temporary = Path(folder, "output")
        yield temporary
        with translating_errors(location):
            place = BucketAddress.parse(location)
            open_store(place.root).put(place.key, temporary)


def remove_output(location: str) -> None:
    if not is_address(location):
        Path(location).unlink(missing_ok=True)
        return
    # The right to write does not bring the right to delete, and most often there is nothing to delete.
    with suppress(DataError), translating_errors(location):
        place = BucketAddress.parse(location)
        open_store(place.root).delete(place.key)


def write_results(location: str, results: pa.RecordBatchReader) -> list[str]:
    """Write Parquet or CSV, by the extension. Returns warnings."""
    escaped = 0
    with writing_output(location) as temporary:
        if location.lower().endswith(_PARQUET):
            with pq.ParquetWriter(temporary, results.schema) as writer:
                for batch in results:
                    writer.write_batch(batch)
            return []
        schema = _for_csv(pa.RecordBatch.from_pylist([], results.schema))[0].schema
        compression = "gzip" if location.lower().endswith(".gz") else None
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
        elif column.type in _TEXT_TYPES or pa.types.is_dictionary(column.type):
            column = column.cast(pa.string())
            is_formula = pc.match_substring_regex(column, FORMULA_THAT_CAN_CALL)
            columns[name] = pc.if_else(is_formula, pc.binary_join_element_wise("'", column, ""), column)
            escaped += is_formula.true_count
        else:
            columns[name] = column
    return pa.record_batch(columns), escaped
