"""One optimizer update, and all the state that it changes."""

import time
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from txnflow.training.engine.devices import World, is_out_of_memory
from txnflow.training.engine.forward import (
    Losses,
    autocast,
    choose_micro_batch,
    compile_losses,
    compute_type,
    first_loss_scale,
    keep_in_fp32,
    read_ceiling,
    repays_compiling,
    slices,
    update_loss_scale,
    write_ceiling,
)
from txnflow.training.engine.inference import on_device
from txnflow.training.engine.objective import Objective, dropout_masks, total_loss
from txnflow.training.engine.optimizers import Optimizers, WeightAverage, freeze, rate_factor, total_steps
from txnflow.training.errors import ConfigError, Restart, TxnflowError
from txnflow.training.model.networks import Batch
from txnflow.training.store.job import Job
from txnflow.training.store.progress import Progress


@dataclass(frozen=True)
class Step:
    """An attempted update. Its numbers stay on the device until they are logged."""

    step: int
    rows: np.ndarray
    cursor: int
    lr: float
    seconds: float
    numbers: Tensor
    """The gradient's norm, then each part of the loss."""
    overflowed: bool


class _Loss(nn.Module):
    """The network and its loss as one module, for DistributedDataParallel to wrap."""

    def __init__(self, network: nn.Module, losses: Losses) -> None:
        super().__init__()
        self.network, self.losses = network, losses

    def forward(self, batch: Batch) -> Tensor:
        return self.losses(batch)


