"""Settings that say how and where a run happens. None of them is part of a stage's key."""

from datetime import timedelta
from typing import Annotated, Any, Literal

from pydantic import Field, field_serializer, field_validator

from txnflow.training.config.values import Section, format_duration, parse_bytes, parse_duration


class RuntimeConfig(Section):
    """Processes, memory and checkpoints."""

    rivals = (("checkpoint_every", "checkpoints_per_epoch"), ("micro_batch", "accumulation"))

    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes a GPU if there is one."""
    workers: int = Field(1, ge=1)
    """Training processes on this machine, one per GPU."""
    threads: int | None = Field(None, ge=1)
    """CPU threads, shared among the workers. By default one per core."""
    memory_limit: str = "4GB"
    """The working memory for reading and sorting the table; the rest spills to disk."""
    micro_batch: Literal["auto"] | Annotated[int, Field(ge=1)] | None = "auto"
    """Windows per forward pass. `auto` finds the most that fit."""
    accumulation: int | None = Field(None, ge=1)
    """Forward passes per step and worker, instead of `micro_batch`."""
    deterministic: Literal["strict", "warn", "off"] = "strict"
    """Whether a kernel that is not deterministic is an error, a warning or allowed."""
    compile: Literal["auto", "on", "off"] = "auto"
    """`torch.compile`, with CUDA graphs on a GPU. `auto` compiles a stage that is long enough to repay it."""
    checkpoint_every: int | timedelta | None = 200
    """Steps, or a duration such as `5m`."""
    checkpoints_per_epoch: int | None = Field(None, ge=1)
    """Instead of `checkpoint_every`."""
    keep_checkpoints: int = Field(3, ge=2)
    """How many of the newest checkpoints to keep, beside those tagged best and final."""
    log_every: int = Field(10, ge=1)
    """Steps between reading losses from the device and writing them out."""
    diagnostics_every: int = Field(250, ge=0)
    """Steps between per-module diagnostics; 0 turns them off."""
    retries: int = Field(2, ge=0)
    """Further attempts at a stage after a killed process or an I/O fault."""

    @field_validator("checkpoint_every", mode="before")
    @classmethod
    def _steps_or_duration(cls, value: Any) -> int | timedelta | None:
        if value is None:
            return None
        interval = int(value) if str(value).strip().lstrip("-").isdigit() else parse_duration(value)
        if (interval if isinstance(interval, int) else interval.total_seconds()) <= 0:
            raise ValueError("it must be above zero")
        return interval

    @field_serializer("checkpoint_every")
    def _write_interval(self, value: int | timedelta | None) -> int | str | None:
        return format_duration(value) if isinstance(value, timedelta) else value

    @field_validator("memory_limit")
    @classmethod
    def _enough_memory(cls, value: str) -> str:
        if parse_bytes(value) < 200_000_000:
            raise ValueError("it must be at least 200MB")
        return value

    @property
    def memory_bytes(self) -> int:
        return parse_bytes(self.memory_limit)


class TrackingConfig(Section):
    """Where metrics are sent, beside TensorBoard."""

    uri: str | None = None
    """An MLflow tracking URI. By default `MLFLOW_TRACKING_URI`, else sqlite in the home."""
    experiment: str | None = None
    """The MLflow experiment. By default `name`."""
    run_name: str | None = None
    """By default the run's id."""
    wandb_project: str = "txnflow"
    """The Weights & Biases project, used when `wandb` is installed and `WANDB_API_KEY` is set."""
