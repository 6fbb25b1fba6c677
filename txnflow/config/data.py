"""Settings that say what the table holds and how to read it."""

import zoneinfo
from datetime import timedelta
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from txnflow.config.added_fields import Added
from txnflow.config.addresses import TableLocation, is_query
from txnflow.config.values import Duration, Moment, Names, Section, same_column

MICROSECONDS_PER_UNIT = {
    "day": 86_400_000_000,
    "hour": 3_600_000_000,
    "minute": 60_000_000,
    "s": 1_000_000,
    "ms": 1_000,
    "us": 1,
}
# Numbers that stand for dates, and are shown as dates: nanoseconds since 1970, spreadsheets' days and Julian days.
DATE_NUMBERS = ("ns", "excel", "julian")
UNSET = "\0"
"""Stands for a column that `txnflow init` has yet to guess."""
MAX_FIELDS = 512
MAX_JOINS = 20


def _check_time_format(text: str) -> str:
    if "%" not in text and text not in (*MICROSECONDS_PER_UNIT, *DATE_NUMBERS):
        units = ", ".join((*MICROSECONDS_PER_UNIT, *DATE_NUMBERS))
        raise ValueError(f"it must be a strftime pattern such as %d/%m/%Y, or one of {units}")
    return text


TimeFormat = Annotated[str, AfterValidator(_check_time_format)]


class LabelValues(Section):
    """How labels are spelt. Values are compared as text; any other value is unknown."""

    positive: Names = Field(min_length=1)
    """Values that mean fraud, or for a target yes."""
    negative: Names = Field(min_length=1)
    """Values that mean the opposite."""

    @model_validator(mode="after")
    def _check_apart(self) -> Self:
        negative = {value.strip().casefold() for value in self.negative}
        if both := [value for value in self.positive if value.strip().casefold() in negative]:
            raise ValueError(f'"{both[0]}" is both positive and negative, letter case aside; keep it in one')
        return self


class LabelFile(TableLocation):
    """Frauds listed in a file of their own. Unlisted events become negative after `label_delay`."""

    id: str = "id"
    """The column with the event's `data.id`."""
    known_at: str = "known_at"
    """The column with the time at which the fraud became known."""
    time_format: TimeFormat | None = None
    """The format of `known_at`, where it differs from that of `data.time`."""


class Join(TableLocation):
    """A side table. A column that the config names and the events lack comes from the first one that has it."""

    key: dict[str, str] = Field(min_length=1)
    """The column, or list of columns, that both tables have; or `{column of the events: column of the side table}`."""
    valid_from: str | None = None
    """The column with the time from which a row holds. Without one, a row has always held."""
    static: Annotated[bool, Added(was=True)] = False
    """Your word that its values do not depend on what happened later. A side table that is keyed by the entity needs
    this or `valid_from`."""
    time_format: TimeFormat | None = None
    """The format of `valid_from`, where it differs from that of `data.time`."""

    @field_validator("key", mode="before")
    @classmethod
    def _pair_names(cls, value: object) -> object:
        names = value if isinstance(value, list) else [value]
        return {name: name for name in names} if all(isinstance(name, str | int) for name in names) else value


class AttributeColumns(Section):
    """Columns for the heads and LightGBM alone. The backbone never sees them, so a pinned one stays usable."""

    numeric: Names = []
    """Such as a credit limit."""
    categorical: Names = []
    """Such as a customer's segment."""


def _as_values(given: Any) -> Any:
    """One value or a list. Null stands for a missing value, and true and false for their spellings."""
    values = given if isinstance(given, list) else [given]
    return ["" if value is None else str(value) if isinstance(value, bool) else value for value in values]


Values = Annotated[list[str], BeforeValidator(_as_values), Field(min_length=1)]


class Excluded(Section):
    """The values that a row must not have."""

    values: Values = Field(alias="not")


class Column(NamedTuple):
    """A column that is read beside the id, entity, time and label."""

    alias: str
    """What it is called once it is read."""
    name: str
    setting: str
    is_number: bool = False
    listed: tuple[str, ...] = ()
    """Values that the config lists for it. They are values even if they otherwise mean missing, as "none" does."""


