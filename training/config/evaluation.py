"""Settings of the evaluate stage."""

from pydantic import Field

from txnflow.training.config.values import Section


class GbdtConfig(Section):
    """The LightGBM arm."""

    max_rows: int = Field(1_000_000, ge=100)
    """Above this many training events, negatives are sampled and weighted."""


class EvaluateConfig(Section):
    """The arms and their metrics."""

    gbdt: GbdtConfig = GbdtConfig()
