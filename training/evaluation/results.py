"""What the evaluate stage writes, beside the model.

predictions.parquet   a row per test event: id, label, score, and score_<arm>
validation.parquet    the same for the validation events that have a label
metrics.json          the figures, with intervals
details.json          curves, slices and single events, for the report

A target's has the same files, with a row per example.
"""

import json
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel

from txnflow.training.config.added import Added
from txnflow.training.config.stages import Costs
from txnflow.training.config.targets import direction
from txnflow.training.features.periods import PartCounts
from txnflow.training.store.files import Document

VALIDATION = "validation.parquet"
DETAILS = "details.json"
BASELINE = "gbdt"
RAW = "raw"
"""The control of fraud: LightGBM on the columns alone."""
INCUMBENT = "incumbent"
ARMS = ("finetuned", "gbdt", "fused")
"""Those that may ship. Any other name among the figures is a control's."""


class Estimate(BaseModel):
    """A figure and its 95% interval. Each is None where the data cannot give one."""

    value: float | None = None
    low: float | None = None
    high: float | None = None

    @property
    def interval(self) -> tuple[float, float] | None:
        return None if self.low is None or self.high is None else (self.low, self.high)


class Counts(BaseModel):
    events: int
    frauds: int
    entities: int
    entities_with_fraud: int


class Slice(BaseModel):
    name: str
    events: int
    frauds: int
    alerts: int
    caught: int
    """Alerts and caught frauds are the shipped arm's."""
    average_precision: dict[str, float | None]

    @property
    def alert_rate(self) -> float | None:
        return self.alerts / self.events if self.events else None

    @property
    def false_positive_rate(self) -> float | None:
        return (self.alerts - self.caught) / (self.events - self.frauds) if self.events > self.frauds else None


class Overlap(BaseModel):
    """The frauds that the shipped arm and the incumbent catch, with the same number of alerts."""

    alerts: int
    both: int
    only_shipped: int
    only_incumbent: int
    neither: int


class Metrics(Document):
    shipped: str
    threshold: float
    counts: dict[str, Counts]
    """The events behind the figures, under `validation` and `test`; under `excluded`, those left out."""
    unlabelled: int
    """Test events that are scored, but have no label to measure by."""
    validation: dict[str, dict[str, float | None]]
    test: dict[str, dict[str, float | None]]
    intervals: dict[str, dict[str, tuple[float, float] | None]]
    """The 95% interval of each figure in `test`."""
    differences: dict[str, dict[str, dict[str, Estimate]]]
    """`differences[a][b][metric]` is arm a's test figure minus arm b's, on the same resamples."""
    warnings: list[str]
    costs: Annotated[Costs | None, Added(was=None)] = None
    """If they decide what is an alert, instead of the threshold."""
    slices: Annotated[list[Slice], Added(was=[])] = []
    """By the values of `evaluate.slices`."""
    overlap: Annotated[Overlap | None, Added(was=None)] = None

    @property
    def metric(self) -> str:
        """The one that chose the arm."""
        return "average_precision"

    def estimate(self, arm: str, metric: str) -> Estimate:
        low, high = self.intervals[arm][metric] or (None, None)
        return Estimate(value=self.test[arm][metric], low=low, high=high)


class TargetMetrics(Document):
    """As `Metrics`. The controls are among the keys of `test`, and never ship."""

    kind: str
    classes: list[str] | None
    metric: str
    shipped: str
    threshold: float | None
    """For a binary target: the score with the best F1 on validation."""
    counts: dict[str, PartCounts]
    validation: dict[str, dict[str, float | None]]
    test: dict[str, dict[str, float | None]]
    intervals: dict[str, dict[str, tuple[float, float] | None]]
    differences: dict[str, dict[str, dict[str, Estimate]]]
    warnings: list[str]

    @property
    def best_control(self) -> str:
        """By the test, which flatters the controls."""
        controls = {name: own[self.metric] or 0 for name, own in self.test.items() if name not in self.differences}
        return max(controls, key=lambda name: direction(self.metric) * controls[name])

    def estimate(self, arm: str, metric: str) -> Estimate:
        low, high = self.intervals[arm][metric] or (None, None)
        return Estimate(value=self.test[arm][metric], low=low, high=high)


def read_metrics(path: Path) -> tuple[Metrics | None, dict[str, TargetMetrics]]:
    """A run's metrics.json: fraud's figures if it has any, and each target's."""
    content = json.loads(path.read_bytes())
    targets = {name: TargetMetrics.model_validate(own) for name, own in content.get("targets", {}).items()}
    return Metrics.read(path) if "test" in content else None, targets


class Curve(BaseModel):
    """Points from the highest score down."""

    alerts: list[int]
    frauds: list[int]
    money: list[float] | None
    """The share of the frauds' amount that is caught."""


class CalibrationBin(BaseModel):
    events: int
    frauds: int
    mean_score: float


class Case(BaseModel):
    id: str
    entity: str
    time: int
    amount: float | None
    counterparties: list[str | None]
    label: int
    rank: int
    scores: dict[str, float]


class Reliance(BaseModel):
    """The shipped arm's average precision on a sample of validation, and what it loses with each input."""

    events: int
    frauds: int
    average_precision: float | None
    fields: dict[str, float]
    context: dict[str, float]


class Details(Document):
    days: float
    """The length of the test period, up to its last measured event."""
    curves: dict[str, Curve]
    calibration: dict[str, list[CalibrationBin]]
    by_day: dict[int, Slice]
    """By the time at which each span starts. A long test period has spans of several days."""
    slices: list[Slice]
    highest: list[Case]
    missed: list[Case]
    reliance: Reliance
    resampled: dict[str, list[float | None]]
    """Each arm's average precision on each resample of the entities."""
    gbdt_trees: int
    gbdt_choice: Annotated[str, Added(was="")] = ""
    """The features that validation chose for it."""
    costs: Annotated[list[tuple[float, float]], Added(was=[])] = []
    """What the shipped arm would cost at each of some thresholds."""
    fusion: dict[str, float]


class Decile(BaseModel):
    """A tenth of the test examples by score, with its mean score and mean label."""

    examples: int
    score: float
    label: float
    residuals: tuple[float, float, float]
    """The quartiles of the label minus the score."""


class TargetDetails(Document):
    deciles: dict[str, list[Decile]]
    """By arm, from the highest scores down."""
    confidence: dict[str, list[Decile]]
    """For classes instead: by the probability of the likeliest class, with whether it was right as the label."""
    confusion: list[list[int]]
    """For each true class, how often the shipped arm chose each class."""
    features: dict[str, float]
    """Those that gave LightGBM most, with their shares of its gain."""
    resampled: dict[str, list[float | None]]
    gbdt_trees: int
    fusion: dict[str, float]
