"""Stopping on a number that is not finite, with all that is needed to find out why."""

import shutil
from typing import NoReturn

import numpy as np
import torch

from txnflow.training.engine.checkpoints import snapshot
from txnflow.training.engine.precision import MOST_OVERFLOWS
from txnflow.training.engine.stepper import Step, Stepper
from txnflow.training.errors import DivergedError
from txnflow.training.model.spec import WEIGHTS
from txnflow.training.model.stored import write_tensors
from txnflow.training.store.files import Document

DUMP = "dump"


class Dump(Document):
    step: int
    cause: str
    lr: float
    gradient_norm: str
    losses: dict[str, str]
    """As text, because JSON has no NaN."""


def check_steps(stepper: Stepper, steps: list[Step], numbers: np.ndarray) -> None:
    for step, (norm, *losses) in zip(steps, numbers, strict=True):
        if not np.isfinite(losses).all():
            diverge(stepper, step, "the loss is not finite")
        if not np.isfinite(norm) and not step.overflowed:
            diverge(stepper, step, "the gradient is not finite")
    if stepper.progress.loss_scale.overflows_in_a_row >= MOST_OVERFLOWS:
        diverge(stepper, steps[-1], f"fp16 gradients overflowed {MOST_OVERFLOWS} times in a row")


def check_weights(stepper: Stepper, step: Step) -> None:
    """Finite gradients can still, at an absurd rate, carry a weight out of range."""
    if not torch.stack([weight.isfinite().all() for weight in stepper.network.parameters()]).all():
        diverge(stepper, step, "the update made a weight infinite")


def diverge(stepper: Stepper, step: Step, cause: str) -> NoReturn:
    stage, folder = stepper.job.stage, stepper.job.output / DUMP
    if stepper.world.leads:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        norm, *losses = map(str, step.numbers.tolist())
        by_part = dict(zip(stepper.objective.parts, losses, strict=True))
        Dump(step=step.step, cause=cause, lr=step.lr, gradient_norm=norm, losses=by_part).write(folder / "dump.json")
        write_tensors(
            folder / "batch.safetensors",
            snapshot({**stepper.batch(step.rows, step.cursor), "rows": torch.tensor(step.rows)}),
        )
        write_tensors(folder / WEIGHTS, snapshot(stepper.network.state_dict()))
    stepper.world.highest(0)  # a rank that left now would have the leader killed in the middle of the dump
    cure = f"Lower {stage}.lr"
    if stepper.dtype == torch.float16:
        cure += f" or {stage}.loss_scale, or set {stage}.precision to bf16 or fp32"
    raise DivergedError(
        f"{stage} diverged at step {step.step}: {cause}. {cure}. The losses, batch and weights are in {folder}."
    )
