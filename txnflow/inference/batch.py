"""`txnflow score` and `txnflow embed`: from a request to a file, which may be in a bucket, and a summary."""

import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from txnflow.inference.bundle.model import StoredModel
from txnflow.inference.output_file import check_output, remove_output, write_results, writing_output
from txnflow.inference.output_table import output_rows
from txnflow.inference.request import ScoreRequest
from txnflow.inference.scorer import run_backbone, run_model
from txnflow.inference.summary import ScoringSummary, summarize, summarize_output
from txnflow.ops.tracking.model_references import locate_version
from txnflow.store.home import Home
from txnflow.store.job import LiveReporter, LiveStatus


def score_to_file(
    home: Home,
    model: str,
    request: ScoreRequest,
    output: str | Path,
    *,
    embed: bool = False,
    overrides: Sequence[str] = (),
    on_live: Callable[[LiveStatus], None] | None = None,
) -> ScoringSummary:
    """Write the scores that a request asks for, or with `embed` the embeddings."""
    folder, version = locate_version(home, model)
    stored = StoredModel(folder)
    config = stored.info.config(overrides)
    inputs = [*request.tables.values(), *(join.path for join in config.data.joins)]
    output = check_output(output, *inputs)
    bad_rows = check_output(f"{output}.bad_rows.csv", *inputs)
    run = run_backbone if embed else run_model
    with tempfile.TemporaryDirectory(prefix="txnflow-") as scratch:
        rejects = Path(scratch, "bad_rows.csv")
        with run(stored, config, replace(request, rejects=rejects), LiveReporter(None, on_live)) as results:
            details = summarize(results)  # first, since its queries would end the stream of rows
            rows = output_rows(results, request, version)
            if request.is_queue or results.examples.cutoff is not None:
                table = rows.read_all()
                details |= summarize_output(results, table)
                rows = table.to_reader()
            warnings = results.warnings + write_results(output, rows)
        skipped = results.examples.input_events.table.skipped
        if skipped:
            with writing_output(bad_rows) as file:
                shutil.copyfile(rejects, file)
            warnings.append(f"The skipped rows are not in the output. They are listed in {bad_rows}.")
        else:
            remove_output(bad_rows)  # an earlier list would now be false
    key = stored.manifest.key
    return ScoringSummary(output=output, model=model, model_key=key, skipped=skipped, warnings=warnings, **details)
