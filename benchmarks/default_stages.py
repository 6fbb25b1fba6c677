"""Pretraining and fine-tuning for fraud with default settings, as long as configs/gpu.yaml has them."""

import time
from collections.abc import Callable
from pathlib import Path
from unittest.mock import patch

import torch
from prepared import new_stepper

from txnflow.features.prepared import TOKENIZER
from txnflow.features.tokenizer import Tokenizer
from txnflow.store.job import ProgressReporter
from txnflow.store.manifest import Manifest, seal
from txnflow.training.engine.checkpoints import snapshot
from txnflow.training.engine.stepper import Stepper
from txnflow.training.model.loading import write_tensors
from txnflow.training.model.spec import NETWORK, WEIGHTS, fingerprints

DEFAULT_STAGES = {"pretraining": 20_000, "fraud": 5_000}
"""The steps of each."""


def default_stepper(
    name: str, prepared: Path, size: str, batch_size: int, device: str, reporter: ProgressReporter
) -> Stepper:
    """It never validates. Fine-tuning starts from a backbone, whose next-event head it keeps."""
    output = prepared.parent / name
    model = {"size": size}
    steps = DEFAULT_STAGES[name]
    training = {"steps": steps, "eval_every": steps, "batch_size": batch_size}
    backbone = _write_backbone(prepared, output / "backbone", model) if name == "fraud" else None
    return new_stepper(name, prepared, output, model, training, {"device": device}, reporter, backbone)


def _write_backbone(prepared: Path, folder: Path, model: dict[str, str]) -> Path:
    """It is untrained, which costs fine-tuning the same time."""
    runtime = {"device": "cpu", "micro_batch": 1}
    stepper = new_stepper("pretraining", prepared, folder, model, {}, runtime, ProgressReporter())
    stepper.network.spec.write(folder / NETWORK)
    write_tensors(folder / WEIGHTS, snapshot(stepper.network.state_dict()))
    identity = fingerprints(stepper.job.config.model, Tokenizer.read(prepared / TOKENIZER))
    seal(folder, Manifest(stage="pretrain", key="", fingerprints=identity), [WEIGHTS])
    return folder


def time_parts(stepper: Stepper, repeats: int) -> dict[str, float]:
    """The milliseconds to build a batch on one thread, and of a step whose batch is ready. The progress is put back."""
    progress = stepper.progress.model_copy(deep=True)
    size = progress.batch_size
    cursors = iter(range(0, repeats * size, size))

    def build() -> None:
        cursor = next(cursors)
        stepper.batches.build(stepper.objective.sampler.rows(cursor, size), cursor)

    batch = stepper.batches.draw(progress.windows, size, stepper.micro_batch)
    with patch.object(stepper.batches, "draw", lambda *_: batch):
        step_ms = _milliseconds(stepper.step, repeats, stepper.device)
    stepper.progress = progress
    return {"batch_ms": _milliseconds(build, repeats, stepper.device), "step_ms": step_ms}


def _milliseconds(work: Callable[[], object], repeats: int, device: torch.device) -> float:
    started = time.perf_counter()
    for _ in range(repeats):
        work()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return round((time.perf_counter() - started) * 1_000 / repeats, 2)
