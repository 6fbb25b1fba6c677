"""Whether a run's model replaces the champion: both measured on the same events, the decision, and telling everyone."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel

from txnflow.training.bundle.drift import Drift, measure_drift
from txnflow.training.bundle.folder import CARD, ModelCard, StoredModel
from txnflow.training.config import Config
from txnflow.training.config.added import Added
from txnflow.training.config.root import PromotionConfig
from txnflow.training.errors import ConfigError, DataError, MismatchError
from txnflow.training.evaluation.assessment import number_entities, resample
from txnflow.training.evaluation.events import Scored, known_compromised, read_rows
from txnflow.training.evaluation.metrics import defined, ranking_meter
from txnflow.training.features import prepared
from txnflow.training.features.periods import microseconds, show_time
from txnflow.training.features.prepared import UNKNOWN, Examples, PreparedSummary, Sequences
from txnflow.training.production.target_comparison import (
    Standing,
    TargetComparison,
    compare_targets,
    resamples_for,
    standing_of,
)
from txnflow.training.report.page import render
from txnflow.training.report.wording import add_section, count, number, percent, signed
from txnflow.training.scoring.coverage import literal, markdown_table
from txnflow.training.scoring.gathering import Request
from txnflow.training.scoring.running import SCORE, run_model
from txnflow.training.sources.source import sources_of
from txnflow.training.store.files import Document, write_text
from txnflow.training.store.graph import MODEL, PREDICTIONS
from txnflow.training.store.job import Live, LiveWatcher, Watcher
from txnflow.training.store.runs import Run
from txnflow.training.tracking.locating import model_of_run
from txnflow.training.tracking.registry import CHAMPION, Registry, Version
from txnflow.training.tracking.sinks import clean_name

PROMOTION = "promotion.json"
_FRAUD = "fraud (per event)"
_STANDINGS = {
    "better": "is better on",
    "new": "adds",
    "level": "is within the noise on",
    "unknown": "cannot be compared on",
    "worse": "is worse on",
    "dropped": "drops",
}


class Comparison(BaseModel):
    """Average precision on the matured events of the challenger's test period that neither was fitted on."""

    start: int | float | str
    end: int | float | str
    events: int
    frauds: int
    entities_with_fraud: int
    challenger: float | None = None
    champion: float | None = None
    difference: float | None = None
    at_least: float | None = None
    """The difference was at least this in `confidence` of the resamples of the entities."""
    resamples: int = 0
    at_most: Annotated[float | None, Added(was=None)] = None


class Decision(Document):
    decided: datetime
    promoted: bool
    qualifies: bool
    """Whether the challenger earned the alias. It gets it only if promotion is enabled."""
    reason: str
    enabled: bool
    margin: float
    confidence: float
    challenger: Version
    champion: Version | None
    """As it was before the decision."""
    comparison: Comparison | None = None
    drift: list[Drift] = []
    """From the champion's training period to the events since the comparison's start."""
    warnings: list[str] = []
    targets: Annotated[dict[str, TargetComparison], Added(was={})] = {}

    @property
    def headline(self) -> str:
        if self.promoted:
            return f"{self.challenger} is the new champion"
        return f"{self.champion} stays the champion" if self.champion else "There is no champion yet"

    def evidence(self) -> list[tuple[str, str]]:
        found = self.comparison
        if not found or not self.champion:
            return []
        rows = [
            ("Compared on", f"{count(found.events, 'event')} and {count(found.frauds, 'fraud')}"),
            ("From", f"{_short(found.start)} to {_short(found.end)}"),
            (f"Average precision of the challenger, {self.challenger}", number(found.challenger)),
            (f"Average precision of the champion, {self.champion}", number(found.champion)),
            ("Difference", signed(found.difference)),
            (f"At least, with {100 * self.confidence:g}% confidence", signed(found.at_least)),
            ("Needed", f"above {signed(self.margin)}"),
        ]
        return rows if found.difference is not None else rows[: 2 if found.events else 0]

    def target_table(self) -> list[tuple[str, str, str]]:
        return [(name, found.standing, found.reason) for name, found in self.targets.items()]

    def drift_table(self) -> tuple[tuple[str, ...], list[tuple[str, ...]]]:
        return ("Field", "Drift", "PSI", "Values that moved most", "In training", "Now"), [
            (d.field, d.level, number(d.psi), d.values, percent(d.share_then), percent(d.share_now)) for d in self.drift
        ]

    def markdown(self) -> str:
        parts = [f"# {literal(self.headline)}", literal(self.reason)]
        parts += [f"**Warning.** {literal(warning)}" for warning in self.warnings]
        if rows := self.evidence():
            parts.append(markdown_table(rows[0], rows[1:]))
        if self.targets:
            parts.append(markdown_table(("Target", "The challenger is", "Why"), self.target_table()))
        if self.drift:
            parts += ["## Drift since the champion's training", markdown_table(*self.drift_table())]
        return "\n\n".join(parts) + "\n"


