"""What a report says: the verdict, the questions that it answers first, and how names and numbers are written."""

import re
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Literal

from txnflow.training.evaluation.results import ARMS, BASELINE, INCUMBENT, RAW, Details, Estimate, Metrics, Overlap
from txnflow.training.features.periods import show_time
from txnflow.training.store.progress import Progress, TrainingSummary

NOTHING = "–"
ARM_NAMES = {"finetuned": "the network", "gbdt": "the LightGBM baseline", "fused": "the fused model"}
Tone = Literal["better", "worse", "level", "unknown"]
SHORT = {"better": "Yes", "worse": "No", "level": "Not measurably", "unknown": "Cannot tell"}
AP = "average_precision"
# Users' text is escaped everywhere in a report, so it can never look like one of these marks.
_SECTIONS = "<!--sections-->"
_RUN = re.compile(r"<!--run-->.*?<!--/run-->", re.DOTALL)
_TITLE = re.compile(r"<title>.*?</title>", re.DOTALL)


def number(value: float | None, digits: int = 3) -> str:
    return NOTHING if value is None else f"{value:z,.{digits}f}".replace("-", "−")


def signed(value: float | None, digits: int = 3) -> str:
    return NOTHING if value is None else f"{value:+z.{digits}f}".replace("-", "−")


def percent(share: float | None) -> str:
    if share is None:
        return NOTHING
    return f"{share:.1%}" if share >= 0.01 or share == 0 else f"{100 * share:#.2g}%"


def count(value: float, one: str = "", many: str = "") -> str:
    """`count(2, "fraud")` is "2 frauds"."""
    return f"{value:,.15g} {one if value == 1 else many or (one and one + 's')}".strip()


def difference(found: Estimate) -> str:
    interval = f" (95% interval {signed(found.low)} to {signed(found.high)})" if found.interval else ""
    return signed(found.value) + interval


def moment(time: int, unit: int | None) -> str:
    shown = show_time(time, unit)
    if isinstance(shown, str):
        return shown[:16].replace("T", " ").removesuffix(" 00:00")
    return str(round(shown, 2))


def metric_row(metric: str) -> tuple[str, str]:
    """A metric's title, and how it is written: `percent`, `small`, `whole` or `number`."""
    kind, _, setting = metric.rpartition("_")
    if kind in ("recall_at_fpr", "money_at_fpr"):
        what = "Frauds" if kind == "recall_at_fpr" else "Money"
        return f"{what} caught at {100 * float(setting):g}% false positives", "percent"
    if kind == "entity_precision_at":
        return f"Entity precision at {setting} a day", "percent"
    return {
        "average_precision": ("Average precision", "number"),
        "roc_auc": ("ROC AUC", "number"),
        "log_loss": ("Log loss", "number"),
        "accuracy": ("Accuracy", "number"),
        "mae": ("Mean absolute error", "number"),
        "rmse": ("Root mean squared error", "number"),
        "r2": ("R²", "number"),
        "precision": ("Alerts that are fraud (precision)", "percent"),
        "recall": ("Frauds with an alert (recall)", "percent"),
        "alert_rate": ("Events with an alert", "percent"),
        "cost": ("Cost of reviews and missed frauds", "whole"),
        "brier": ("Brier score (lower is better)", "small"),
        "expected_per_fraud": ("Frauds expected per fraud seen", "number"),
    }[metric]


def figure(value: float | None, style: str) -> str:
    return percent(value) if style == "percent" else number(value, {"small": 5, "whole": 0}.get(style, 3))


@dataclass(frozen=True)
class FieldLoss:
    """Validation losses in predicting one field of the next event."""

    name: str
    network: float
    most_frequent: float
    same_as_last: float

    @property
    def naive(self) -> float:
        return min(self.most_frequent, self.same_as_last)

    @property
    def beats_both(self) -> bool:
        """By a margin, so that a constant field does not count as learnt."""
        return self.network < self.naive - 0.01


@dataclass(frozen=True)
class Learning:
    summary: TrainingSummary
    progress: Progress

    @classmethod
    def read(cls, folder: Path) -> "Learning":
        return cls(TrainingSummary.read(folder / "summary.json"), Progress.read(folder / "progress.json"))

    def series(self, metric: str) -> list[tuple[int, float]]:
        points = ((point.step, point.metrics.get(metric)) for point in self.progress.history)
        return [(step, value) for step, value in points if value is not None]

    def field_losses(self, fields: list[str]) -> list[FieldLoss]:
        prefixes = ("validation/loss", "baseline/most_frequent", "baseline/same_as_last")
        found = self.summary.metrics
        return [
            FieldLoss(name, *(found[f"{prefix}/{name}"] for prefix in prefixes))
            for name in fields
            if all(f"{prefix}/{name}" in found for prefix in prefixes)
        ]


@dataclass(frozen=True)
class Verdict:
    tone: Tone
    headline: str
    reasons: str


@dataclass(frozen=True)
class Answer:
    question: str
    short: str
    text: str


def tone_of(gain: Estimate) -> Tone:
    if gain.interval is None:
        return "unknown"
    low, high = gain.interval
    return "better" if low > 0 else "worse" if high < 0 else "level"


