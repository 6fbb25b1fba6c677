"""How reports and commands write numbers, metrics, models and the differences between models."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape
from typing import Literal

from txnflow.evaluation.results import Estimate
from txnflow.features.periods import show_time

NOTHING = "–"
Tone = Literal["better", "worse", "level", "unknown"]
SHORT_ANSWERS = {"better": "Yes", "worse": "No", "level": "Not measurably", "unknown": "Cannot tell"}
MODEL_TITLES = {
    "shipped": "Selected model",
    "finetuned": "Network",
    "gbdt": "LightGBM",
    "fused": "Blend",
    "raw": "LightGBM, raw columns",
    "incumbent": "Incumbent",
    "recency": "Recency rule",
    "frequency": "Frequency rule",
    "last_period": "Last-period rule",
    "usual_label": "Usual label",
    "constant": "Constant",
    "zero": "Always 0",
    "scratch": "Network, not pretrained",
    "frozen": "Network, frozen backbone",
}
"""For tables and legends."""
MODEL_NAMES = {
    "shipped": "the selected model",
    "finetuned": "the network",
    "gbdt": "LightGBM",
    "fused": "the blend",
    "raw": "LightGBM on the raw columns",
    "incumbent": "the incumbent",
    "recency": "a rule on the time since the last event",
    "frequency": "a rule on the number of active days",
    "last_period": "a rule on the last period's value",
    "usual_label": "the usual label among earlier events",
    "constant": "the same prediction for all",
    "zero": "always predicting 0",
    "scratch": "the network without pretraining",
    "frozen": "the network with a frozen backbone",
}
"""For sentences."""
_DECIMALS = {100: 1, 10: 2, 0.0005: 3, 0: 5}
"""By the size from which they apply."""
_METRIC_TITLES = {
    "average_precision": "Average precision",
    "roc_auc": "ROC AUC",
    "loss": "Loss",
    "log_loss": "Log loss",
    "accuracy": "Accuracy",
    "macro_f1": "Macro F1",
    "top_3_accuracy": "Top-3 accuracy",
    "automatic_share": "Labelled automatically",
    "automatic_precision": "Precision of the automatic labels",
    "mae": "Mean absolute error",
    "rmse": "Root mean squared error",
    "tweedie_deviance": "Tweedie deviance",
    "r2": "R²",
    "precision": "Precision of the alerts",
    "recall": "Recall of the alerts",
    "alert_rate": "Alert rate",
    "cost": "Cost of reviews and missed frauds",
    "brier": "Brier score",
    "expected_per_fraud": "Frauds expected per fraud seen",
}
# Users' text is escaped everywhere in a report, so it can never look like one of these marks.
_SECTIONS = "<!--sections-->"
_RUN = re.compile(r"<!--run-->.*?<!--/run-->", re.DOTALL)
_EVENTS = re.compile(r"<!--events-->.*?<!--/events-->", re.DOTALL)
_EVENTS_ARE_MARKED = "<!--events are marked-->"
_TITLE = re.compile(r"<title>.*?</title>", re.DOTALL)


@dataclass(frozen=True)
class Verdict:
    """What a page opens with."""

    tone: Tone
    headline: str
    reasons: str


@dataclass(frozen=True)
class Answer:
    """A card under the verdict."""

    question: str
    short: str
    text: str


def number(value: float | None, digits: int | None = None) -> str:
    """By default with three decimals, but fewer for a large number, and more for one that would look like zero."""
    if value is None:
        return NOTHING
    if digits is None:
        digits = next((decimals for least, decimals in _DECIMALS.items() if abs(value or 1) >= least), 3)
    return f"{value:z,.{digits}f}".replace("-", "−")


def signed(value: float | None) -> str:
    """The sign stays even if the digits are all zero, since it tells whether an interval includes zero."""
    return NOTHING if value is None else ("−" if value < 0 else "+") + number(abs(value))


def percent(share: float | None) -> str:
    if share is None:
        return NOTHING
    return f"{share:.1%}" if share >= 0.01 or share == 0 else f"{100 * share:#.2g}%"


def count(value: float, one: str = "", many: str = "") -> str:
    """`count(2, "fraud")` is "2 frauds"."""
    return f"{value:,.15g} {one if value == 1 else many or (one and one + 's')}".strip()


def pace(alerts: int, days: float) -> str:
    if alerts < days:
        return f"{count(alerts, 'alert')} in {count(round(days), 'day')}"
    return f"{number(alerts / days, 0 if alerts >= 10 * days else 1)} alerts a day"


def moment(time: int, unit: int | None) -> str:
    return short_time(show_time(time, unit))


def short_time(shown: int | float | str) -> str:
    """To the minute, from what `show_time` gives."""
    if isinstance(shown, str):
        return shown[:16].replace("T", " ").removesuffix(" 00:00")
    return str(round(shown, 2))


def listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def capitalised(text: str) -> str:
    return text[0].upper() + text[1:]


def metric_title(metric: str) -> str:
    family, _, setting = metric.rpartition("_")
    if family in ("recall_at_fpr", "money_at_fpr"):
        caught = "Frauds" if family == "recall_at_fpr" else "Money"
        return f"{caught} caught at {100 * float(setting):g}% false positives"
    if family == "entity_precision_at":
        return f"Entity precision at {setting} a day"
    return _METRIC_TITLES[metric]


def metric_name(metric: str) -> str:
    """For the middle of a sentence."""
    title = metric_title(metric)
    return title if title.isupper() or title.startswith("Tweedie") else title.lower()


def figure(value: float | None, metric: str) -> str:
    if metric.startswith(("precision", "recall", "alert_rate", "money_at", "entity_precision", "automatic")):
        return percent(value)
    return number(value, {"brier": 5, "cost": 0}.get(metric))


def tone_of(gain: Estimate) -> Tone:
    """`gain` is above zero where the first of two models is better."""
    if gain.interval is None:
        return "unknown"
    low, high = gain.interval
    return "better" if low > 0 else "worse" if high < 0 else "level"


def comparison(gain: Estimate) -> str:
    """What follows "The first model is". A loss is never called a gain, and only the interval says what is noise."""
    if gain.value is None:
        return "not measured"
    standing = f"{'ahead' if gain.value > 0 else 'behind'} by {number(abs(gain.value))}" if gain.value else "level"
    if gain.interval is None:
        return f"{standing}, with too little data for an interval"
    low, high = map(abs, gain.interval)
    if tone_of(gain) != "level":
        return f"measurably {standing} (95% interval {number(min(low, high))} to {number(max(low, high))})"
    if not low and not high:
        return standing
    return f"{standing}, which is within the noise (95% interval: {number(low)} behind to {number(high)} ahead)"


def reach(gains: Iterable[Estimate]) -> float:
    """How far from zero an axis must go to show them all."""
    return max((abs(value or 0) for gain in gains for value in (gain.value, gain.low, gain.high)), default=0)


def stamp(html: str, name: str, run_id: str) -> str:
    """The report with the run's name and id in its header and title."""
    name = escape(name)
    run_id = escape(run_id)
    html = _TITLE.sub(lambda _: f"<title>{name} · {run_id} · txnflow</title>", html, count=1)
    return _RUN.sub(lambda _: f"<!--run--><b>{name}</b> <code>{run_id}</code><!--/run-->", html, count=1)


def without_events(html: str) -> str:
    """The report without what shows or may quote single events. Nothing is left of one that does not mark those."""
    note = "<i>This may show single events, so it is only in the report in the run's folder.</i>"
    return _EVENTS.sub(note, html) if _EVENTS_ARE_MARKED in html else ""


def add_section(html: str, section_html: str) -> str:
    """The report with a `<section>` after its verdict. The caller escapes the text in it."""
    return html.replace(_SECTIONS, f"{section_html}\n{_SECTIONS}", 1)
