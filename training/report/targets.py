"""What a report says and draws of the targets, each in its own language."""

from dataclasses import dataclass

import numpy as np

from txnflow.training.config.targets import Target, direction
from txnflow.training.config.values import format_duration
from txnflow.training.evaluation.results import BASELINE, Decile, Estimate, TargetDetails, TargetMetrics
from txnflow.training.report.charts import training_chart
from txnflow.training.report.page import COLOURS, GREY, Chart, drawing
from txnflow.training.report.wording import (
    ARM_NAMES,
    Learning,
    Tone,
    Verdict,
    count,
    headline,
    metric_row,
    number,
    tone_of,
)

CONTROL_NAMES = {
    "recency": "the time since the last event",
    "last_period": "the last period's value",
    "constant": "the same answer for all",
    "zero": "always 0",
}
_HOW = {"better": "beats", "worse": "is worse than", "level": "is no better than", "unknown": "cannot be compared with"}


@dataclass(frozen=True)
class Told:
    """One target's results."""

    name: str
    target: Target
    metrics: TargetMetrics
    details: TargetDetails
    learning: Learning

    @property
    def question(self) -> str:
        target = self.target
        if target.labels:
            when = f'at its "{target.labels.cutoff}"' if target.labels.cutoff else "from all of its events"
            return f'What is an entity\'s "{target.labels.label}", judged {when}?'
        assert target.horizon
        what = {
            "count": "number of events",
            "sum": f'sum of "{target.column}"',
            "mean": f'mean "{target.column}"',
            "max": f'largest "{target.column}"',
            "distinct": f'number of distinct values of "{target.column}"',
        }[str(target.aggregate)]
        where = " and ".join(f'"{column}" {" or ".join(values)}' for column, values in target.where.items())
        what += f"{' with ' + where if where else ''} in the next {format_duration(target.horizon)}"
        limits = (("at least", target.at_least), ("at most", target.at_most))
        bounds = " and ".join(f"{words} {count(bound)}" for words, bound in limits if bound is not None)
        asked = f"Will an entity's {what} be {bounds}?" if bounds else f"What will be an entity's {what}?"
        step, activity = format_duration(target.step), format_duration(target.activity)
        return f"{asked} Asked every {step} of those with an event in the last {activity}."

    @property
    def title(self) -> str:
        return metric_row(self.metrics.metric)[0]

    @property
    def challenger(self) -> str:
        """The arm that ships or, if that is the baseline, the runner-up on validation."""
        found = self.metrics
        if found.shipped != BASELINE:
            return found.shipped
        return max(
            ("finetuned", "fused"), key=lambda a: direction(found.metric) * (found.validation[a][found.metric] or 0)
        )

    def gain(self, arm: str, other: str) -> Estimate:
        """Above zero where `arm` is better."""
        found = self.metrics.differences[arm][other][self.metrics.metric]
        if direction(self.metrics.metric) > 0:
            return found
        value, low, high = (None if each is None else -each for each in (found.value, found.high, found.low))
        return Estimate(value=value, low=low, high=high)

    @property
    def tone(self) -> Tone:
        return tone_of(self.gain(self.challenger, BASELINE))

    @property
    def pairs(self) -> list[tuple[str, str]]:
        return [("fused", BASELINE), ("finetuned", BASELINE), (self.metrics.shipped, self.metrics.best_control)]

    @property
    def verdict(self) -> str:
        found = self.metrics
        shipped, control = ARM_NAMES[found.shipped], found.best_control
        said = f"Validation chose {shipped} to ship."
        if self.tone == "unknown":
            return f"{said} The test has too little to say which model is better."
        against = _HOW[tone_of(self.gain(found.shipped, control))]
        return (
            f"{said} On the test, {ARM_NAMES[self.challenger]} {_HOW[self.tone]} {ARM_NAMES[BASELINE]}, and "
            f"{shipped} {against} the best control, {CONTROL_NAMES[control]}."
        )

    @property
    def charts(self) -> list[Chart]:
        details, kind = self.details, self.metrics.kind
        training = training_chart(f"Fine-tuning for {self.name}", self.learning, self.metrics.metric, self.title)
        if kind == "multiclass":
            note = (
                "By tenths of the examples. On the diagonal, the likeliest class is right as often as its score says."
            )
            return [self._calibration(details.confidence, note, "Mean highest score", "Share right"), training]
        if kind == "binary":
            note = "By tenths of the examples. On the diagonal, a score is the chance of a yes."
            return [self._lift(), self._calibration(details.deciles, note, "Mean score", "Share positive"), training]
        return [self._lift(), self._residuals(), training]

    def _lift(self) -> Chart:
        mean = self.metrics.counts["test"].mean or 0
        chart = Chart(
            f"Lift by decile for {self.name}", f"The dashed line is the mean of all test labels, {number(mean)}."
        )
        with drawing(
            chart, "Decile, from the highest scores", "Lift over the mean" if mean > 0 else "Mean label"
        ) as axes:
            for arm, deciles in self.details.deciles.items():
                lifts = np.array([each.label for each in deciles]) / (mean if mean > 0 else 1)
                axes.plot(1 + np.arange(len(lifts)), lifts, "o-", color=COLOURS[arm], label=arm)
            axes.axhline(1 if mean > 0 else mean, color=GREY, linestyle="--", linewidth=1)
            axes.set_xticks(range(1, 11))
        return chart

    def _calibration(self, lines: dict[str, list[Decile]], note: str, x_label: str, y_label: str) -> Chart:
        chart = Chart(f"Calibration for {self.name}", note)
        with drawing(chart, x_label, y_label) as axes:
            for arm, deciles in lines.items():
                axes.plot([d.score for d in deciles], [d.label for d in deciles], "o-", color=COLOURS[arm], label=arm)
            axes.axline((0, 0), slope=1, color=GREY, linestyle="--", linewidth=1, zorder=1)
        return chart

    def _residuals(self) -> Chart:
        arm = self.metrics.shipped
        chart = Chart(
            f"Residuals for {self.name}", "The shipped arm's median error in each decile. Bars span the middle half."
        )
        with drawing(chart, "Decile, from the highest scores", "Label minus score") as axes:
            low, median, high = np.array([each.residuals for each in self.details.deciles[arm]]).T
            places = 1 + np.arange(len(median))
            axes.plot(places, median, "o", color=COLOURS[arm], label=arm)
            axes.vlines(places, low, high, color=COLOURS[arm], linewidth=1.5)
            axes.axhline(0, color=GREY, linestyle="--", linewidth=1)
            axes.set_xticks(range(1, 11))
        return chart


def targets_verdict(targets: list[Told]) -> Verdict:
    """For a run without fraud labels."""
    better, worse = ([told.name for told in targets if told.tone == tone] for tone in ("better", "worse"))
    if len(targets) == 1:
        [told] = targets
        said = headline(told.metrics.shipped, told.tone, "examples")
        return Verdict(told.tone, f"For {told.name}, {said[0].lower()}{said[1:]}", told.verdict)
    tone: Tone = "better" if len(better) > len(worse) else "worse" if worse and not better else "level"
    title = f"The network helps on {len(better) or 'none'} of {len(targets)} targets."
    reasons = [
        f"Alone or fused with LightGBM, it is {word} than the LightGBM baseline for {', '.join(names)}."
        for word, names in (("better", better), ("worse", worse))
        if names
    ]
    rest = "Elsewhere any" if reasons else "Any"
    level = [f"{rest} difference from the LightGBM baseline is within the noise."] * (
        len(better + worse) < len(targets)
    )
    return Verdict(tone, title, " ".join([*reasons, *level, "Each target ships the arm that its validation chose."]))
