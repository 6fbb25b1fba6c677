"""Settings of a target: something to predict for an entity at a cutoff, or for each event."""

import re
from datetime import timedelta
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from txnflow.config.added_fields import Added
from txnflow.config.addresses import TableLocation
from txnflow.config.data import Column, DataConfig, ExtendedDataConfig, LabelValues, TimeFormat
from txnflow.config.stages import FinetuneConfig
from txnflow.config.values import Duration, Names, Section, same_column

Kind = Literal["binary", "multiclass", "regression"]
Span = Annotated[Duration, Field(gt=timedelta(0))]
METRICS: dict[Kind, tuple[str, ...]] = {
    "binary": ("roc_auc", "average_precision", "log_loss"),
    "multiclass": ("log_loss", "accuracy"),
    "regression": ("rmse", "tweedie_deviance", "mae", "r2"),
}
"""The first is the default, but for skewed numbers of one sign, which get the deviance."""
ERRORS = ("log_loss", "rmse", "tweedie_deviance", "mae")
"""The metrics in which lower is better."""
MOST_TARGETS = 50
_OF_AGGREGATES = ("column", "horizon", "at_most", "at_least", "where", "every", "active_within")


def direction(metric: str) -> int:
    return -1 if metric in ERRORS else 1


class Labels(TableLocation):
    """A file with a row per example."""

    entity: Names = []
    """The column, or columns, with the entity. By default as `data.entity`."""
    label: str = "label"
    """The column with the label. A row without one is left out."""
    cutoff: str | None = None
    """The column with the time of the prediction. By default `cutoff`, unless the file is `static`."""
    static: Annotated[bool, Added(was=True)] = False
    """Instead of a cutoff: your word that the labels do not depend on what happened later. An example then sees all of
    its entity's events."""
    known_at: str | None = None
    """The column with the time at which the label became known. By default `known_at`, if the file has that. Without a
    time, it is the cutoff plus `data.label_delay`."""
    part: str | None = None
    """A column of `train`, `validation` or `test`, which overrides the split."""
    time_format: TimeFormat | None = None
    """The format of `cutoff` and `known_at`, where it differs from that of `data.time`."""

    @property
    def cutoff_column(self) -> str | None:
        return self.cutoff or (None if self.static else "cutoff")

    @property
    def known_at_column(self) -> str | None:
        """The file may lack it, unless `known_at` names it."""
        return (self.known_at or "known_at") if self.cutoff_column else None


