"""Settings of `txnflow study`. A single run ignores them."""

from datetime import timedelta
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from txnflow.training.config.evaluation import OneOrMore
from txnflow.training.config.values import Duration, Section

Control = Literal["scratch", "frozen"]
# Anything else would change the events or labels that validation compares the candidates on.
_MAY_VARY = (
    "features.",
    "model.",
    "pretrain.",
    "finetune.",
    "evaluate.gbdt.",
    "data.numeric",
    "data.categorical",
    "data.counterparties",
)


class StudyConfig(Section):
    """The runs of `txnflow study`: folds times seeds times label shares, each also with every control."""

    folds: int = Field(1, ge=1, le=100)
    """Test periods. The last is `split` as given; each one before it is moved back by `fold_step`."""
    fold_step: Annotated[Duration, Field(gt=timedelta(0))] | None = None
    """By default the length of the test period."""
    seeds: int = Field(3, ge=1, le=100)
    """How many seeds, counting from `seed`."""
    label_shares: Annotated[list[Annotated[float, Field(gt=0, le=1)]], OneOrMore] = Field([0.1, 1.0], min_length=1)
    """The label budgets: values of `split.label_share`."""
    controls: Annotated[list[Control], OneOrMore] = ["scratch", "frozen"]
    """Networks to compare with: `scratch` has no pretraining, and `frozen` fine-tunes only the head."""
    grid: dict[str, list[Any]] = {}
    """Settings and their candidates, such as `finetune.lr: [0.001, 0.003]`. Chosen on validation."""
    choose_by: Literal["shipped", "finetuned", "gbdt", "fused"] = "shipped"
    """The arm whose average precision on validation chooses from the grid."""

    @field_validator("grid", mode="before")
    @classmethod
    def _dotted(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return {} if given is None else given
        grid = _flattened(given, "")
        for key, values in grid.items():
            if not key.startswith(_MAY_VARY):
                allowed = ", ".join(name.rstrip(".") for name in _MAY_VARY)
                raise ValueError(f"{key} cannot be chosen on validation; a grid may vary {allowed}")
            if not isinstance(values, list) or not values:
                raise ValueError(f"{key} needs a list of candidates, such as [0.001, 0.003]")
        return grid


def _flattened(settings: dict[Any, Any], prefix: str) -> dict[str, Any]:
    """`{finetune: {lr: [...]}}`, which is also what `--set` makes, means `{finetune.lr: [...]}`."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= _flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat
