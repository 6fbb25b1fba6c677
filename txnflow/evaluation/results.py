"""What the evaluate and decide stages write for a task, beside its model.

predictions.parquet   a row per test example: its key, label, score, and score_<candidate>
validation.parquet    the same for the validation examples that have a label
metrics.json          the figures, with intervals
details.json          curves, slices and single events, for the report
"""

import json
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from pydantic import AliasChoices, BaseModel, Field

from txnflow.config.added_fields import Added
from txnflow.config.stages import Costs
from txnflow.config.targets import Kind, direction
from txnflow.features.periods import PartCounts
from txnflow.prediction.chart_data import CalibrationBin, Confusion, Curve, Decile
from txnflow.store.files import Document

VALIDATION = "validation.parquet"
DETAILS = "details.json"
BASELINE = "gbdt"
RAW = "raw"
"""A baseline for fraud: LightGBM on the table's columns alone."""
INCUMBENT = "incumbent"
CANDIDATES = ("finetuned", "gbdt", "fused")
"""The candidate models. Other names among the figures are never selected: `RAW`, `INCUMBENT` and the controls."""
FEW_EXAMPLES = 50
FEW_ENTITIES = 10
"""With fewer positives than these, or positives in fewer entities, even an interval may be too narrow."""
AUTOMATIC_PRECISION = 0.95
"""The share of the classes that must be right where they are assigned without a person."""
LEAKAGE = "This looks like a leak:"
"""How every warning of leakage begins."""
SelectionRule = Literal["default", "weight", "significance", "best"]
"""`default`: the blend, since neither model was clearly better. `weight`: one model had nearly all of the blend's
weight. `significance`: it beat the blend beyond the 95% interval. `best`: it had the best figure (`choice: best`)."""


class Estimate(BaseModel):
    """A figure and its 95% interval. Each is None where the data cannot give one."""

    value: float | None = None
    low: float | None = None
    high: float | None = None

    @property
    def interval(self) -> tuple[float, float] | None:
        return None if self.low is None or self.high is None else (self.low, self.high)


class ValidationFigures(Document):
    """What the select stage writes for a search's trial."""

    FILE: ClassVar[str] = "validation.json"
    metric: str
    selected: str
    value: float | None
    resampled: list[float | None]
    """The figure on each bootstrap resample of the entities."""
    examples: str
    """A hash of the examples and their labels."""


class Counts(BaseModel):
    """The examples of a task on events. Those of a target are counted in `PartCounts`."""

    events: int
    frauds: int
    entities: int
    entities_with_fraud: int

    @property
    def examples(self) -> int:
        return self.events

    @property
    def mean(self) -> float | None:
        return self.frauds / self.events if self.events else None


class Slice(BaseModel):
    """Some of the test examples. Where the task has no alerts, `positives`, `alerts` and `caught` are None."""

    name: str
    examples: int = Field(validation_alias=AliasChoices("examples", "events"))
    positives: int | None = Field(None, validation_alias=AliasChoices("positives", "frauds"))
    alerts: int | None = None
    caught: int | None = None
    """Alerts and caught positives are the selected model's."""
    figures: dict[str, float | None] = Field(validation_alias=AliasChoices("figures", "average_precision"))
    """Each model's figure in the task's metric."""

    @property
    def alert_rate(self) -> float | None:
        return self.alerts / self.examples if self.examples and self.alerts is not None else None

    @property
    def false_positive_rate(self) -> float | None:
        if self.alerts is None or self.caught is None or self.positives in (None, self.examples):
            return None
        return (self.alerts - self.caught) / (self.examples - (self.positives or 0))


class EventSlice(Slice):
    """With the further keys that fraud's metrics.json is documented to have."""

    events: int
    frauds: int
    average_precision: dict[str, float | None]


class Overlap(BaseModel):
    """The positives that the selected model and the incumbent catch, with the same number of alerts."""

    alerts: int
    both: int
    only_shipped: int
    only_incumbent: int
    neither: int


class Totals(BaseModel):
    """The sum of a period's labels, and of each model's scores for the same examples."""

    actual: float
    predicted: dict[str, float]


