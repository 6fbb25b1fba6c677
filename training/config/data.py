"""Settings that say what the table holds and how to read it."""

from datetime import timedelta
from typing import Literal, Self

from pydantic import Field, model_validator

from txnflow.training.config.values import Duration, Moment, Names, Section

MICROSECONDS_PER_UNIT = {"day": 86_400_000_000, "hour": 3_600_000_000, "s": 1_000_000, "ms": 1_000}


class LabelValues(Section):
    """How labels are spelt. Values are compared as text; any other value is unknown."""

    positive: Names = Field(min_length=1)
    """Values that mean fraud."""
    negative: Names = Field(min_length=1)
    """Values that mean not fraud."""


class LabelFile(Section):
    """Frauds listed in a file of their own. Unlisted events become negative after `label_delay`."""

    path: str
    """A file, folder or glob."""
    id: str = "id"
    """The column with the event's `data.id`."""
    known_at: str = "known_at"
    """The column with the time at which the fraud became known."""


class DataConfig(Section):
    """The table. Only the columns named here reach a model."""

    rivals = (("label", "label_file"),)

    path: str = Field(min_length=1)
    """A file, folder or glob; relative to the config file, or in `--set` to the shell."""
    id: str | None = None
    """A column that is unique per event. By default the row's position from 0, files in path order."""
    entity: Names = Field(min_length=1)
    """The column, or list of columns, that says whose history an event belongs to."""
    time: Names = Field(min_length=1)
    """A column, or a list such as `[Year, Month, Day, Time]`."""
    time_format: str | None = None
    """Detected, or a strftime pattern. A number needs its unit: `day`, `hour`, `s` or `ms`."""
    amount: str | None = None
    """A numeric field that also weighs the money caught."""
    numeric: Names = []
    """Further numeric fields."""
    categorical: Names = []
    """Fields that are categories."""
    counterparties: Names = []
    """Columns that get context, such as a merchant. List one as categorical to make it an input too."""
    label: str | None = None
    """A column of 0/1, yes/no or true/false; empty is unknown. With no labels a run ends after pretraining."""
    label_values: LabelValues | None = None
    """Other spellings of the label."""
    label_file: LabelFile | None = None
    """Instead of `label`: a file that lists the frauds."""
    label_delay: Duration = timedelta(days=7)
    """How long after an event its label can be trusted."""
    as_of: Moment | None = None
    """When the labels were extracted. By default the last event's time."""
    on_bad_rows: Literal["error", "skip"] = "error"
    """`skip` counts bad rows and writes them out with the reason."""

    @model_validator(mode="after")
    def _check_roles(self) -> Self:
        if self.label_file and not self.id:
            raise ValueError("label_file lists events by id; set data.id to the column that holds it")
        if self.label_values and not self.label:
            raise ValueError("label_values spells the values of a label column; set data.label too")
        inputs = [*self.numbers, *self.categorical]
        for names in (inputs, self.counterparties):
            folded = [name.strip().casefold() for name in names]
            if twice := [name for name, key in zip(names, folded, strict=True) if folded.count(key) > 1]:
                raise ValueError(f'column "{twice[0]}" is named twice; keep it in one place')
        seen = {name.strip().casefold() for name in (*inputs, *self.counterparties, *self.entity)}
        if self.label and self.label.strip().casefold() in seen:
            raise ValueError(f'the label "{self.label}" would reach the model as an input; name it only once')
        if len(self.entity) == 1 and self.entity[0].strip().casefold() in {
            name.strip().casefold() for name in inputs
        }:
            raise ValueError(f'the entity "{self.entity[0]}" is never an input; take it out of the fields')
        return self

    @property
    def numbers(self) -> list[str]:
        """The numeric fields, the amount first."""
        return [self.amount, *self.numeric] if self.amount else list(self.numeric)

    @property
    def labelled(self) -> bool:
        return bool(self.label or self.label_file)

    @property
    def time_unit(self) -> int | None:
        """Microseconds per unit if time is a number, else None."""
        return MICROSECONDS_PER_UNIT.get(self.time_format or "")


class SplitConfig(Section):
    """Train, validation, a gap of `label_delay`, then test. By default 70/15/15 of matured time; half-open."""

    rivals = (("validation_start", "validation"), ("test_start", "test"))

    labels_from: Moment | None = None
    """Fit on labels from here on. Context and pretraining still see the rest."""
    validation_start: Moment | None = None
    """Training ends here. Validation ends at `test_start - label_delay`."""
    test_start: Moment | None = None
    """Everything fitted uses only labels known by this time."""
    test_end: Moment | None = None
    """By default `as_of - label_delay`, or the end of the data if that is earlier."""
    validation: Duration | None = None
    """The validation period as a length, instead of `validation_start`."""
    test: Duration | None = None
    """The test period as a length back from `test_end`, instead of `test_start`."""
    label_share: float = Field(1.0, gt=0, le=1)
    """The share of entities, drawn by `seed`, that keep their labels for fitting and context."""


class FeaturesConfig(Section):
    """How events become tokens and context."""

    bins: int = Field(32, ge=2, le=1024)
    """Quantile bins per numeric field."""
    max_categories: int = Field(1000, ge=1)
    """The most frequent values of a category that get a token of their own."""
    min_count: int = Field(10, ge=1)
    """A value seen less often than this in training is hashed."""
    hash_buckets: int = Field(64, ge=1)
    """Tokens per category that its rare and unseen values share."""
    context_windows: list[Duration] = Field([timedelta(days=days) for days in (1, 7, 30)], min_length=1)
    """The spans over which context counts events, amounts and known frauds."""

    @model_validator(mode="after")
    def _check_windows(self) -> Self:
        if min(self.context_windows) <= timedelta(0) or self.context_windows != sorted(
            set(self.context_windows)
        ):
            raise ValueError("context_windows must be above zero and rising, such as [1d, 7d, 30d]")
        return self