class Stepper:
    def __init__(self, job: Job, objective: Objective, device: torch.device, world: World) -> None:
        self.job, self.objective, self.device, self.world = job, objective, device, world
        self.config = config = objective.config
        self.network = objective.network.to(device)
        freeze(self.network, config.freeze, job.section)
        keep_in_fp32(self.network, config.fp32_modules, job.section)
        self.dtype = compute_type(config.precision, device)
        self.optimizers = Optimizers(self.network, config, objective.backbone_rate[0])
        self.average = WeightAverage(self.optimizers.parameters, config.weight_averaging)
        self.progress = Progress(
            seed=job.config.seed, batch_size=config.batch_size, loss_scale=first_loss_scale(config)
        )
        self._steps_at_first = self.total_steps
        suitable = min(max(self.total_steps // 10, 10), 1000)
        self.eval_every = suitable if config.eval_every == "auto" else config.eval_every
        self.best_weights: dict[str, Tensor] = {}
        self._diverged = torch.zeros((), dtype=torch.bool, device=device)

        chosen = choose_micro_batch(job.config.runtime, config.batch_size, world, device, self.probe)
        self.micro_batch = self._whole_groups(-world.highest(-min(chosen, read_ceiling(job.output) or chosen))[0])
        self._loss: nn.Module = _Loss(self.network, objective.losses)
        self.compiled, self.compile_seconds = False, 0.0

    def get_ready(self) -> None:
        """Compile, and join the other ranks. It comes after a checkpoint is loaded, and before the first step."""
        choice, spec = self.job.config.runtime.compile, self.network.spec
        size = sum(weight.numel() for weight in self.network.backbone.parameters()), len(spec.model.blocks)
        events = self.config.batch_size * spec.model.window // self.world.size
        if choice == "on" or (choice == "auto" and repays_compiling(self.device, *size, events, self._steps_at_first)):
            self._compile()
        if self.world.size > 1:
            # Looking for unused parameters also keeps the buckets as they are. Else they are rebuilt after the
            # first step, sums change their order, and a resumed run would not match an undisturbed one.
            with warnings.catch_warnings(action="ignore"):
                self._loss = DistributedDataParallel(self._loss, broadcast_buffers=False, find_unused_parameters=True)

    def _compile(self) -> None:
        self.job.watcher.progress(self.progress.step, self.total_steps, "compiling")
        started = time.perf_counter()

        def trial() -> Tensor:
            with autocast(self.dtype, self.device):
                loss = total_loss(
                    self.objective, losses(self.batch(self.objective.sampler.rows(0, self.micro_batch), 0))
                )
            loss.backward()
            return loss

        try:
            losses = compile_losses(self.objective.losses, self.device)
            self._within_memory(trial)
        except TxnflowError:
            raise
        except Exception as error:  # the compiler fails in many ways, and training can do without it
            reason = (str(error).strip() or type(error).__name__).splitlines()[0]
            self.job.watcher.warn(f"Training without compiling, which failed: {reason}")
        else:
            self._loss, self.compiled = _Loss(self.network, losses), True
        self.optimizers.zero_grad()
        self.compile_seconds = time.perf_counter() - started

    @property
    def total_steps(self) -> int:
        return total_steps(self.config, self.progress, self.objective.sampler.windows_per_epoch, self.objective.steps)

    @property
    def finished(self) -> bool:
        return self.progress.stopped_early or self.progress.step >= self.total_steps

    def batch(self, rows: np.ndarray, cursor: int | None = None) -> Batch:
        """With `cursor`, the count of windows before these, it has their dropout masks too."""
        arrays = {**self.objective.arrays(rows), "weights": self.objective.weights(rows)}
        if cursor is not None:
            arrays |= dropout_masks(self.objective, self.progress.seed, cursor, len(rows))
        return on_device(arrays, self.device)

    def probe(self) -> Tensor:
        """A forward pass over the first window, which changes nothing."""
        with autocast(self.dtype, self.device):
            return self.objective.losses(self.batch(self.objective.sampler.rows(0, 1)))

    def step(self) -> Step:
        started, progress, config = time.perf_counter(), self.progress, self.config
        rows = self.objective.sampler.rows(progress.windows, progress.batch_size)
        factor = rate_factor(config, progress.step + 1, self.total_steps)
        factor /= config.plateau.factor ** len(progress.rate_cuts)

        losses = self._within_memory(lambda: self._accumulate(rows))
        scale = progress.loss_scale.scale
        norm = self.optimizers.gradient_norm() / scale
        bad_loss, bad_gradient = ~losses.isfinite().all(), ~norm.isfinite()
        # fp16 alone waits for the device, because the schedule has to know whether the update happened.
        overflowed = self.dtype == torch.float16 and bool(bad_gradient & ~bad_loss & ~self._diverged)
        if not overflowed:
            self._diverged |= bad_loss | bad_gradient  # latched: no later update may touch the weights either
            excess = (norm / config.clip_norm).clamp(min=1) if config.clip_norm else torch.ones_like(norm)
            is_held = progress.step < self.objective.backbone_rate[1] * self._steps_at_first
            self.optimizers.step(factor, scale * excess, self._diverged, is_held)
            self.average.update(progress.step + 1)
        if self.dtype == torch.float16:
            update_loss_scale(config, progress.loss_scale, overflowed)

        number, cursor = progress.step + 1, progress.windows
        progress.step += not overflowed
        progress.steps_since_best += not overflowed
        progress.windows += len(rows)
        progress.epoch = progress.windows / self.objective.sampler.windows_per_epoch
        progress.events.add(rows.size)
        progress.tokens.add(rows.size * len(self.network.spec.field_sizes))
        numbers = torch.cat([norm[None], losses])
        return Step(number, rows, cursor, config.lr * factor, time.perf_counter() - started, numbers, overflowed)

    def _within_memory(self, passes: Callable[[], Tensor]) -> Tensor:
        """Run forward and backward passes from zero gradients, again with half the micro-batch if need be."""
        while True:
            self.optimizers.zero_grad(keep_buffers=self.compiled and self.device.type == "cuda")
            try:
                return passes()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            self._halve_micro_batch()  # out here, where the traceback no longer holds the activations

    def _accumulate(self, rows: np.ndarray) -> Tensor:
        """Leave the global batch's gradients on the parameters, and return each part's mean loss."""
        progress = self.progress
        targets = max(1.0, float(self.objective.weights(rows).sum()))
        # DistributedDataParallel takes the mean over ranks, and the sum is wanted.
        weight = progress.loss_scale.scale * self.world.size / targets
        sums = torch.zeros(len(self.objective.parts), device=self.device)
        passes = slices(rows, self.micro_batch, self.world)
        for offset, own in passes:
            more_follow = offset != passes[-1][0]
            with (
                self._loss.no_sync()
                if more_follow and isinstance(self._loss, DistributedDataParallel)
                else nullcontext()
            ):
                with autocast(self.dtype, self.device):
                    losses = self._loss(self.batch(own, progress.windows + offset))
                (total_loss(self.objective, losses) * weight).backward()
            sums += losses.detach()
        self.world.add_up(sums)
        return sums / targets

    def _whole_groups(self, windows: int) -> int:
        return -(-windows // self.objective.together) * self.objective.together

    def _halve_micro_batch(self) -> None:
        if self.micro_batch == self.objective.together:
            fewest = "a single window" if self.micro_batch == 1 else f"{self.micro_batch} windows"
            raise ConfigError(
                f"Out of memory with {fewest} per forward pass. Lower model.window or model.size, or free some memory."
            )
        self.micro_batch = self._whole_groups(-(-self.micro_batch // 2))
        message = f"Out of memory: the micro-batch is now {self.micro_batch}. The global batch stays the same."
        if self.world.size > 1:  # the other ranks are already waiting for this one's gradients
            write_ceiling(self.job.output, self.micro_batch)
            raise Restart(f"{message} The workers have to start again, and go on from their checkpoint.")
        self.job.watcher.warn(message)
        torch.cuda.empty_cache()
