"""`txnflow score` and `txnflow embed`, from files to a file."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from txnflow.training.bundle.stored import StoredModel
from txnflow.training.scoring.gathering import Request, Since
from txnflow.training.scoring.running import EMBEDDING, SCORE, Results, run_model
from txnflow.training.scoring.summary import EmbeddingSummary, ScoringSummary
from txnflow.training.scoring.writing import check_output, write_results
from txnflow.training.store.home import Home
from txnflow.training.store.live import Live, LiveWatcher
from txnflow.training.tracking.locating import locate_model


def score_file(
    home: Home,
    model: str,
    data: str,
    output: Path,
    *,
    history: str | None = None,
    labels: str | None = None,
    since: Since | None = None,
    overrides: Sequence[str] = (),
    on_live: Callable[[Live], None] | None = None,
) -> ScoringSummary:
    """Write `id` and `score` for each row of `data` from `since` on, in input order."""
    check_output(output, data, history, labels)
    stored = StoredModel(locate_model(home, model))
    config = stored.card.config(overrides)
    request = replace(Request.of(config.data, data, history, labels, since), rejects=_rejects(output))
    with run_model(stored, config, request, SCORE, LiveWatcher(None, on_live)) as results:
        return ScoringSummary(
            model=model,
            shipped=stored.arms.shipped,
            threshold=stored.arms.threshold,
            alerts=int((results.values >= stored.arms.threshold).sum()),
            **_write(output, stored, request, results, ["id"]),
        )


def embed_file(
    home: Home,
    model: str,
    data: str,
    output: Path,
    *,
    history: str | None = None,
    since: Since | None = None,
    per_entity: bool = False,
    overrides: Sequence[str] = (),
    on_live: Callable[[Live], None] | None = None,
) -> EmbeddingSummary:
    """Write a vector for each row of `data` from `since` on, or for each entity at the last of them."""
    check_output(output, data, history)
    stored = StoredModel(locate_model(home, model))
    config = stored.card.config(overrides)
    request = replace(Request.of(config.data, data, history, None, since, per_entity), rejects=_rejects(output))
    with run_model(stored, config, request, EMBEDDING, LiveWatcher(None, on_live)) as results:
        return EmbeddingSummary(
            model=model,
            width=config.model.width,
            pretrained=stored.is_pretrained,
            **_write(output, stored, request, results, ["entity", "id"] if per_entity else ["id"]),
        )


def _rejects(output: Path) -> Path:
    return output.with_name(f"{output.name}.bad_rows.csv")


def _write(output: Path, model: StoredModel, request: Request, results: Results, keys: list[str]) -> dict[str, Any]:
    warnings = [*results.warnings, *write_results(output, results.reader(*keys))]
    skipped = results.found.source.skipped
    if skipped:
        warnings.append(f"The skipped rows are not in the output. They are listed in {request.rejects}.")
    elif request.rejects:
        request.rejects.unlink(missing_ok=True)  # an earlier list would now be false
    return results.novelty.model_dump() | {
        "output": output.absolute(),
        "model_key": model.manifest.key,
        "rows": results.found.rows,
        "skipped": skipped,
        "warnings": warnings,
    }
