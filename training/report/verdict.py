"""The verdict, and the three questions that a report answers first."""

from dataclasses import dataclass
from typing import Literal

from txnflow.training.evaluation.results import BASELINE, Details, Estimate, Metrics
from txnflow.training.report.learning import FieldLoss
from txnflow.training.report.wording import ARM_NAMES, count, difference, number, percent, signed

Tone = Literal["better", "worse", "level", "unknown"]
AP = "average_precision"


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
    shipped, counts = ARM_NAMES[metrics.shipped], metrics.counts["test"]
    chosen = f"{_opening(shipped)} ships, because it was best on validation."
    if not counts.frauds:
        lacking = "frauds" if counts.events else "labelled events"
        return Verdict("unknown", "The test cannot say which model is better.", f"It has no {lacking}. {chosen}")

    arm = _challenger(metrics)
    challenger, gain = ARM_NAMES[arm], metrics.differences[arm][BASELINE][AP]
    tone = tone_of(gain)
    headline = {
        "better": f"{_opening(challenger)} beats the LightGBM baseline.",
        "worse": f"{_opening(challenger)} is worse than the LightGBM baseline.",
        "level": f"{_opening(challenger)} is no better than the LightGBM baseline.",
        "unknown": "There are too few frauds to say which model is better.",
    }[tone]
    reasons = (
        f"On {count(counts.events, 'test event')} with {count(counts.frauds, 'fraud')}, {challenger} has an "
        f"average precision of {number(metrics.test[arm][AP])} against the baseline's "
        f"{number(metrics.test[BASELINE][AP])}"
        f"{', a difference within the noise' if tone == 'level' else ''}. {chosen}"
    )
    if tone == ("better" if metrics.shipped == BASELINE else "worse"):
        reasons += " The test disagrees, but never chooses: measure more periods before relying on either."
    return Verdict(tone, headline, reasons)


def answers(metrics: Metrics, details: Details, fields: list[FieldLoss] | None) -> list[Answer]:
    return [_against_baseline(metrics), _pretraining(fields), _budget(metrics, details)]


def _opening(text: str) -> str:
    return text[0].upper() + text[1:]


def _challenger(metrics: Metrics) -> str:
    """The arm that ships or, if that is the baseline, the runner-up on validation."""
    if metrics.shipped != BASELINE:
        return metrics.shipped
    return max((arm for arm in metrics.test if arm != BASELINE), key=lambda arm: metrics.validation[arm][AP] or 0)


def _against_baseline(metrics: Metrics) -> Answer:
    question, arm = "Is it better than LightGBM?", _challenger(metrics)
    gain = metrics.differences[arm][BASELINE][AP]
    if gain.value is None:
        return Answer(question, "Not measured", "Average precision needs frauds in the test period.")
    short = {"better": "Yes", "worse": "No", "level": "Not measurably", "unknown": "Cannot tell"}[tone_of(gain)]
    text = f"{_opening(ARM_NAMES[arm])} changes average precision by {difference(gain)}."
    if arm == "fused":
        alone = metrics.differences["finetuned"][BASELINE][AP]
        text += f" It combines LightGBM with the network, which alone gives {signed(alone.value)}."
    return Answer(question, short, text)


def _pretraining(fields: list[FieldLoss] | None) -> Answer:
    question = "Did pretraining help?"
    if fields is None:
        return Answer(question, "Not used", "This run trained its network from scratch.")
    learnt = sum(field.beats_both for field in fields)
    return Answer(
        question,
        f"It learnt {learnt} of {len(fields)} fields",
        "A field counts if it is predicted better than by two naive rules. To see whether that catches more "
        "fraud, txnflow study trains the same network from scratch.",
    )


def _budget(metrics: Metrics, details: Details) -> Answer:
    question, whole = "What happens at our alert budget?", details.slices[0]
    if not whole.events:
        return Answer(question, "Not measured", "The test period has no labelled events.")
    figures, daily = metrics.test[metrics.shipped], whole.alerts / details.days
    text = f"The threshold raises {number(daily, 0 if daily >= 10 else 1)} alerts a day"
    text += f", and {percent(figures['precision'])} of them are fraud." if whole.alerts else "."
    if not whole.frauds:
        return Answer(question, count(whole.alerts, "alert"), text)
    name = next(name for name in figures if name.startswith("entity_precision_at_"))
    reviewed = count(int(name.rpartition("_")[2]), "entity", "entities")
    text += f" Reviewing the top {reviewed} a day finds fraud in {percent(figures[name])} of the reviews."
    return Answer(question, f"{whole.caught:,} of {whole.frauds:,} caught", text)
