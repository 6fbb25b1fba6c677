"""The stored state of a training stage. With the weights and optimizer state, it determines every later step."""

import json
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel

from txnflow.config.added_fields import Added
from txnflow.store.files import Document

PROGRESS = "progress.json"
SUMMARY = "summary.json"
JOURNAL = "metrics.jsonl"
STEPS = "steps.csv"


class RunningCount(BaseModel):
    """A count in the last step, since the last checkpoint, and in total."""

    step: int = 0
    checkpoint: int = 0
    total: int = 0

    def add(self, count: int) -> None:
        self.step = count
        self.checkpoint += count
        self.total += count


class Validation(BaseModel):
    step: int
    epoch: float
    metrics: dict[str, float]


class BestValidation(BaseModel):
    value: float
    step: int
    epoch: float


class LossScale(BaseModel):
    scale: float = 1.0
    clean_steps: int = 0
    overflows: int = 0
    overflows_in_a_row: int = 0


class Progress(Document):
    seed: int
    """Every random number is drawn from the seed and `windows`, so there is no other RNG state to keep."""
    batch_size: int
    step: int = 0
    """The number of optimizer updates."""
    windows: int = 0
    """The number of windows drawn, including those of batches that overflowed."""
    epoch: float = 0.0
    events: RunningCount = RunningCount()
    tokens: RunningCount = RunningCount()
    history: list[Validation] = []
    best: BestValidation | None = None
    steps_since_best: int = 0
    stale_validations: int = 0
    """The number of validations since the last improvement or plateau action."""
    rate_cuts: list[int] = []
    batch_increases: list[int] = []
    """The steps at which each happened."""
    stopped_early: bool = False
    loss_scale: LossScale = LossScale()
    environment: dict[str, str | int] = {}
    """What must be the same for a resumed run to give the same bits."""

    @property
    def is_at_best(self) -> bool:
        return self.best is not None and self.best.step == self.step


class TrainingSummary(Document):
    best_step: int
    metrics: dict[str, float]
    """The metrics at the best step."""
    steps: int
    stopped_early: bool
    events: int
    parameters: int
    trainable_parameters: int
    network: Annotated[str | None, Added(was=None)] = None
    """For a target: which of `network_losses` validation chose."""
    network_losses: Annotated[dict[str, float], Added(was={})] = {}
    """The calibrated validation loss of the probe, the head and their average, on a frozen or a tuned backbone."""


def read_journal(folder: Path) -> list[dict[str, Any]]:
    """Entries of `step`, `time` and `metrics`. A line that is still being written is left for next time."""
    try:
        lines = (folder / JOURNAL).read_bytes().split(b"\n")[:-1]
    except FileNotFoundError:
        return []
    entries = []
    for line in lines:
        try:
            entries.append(json.loads(line))
        except ValueError:  # the file is damaged, and the stage restores it from its checkpoint when it next runs
            break
    return entries