def _short(moment: int | float | str) -> str:
    return moment[:16].replace("T", " ") if isinstance(moment, str) else str(round(moment, 2))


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
    warnings = [f"In the data of the comparison: {warning}" for warning in summary.warnings]
    theirs_only = (warning for warning in results.warnings if warning not in summary.warnings)
    warnings += [f"Scoring the champion: {warning}" for warning in theirs_only if results.found.rows]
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
    fields = ("entity", "amount", "numeric", "categorical", "counterparties", "attributes", "label_delay")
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
    meters = {name: [ranking_meter(events.label, score, entity)] for name, score in events.scores.items()}
    draws = resample(meters, events.label, entity, resamples_for(config), config.seed)
    ours, theirs = (draws[name]["average_precision"] for name in ("challenger", "champion"))
    differences = (ours - theirs)[1:]
    differences = differences[np.isfinite(differences)]
    return {
        "challenger": defined(ours[0]),
        "champion": defined(theirs[0]),
        "difference": defined(ours[0] - theirs[0]),
        "at_least": float(np.quantile(differences, 1 - confidence)) if len(differences) else None,
        "at_most": float(np.quantile(differences, confidence)) if len(differences) else None,
        "resamples": len(differences),
    }


def decide(run: Run, on_live: Callable[[Live], None] | None = None) -> Decision:
    """Call it inside `run.working()`. A run is decided once: a later call only repeats what it published."""
    registry, path = Registry(run.home, run.config.tracking, run.config.name), run.folder / PROMOTION
    if not path.exists():
        challenger = registry.register(model_of_run(run), run.id)
        champion = registry.holder(CHAMPION)
        # The draft keeps the evidence if a kill comes after the alias has moved.
        draft = path.with_name(f".{PROMOTION}")
        if not (draft.exists() and champion == challenger):
            decision = _judge(run, registry, challenger, champion, LiveWatcher(None, on_live))
            decision.write(draft)
            if decision.promoted:
                registry.move(CHAMPION, challenger, only_from=[champion.number if champion else None])
        draft.replace(path)
    decision = Decision.read(path)
    _add_to_report(run, decision)
    tags = {"promotion": "promoted" if decision.promoted else "not promoted", "promotion.reason": decision.reason}
    # A model that was registered before keeps the decision of its own run.
    version = decision.challenger if decision.promoted or decision.challenger.run == run.id else None
    registry.annotate(version, run, tags, _metrics(decision), path)
    return decision


def verdict(
    found: Comparison, settings: PromotionConfig, ours: str = "The challenger", theirs: str = "the champion"
) -> tuple[bool, str]:
    """Whether the challenger has earned the alias, and why."""
    if not found.events:
        return False, "No matured event of the test period is new to both models, so they cannot be compared."
    if found.frauds < settings.min_frauds or found.at_least is None:
        return False, (
            f"The events that are new to both models have {count(found.frauds, 'fraud')} in "
            f"{count(found.entities_with_fraud, 'entity', 'entities')}, too few to compare them: it takes "
            f"{settings.min_frauds} (promotion.min_frauds) in two entities or more, and events that are not fraud. "
            "Lengthen split.test."
        )
    better = found.at_least > settings.margin
    return better, (
        f"{ours} scored {number(found.challenger)} against {theirs}'s {number(found.champion)}"
        f"{'' if better else f'; {theirs} stays'}. In average precision that is a gain of at least "
        f"{signed(found.at_least)} with {100 * settings.confidence:g}% confidence, which is "
        f"{'' if better else 'not '}above the margin of {settings.margin:g}."
    )


