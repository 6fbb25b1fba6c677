"""Whether a run's model replaces the champion: the tasks' comparisons, the decision, and its publication."""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Annotated

from txnflow.config.added_fields import Added
from txnflow.errors import ConfigError, DataError, MismatchError
from txnflow.evaluation.report.page import render
from txnflow.evaluation.report.wording import MODEL_NAMES, add_section, metric_name, number, percent, signed
from txnflow.evaluation.results import Metrics
from txnflow.features.drift import Drift
from txnflow.inference.bundle.model import StoredModel
from txnflow.inference.summary import markdown_table
from txnflow.ops.comparison import Comparison, EventComparison, compare
from txnflow.ops.tracking.model_references import model_of_run
from txnflow.ops.tracking.registry import CHAMPION, Registry, Version
from txnflow.ops.tracking.sinks import clean_name
from txnflow.pipeline.plan import fetch_stage
from txnflow.store.files import Document, write_text
from txnflow.store.graph import METRICS, REPORT, final_result_folders
from txnflow.store.job import LiveReporter, LiveStatus, ProgressReporter
from txnflow.store.runs import Run
from txnflow.text import escape_markdown

PROMOTION = "promotion.json"
_FRAUD = "fraud (per event)"
_RESULT_IN_WORDS = {
    "better": "is better on",
    "new": "adds",
    "level": "is within the noise on",
    "unknown": "cannot be compared on",
    "worse": "is worse on",
    "dropped": "drops",
}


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
    comparison: EventComparison | None = None
    """Fraud's, if both models predict it."""
    drift: list[Drift] = []
    """From the champion's training period to the events since the comparison's start."""
    warnings: list[str] = []
    targets: Annotated[dict[str, Comparison], Added(was={})] = {}
    better_controls: Annotated[dict[str, list[str]], Added(was={})] = {}
    """By target, the controls that beat the challenger on its own test beyond the interval. Any one disqualifies it."""

    @property
    def headline(self) -> str:
        if self.promoted:
            return f"{self.challenger} is the new champion"
        return f"{self.champion} stays the champion" if self.champion else "There is no champion yet"

    @property
    def comparisons(self) -> dict[str, Comparison]:
        """By the task's name."""
        return ({_FRAUD: self.comparison} if self.comparison else {}) | self.targets

    def comparison_table(self) -> tuple[tuple[str, ...], list[tuple[str, ...]]]:
        bound = f"At least ({100 * self.confidence:g}% confidence)"
        header = ("Task", "Result", "Metric", "Examples", str(self.challenger), str(self.champion), "Change", bound)
        return header, [
            (
                name,
                comparison.standing,
                comparison.metric or "",
                f"{comparison.examples:,}",
                number(comparison.challenger),
                number(comparison.champion),
                signed(comparison.gain),
                signed(comparison.at_least),
            )
            for name, comparison in self.comparisons.items()
        ]

    def drift_table(self) -> tuple[tuple[str, ...], list[tuple[str, ...]]]:
        return ("Field", "Drift", "PSI", "Values that moved most", "In training", "Now"), [
            (row.field, row.level, number(row.psi), row.values, percent(row.share_then), percent(row.share_now))
            for row in self.drift
        ]

    def markdown(self) -> str:
        parts = [f"# {escape_markdown(self.headline)}", escape_markdown(self.reason)]
        parts += [f"**Warning.** {escape_markdown(warning)}" for warning in self.warnings]
        if self.comparisons:
            parts.append(markdown_table(*self.comparison_table()))
        for name, comparison in self.comparisons.items():
            if comparison.reason not in self.reason:
                parts.append(f"**{escape_markdown(name)}.** {escape_markdown(comparison.reason)}")
        if self.drift:
            parts += ["## Drift since the champion's training", markdown_table(*self.drift_table())]
        return "\n\n".join(parts) + "\n"


def decide(run: Run, on_live: Callable[[LiveStatus], None] | None = None) -> Decision:
    """Call it inside `run.working()`. A run is decided once: a later call only repeats what it published."""
    registry = Registry(run.home, run.config.tracking, run.config.name)
    path = run.folder / PROMOTION
    if not path.exists():
        challenger = registry.register(model_of_run(run), run.id)
        champion = registry.holder(CHAMPION)
        # The draft keeps the evidence if a kill comes after the alias has moved.
        draft = path.with_name(f".{PROMOTION}")
        if not (draft.exists() and champion == challenger):
            decision = _judge(run, registry, challenger, champion, LiveReporter(None, on_live))
            decision.write(draft)
            run.publish(draft.name)
            if decision.promoted:
                registry.move(CHAMPION, challenger, only_from=[champion.number if champion else None])
        draft.replace(path)
    decision = Decision.read(path)
    _add_to_report(run, decision)
    run.publish(PROMOTION, REPORT)
    tags = {"promotion": "promoted" if decision.promoted else "not promoted", "promotion.reason": decision.reason}
    # A model that was registered before keeps the decision of its own run.
    version = decision.challenger if decision.promoted or decision.challenger.run == run.id else None
    registry.annotate(version, run, tags, _metrics(decision), path)
    return decision


