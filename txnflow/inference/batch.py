"""`txnflow score` and `txnflow embed`: from a request to a file, which may be in a bucket, and a summary."""

import re
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from txnflow.config.addresses import BUCKETS, is_address
from txnflow.data.sources.local_copies import needs_a_copy
from txnflow.features.periods import show_time
from txnflow.inference.bundle.model import StoredModel
from txnflow.inference.output_file import check_output, write_results
from txnflow.inference.output_table import embedding_rows, output_rows
from txnflow.inference.request import ScoreRequest
from txnflow.inference.scorer import SCORE, Results, run_backbone, run_model
from txnflow.inference.summary import Summary, measure_novelty
from txnflow.ops.tracking.model_references import locate_version
from txnflow.store.home import Home
from txnflow.store.job import LiveReporter, LiveStatus


def write_file(
    home: Home,
    model: str,
    request: ScoreRequest,
    output: Path,
    *,
    embed: bool = False,
    overrides: Sequence[str] = (),
    on_live: Callable[[LiveStatus], None] | None = None,
) -> Summary:
    """Write the scores that a request asks for, or with `embed` the embeddings."""

    def write(path: Path) -> Summary:
        check_output(path, *request.tables.values())
        folder, version = locate_version(home, model)
        stored = StoredModel(folder)
        config = stored.info.config(overrides)
        rejects = path.with_name(f"{path.name}.bad_rows.csv")
        run = run_backbone if embed else run_model
        with run(stored, config, replace(request, rejects=rejects), LiveReporter(None, on_live)) as results:
            rows, details = _embeddings(results, request) if embed else _scores(results, request, version)
            warnings = results.warnings + write_results(path, rows)
        skipped = results.examples.gathered.source.skipped
        if skipped:
            warnings.append(f"The skipped rows are not in the output. They are listed in {rejects}.")
        else:
            rejects.unlink(missing_ok=True)  # an earlier list would now be false
        key = stored.manifest.key
        return Summary(
            output=path.absolute(), model=model, model_key=key, skipped=skipped, warnings=warnings, **details
        )

    address = re.sub(f"^({'|'.join(BUCKETS)}):/+", r"\1://", str(output))  # a Path has lost one of the slashes
    return _upload(write, address) if is_address(address) and needs_a_copy(address) else write(output)


def _upload(write: Callable[[Path], Summary], address: str) -> Summary:
    """Write to a temporary folder, and upload the output with all that was written beside it."""
    from txnflow.data.sources.buckets import upload

    parent, _, name = address.rpartition("/")
    with tempfile.TemporaryDirectory(prefix="txnflow-") as folder:
        summary = write(Path(folder, name))
        for file in Path(folder).iterdir():
            upload(file, f"{parent}/{file.name}")
    warnings = [warning.replace(folder, parent) for warning in summary.warnings]
    return summary.model_copy(update={"output": address, "warnings": warnings})


def _scores(results: Results, request: ScoreRequest, version: str) -> tuple[pa.RecordBatchReader, dict[str, Any]]:
    """The rows to write, and their fields of `Summary`. The rows come last, since a query would end their stream."""
    task = results.task
    assert task
    examples = results.examples
    details: dict[str, Any] = {"shipped": task.candidates.shipped, "rows": examples.count, "written": examples.count}
    if results.policy and results.alerts is not None:
        policy = results.policy
        details |= {"threshold": policy.threshold, "policy": policy.describe(), "alerts": int(results.alerts.sum())}
    if examples.cutoff is None:
        details |= measure_novelty(results)

    rows = output_rows(results, request, version)
    if not request.is_queue and examples.cutoff is None:
        return rows, details
    table = rows.read_all()
    details["written"] = len(table)
    if examples.cutoff is not None:
        details |= {
            "target": task.target,
            "kind": task.output.kind,
            "classes": task.output.classes,
            "at": show_time(examples.cutoff, examples.config.data.time_unit),
            "rows": len(table),
            "mean": pc.mean(table[SCORE]).as_py() if task.output.is_scalar else None,
        }
    return table.to_reader(), details


def _embeddings(results: Results, request: ScoreRequest) -> tuple[pa.RecordBatchReader, dict[str, Any]]:
    count, width = results.values.shape
    details = {"rows": count, "width": width, "pretrained": results.model.is_pretrained} | measure_novelty(results)
    return embedding_rows(results, request), details