def _weigh(run: Run, champion: StoredModel, names: list[str], watcher: Watcher) -> tuple[bool, str, dict[str, Any]]:
    """With several questions, the challenger must gain on one, and lose on none."""
    config, evidence, reasons = run.config, dict[str, Any](warnings=[]), []
    standings: dict[str, Standing] = {}
    if config.data.labelled and (champion.can_score or not champion.targets):
        found = compare(run, champion, watcher)
        (qualifies, reason), evidence = verdict(found.comparison, config.promotion, *names), dict(vars(found))
        if not (config.targets or champion.targets):
            return qualifies, reason, evidence
        low, high, frauds = found.comparison.at_least, found.comparison.at_most, found.comparison.frauds
        is_measured = frauds >= config.promotion.min_frauds
        standings[_FRAUD] = (
            "unknown"
            if low is None or high is None or not is_measured
            else standing_of(low, high, config.promotion.margin)
        )
        reasons.append(f"For fraud: {reason}")
    elif config.data.labelled != champion.can_score:
        standings[_FRAUD] = "new" if config.data.labelled else "dropped"
    targets, warnings = compare_targets(run, champion, _as_champion(config, champion.card), watcher)
    standings |= {name: found.standing for name, found in targets.items()}
    qualifies = bool({"better", "new"} & {*standings.values()}) and not {"worse", "dropped"} & {*standings.values()}
    listed = {words: [name for name, own in standings.items() if own == kind] for kind, words in _STANDINGS.items()}
    said = "; ".join(f"{words} {', '.join(names)}" for words, names in listed.items() if names)
    rule = "" if qualifies else " It must be better or new on one, be worse on none, and drop none."
    evidence |= {"targets": targets, "warnings": evidence["warnings"] + warnings}
    return qualifies, " ".join([f"The challenger {said}.{rule}", *reasons]), evidence


def _judge(run: Run, registry: Registry, challenger: Version, champion: Version | None, watcher: Watcher) -> Decision:
    settings, evidence = run.config.promotion, dict[str, Any]()
    if champion is None:
        qualifies, reason = True, "This is the first model, with no champion to beat."
    elif champion == challenger:
        qualifies, reason = False, "This run made the very model that is the champion."
    else:
        try:
            names = [f"v{version.number}" for version in (challenger, champion)]
            qualifies, reason, evidence = _weigh(run, StoredModel(registry.fetch(champion)), names, watcher)
        except (DataError, ConfigError, MismatchError) as error:
            cure = f"To replace it without a comparison: txnflow promote {run.id}"
            qualifies, reason = False, f"The champion cannot score the data: {error} {cure}"
    if qualifies and not settings.enabled:
        reason += f" Promotion is off: set promotion.enabled, or promote it by hand with txnflow promote {run.id}"
    return Decision(
        decided=datetime.now(UTC),
        promoted=qualifies and settings.enabled,
        qualifies=qualifies,
        reason=reason,
        enabled=settings.enabled,
        margin=settings.margin,
        confidence=settings.confidence,
        challenger=challenger,
        champion=champion,
        **evidence,
    )


def _add_to_report(run: Run, decision: Decision) -> None:
    report = run.folder / "report.html"
    if report.exists() and '<section id="promotion"' not in (html := report.read_text("utf-8")):
        write_text(report, add_section(html, render("promotion.html", decision=decision)))


def _metrics(decision: Decision) -> dict[str, float]:
    names = {"events", "frauds", "challenger", "champion", "difference", "at_least"}
    figures = decision.comparison.model_dump(include=names, exclude_none=True) if decision.comparison else {}
    for target, found in decision.targets.items():
        own = found.model_dump(include={"challenger", "champion", "gain", "at_least"}, exclude_none=True)
        figures |= {clean_name(f"{target}/{name}"): value for name, value in own.items()}
    return {f"promotion/{name}": value for name, value in figures.items()} | {
        clean_name(f"drift/{drift.field}"): drift.psi for drift in decision.drift
    }