def verdict(metrics: Metrics) -> Verdict:
    """It is about the arm that ships."""
    shipped, counts = ARM_NAMES[metrics.shipped], metrics.counts["test"]
    chosen = f"Validation chose {shipped} to ship."
    if not counts.frauds:
        lacking = "frauds" if counts.events else "labelled events"
        return Verdict("unknown", "The test cannot say which model is better.", f"It has no {lacking}. {chosen}")

    arm = _challenger(metrics)
    challenger, tone = ARM_NAMES[arm], tone_of(metrics.differences[arm][BASELINE][AP])
    reasons = (
        f"On {count(counts.events, 'test event')} with {count(counts.frauds, 'fraud')}, {challenger} has an "
        f"average precision of {number(metrics.test[arm][AP])} against the baseline's "
        f"{number(metrics.test[BASELINE][AP])}"
        f"{', a difference within the noise' if tone == 'level' else ''}. {chosen}"
    )
    if tone == ("better" if metrics.shipped == BASELINE else "worse"):
        reasons += " The test disagrees, but never chooses: measure more periods before relying on either."
    return Verdict(tone, headline(metrics.shipped, tone, "frauds"), reasons)


def headline(shipped: str, tone: Tone, lacking: str) -> str:
    """`tone` is that of the network's best arm against LightGBM."""
    if tone == "unknown":
        return f"There are too few {lacking} to say which model is better."
    if shipped == BASELINE:
        words = {"better": "though the test favours the network", "worse": "and the network is worse"}
        return f"The LightGBM baseline ships, {words.get(tone, 'and the network adds nothing measurable')}."
    words = {"better": "beats", "worse": "is worse than", "level": "is no better than"}
    return f"{_opening(ARM_NAMES[shipped])} {words[tone]} the LightGBM baseline."


def answers(metrics: Metrics, details: Details, fields: list[FieldLoss] | None, has_a_budget: bool) -> list[Answer]:
    incumbent = [_against_incumbent(metrics, metrics.overlap)] if metrics.overlap else []
    return [*incumbent, _against_baseline(metrics), _alerts(metrics, details, has_a_budget), _pretraining(fields)]


def _opening(text: str) -> str:
    return text[0].upper() + text[1:]


def _challenger(metrics: Metrics) -> str:
    """The arm that ships or, if that is the baseline, the runner-up on validation."""
    if metrics.shipped != BASELINE:
        return metrics.shipped
    return max((arm for arm in ARMS if arm != BASELINE), key=lambda arm: metrics.validation[arm][AP] or 0)


def _against_incumbent(metrics: Metrics, overlap: Overlap) -> Answer:
    question, gain = "Is it better than today's system?", metrics.differences[metrics.shipped][INCUMBENT][AP]
    if gain.value is None:
        return Answer(question, "Not measured", "Average precision needs frauds in the test period.")
    text = (
        f"It changes average precision by {difference(gain)}. With {count(overlap.alerts, 'alert')} each, it catches "
        f"{count(overlap.only_shipped, 'fraud')} that the incumbent misses, and misses {overlap.only_incumbent:,} that "
        f"the incumbent catches. Both catch {overlap.both:,}."
    )
    return Answer(question, SHORT[tone_of(gain)], text)


def _against_baseline(metrics: Metrics) -> Answer:
    question, arm = "Does the network add to LightGBM?", _challenger(metrics)
    gain = metrics.differences[arm][BASELINE][AP]
    if gain.value is None:
        return Answer(question, "Not measured", "Average precision needs frauds in the test period.")
    short = SHORT[tone_of(gain)]
    text = f"{_opening(ARM_NAMES[arm])} changes average precision by {difference(gain)}."
    if arm == "fused":
        alone = metrics.differences["finetuned"][BASELINE][AP]
        text += f" It combines LightGBM with the network, which alone gives {signed(alone.value)}."
    if plain := metrics.differences[metrics.shipped].get(RAW):
        text += f" Against LightGBM on the raw columns, what ships gives {difference(plain[AP])}."
    return Answer(question, short, text)


def _pretraining(fields: list[FieldLoss] | None) -> Answer:
    question = "Did pretraining help?"
    if fields is None:
        return Answer(question, "Not used", "This run trained its network from scratch.")
    return Answer(question, "Not measured", "One run cannot tell. txnflow study trains the same network from scratch.")


def pace(alerts: int, days: float) -> str:
    if alerts < days:
        return f"{count(alerts, 'alert')} in {count(round(days), 'day')}"
    return f"{number(alerts / days, 0 if alerts >= 10 * days else 1)} alerts a day"


def _alerts(metrics: Metrics, details: Details, has_a_budget: bool) -> Answer:
    where = "with alerts by money" if metrics.costs else "at our alert budget" if has_a_budget else "at the threshold"
    question, whole = f"What happens {where}?", details.slices[0]
    if not whole.events:
        return Answer(question, "Not measured", "The test period has no labelled events.")
    figures = metrics.test[metrics.shipped]
    text = f"It raises {pace(whole.alerts, details.days)}"
    text += f", and {percent(figures['precision'])} of them are fraud." if whole.alerts else "."
    if metrics.costs:
        text += f" Reviews and missed frauds cost {number(figures['cost'], 0)} over the test."
    return Answer(
        question, f"{whole.caught:,} of {whole.frauds:,} caught" if whole.frauds else count(whole.alerts, "alert"), text
    )


def stamp(html: str, name: str, run_id: str) -> str:
    """The report with the run's name and id in its header and title."""
    name, run_id = escape(name), escape(run_id)
    html = _TITLE.sub(lambda _: f"<title>{name} · {run_id} · txnflow</title>", html, count=1)
    return _RUN.sub(lambda _: f"<!--run--><b>{name}</b> <code>{run_id}</code><!--/run-->", html, count=1)


def add_section(html: str, section_html: str) -> str:
    """The report with a `<section>` after its verdict. The caller escapes the text in it."""
    return html.replace(_SECTIONS, f"{section_html}\n{_SECTIONS}", 1)