class Target(Section):
    """Its labels come from the table's own future (`aggregate`), a file (`labels`) or a column (`event_label`)."""

    aggregate: Literal["count", "sum", "mean", "max", "distinct"] | None = None
    """What is worked out from an entity's events in the horizon."""
    column: str | None = None
    """What is aggregated, unless events are counted."""
    horizon: Span | None = None
    """How long from the cutoff on."""
    at_most: float | None = None
    """Makes the target binary: is the aggregate no more than this?"""
    at_least: float | None = None
    """The same for no less. With both, is it between them?"""
    where: dict[str, Annotated[Names, Field(min_length=1)]] = {}
    """Aggregate only the events that have one of these values in each of these columns."""
    every: Span | None = None
    """The time between cutoffs. By default the horizon."""
    active_within: Span | None = None
    """An entity is an example if it has an event this long before the cutoff. By default twice the horizon."""
    labels: Labels | None = None
    """Instead of `aggregate`."""
    event_label: Annotated[str | None, Added(was=None)] = None
    """Instead of either: a column with a label for each event, such as its category. An empty label is unknown."""
    label_delay: Annotated[Duration | None, Added(was=None)] = None
    """How long after its event an `event_label` is known, and may be an input. By default `data.label_delay`."""
    kind: Kind | None = None
    """`binary`, `multiclass` or `regression`. By default it follows from the labels."""
    label_values: LabelValues | None = None
    """How a file or a column spells a binary label."""
    numeric: Names = []
    """Numbers in the label file that were known at the cutoff, such as a loan's size."""
    categorical: Names = []
    """Categories of the same kind."""
    metric: (
        Literal["roc_auc", "average_precision", "log_loss", "accuracy", "rmse", "tweedie_deviance", "mae", "r2"] | None
    ) = None
    """Chooses the loss, the best step and the model. By default `roc_auc`, `log_loss` or `rmse`, by kind, and
    `tweedie_deviance` for skewed numbers of one sign, such as spend. With `mae` the model predicts the median, and not
    the mean."""
    incumbent: Annotated[str | None, Added(was=None)] = None
    """A column with today's prediction (a score, a number or a class), to measure beside the candidate models. It is
    in the label file if there is one, and otherwise in the table: at the labelled event, or at the entity's last
    event before the cutoff."""
    slices: Annotated[Names, Field(max_length=20), Added(was=[])] = []
    """Columns, from the same place, by whose values the test figures are broken down."""
    finetune: Annotated[dict[str, Any], Added(was={})] = {}
    """Any settings of `finetune`, for this target alone, such as `{lr: 0.001}`. The others stay as they are there."""

    @field_validator("finetune", mode="before")
    @classmethod
    def _keep_only_given_settings(cls, given: Any) -> dict[str, Any]:
        return FinetuneConfig.model_validate(given).model_dump(mode="json", exclude_unset=True)

    @model_validator(mode="before")
    @classmethod
    def _spell_truth_values(cls, given: Any) -> Any:
        if not (isinstance(given, dict) and isinstance(where := given.get("where") or {}, dict)):
            return given
        lists = {name: values if isinstance(values, list) else [values] for name, values in where.items()}
        spelt = {name: [str(v).lower() if isinstance(v, bool) else v for v in values] for name, values in lists.items()}
        return given | {"where": spelt}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if sum(map(bool, (self.aggregate, self.labels, self.event_label))) != 1:
            raise ValueError(
                "it needs either aggregate, for labels from the table's own future, or labels, a file, or event_label, "
                "a column"
            )
        if self.label_delay is not None and not self.event_label:
            raise ValueError("label_delay belongs to event_label; remove it")
        if self.event_label:
            self._check_event_label()
        elif self.labels:
            self._check_file(self.labels)
        else:
            self._check_aggregate()
        if self.kind and self.implied_kind and self.kind != self.implied_kind:
            raise ValueError(
                f"its labels are of the kind {self.implied_kind}, not {self.kind}; at_most, at_least or "
                "label_values make a target binary"
            )
        if self.metric and (kind := self.kind or self.implied_kind) and self.metric not in METRICS[kind]:
            raise ValueError(f"metric {self.metric} does not suit a {kind} target; take {' or '.join(METRICS[kind])}")
        return self

    def _check_aggregate(self) -> None:
        if self.horizon is None:
            raise ValueError("aggregate needs a horizon, such as 28d")
        if self.aggregate == "count" and self.column:
            raise ValueError("count takes no column; to count a column's values, use distinct")
        if self.aggregate != "count" and not self.column:
            raise ValueError(f"{self.aggregate} needs a column")
        if self.at_most is not None and self.at_least is not None and self.at_least > self.at_most:
            raise ValueError("at_least is above at_most, so no label could be positive")
        if given := [name for name in ("label_values", "numeric", "categorical") if getattr(self, name)]:
            raise ValueError(f"{given[0]} belongs to a label file; the table's own columns go under data")

    def _check_event_label(self) -> None:
        if given := [name for name in _OF_AGGREGATES if getattr(self, name) not in (None, {})]:
            raise ValueError(f"{given[0]} belongs to aggregate, and this target has an event_label; remove it")
        if given := [name for name in ("numeric", "categorical") if getattr(self, name)]:
            raise ValueError(f"{given[0]} belongs to a label file; the table's own columns go under data")
        if self.label_values and not all(map(str.strip, [*self.label_values.positive, *self.label_values.negative])):
            raise ValueError("label_values lists the empty text, but an empty label is unknown; export a word for it")

    def _check_file(self, labels: Labels) -> None:
        if given := [name for name in _OF_AGGREGATES if getattr(self, name) not in (None, {})]:
            raise ValueError(f"{given[0]} belongs to aggregate, and this target has a label file; remove it")
        if labels.known_at and not labels.cutoff_column:
            raise ValueError("labels.known_at needs labels.cutoff")
        inputs = [*self.numeric, *self.categorical]
        for name in inputs:
            if any(same_column(name, later) for later in (labels.label, labels.known_at, labels.part)):
                raise ValueError(f'"{name}" is not known at the cutoff, and would give the label away; remove it')
            if sum(same_column(name, other) for other in inputs) > 1:
                raise ValueError(f'column "{name}" is named twice; keep it in one place')

    def before_deciding(self) -> Self:
        """Without the incumbent and the slices, which only the decide stage reads, and without its own `finetune`."""
        return self.model_copy(update={"incumbent": None, "slices": [], "finetune": {}})

    @property
    def implied_kind(self) -> Kind | None:
        """None where only the labels can tell."""
        if self.label_values or self.at_most is not None or self.at_least is not None:
            return "binary"
        return "regression" if self.aggregate else None

    @property
    def step(self) -> timedelta:
        assert self.horizon
        return self.every or self.horizon

    @property
    def activity(self) -> timedelta:
        assert self.horizon
        return self.active_within or 2 * self.horizon

    @property
    def has_cutoffs(self) -> bool:
        return not self.labels or bool(self.labels.cutoff_column)

    @property
    def has_own_test_cutoffs(self) -> bool:
        """Whether its label file chooses the test examples, whose cutoffs may then lie before the test period."""
        return bool(self.labels and self.labels.part and self.labels.cutoff_column)

    @property
    def is_split_by_time(self) -> bool:
        return self.has_cutoffs and not (self.labels and self.labels.part)


def _check_names(targets: dict[str, Target]) -> dict[str, Target]:
    """A name becomes that of a folder, on disks that may not tell letter case apart."""
    if len(targets) > MOST_TARGETS:
        raise ValueError(f"there are {len(targets):,}, and the limit is {MOST_TARGETS}; split them over configs")
    for name in targets:
        if not re.fullmatch(r"[^\W_][\w-]{0,49}", name):
            raise ValueError(f'"{name[:60]}" cannot name a target; use up to 50 letters, digits, _ and -')
        if sum(name.casefold() == other.casefold() for other in targets) > 1:
            raise ValueError(f'two are named "{name}", letter case aside; rename one')
    return targets


Targets = Annotated[dict[str, Target], AfterValidator(_check_names)]


def target_columns(name: str, target: Target) -> list[Column]:
    """The table's columns that a target's `where`, `column` and `event_label` name."""
    if target.event_label:
        listed = (*target.label_values.positive, *target.label_values.negative) if target.label_values else ()
        return [Column("value", target.event_label, f"targets.{name}.event_label", target.kind == "regression", listed)]
    columns = [Column(f"w{index}", column, f"targets.{name}.where") for index, column in enumerate(target.where)]
    if target.column:
        columns.append(Column("value", target.column, f"targets.{name}.column", target.aggregate != "distinct"))
    return columns


def data_for(data: DataConfig, name: str, target: Target) -> DataConfig:
    """How a target reads the table: without fraud labels, and with its own columns."""
    return ExtendedDataConfig.of(data, target_columns(name, target), label=None, label_values=None, label_file=None)