def _judge(
    run: Run, registry: Registry, challenger: Version, champion: Version | None, reporter: ProgressReporter
) -> Decision:
    settings = run.config.promotion
    decision = Decision(
        decided=datetime.now(UTC),
        promoted=False,
        qualifies=champion is None,
        reason="This is the first model, with no champion to beat.",
        enabled=settings.enabled,
        margin=settings.margin,
        confidence=settings.confidence,
        challenger=challenger,
        champion=champion,
    )
    if champion == challenger:
        decision.reason = "This run made the very model that is the champion."
    elif champion:
        champion_folder = registry.fetch(champion)
        for stage, folder in run.outputs().items():
            if stage.startswith(("prepare", "label", "evaluate", "decide")):
                fetch_stage(run.home, folder)
        try:
            _compare_tasks(decision, run, StoredModel(champion_folder), reporter)
        except (DataError, ConfigError, MismatchError) as error:
            cure = f"To replace it without a comparison: txnflow promote {run.id}"
            decision.reason = f"The champion cannot score the data. {cure}"
            # The error may quote a row, and MLflow gets the reason.
            decision.warnings.append(f"Scoring the champion: {error}")
    if champion != challenger:
        _check_controls(decision, run)
    decision.promoted = decision.qualifies and settings.enabled
    if decision.qualifies and not settings.enabled:
        decision.reason += (
            f" Promotion is off: set promotion.enabled, or promote it by hand with txnflow promote {run.id}"
        )
    return decision


def _compare_tasks(decision: Decision, run: Run, champion: StoredModel, reporter: ProgressReporter) -> None:
    """The challenger qualifies if it is better or new on one task, is worse on none, and drops none."""
    comparisons = {}
    for task in dict.fromkeys([*run.config.tasks, *champion.tasks]):
        comparison, champion_scores = compare(run, task, champion, reporter)
        comparisons[task or _FRAUD] = comparison
        if task:
            decision.targets[task] = comparison
        elif isinstance(comparison, EventComparison):
            decision.comparison = comparison
        if champion_scores:
            decision.warnings += champion_scores.warnings
            decision.drift = decision.drift or champion_scores.drift

    results = {comparison.standing for comparison in comparisons.values()}
    decision.qualifies = bool(results & {"better", "new"}) and not results & {"worse", "dropped"}
    first, *others = comparisons.values()
    if first.metric and not others:
        decision.reason = first.reason
        return
    clauses = []
    for result, words in _RESULT_IN_WORDS.items():
        names = [name for name, comparison in comparisons.items() if comparison.standing == result]
        if names:
            clauses.append(f"{words} {', '.join(names)}")
    decision.reason = f"The challenger {'; '.join(clauses)}."
    if not decision.qualifies:
        decision.reason += " It must be better or new on one, be worse on none, and drop none."


def _check_controls(decision: Decision, run: Run) -> None:
    """A model that a simple rule measurably beats does not qualify, even without a champion."""
    shortfalls = []
    for target, folder in final_result_folders(run.outputs()).items():
        metrics = Metrics.read(folder / METRICS)
        if target and metrics.better_controls:
            decision.better_controls[target] = metrics.better_controls
            control = metrics.better_controls[0]
            shortfalls.append(
                f"For {target}, the challenger is measurably worse than {MODEL_NAMES[control]}: "
                f"{metric_name(metrics.metric)} {number(metrics.selected_figure.value)} against "
                f"{number(metrics.test[control][metrics.metric])}."
            )
    if shortfalls:
        decision.qualifies = False
        decision.reason = " ".join([*shortfalls, f"To promote it all the same: txnflow promote {run.id}"])


def _add_to_report(run: Run, decision: Decision) -> None:
    report = run.folder / REPORT
    if not report.exists():
        return
    html = report.read_text("utf-8")
    if '<section id="promotion"' not in html:
        write_text(report, add_section(html, render("promotion.html", decision=decision)))


def _metrics(decision: Decision) -> dict[str, float]:
    """What MLflow records of the decision."""
    metrics = {clean_name(f"drift/{drift.field}"): drift.psi for drift in decision.drift}
    names = {"challenger", "champion", "at_least"}
    if decision.comparison:
        figures = decision.comparison.model_dump(include=names | {"events", "frauds", "difference"}, exclude_none=True)
        metrics |= {f"promotion/{name}": value for name, value in figures.items()}
    for target, comparison in decision.targets.items():
        figures = comparison.model_dump(include=names | {"gain"}, exclude_none=True)
        metrics |= {"promotion/" + clean_name(f"{target}/{name}"): value for name, value in figures.items()}
    return metrics
