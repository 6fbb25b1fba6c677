"""The length of a stage, its rate at each step, and what it does on a plateau."""

import math

from txnflow.training.config.training import PlateauConfig, TrainingConfig
from txnflow.training.store.progress import Best, Progress


def total_steps(config: TrainingConfig, progress: Progress, windows_per_epoch: int) -> int:
    """With a length in epochs, a batch that grows leaves fewer steps to go."""
    if config.epochs is None:
        return config.steps or 0
    windows_left = max(0, round(config.epochs * windows_per_epoch) - progress.windows)
    # A stage ends on an update, never on a batch that overflowed.
    owed = progress.step == 0 or progress.loss_scale.overflows_in_a_row > 0
    return progress.step + max(owed, math.ceil(windows_left / progress.batch_size))


def rate_factor(config: TrainingConfig, step: int, total: int) -> float:
    """The share of the peak rate for update number `step`, counted from 1."""
    warmup = config.warmup_steps if config.warmup_steps is not None else round((config.warmup_ratio or 0) * total)
    if step <= warmup:
        return step / warmup
    # The decay starts from the last step at the peak.
    peak = max(warmup, 1)
    if config.schedule == "constant":
        peak = max(peak, total - round(config.warmdown_ratio * total))
    done = min(1, max(0, step - peak) / max(1, total - peak))
    left = (1 + math.cos(math.pi * done)) / 2 if config.schedule == "cosine" else 1 - done
    return config.min_lr_ratio + (1 - config.min_lr_ratio) * left


def judge(plateau: PlateauConfig, progress: Progress, value: float, higher_is_better: bool) -> bool:
    """Note a validation's result, and act on a plateau. Returns whether it is the best so far."""
    gain = math.inf if progress.best is None else (value - progress.best.value) * (1 if higher_is_better else -1)
    if gain > plateau.min_delta:
        progress.best = Best(value=value, step=progress.step, epoch=progress.epoch)
        progress.stale_validations = progress.steps_since_best = 0
        return True
    progress.stale_validations += 1
    if plateau.action == "none" or progress.stale_validations < plateau.patience:
        return False
    progress.stale_validations = 0
    actions = progress.rate_cuts if plateau.action == "reduce_lr" else progress.batch_increases
    if plateau.action == "stop" or len(actions) >= plateau.max_actions:
        progress.stopped_early = True
        return False
    actions.append(progress.step)
    if plateau.action == "grow_batch":
        progress.batch_size *= plateau.factor
    return False
