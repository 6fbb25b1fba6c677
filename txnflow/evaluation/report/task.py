"""One task's results, in the terms that its part of the report needs."""

import math
from dataclasses import dataclass, field
from datetime import timedelta

from txnflow.config.targets import METRICS, Target, direction
from txnflow.config.values import format_duration
from txnflow.evaluation.report.wording import MODEL_NAMES, count, number, percent
from txnflow.evaluation.results import BASELINE, CANDIDATES, INCUMBENT, RAW, Details, Estimate, Metrics

_AGGREGATES = {
    "count": "number of events",
    "sum": 'total "{}"',
    "mean": 'mean "{}"',
    "max": 'largest "{}"',
    "distinct": 'number of distinct values of "{}"',
}


@dataclass(frozen=True)
class Benchmark:
    """Something that the selected model should beat."""

    name: str
    metric: str
    figure: float | None
    gain: Estimate
    """The selected model's over it."""


@dataclass(frozen=True)
class TaskReport:
    target: str | None
    metrics: Metrics
    details: Details = field(default_factory=lambda: Details(resampled={}, fusion={}, gbdt_trees=0))
    """Only the page needs them. A verdict does not."""
    is_on_events: bool = False
    """Whether a target's examples are events, as fraud's are."""

    @property
    def name(self) -> str:
        return self.target or "fraud"

    @property
    def example_noun(self) -> str:
        return "example" if self.target and not self.is_on_events else "event"

    @property
    def positive_noun(self) -> str:
        return "positive" if self.target else "fraud"

    @property
    def has_alerts(self) -> bool:
        return self.metrics.threshold is not None

    @property
    def main_metrics(self) -> list[str]:
        """The task's metric, and then the others that it could have had."""
        metrics = self.metrics
        names = dict.fromkeys([metrics.metric, *METRICS[metrics.kind]])
        return [name for name in names if name in metrics.test[metrics.shipped]]

    def positives(self, period: str = "test") -> int:
        counts = self.metrics.counts[period]
        return round((counts.mean or 0) * counts.examples)

    def sample(self, period: str = "test") -> str:
        """As in "1,000 events with 12 frauds (1.2%)"."""
        counts = self.metrics.counts[period]
        examples = count(counts.examples, self.example_noun)
        if counts.mean is None:
            return examples
        if self.has_alerts:
            return f"{examples} with {count(self.positives(period), self.positive_noun)} ({percent(counts.mean)})"
        return f"{examples} with a mean label of {number(counts.mean, 2)}"

    def gain(self, model: str, other: str, metric: str | None = None) -> Estimate:
        """Their paired difference on the test, above zero where `model` is better."""
        metric = metric or self.metrics.metric
        return _oriented(self.metrics.differences[model][other][metric], metric)

    def _benchmark(self, model: str) -> Benchmark:
        """The incumbent has no log loss, since its scores are no probabilities, so it may need another metric."""
        figures = self.metrics.test[model]
        metric = next((name for name in self.main_metrics if figures[name] is not None), self.metrics.metric)
        return Benchmark(MODEL_NAMES[model], metric, figures[metric], self.gain(self.metrics.shipped, model, metric))

    @property
    def incumbent(self) -> Benchmark | None:
        return self._benchmark(INCUMBENT) if INCUMBENT in self.metrics.test else None

    @property
    def simple_rule(self) -> Benchmark:
        """A control that measurably beats the selected model, or else the best.

        For a task that has none, it is a guess that knows only the base rate.
        """
        metrics = self.metrics
        if metrics.better_controls:
            return self._benchmark(metrics.better_controls[0])
        if metrics.best_baseline and metrics.best_baseline != RAW:
            return self._benchmark(metrics.best_baseline)
        rate = metrics.counts["test"].mean or 0
        entropy = -sum(share * math.log(share) for share in (rate, 1 - rate) if share)
        chance = {"average_precision": rate, "roc_auc": 0.5, "log_loss": entropy}[metrics.metric]
        return Benchmark("guessing", metrics.metric, chance, _oriented(metrics.selected_figure, metrics.metric, chance))

    @property
    def main_models(self) -> list[str]:
        """The candidates, the incumbent, the best baseline and any control that beats the selected model."""
        metrics = self.metrics
        models = dict.fromkeys([*CANDIDATES, INCUMBENT, metrics.best_baseline or "", *metrics.better_controls])
        return [model for model in models if model in metrics.test]

    @property
    def share_of_controls(self) -> float:
        """In the blend."""
        return sum(share for name, share in self.metrics.shares.items() if name not in CANDIDATES)

    def best_on_validation(self, models: tuple[str, ...] = CANDIDATES) -> str:
        """The selected model wins a tie."""
        metrics = self.metrics

        def merit(model: str) -> tuple[float, bool]:
            figure = metrics.validation[model][metrics.metric] or 0
            return direction(metrics.metric) * figure, model == metrics.shipped

        return max(models, key=merit)

    @property
    def differences(self) -> dict[tuple[str, str], Estimate]:
        """The selected model beside the baselines, and then the candidates beside each other."""
        pairs = [(self.metrics.shipped, model) for model in self.main_models if model not in CANDIDATES]
        pairs += [("fused", BASELINE), ("finetuned", BASELINE), ("fused", "finetuned")]
        return {pair: self.gain(*pair) for pair in pairs}


def _oriented(estimate: Estimate, metric: str, origin: float = 0) -> Estimate:
    """By how much it is better than `origin`."""
    if estimate.value is None:
        return estimate
    value = direction(metric) * (estimate.value - origin)
    if estimate.interval is None:
        return Estimate(value=value)
    low, high = sorted(direction(metric) * (end - origin) for end in estimate.interval)
    return Estimate(value=value, low=low, high=high)


def describe_task(target: Target | None) -> str:
    if target is None:
        return "It predicts whether an event is fraud."
    if target.event_label:
        return f'It predicts each event\'s "{target.event_label}".'
    if target.labels:
        cutoff = target.labels.cutoff_column
        when = f'as of its "{cutoff}"' if cutoff else "from all of its events"
        return f'It predicts an entity\'s "{target.labels.label}", {when}.'
    assert target.horizon
    conditions = " and ".join(f'"{column}" {" or ".join(values)}' for column, values in target.where.items())
    scope = f"{' with ' + conditions if conditions else ''} in the next {_span(target.horizon)}"
    quantity = f"an entity's {_AGGREGATES[str(target.aggregate)].format(target.column)}{scope}"
    limits = {"at least": target.at_least, "at most": target.at_most}
    bounds = " and ".join(f"{words} {count(bound)}" for words, bound in limits.items() if bound is not None)
    if target.aggregate == "count" and target.at_most == 0:
        outcome = f"whether an entity has no event{scope}"
    else:
        outcome = f"whether {quantity} is {bounds}" if bounds else quantity
    return (
        f"It predicts {outcome}. There is an example every {_span(target.step)} for each entity with an event in "
        f"the previous {_span(target.activity)}."
    )


def _span(duration: timedelta) -> str:
    return format_duration(duration) if duration % timedelta(days=1) else count(duration.days, "day")