class DataConfig(TableLocation):
    """The table. Only the columns named here reach a model."""

    alternatives = (("label", "label_file"), ("path", "sql"))

    path: str = Field(min_length=1)
    """A file, folder or glob; relative to the config file, or in `--set` to the shell. Or a Delta table, or an
    address in `s3://`, `gs://` or `abfs://`."""
    id: str | None = None
    """A column that is unique per event. By default the row's position from 0, files in path order."""
    entity: Names = Field(min_length=1)
    """The column, or list of columns, that says whose history an event belongs to."""
    time: Names = Field(min_length=1)
    """A column, or a list such as `[Year, Month, Day, Time]`."""
    time_format: TimeFormat | None = None
    """Detected, or a strftime pattern. A number needs its unit: `day`, `hour`, `minute`, `s`, `ms`, `us`,
    `ns` (since 1970), `excel` (a spreadsheet's serial date) or `julian`. A clock may follow `day` and `excel`."""
    timezone: str | None = None
    """The zone of times in the table that name none, such as `Europe/Berlin`. By default UTC."""
    where: Annotated[dict[str, Values | Excluded], Added(was={})] = {}
    """Only the rows that meet all of these are events, in training, scoring and the server:
    `{type: [sale, refund], status: {not: [failed]}, deleted_at: null}`. Null is a missing value."""
    on_repeated_ids: Annotated[Literal["error", "latest"], Added(was="error")] = "error"
    """`latest` keeps the latest row of each id, before `where` is applied."""
    updated_at: Annotated[str | None, Added(was=None)] = None
    """The column, of times or numbers, that says which row is the latest. By default the rows' order says."""
    amount: str | None = None
    """A numeric field that also weighs the money caught."""
    quantity: Annotated[str | None, Added(was=None)] = None
    """If the amount is a price per unit: the column that it is multiplied by, wherever it is used."""
    exchange_rate: Annotated[str | None, Added(was=None)] = None
    """The column, of the events or a side table, that the amount is multiplied by to convert it to one currency."""
    currency: Annotated[str | None, Added(was=None)] = None
    """The column with the amount's currency. Without `exchange_rate`, a sum over several currencies is refused."""
    numeric: Names = []
    """Further numeric fields."""
    categorical: Names = []
    """Fields that are categories."""
    text: Annotated[Names, Added(was=[])] = []
    """Fields of free text in any script, such as a payment's description. The first 500 characters are read."""
    counterparties: Names = []
    """Columns such as a merchant, which get point-in-time features. One that is categorical or text is a field too."""
    attributes: Annotated[AttributeColumns, Added(was=AttributeColumns())] = AttributeColumns()
    joins: Annotated[list[Join], Added(was=[]), Field(max_length=MAX_JOINS)] = []
    """Side tables, each with the keys below. `--set data.joins.0.path=FILE` changes the first."""
    trusted_inputs: Annotated[Names, Added(was=[])] = []
    """Columns, here or in a target's label file, that are known when you predict, though each alone gives a label
    away. Any other such column is refused as leakage."""
    label: str | None = None
    """A column of 0/1, yes/no or true/false; empty is unknown. Without labels or targets a run only pretrains."""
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
    decimal: Literal["point", "comma"] | None = None
    """The decimal mark of numbers written as text. By default detected per column."""
    delimiter: str | None = None
    """The character between the values of a text file, or `tab`. By default detected."""
    encoding: str | None = None
    """The encoding of a text file, such as `cp1251`. By default UTF-8, UTF-16 or Windows-1252, detected."""
    sheet: str | None = None
    """The sheet of a workbook. By default the only one that has the columns."""

    @field_validator("where", mode="before")
    @classmethod
    def _lists_of_values(cls, given: object) -> object:
        conditions = given.values() if isinstance(given, dict) else []
        is_misspelt = any(isinstance(condition, dict) and list(condition) != ["not"] for condition in conditions)
        if is_misspelt or isinstance(given, str | list):
            raise ValueError("it is not SQL; list each column's values, as in {type: [sale], status: {not: [failed]}}")
        return given or {}

    @field_validator("decimal", mode="before")
    @classmethod
    def _name_the_mark(cls, value: object) -> object:
        return {".": "point", ",": "comma"}.get(str(value), value)

    @field_validator("delimiter")
    @classmethod
    def _one_character(cls, value: str | None) -> str | None:
        value = "\t" if value in ("tab", "\\t") else value
        if value is not None and (len(value) != 1 or value in '"\r\n\0' or value.isalnum()):
            raise ValueError('it must be one character such as ";", or the word tab')
        return value

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, value: str | None) -> str | None:
        try:
            "a".encode(value or "utf-8")
        except (LookupError, ValueError):
            raise ValueError("it must name an encoding, such as utf-8, cp1252 or shift_jis") from None
        return value

    @field_validator("timezone")
    @classmethod
    def _known_zone(cls, value: str | None) -> str | None:
        try:
            return None if value in (None, "UTC") else zoneinfo.ZoneInfo(value).key
        except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
            raise ValueError("it must name a time zone, such as Europe/Berlin or America/New_York") from None

    @model_validator(mode="after")
    def _check_roles(self) -> Self:
        if len(self.time) > 1 and self.time_format in {*MICROSECONDS_PER_UNIT, *DATE_NUMBERS} - {"day", "excel"}:
            raise ValueError(f"time_format {self.time_format} reads one number; name one column in data.time")
        count = len({column.name for column in self.columns})
        if count > MAX_FIELDS:
            raise ValueError(f"{count:,} fields are named, and the limit is {MAX_FIELDS}; leave some out")
        if is_query(self.path) and not self.id and self.entity != [UNSET]:
            raise ValueError("a query's rows come in no fixed order; set data.id to a column that names each event")
        if self.label_file and not self.id:
            raise ValueError("label_file lists events by id; set data.id to the column that holds it")
        if self.label_values and not self.label:
            raise ValueError("label_values spells the values of a label column; set data.label too")
        inputs = [*self.numbers, *self.categorical, *self.text, *self.attributes.numeric, *self.attributes.categorical]
        for names in (inputs, self.counterparties):
            folded = [name.strip().casefold() for name in names]
            if twice := [name for name, key in zip(names, folded, strict=True) if folded.count(key) > 1]:
                raise ValueError(f'column "{twice[0]}" is named twice; keep it in one place')
        seen = {name.strip().casefold() for name in (*inputs, *self.counterparties, *self.entity)}
        if self.label and self.label.strip().casefold() in seen:
            raise ValueError(f'the label "{self.label}" would reach the model as an input; name it only once')
        if len(self.entity) == 1 and self.entity[0].strip().casefold() in {name.strip().casefold() for name in inputs}:
            raise ValueError(f'the entity "{self.entity[0]}" is never an input; take it out of the fields')
        return self

    @model_validator(mode="after")
    def _check_rows_and_amount(self) -> Self:
        if self.updated_at and self.on_repeated_ids != "latest":
            raise ValueError("updated_at says which row of an id is the latest; set data.on_repeated_ids: latest too")
        for setting in ("quantity", "exchange_rate", "currency"):
            column = getattr(self, setting)
            if column and (not self.amount or same_column(column, self.amount)):
                raise ValueError(f"{setting} describes the amount; set data.amount to another column")
        for column in filter(None, [*self.where, self.quantity, self.exchange_rate]):
            if same_column(column, self.label):
                raise ValueError(f'the label "{self.label}" is not known at the event; name it only in data.label')
        if self.on_repeated_ids == "latest" and not self.id and self.entity != [UNSET]:
            raise ValueError("on_repeated_ids keeps a row per id; set data.id to the column that holds it")
        return self

    @property
    def numbers(self) -> list[str]:
        """The numeric fields, the amount first."""
        return [self.amount, *self.numeric] if self.amount else list(self.numeric)

    @property
    def columns(self) -> list[Column]:
        """Numbers (n0, ...), categories (c0), texts (x0), counterparties (p0), then attributes (an0, ac0)."""
        kinds = (
            ("n", self.numbers, "numeric"),
            ("c", self.categorical, "categorical"),
            ("x", self.text, "text"),
            ("p", self.counterparties, "counterparties"),
            ("an", self.attributes.numeric, "attributes.numeric"),
            ("ac", self.attributes.categorical, "attributes.categorical"),
        )
        columns = [
            Column(f"{prefix}{index}", name, f"data.{setting}", prefix.endswith("n"))
            for prefix, names, setting in kinds
            for index, name in enumerate(names)
        ]
        return [columns[0]._replace(setting="data.amount"), *columns[1:]] if self.amount else columns

    @property
    def amount_factors(self) -> list[Column]:
        """The columns whose product is the amount. There are none if it is taken as it stands."""
        settings = {"price": "amount", "quantity": "quantity", "rate": "exchange_rate"}
        factors = [Column(alias, getattr(self, key), f"data.{key}", True) for alias, key in settings.items()]
        return [factor for factor in factors if factor.name] if self.quantity or self.exchange_rate else []

    @property
    def amount_multipliers(self) -> list[str]:
        """The names of the factors other than the amount's own column."""
        return [factor.name for factor in self.amount_factors[1:]]

    def is_product(self, column: Column) -> bool:
        """Whether a column is the amount, and so is computed from `amount_factors`."""
        return bool(self.amount_factors) and column.is_number and same_column(column.name, self.amount)

    @property
    def source_columns(self) -> list[Column]:
        """What is read of the events and side tables to make `columns`."""
        currency = [Column("currency", self.currency, "data.currency")] if self.currency else []
        return [*(column for column in self.columns if not self.is_product(column)), *self.amount_factors, *currency]

    @property
    def attribute_columns(self) -> list[Column]:
        return [column for column in self.columns if column.setting.startswith("data.attributes")]

    @property
    def event_label_columns(self) -> list[Column]:
        """Those that are read for targets. New events come without them."""
        return [column for column in self.columns if column.setting.endswith(".event_label")]

    @property
    def field_columns(self) -> list[str]:
        return [column.alias for column in self.columns]

    @property
    def labelled(self) -> bool:
        return bool(self.label or self.label_file)

    @property
    def time_unit(self) -> int | None:
        """Microseconds per unit if time is a number, else None."""
        return MICROSECONDS_PER_UNIT.get(self.time_format or "")


