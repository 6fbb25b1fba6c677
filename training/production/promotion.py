"""Deciding whether a run's model replaces the champion, and telling everyone."""

from collections.abc import Callable
from datetime import UTC, datetime

from txnflow.training.bundle.stored import StoredModel
from txnflow.training.config.promotion import PromotionConfig
from txnflow.training.errors import ConfigError, DataError, MismatchError
from txnflow.training.production.comparing import compare
from txnflow.training.production.decision import PROMOTION, Comparison, Decision
from txnflow.training.report.page import render
from txnflow.training.report.stamp import add_section
from txnflow.training.report.wording import count, signed
from txnflow.training.store.files import write_text
from txnflow.training.store.job import Watcher
from txnflow.training.store.live import Live, LiveWatcher
from txnflow.training.store.runs import Run
from txnflow.training.tracking.locating import model_of_run
from txnflow.training.tracking.mlflow_sink import clean_name
from txnflow.training.tracking.registry import CHAMPION, Registry, Version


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


def verdict(found: Comparison, settings: PromotionConfig) -> tuple[bool, str]:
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
        f"The challenger's average precision minus the champion's is {signed(found.difference)}. It is at "
        f"least {signed(found.at_least)} with {100 * settings.confidence:g}% confidence, which is "
        f"{'' if better else 'not '}above the margin of {settings.margin:g}."
    )


def _judge(run: Run, registry: Registry, challenger: Version, champion: Version | None, watcher: Watcher) -> Decision:
    settings, evidence = run.config.promotion, {}
    if champion is None:
        qualifies, reason = True, "This is the first model, with no champion to beat."
    elif champion == challenger:
        qualifies, reason = False, "This run made the very model that is the champion."
    else:
        try:
            found = compare(run, StoredModel(registry.fetch(champion)), watcher)
        except (DataError, ConfigError, MismatchError) as error:
            cure = f"To replace it without a comparison: txnflow promote {run.id}"
            qualifies, reason = False, f"The champion cannot score the data: {error} {cure}"
        else:
            (qualifies, reason), evidence = verdict(found.comparison, settings), vars(found)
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
    return {f"promotion/{name}": value for name, value in figures.items()} | {
        clean_name(f"drift/{drift.field}"): drift.psi for drift in decision.drift
    }