class Metrics(Document):
    kind: Annotated[Kind, Added(was="binary", always_written=True)] = "binary"
    classes: Annotated[list[str] | None, Added(was=None, always_written=True)] = None
    metric: Annotated[str, Added(was="average_precision", always_written=True)] = "average_precision"
    """The one by which the model was selected."""
    shipped: str
    """The selected model."""
    selected_by: Annotated[SelectionRule | None, Added(was=None)] = None
    threshold: float | None
    """The score from which an example is an alert, if the task has alerts."""
    counts: dict[str, Counts | PartCounts]
    """The examples behind the figures, by period. Under `excluded` are those left out of the test."""
    unlabelled: int = 0
    """Test examples that are scored, but have no label to measure by."""
    validation: dict[str, dict[str, float | None]]
    test: dict[str, dict[str, float | None]]
    intervals: dict[str, dict[str, tuple[float, float] | None]]
    """The 95% interval of each figure in `test`."""
    differences: dict[str, dict[str, dict[str, Estimate]]]
    """`differences[a][b][metric]` is model a's test figure minus model b's, on the same resamples."""
    warnings: list[str]
    costs: Annotated[Costs | None, Added(was=None)] = None
    """If they decide what is an alert, instead of the threshold."""
    slices: Annotated[list[EventSlice | Slice], Added(was=[])] = []
    """By the values of the columns that `slices` names."""
    overlap: Annotated[Overlap | None, Added(was=None)] = None
    totals: Annotated[dict[str, Totals], Added(was={})] = {}
    """For regression, by period."""
    shares: Annotated[dict[str, float], Added(was={})] = {}
    """What the network, LightGBM and each control contribute to the blend. They add up to 1."""
    automatic_from: Annotated[float | None, Added(was=None)] = None
    """For classes: the probability from which the selected model had `AUTOMATIC_PRECISION` on validation, if it did."""

    @property
    def better_controls(self) -> list[str]:
        """The controls that beat the selected model on the test beyond the paired interval, the best first."""
        sign = direction(self.metric)
        better = []
        for control in (name for name in self.test if name not in (*CANDIDATES, RAW, INCUMBENT)):
            interval = self.differences[self.shipped][control][self.metric].interval
            if interval and all(sign * end < 0 for end in interval):
                better.append(control)
        return sorted(better, key=lambda control: -sign * (self.test[control][self.metric] or 0))

    @property
    def best_baseline(self) -> str | None:
        """The best of the simple baselines. It is chosen on the test, which flatters it."""
        figures = {
            name: figures[self.metric] for name, figures in self.test.items() if name not in (*CANDIDATES, INCUMBENT)
        }
        return max(figures, key=lambda name: direction(self.metric) * (figures[name] or 0), default=None)

    @property
    def selected_figure(self) -> Estimate:
        """The selected model's test figure in the task's metric."""
        return self.estimate(self.shipped, self.metric)

    def estimate(self, model: str, metric: str) -> Estimate:
        low, high = self.intervals[model][metric] or (None, None)
        return Estimate(value=self.test[model][metric], low=low, high=high)


def read_metrics(path: Path) -> dict[str | None, Metrics]:
    """A run's metrics.json, by task: fraud's figures under None, if it has any, and then each target's."""
    content = json.loads(path.read_bytes())
    by_task: dict[str | None, Metrics] = {None: Metrics.read(path)} if "test" in content else {}
    return by_task | {name: Metrics.model_validate(figures) for name, figures in content.get("targets", {}).items()}


class Case(BaseModel):
    id: str
    entity: str
    time: int
    amount: float | None
    counterparties: list[str | None]
    label: int
    rank: int
    scores: dict[str, float]


class PermutationImportance(BaseModel):
    """The selected model's average precision on a sample of validation, and what it loses without each input."""

    events: int
    frauds: int
    average_precision: float | None
    fields: dict[str, float]
    context: dict[str, float]


class Details(Document):
    """A field is empty where it does not suit the task."""

    resampled: dict[str, list[float | None]]
    """Each model's figure in the task's metric on each resample of the entities."""
    fusion: dict[str, float]
    """The weights of the blend."""
    gbdt_trees: int
    gbdt_choice: Annotated[str, Added(was="")] = ""
    """The features that validation chose for LightGBM."""
    features: Annotated[dict[str, float], Added(was={}, always_written=True)] = {}
    """The features that gave LightGBM most, with their shares of its gain."""

    # From the output type, by model.
    curves: dict[str, Curve] = {}
    calibration: dict[str, list[CalibrationBin]] = {}
    deciles: Annotated[dict[str, list[Decile]], Added(was={}, always_written=True)] = {}
    confidence: Annotated[dict[str, list[Decile]], Added(was={}, always_written=True)] = {}
    """Deciles by the probability of the likeliest class, with whether it was right as the label."""
    confusion: Annotated[list[list[int]], Added(was=[], always_written=True)] = []
    """For each true class, how often the selected model chose each class. It is empty for over 100."""
    confusions: Annotated[list[Confusion], Added(was=[])] = []
    """The commonest."""

    # Only for a task on events.
    days: float | None = None
    """The length of the test period, up to its last measured event."""
    by_day: dict[int, EventSlice] = {}
    """By the time at which each span starts. A long test period has spans of several days."""
    slices: list[EventSlice | Slice] = []
    """Those that every run has: by amount, and for new entities and counterparties."""
    highest: list[Case] = []
    missed: list[Case] = []
    reliance: PermutationImportance | None = None
    costs: Annotated[list[tuple[float, float]], Added(was=[])] = []
    """What the selected model would cost at each of some thresholds."""
