"""Settings of `txnflow tune`, and which settings a search or a study's grid may vary."""

from typing import Any, Self

from pydantic import ValidationError, field_validator, model_validator

from txnflow.config.values import Section

# Anything else would change the events or labels that validation compares the candidates on.
MAY_VARY = (
    "features.",
    "model.",
    "pretrain.",
    "finetune.",
    "evaluate.gbdt.",
    "data.numeric",
    "data.categorical",
    "data.text",
    "data.counterparties",
    "data.attributes.",
)
_FORMS = "a list such as [32, 64], or a range such as {low: 0.001, high: 0.03, log: true}"


class Range(Section):
    """The numbers from `low` to `high`. They are whole if the setting is."""

    low: float
    high: float
    log: bool = False
    step: float | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.low >= self.high:
            raise ValueError("low must be below high")
        if self.log and self.low <= 0:
            raise ValueError("with log, low must be above 0")
        if self.step is not None and (self.log or not 0 < self.step <= self.high - self.low):
            raise ValueError("step must be above 0 and at most high - low, and cannot go with log")
        return self


Space = dict[str, Range | list[Any]]


class TrialOf(Section):
    """A run with this builds only one task's stages, and ends with model selection on validation."""

    search: str
    """The search's id."""
    target: str | None = None
    """The target that it tunes, or null for fraud."""


class TuneConfig(Section):
    """What `txnflow tune` searches."""

    space: Space | None = None
    """Settings, each with a list of values or a range of `low`, `high` and optionally `log` or `step`. By default
    fine-tuning's main settings."""
    trial: TrialOf | None = None
    """`txnflow tune` sets this in the config of each trial."""

    @field_validator("space", mode="before")
    @classmethod
    def _dotted(cls, given: Any) -> Any:
        if given is None:
            return None
        if not isinstance(given, dict) or not given:
            raise ValueError(f"it needs settings, each with {_FORMS}. For the default space, remove it")
        return {key: _dimension(key, values) for key, values in flattened(given).items()}


def _dimension(key: str, values: Any) -> Range | list[Any]:
    if not isinstance(values, list | dict | Range) or not values:
        raise ValueError(f"{key} needs {_FORMS}")
    try:
        return values if isinstance(values, list) else Range.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[-1]
        reason = ": ".join([*map(str, problem["loc"]), problem["msg"].removeprefix("Value error, ").lower()])
        raise ValueError(f"{key} needs {_FORMS} ({reason})") from None


def flattened(settings: dict[Any, Any], prefix: str = "") -> dict[str, Any]:
    """`{finetune: {lr: [...]}}`, which is also what `--set` makes, means `{finetune.lr: [...]}`."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        is_section = isinstance(value, dict) and value and value.keys().isdisjoint(Range.model_fields)
        flat |= flattened(value, f"{prefix}{key}.") if is_section else {f"{prefix}{key}": value}
    return flat