class ExtendedDataConfig(DataConfig):
    """How a stage reads the table when it needs further columns."""

    also: list[Column] = []

    @classmethod
    def of(cls, data: DataConfig, columns: list[Column], **changed: Any) -> DataConfig:
        return cls.model_construct(None, **dict(data) | changed, also=columns)

    @property
    def columns(self) -> list[Column]:
        return [*super().columns, *self.also]


class SplitConfig(Section):
    """The periods: training, validation, a gap of `label_delay`, and the test. Each excludes its end. By default they
    take 70%, 15% and 15% of the time whose labels are mature."""

    alternatives = (("validation_start", "validation"), ("test_start", "test"))

    labels_from: Moment | None = None
    """Fit on labels from here on. Features and pretraining still see the rest."""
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
    """The share of entities, drawn by `seed`, that keep their labels for fitting and for features."""


class FeaturesConfig(Section):
    """How events become tokens and point-in-time features."""

    bins: int = Field(32, ge=2, le=1024)
    """Quantile bins per numeric field."""
    max_categories: int = Field(30_000, ge=1)
    """The most frequent values of a category that get a token of their own."""
    min_count: int = Field(10, ge=1)
    """A value seen less often than this in training is hashed."""
    hash_buckets: int = Field(64, ge=1)
    """Tokens per category that its rare and unseen values share."""
    text_buckets: Annotated[int, Added(was=16_384)] = Field(16_384, ge=256, le=65_536)
    """Hash buckets that the n-grams of all text fields share. The network has a vector for each."""
    context_windows: list[Duration] = Field([timedelta(days=days) for days in (1, 7, 30)], min_length=1)
    """The windows over which point-in-time features count events, amounts and known frauds."""

    @model_validator(mode="after")
    def _check_windows(self) -> Self:
        if min(self.context_windows) <= timedelta(0) or self.context_windows != sorted(set(self.context_windows)):
            raise ValueError("context_windows must be above zero and rising, such as [1d, 7d, 30d]")
        return self
