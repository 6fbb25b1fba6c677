"""`txnflow score` and `txnflow embed`, from files to a Parquet or CSV file that is written whole or not at all."""

import csv
import functools
import io
import os
import re
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, cast

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from txnflow.training.bundle.folder import StoredModel
from txnflow.training.config.addresses import BUCKETS, is_address
from txnflow.training.errors import ConfigError
from txnflow.training.features.periods import show_time
from txnflow.training.scoring.coverage import EmbeddingSummary, ScoringSummary, TargetSummary
from txnflow.training.scoring.gathering import Request, Since
from txnflow.training.scoring.queue import Wanted, fraud_output
from txnflow.training.scoring.reasons import REASONS
from txnflow.training.scoring.running import EMBEDDING, SCORE, Results, run_model
from txnflow.training.scoring.targets import answer, refuse_for_fraud
from txnflow.training.sources.copies import needs_a_copy
from txnflow.training.sources.events import Loaded
from txnflow.training.sources.source import Files, local_files
from txnflow.training.store.files import replacing
from txnflow.training.store.home import Home
from txnflow.training.store.job import Live, LiveWatcher
from txnflow.training.text import as_text
from txnflow.training.tracking.locating import locate_model, locate_version

P = ParamSpec("P")
S = TypeVar("S", bound=ScoringSummary | TargetSummary | EmbeddingSummary)
_PARQUET = (".parquet", ".parq", ".pq")


def _also_to_buckets(write: Callable[P, S]) -> Callable[P, S]:
    """Its fourth argument, the output, may be an address. All that is written beside it is uploaded too."""

    @functools.wraps(write)
    def delivering(*given: P.args, **options: P.kwargs) -> S:
        address = re.sub(f"^({'|'.join(BUCKETS)}):/+", r"\1://", str(given[3]))  # a Path has lost one of the slashes
        if not is_address(address) or not needs_a_copy(address):
            return write(*given, **options)
        from txnflow.training.sources.buckets import upload

        beside, _, name = address.rpartition("/")
        with tempfile.TemporaryDirectory(prefix="txnflow-") as folder:
            summary = write(*given[:3], Path(folder, name), **options)  # type: ignore[arg-type]
            for file in Path(folder).iterdir():
                upload(file, f"{beside}/{file.name}")
        warnings = [warning.replace(folder, beside) for warning in summary.warnings]
        return cast(S, summary.model_copy(update={"output": address, "warnings": warnings}))

    return delivering


@_also_to_buckets
def score_file(
    home: Home,
    model: str,
    data: str,
    output: Path,
    *,
    history: str | None = None,
    labels: str | None = None,
    since: Since | None = None,
    target: str | None = None,
    at: Since | None = None,
    entities: str | None = None,
    wanted: Wanted | None = None,
    overrides: Sequence[str] = (),
    on_live: Callable[[Live], None] | None = None,
) -> ScoringSummary | TargetSummary:
    """Write `id` and `score` for each row of `data` from `since` on; or for a target, `entity` and `score`."""
    check_output(output, data, history, labels, entities)
    folder, version = locate_version(home, model)
    stored = StoredModel(folder)
    config = stored.card.config(overrides)
    request = replace(Request.of(config.data, data, history, labels, since, at=at), rejects=_rejects(output))
    watcher = LiveWatcher(None, on_live)
    if (target := stored.asked_about(target)) is not None:
        found, asked = (
            answer(stored, config, target, request, Files(entities) if entities else None, watcher, wanted),
            stored.target(target),
        )
        table = found.table.to_reader()
        return TargetSummary(
            model=model,
            target=target,
            kind=asked.question.kind,
            classes=asked.question.classes,
            shipped=asked.arms.shipped,
            at=show_time(found.at, config.data.time_unit),
            mean=None if asked.question.classes else pc.mean(found.table[SCORE]).as_py(),
            rows=len(found.table),
            **_written(output, stored, request, found.source, found.warnings + write_results(output, table)),
        )
    refuse_for_fraud(stored, at, entities)
    with run_model(stored, config, request, SCORE, watcher) as results:
        wanted, policy = wanted or Wanted(), stored.policy(config)
        rows, written = fraud_output(results, stored, config, request, wanted, version), results.found.rows
        if wanted.is_queue:
            rows, written = (queue := rows.read_all()).to_reader(), len(queue)
        return ScoringSummary(
            model=model,
            shipped=stored.arms.shipped,
            threshold=policy.threshold,
            policy=policy.describe(),
            alerts=int(results.alerts.sum()),
            written=written,
            **_write(output, stored, request, results, rows),
        )


@_also_to_buckets
def embed_file(
    home: Home,
    model: str,
    data: str,
    output: Path,
    *,
    history: str | None = None,
    since: Since | None = None,
    per_entity: bool = False,
    at: Since | None = None,
    overrides: Sequence[str] = (),
    on_live: Callable[[Live], None] | None = None,
) -> EmbeddingSummary:
    """Write a vector for each row of `data` from `since` on, or for each entity at the last of them before `at`."""
    check_output(output, data, history)
    stored = StoredModel(locate_model(home, model))
    config = stored.card.config(overrides)
    request = replace(Request.of(config.data, data, history, None, since, per_entity, at), rejects=_rejects(output))
    with run_model(stored, config, request, EMBEDDING, LiveWatcher(None, on_live)) as results:
        return EmbeddingSummary(
            model=model,
            width=config.model.width,
            pretrained=stored.is_pretrained,
            **_write(output, stored, request, results, results.reader(*["entity"] * per_entity, "id")),
        )


def _rejects(output: Path) -> Path:
    return output.with_name(f"{output.name}.bad_rows.csv")


def _write(
    output: Path, model: StoredModel, request: Request, results: Results, rows: pa.RecordBatchReader
) -> dict[str, Any]:
    warnings = [*results.warnings, *write_results(output, rows)]
    written = _written(output, model, request, results.found.source, warnings)
    return results.novelty.model_dump() | written | {"rows": results.found.rows}


def _written(output: Path, model: StoredModel, request: Request, source: Loaded, warnings: list[str]) -> dict[str, Any]:
    if skipped := source.skipped:
        warnings.append(f"The skipped rows are not in the output. They are listed in {request.rejects}.")
    elif request.rejects:
        request.rejects.unlink(missing_ok=True)  # an earlier list would now be false
    return {"output": output.absolute(), "model_key": model.manifest.key, "skipped": skipped, "warnings": warnings}


def check_output(path: Path, *read: str | None, suffixes: tuple[str, ...] = (*_PARQUET, ".csv", ".csv.gz")) -> None:
    if not path.name.lower().endswith(suffixes):
        usual = " or ".join(each for each in (".parquet", ".csv", ".html") if each in suffixes)
        raise ConfigError(f"-o {path}: the extension says which format to write. End it in {usual}.")
    if path.is_dir():
        raise ConfigError(f"-o {path} is a folder. Name a file.")
    for given in filter(None, read):
        if path.exists() and any(path.samefile(file) for file in local_files(given)):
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
            header = io.StringIO()  # Arrow would quote every name
            csv.writer(header, lineterminator="\n").writerow(map(as_text, schema.names))
            file.write(header.getvalue().encode())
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
    """Vectors as columns, reasons as one text, and text that is safe to open; with how many values that changed."""
    columns: dict[str, pa.Array] = {}
    marked = 0
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if column.type == REASONS:
            texts = ["; ".join(each["text"] for each in reasons) for reasons in column.to_pylist()]
            column = pa.array(texts, pa.string())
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
