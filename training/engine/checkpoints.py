"""Checkpoints: writing them in the background, restoring the newest intact one, and the dump after divergence."""

import math
import shutil
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import NoReturn

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from txnflow.errors import DamagedError, DivergedError, MismatchError
from txnflow.store.checkpoints import checkpoints_in, step_of
from txnflow.store.files import Document, sync
from txnflow.store.graph import CHECKPOINTS, DUMP
from txnflow.store.manifest import Fingerprint, Manifest, Parent, check_fingerprints, files_under, seal, verify
from txnflow.store.progress import PROGRESS, Progress
from txnflow.training.engine.devices import device_name
from txnflow.training.engine.forward import MAX_OVERFLOWS
from txnflow.training.engine.stepper import Step, Stepper
from txnflow.training.model.loading import load_weights, write_tensors
from txnflow.training.model.spec import WEIGHTS

OPTIMIZERS = "optimizers.safetensors"
BEST = "best.safetensors"
AVERAGE = "average.safetensors"


def snapshot(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    copies = {name: tensor.detach().to("cpu", non_blocking=True, copy=True) for name, tensor in tensors.items()}
    if any(tensor.is_cuda for tensor in tensors.values()):
        torch.cuda.synchronize()
    return copies


class Checkpoints:
    def __init__(self, stepper: Stepper, fingerprints: dict[str, Fingerprint]) -> None:
        self._stepper = stepper
        self._fingerprints = fingerprints
        self._job = stepper.job
        self._folder = self._job.output / CHECKPOINTS
        self._writer = ThreadPoolExecutor(1)
        self._pending_write: Future[None] | None = None
        self.saved_step: int | None = None
        self._saved_epoch = 0.0
        self._saved_at = time.monotonic()

    def restore(self) -> Path | None:
        """Load the newest intact checkpoint into the stepper, and return its folder."""
        stepper = self._stepper
        folder = stepper.world.broadcast(self._newest_intact() if stepper.world.is_leader else None)
        if folder is None:
            return None
        load_weights(stepper.network, folder / WEIGHTS)
        for file, state in ((OPTIMIZERS, stepper.optimizers.state), (AVERAGE, stepper.average.state)):
            for name, tensor in load_file(folder / file).items():
                state[name].copy_(tensor)
        stepper.best_weights = snapshot(load_file(folder / BEST))
        stepper.progress = Progress.read(folder / PROGRESS)
        self._mark_saved()
        return folder

    def _mark_saved(self) -> None:
        progress = self._stepper.progress
        progress.events.checkpoint = progress.tokens.checkpoint = 0
        self.saved_step = progress.step
        self._saved_epoch = progress.epoch
        self._saved_at = time.monotonic()

    def warn_of_changes(self) -> None:
        """Warn if a resumed stage runs in another environment than before."""
        stepper = self._stepper
        before = stepper.progress.environment
        now = self._environment()
        changes = [f"{name} was {old} and is {now[name]}" for name, old in before.items() if now.get(name, old) != old]
        if changes:
            self._job.reporter.warn(
                f"Resuming from step {stepper.progress.step}, but {'; '.join(changes)}. The batches and schedule "
                "are the same; the last bits of the weights may differ from an undisturbed run's."
            )

    def due(self) -> bool:
        runtime = self._job.config.runtime
        progress = self._stepper.progress
        if count := runtime.checkpoints_per_epoch:
            return math.floor(progress.epoch * count) > math.floor(self._saved_epoch * count)
        if isinstance(runtime.checkpoint_every, timedelta):
            return time.monotonic() - self._saved_at >= runtime.checkpoint_every.total_seconds()
        return runtime.checkpoint_every is not None and progress.step % runtime.checkpoint_every == 0

    def save(self, journals: dict[str, bytes]) -> None:
        """Copy the state now, and write it while training goes on."""
        stepper = self._stepper
        progress = stepper.progress
        if progress.step == self.saved_step:
            return
        progress.environment = self._environment()
        if stepper.world.is_leader:
            self.wait()
            tensors = {
                WEIGHTS: snapshot(stepper.network.state_dict()),
                OPTIMIZERS: snapshot(stepper.optimizers.state),
                AVERAGE: snapshot(stepper.average.state),
                BEST: stepper.best_weights,
            }
            arguments = self._manifest(), progress.model_copy(deep=True), tensors, journals
            self._pending_write = self._writer.submit(self._write, *arguments)
        self._mark_saved()

    def _manifest(self) -> Manifest:
        job = self._job
        progress = self._stepper.progress
        previous = [] if self.saved_step is None else [Parent(stage=job.stage, key=job.key, step=self.saved_step)]
        tags = {"best": progress.is_at_best, "final": self._stepper.finished}
        return Manifest(
            stage=job.stage,
            key=job.key,
            step=progress.step,
            tags=[tag for tag, applies in tags.items() if applies],
            parents=previous + job.parents,
            fingerprints=self._fingerprints,
        )

    def wait(self, block: bool = True) -> None:
        """Wait for the background write, and raise what it raised."""
        if self._pending_write and (block or self._pending_write.done()):
            write = self._pending_write
            self._pending_write = None
            write.result()

    def close(self) -> None:
        self._writer.shutdown()

    def _write(
        self, manifest: Manifest, progress: Progress, tensors: dict[str, dict[str, Tensor]], journals: dict[str, bytes]
    ) -> None:
        temporary = self._folder / ".writing"
        try:
            temporary.mkdir(parents=True)
            for name, content in tensors.items():
                write_tensors(temporary / name, content)
            for name, text in journals.items():
                (temporary / name).write_bytes(text)
            progress.write(temporary / PROGRESS, durable=False)
            seal(temporary, manifest, files_under(temporary))
            temporary.rename(self._folder / f"step-{progress.step}")
            sync(self._folder)
        finally:
            shutil.rmtree(temporary, ignore_errors=True)
        for old in checkpoints_in(self._job.output)[: -self._job.config.runtime.keep_checkpoints]:
            if progress.best is None or step_of(old) != progress.best.step:
                self._discard(old)

    def _newest_intact(self) -> Path | None:
        for leftover in self._folder.glob(".*"):
            shutil.rmtree(leftover, ignore_errors=True)
        for folder in reversed(checkpoints_in(self._job.output)):
            try:
                manifest = verify(folder)
            except DamagedError as damage:
                self._job.reporter.warn(
                    f"Checkpoint {folder.name} is damaged, so training falls back to before it: {damage}"
                )
                self._discard(folder)
                continue
            check_fingerprints(folder, manifest.fingerprints, self._fingerprints)
            if manifest.key != self._job.key:
                raise MismatchError(
                    f"{folder} has stage key {manifest.key}, not {self._job.key}: it was trained with other "
                    "settings or data. Move it away."
                )
            return folder
        return None

    def _discard(self, folder: Path) -> None:
        """It is renamed first, so that a kill leaves no partial checkpoint under a checkpoint's name."""
        shutil.rmtree(folder.rename(self._folder / f".old-{folder.name}"), ignore_errors=True)

    def _environment(self) -> dict[str, str | int]:
        stepper = self._stepper
        return {
            "torch": str(torch.__version__),
            "device": device_name(stepper.device),
            "threads": torch.get_num_threads(),
            "workers": stepper.world.size,
            "micro-batch": stepper.micro_batch,
            "mode": stepper.mode,
            "precision": stepper.precision,
        }


class DivergenceDump(Document):
    step: int
    cause: str
    lr: float
    gradient_norm: str
    losses: dict[str, str]
    """The numbers are stored as text, because JSON has no NaN."""


def check_step(stepper: Stepper, step: Step) -> None:
    norm, *losses = step.norm_and_losses()
    if not np.isfinite(losses).all():
        diverge(stepper, step, "the loss is not finite")
    if not np.isfinite(norm) and not step.overflowed:
        diverge(stepper, step, "the gradient is not finite")
    if step.overflowed and stepper.progress.loss_scale.overflows_in_a_row >= MAX_OVERFLOWS:
        diverge(stepper, step, f"fp16 gradients overflowed {MAX_OVERFLOWS} times in a row")


def check_weights(stepper: Stepper, step: Step) -> None:
    """Finite gradients can still, at an absurd rate, carry a weight out of range."""
    if not torch.cat([weight.detach().flatten() for weight in stepper.network.parameters()]).isfinite().all():
        diverge(stepper, step, "the update made a weight infinite")


def diverge(stepper: Stepper, step: Step, cause: str) -> NoReturn:
    """Dump the losses, the batch and the weights, and fail."""
    stage = stepper.job.stage
    folder = stepper.job.output / DUMP
    if stepper.world.is_leader:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        norm, *losses = map(str, step.norm_and_losses().tolist())
        losses_by_name = dict(zip(stepper.objective.loss_names, losses, strict=True))
        dump = DivergenceDump(step=step.step, cause=cause, lr=step.lr, gradient_norm=norm, losses=losses_by_name)
        dump.write(folder / "dump.json")
        batch = stepper.batches.build(step.rows, step.cursor) | {"rows": torch.tensor(step.rows)}
        write_tensors(folder / "batch.safetensors", snapshot(batch))
        write_tensors(folder / WEIGHTS, snapshot(stepper.network.state_dict()))
    stepper.world.barrier()  # a rank that left now would have the leader killed in the middle of the dump
    cure = f"Lower {stage}.lr"
    if stepper.dtype == torch.float16:
        cure += f" or {stage}.loss_scale, or set {stage}.precision to bf16 or fp32"
    raise DivergedError(
        f"{stage} diverged at step {step.step}: {cause}. {cure}. The losses, batch and weights are in {folder}."
    )
