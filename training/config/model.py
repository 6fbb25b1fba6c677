"""Settings that shape the network."""

from datetime import timedelta
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from txnflow.training.config.added import Added
from txnflow.training.config.values import Duration, Section

_C, _A = "conv", "attention"
SIZES: dict[str, dict[str, Any]] = {
    "tiny": {"width": 64, "blocks": [_C, _A, _C], "heads": 4, "kv_heads": 2, "mlp_width": 128, "window": 64},
    "small": {
        "width": 256,
        "blocks": [_C, _C, _A, _C, _C, _A, _C, _A],
        "heads": 4,
        "kv_heads": 2,
        "mlp_width": 768,
        "window": 128,
    },
    "base": {
        "width": 512,
        "blocks": [_C, _C, _A] * 4,
        "heads": 8,
        "kv_heads": 4,
        "mlp_width": 1536,
        "window": 512,
    },
}


class ModelConfig(Section):
    """The LFM2 backbone. `size` fills in every dimension that is not set."""

    size: Literal["tiny", "small", "base"] = "tiny"
    """`tiny` suits a CPU; `small` (width 256, 8 blocks) and `base` (512, 12) want a GPU."""
    width: int = Field(ge=2)
    """The width of an event's state."""
    blocks: list[Literal["conv", "attention"]] = Field(min_length=1)
    """The kind of each block."""
    heads: int = Field(ge=1)
    """Query heads."""
    kv_heads: int = Field(ge=1)
    """Key and value heads."""
    mlp_width: int = Field(ge=1)
    """The hidden width of each block's MLP."""
    window: int = Field(ge=2)
    """The most events that the network sees at once."""
    lookback: Duration = timedelta(days=60)
    """How far before the current fortnight a scoring window may reach."""

    @model_validator(mode="before")
    @classmethod
    def _fill_from_size(cls, given: Any) -> Any:
        if given is not None and not isinstance(given, dict):
            return given
        # Null asks for the size's value, but in an added setting it may be the behaviour from before.
        chosen = {
            name: value
            for name, value in (given or {}).items()
            if value is not None or Added.of(cls.model_fields.get(name))
        }
        return SIZES.get(str(chosen.get("size")), SIZES["tiny"]) | chosen

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.width % (2 * self.heads):
            raise ValueError(f"width {self.width} must be a multiple of twice the {self.heads} heads")
        if self.heads % self.kv_heads:
            raise ValueError(f"heads ({self.heads}) must be a multiple of kv_heads ({self.kv_heads})")
        return self
