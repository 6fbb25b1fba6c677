"""Settings of the evaluate stage."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from txnflow.training.config.values import Duration, Section

Rate = Annotated[float, Field(gt=0, lt=1)]
OneOrMore = BeforeValidator(lambda value: value if isinstance(value, list) else [] if value is None else [value])


class GbdtConfig(Section):
    """The LightGBM arm."""

    max_rows: int = Field(400_000, ge=100)
    """Above this many training events, negatives are sampled and weighted."""
    max_trees: int = Field(2000, ge=1)
    """The most trees. It stops sooner when validation stops improving."""


class EvaluateConfig(Section):
    """The arms and their metrics."""

    gbdt: GbdtConfig = GbdtConfig()
    alert_rate: Rate | None = None
    """The share of validation events that the threshold flags. By default it is set for the best F1."""
    false_positive_rates: Annotated[list[Rate], OneOrMore] = Field([0.001, 0.01], min_length=1)
    """The rates at which recall and money caught are measured."""
    alerts_per_day: int = Field(100, ge=1)
    """The k of entity precision at k: how many entities can be reviewed in a day."""
    exclude_compromised: Duration | None = None
    """Leave out of the metrics entities with a known fraud since this long before `test_start`."""
    resamples: int = Field(500, ge=20, le=100_000)
    """Bootstrap resamples of the entities, for the 95% intervals."""
