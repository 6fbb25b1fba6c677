"""`txnflow score` and `txnflow embed`: from a request to a file, which may be in a bucket, and a summary."""

import re
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from txnflow.config.addresses import BUCKETS, is_address
from txnflow.data.sources.local_copies import needs_a_copy
from txnflow.inference.bundle.model import StoredModel
from txnflow.inference.output_file import check_output, write_results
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
    output: Path,
    *,
    embed: bool = False,
    overrides: Sequence[str] = (),
    on_live: Callable[[LiveStatus], None] | None = None,
) -> ScoringSummary:
    """Write the scores that a request asks for, or with `embed` the embeddings."""

    def write(path: Path) -> ScoringSummary:
        check_output(path, *request.tables.values())
        folder, version = locate_version(home, model)
        stored = StoredModel(folder)
        config = stored.info.config(overrides)
        rejects = path.with_name(f"{path.name}.bad_rows.csv")
        run = run_backbone if embed else run_model
        with run(stored, config, replace(request, rejects=rejects), LiveReporter(None, on_live)) as results:
            details = summarize(results)  # first, since its queries would end the stream of rows
            rows = output_rows(results, request, version)
            if request.is_queue or results.examples.cutoff is not None:
                table = rows.read_all()
                details |= summarize_output(results, table)
                rows = table.to_reader()
            warnings = results.warnings + write_results(path, rows)
        skipped = results.examples.input_events.table.skipped
        if skipped:
            warnings.append(f"The skipped rows are not in the output. They are listed in {rejects}.")
        else:
            rejects.unlink(missing_ok=True)  # an earlier list would now be false
        key = stored.manifest.key
        return ScoringSummary(
            output=path.absolute(), model=model, model_key=key, skipped=skipped, warnings=warnings, **details
        )

    address = re.sub(f"^({'|'.join(BUCKETS)}):/+", r"\1://", str(output))  # a Path has lost one of the slashes
    return _upload(write, address) if is_address(address) and needs_a_copy(address) else write(output)


def _upload(write: Callable[[Path], ScoringSummary], address: str) -> ScoringSummary:
    """Write to a temporary folder, and upload the output with all that was written beside it."""
    from txnflow.data.sources.buckets import upload

    parent, _, name = address.rpartition("/")
    with tempfile.TemporaryDirectory(prefix="txnflow-") as folder:
        summary = write(Path(folder, name))
        for file in Path(folder).iterdir():
            upload(file, f"{parent}/{file.name}")
    warnings = [warning.replace(folder, parent) for warning in summary.warnings]
    return summary.model_copy(update={"output": address, "warnings": warnings})
