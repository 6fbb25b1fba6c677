"""Scoring the champion on a challenger's test period, and measuring both on the same events."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from txnflow.training.bundle.card import CARD, ModelCard
from txnflow.training.bundle.drift import Drift, measure_drift
from txnflow.training.bundle.stored import StoredModel
from txnflow.training.config import Config
from txnflow.training.evaluation.bootstrap import number_entities, resample
from txnflow.training.evaluation.events import Scored, known_compromised, read_rows
from txnflow.training.evaluation.metrics import defined, ranking_meter
from txnflow.training.features import prepared
from txnflow.training.features.periods import microseconds, show_time
from txnflow.training.features.prepared import UNKNOWN, Examples, PreparedSummary, Sequences
from txnflow.training.production.decision import Comparison
from txnflow.training.scoring.gathering import Request
from txnflow.training.scoring.running import SCORE, run_model
from txnflow.training.sources.source import sources_of
from txnflow.training.store.graph import MODEL, PREDICTIONS
from txnflow.training.store.job import Watcher
from txnflow.training.store.runs import Run

# Enough that about this many resamples fall below the bound, however high the confidence.
_IN_THE_TAIL, _MOST_RESAMPLES = 50, 100_000


@dataclass(frozen=True)
class Evidence:
    comparison: Comparison
    drift: list[Drift]
    warnings: list[str]


def compare(run: Run, champion: StoredModel, watcher: Watcher) -> Evidence:
    """The champion reads the source itself, as it would in production: its fields may not be the challenger's."""
    config, prepare = run.config, run.stage_folder("prepare")
    assert prepare
    card, summary = ModelCard.read(run.folder / MODEL / CARD), PreparedSummary.read(prepare / prepared.SUMMARY)
    start = max(card.periods.test_start, champion.card.fitted_until)
    # Later on, the frauds that were reported early would be the only events with a label.
    end = min(card.periods.test_end, summary.as_of - microseconds(config.data.label_delay))

    sources = sources_of(config.data)
    request = Request(sources["data"], labels=sources.get("labels"), since=start)
    with run_model(champion, _as_champion(config, champion.card), request, SCORE, watcher) as results:
        theirs = results.reader("id", "time").read_all()
    warnings = [f"Scoring the champion: {warning}" for warning in results.warnings if results.found.rows]
    if results.found.source.checksums["data"] != summary.sources["data"]:
        warnings.append("The source has changed since the challenger read it. Only events in both are compared.")

    watcher.progress(1, 1, "comparing")
    ours = pq.read_table(run.folder / PREDICTIONS, columns=["id", "score"])
    events = _paired(config, prepare, card, (start, end), ours, theirs)
    counts = events.counts()
    comparison = Comparison(
        start=show_time(start, config.data.time_unit),
        end=show_time(max(start, end), config.data.time_unit),
        events=counts.events,
        frauds=counts.frauds,
        entities_with_fraud=counts.entities_with_fraud,
        **(_measure(events, config) if 0 < counts.frauds < counts.events else {}),
    )
    return Evidence(comparison, measure_drift(champion.tokenizer, champion.profile, results.profile), warnings)


def _as_champion(config: Config, card: ModelCard) -> Config:
    """The champion's fields and context, read from the source in the way that today's config reads it."""
    own = card.config()
    fields = ("entity", "amount", "numeric", "categorical", "counterparties", "label_delay")
    data = config.data.model_copy(update={name: getattr(own.data, name) for name in fields})
    return own.model_copy(update={"data": data, "runtime": config.runtime})


def _paired(
    config: Config, prepare: Path, card: ModelCard, period: tuple[int, int], ours: pa.Table, theirs: pa.Table
) -> Scored:
    sequences, examples = Sequences.open(prepare), Examples.open(prepare)
    chosen = examples.between(*period)
    chosen = chosen[examples.label[chosen] != UNKNOWN]

    def named(table: pa.Table, name: str) -> pa.Table:
        return table.set_column(0, "id", table["id"].cast(pa.string())).rename_columns({"score": name})

    ids = read_rows(prepare, examples.rows(chosen), ["id"])["id"].cast(pa.string())
    table = (
        pa.table({"id": ids, "time": examples.time[chosen], "example": chosen})
        .join(named(ours, "challenger"), "id", join_type="inner")
        # With the time too: where ids are positions, a changed source gives them to other events.
        .join(named(theirs, "champion"), ["id", "time"], join_type="inner")
        .sort_by("example")
    )
    scores = {name: table[name].to_numpy() for name in ("challenger", "champion")}
    events = Scored.of(sequences, examples, table["example"].to_numpy(), examples.label, scores)
    if config.evaluate.exclude_compromised is None:
        return events
    since = card.periods.test_start - microseconds(config.evaluate.exclude_compromised)
    return events.only(~known_compromised(sequences, examples, events, since))


def _measure(events: Scored, config: Config) -> dict:
    confidence, entity = config.promotion.confidence, number_entities(events.entity)
    resamples = min(max(config.evaluate.resamples, round(_IN_THE_TAIL / (1 - confidence))), _MOST_RESAMPLES)
    meters = {name: [ranking_meter(events.label, score, entity)] for name, score in events.scores.items()}
    draws = resample(meters, events.label, entity, resamples, config.seed)
    ours, theirs = (draws[name]["average_precision"] for name in ("challenger", "champion"))
    differences = (ours - theirs)[1:]
    differences = differences[np.isfinite(differences)]
    return {
        "challenger": defined(ours[0]),
        "champion": defined(theirs[0]),
        "difference": defined(ours[0] - theirs[0]),
        "at_least": float(np.quantile(differences, 1 - confidence)) if len(differences) else None,
        "resamples": len(differences),
    }
