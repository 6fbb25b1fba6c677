"""One optimizer update, and all the state that it changes.

A step never waits for the device. One whose numbers are not finite halts every update from itself on, and the host
learns of it when it reads them.
"""

import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from txnflow.errors import ConfigError, TxnflowError
from txnflow.store.job import Job
from txnflow.store.progress import Progress
from txnflow.training.engine import forward
from txnflow.training.engine.batches import BatchLoader, GlobalBatch
from txnflow.training.engine.cuda_graphs import Graph, Work, without_graph
from txnflow.training.engine.devices import World, free_memory, is_out_of_memory
from txnflow.training.engine.inference import on_host
from txnflow.training.engine.objective import Objective
from txnflow.training.engine.optimizers import Optimizers, WeightAverage, freeze, rate_factor, total_steps
from txnflow.training.model.networks import Batch

T = TypeVar("T")
_ADVANCED_BY_A_STEP = ("step", "steps_since_best", "windows", "events", "tokens", "loss_scale")


@dataclass(frozen=True)
class Step:
    """An attempted update."""

    step: int
    rows: np.ndarray
    cursor: int
    lr: float
    seconds: float
    progress_before: dict[str, Any]
    """The progress to go back to, should the step turn out to have overflowed."""
    host_buffer: Tensor
    copied_to_host: torch.cuda.Event | None
    overflowed: bool = False

    def norm_and_losses(self) -> np.ndarray:
        """The gradient's norm, then each loss. This waits for the device to finish the step."""
        if self.copied_to_host:
            self.copied_to_host.synchronize()
        return self.host_buffer.numpy()


class Stepper:
    compiled = False
    graphed = False
    compile_seconds = 0.0

    def __init__(self, job: Job, objective: Objective, device: torch.device, world: World) -> None:
        self.job = job
        self.objective = objective
        self.device = device
        self.world = world
        self.config = config = objective.config
        self.network = objective.network.to(device)
        freeze(self.network, config.freeze, job.section)
        forward.keep_in_fp32(self.network, config.fp32_modules, job.section)
        self.dtype = forward.compute_type(config.precision, device, self.network.spec.model.width, {})
        self.optimizers = Optimizers(self.network, config, objective.backbone_lr_ratio, len(objective.loss_names))
        self.average = WeightAverage(self.optimizers.parameters, config.weight_averaging)
        loss_scale = forward.first_loss_scale(config)
        self.progress = Progress(seed=job.config.seed, batch_size=objective.batch_size, loss_scale=loss_scale)
        self._planned_steps = self.total_steps
        auto_eval_every = min(max(self.total_steps // 10, 10), 1000)
        self.eval_every = auto_eval_every if config.eval_every == "auto" else config.eval_every
        self.best_weights: dict[str, Tensor] = {}
        self.batches = BatchLoader(objective, job.config.seed, world, device)
        self._halted = torch.zeros((), dtype=torch.bool, device=device)
        self._norm_and_losses = torch.zeros(1 + len(objective.loss_names), device=device)

        micro_batch = forward.choose_micro_batch(job.config.runtime, objective.batch_size, world, device, self.probe)
        self.micro_batch = self._rounded_to_groups(micro_batch)
        self._losses: forward.Losses = objective.losses
        self._forward_backward: Work | None = None
        self._update = without_graph(self._apply_gradients, device)

    @property
    def mode(self) -> str:
        """How the steps run, after any fallback."""
        return " and ".join(compress(["compiled", "graphed"], [self.compiled, self.graphed])) or "eager"

    @property
    def precision(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def total_steps(self) -> int:
        objective = self.objective
        return total_steps(self.config, self.progress, objective.sampler.windows_per_epoch, objective.auto_steps)

    @property
    def finished(self) -> bool:
        return self.progress.stopped_early or self.progress.step >= self.total_steps

    def warm_up(self) -> None:
        """Compile and capture. Call it after a checkpoint is loaded, and before the first step."""
        choice = self.job.config.runtime.compile if self.objective.has_fixed_shapes else "off"
        model = self.network.spec.model
        self.dtype = forward.compute_type(self.config.precision, self.device, model.width, self.progress.environment)
        parameters = sum(weight.numel() for weight in self.network.backbone.parameters())
        events = self.objective.batch_size * model.window // self.world.size
        pays_off = forward.repays_compiling(self.device, parameters, len(model.blocks), events, self._planned_steps)
        self.compiled = choice == "on" or (choice == "auto" and pays_off)
        if self.compiled:
            self.job.reporter.progress(self.progress.step, self.total_steps, "compiling")
            self._losses = forward.compile_losses(self.objective.losses)
        self.graphed = self.device.type == "cuda" and choice != "off"
        started = time.perf_counter()
        self._within_memory(self._build_forward_backward)
        self.compile_seconds = time.perf_counter() - started

    def _build_forward_backward(self) -> Work:
        """Try compiling and CUDA graphs on the first windows, and do without whichever fails."""
        if self._forward_backward:
            return self._forward_backward
        self._forward_backward = uncaptured = without_graph(self._add_gradients, self.device)
        if not self.compiled and not self.graphed:
            return uncaptured
        example = self.batches.build(self.objective.sampler.rows(0, self.micro_batch), 0) | self._loss_factors(0.0)
        if self.compiled and not self._succeeds("compiling", lambda: uncaptured(example)):
            self._losses = self.objective.losses
            self.compiled = False
        if self.graphed:
            self.graphed = self._succeeds("CUDA graphs", lambda: self._capture(example))
            free_memory()  # what the trial passes left cached for their stream, which nothing else can use
        return self._forward_backward

    def _capture(self, example: Batch) -> None:
        forward_backward = Graph(self._add_gradients, self.device, example)
        was_halted = self._halted.clone()
        self._halted.fill_(True)  # capturing runs an update
        try:
            self._update = Graph(self._apply_gradients, self.device, self._schedule(0.0, 1.0))
        finally:
            self._halted.copy_(was_halted)
        self._forward_backward = forward_backward

    def _succeeds(self, feature: str, trial: Callable[[], None]) -> bool:
        try:
            trial()
        except Exception as error:  # compilers and drivers fail in many ways, and training can do without
            if isinstance(error, TxnflowError) or is_out_of_memory(error):
                raise
            reason = (str(error).strip() or type(error).__name__).splitlines()[0]
            self.job.reporter.warn(f"Training without {feature}, which failed: {reason}")
            return False
        return True

    def probe(self, windows: int = 1) -> Tensor:
        """A forward pass over the first windows, which changes nothing."""
        batch = self.batches.build(self.objective.sampler.rows(0, windows))
        with forward.autocast(self.dtype, self.device):
            return self.objective.losses({name: tensor.to(self.device) for name, tensor in batch.items()})

    def step(self) -> Step:
        started = time.perf_counter()
        progress = self.progress
        self.objective.backbone_is_frozen = progress.step < self.objective.backbone_frozen_share * self._planned_steps
        lr_factor = rate_factor(self.config, progress.step + 1, self.total_steps)
        lr_factor /= self.config.plateau.factor ** len(progress.rate_cuts)
        batch = self._within_memory(self._accumulate)
        self.world.all_sum(self.optimizers.sums)
        self._update(self._schedule(lr_factor, batch.total_weight))
        host_buffer = self._norm_and_losses.to("cpu", non_blocking=True, copy=True)
        copied = torch.cuda.current_stream().record_event() if self.device.type == "cuda" else None

        cursor = progress.windows
        before = progress.model_dump(include=set(_ADVANCED_BY_A_STEP)) if self.dtype == torch.float16 else {}
        self._advance(batch.rows, overflowed=False)
        seconds = time.perf_counter() - started
        return Step(progress.step, batch.rows, cursor, self.config.lr * lr_factor, seconds, before, host_buffer, copied)

    def roll_back(self, step: Step) -> Step:
        """The step overflowed, so neither it nor any later one updated the weights. Only its own batch is used up."""
        before = Progress(seed=0, batch_size=0, **step.progress_before)
        for name in _ADVANCED_BY_A_STEP:
            setattr(self.progress, name, getattr(before, name))
        self._advance(step.rows, overflowed=True)
        self._halted.fill_(False)
        return replace(step, overflowed=True)

    def _advance(self, rows: np.ndarray, overflowed: bool) -> None:
        progress = self.progress
        if not overflowed:
            progress.step += 1
            progress.steps_since_best += 1
        progress.windows += len(rows)
        progress.epoch = progress.windows / self.objective.sampler.windows_per_epoch
        progress.events.add(rows.size)
        progress.tokens.add(rows.size * len(self.network.spec.field_sizes))
        if self.dtype == torch.float16:
            forward.update_loss_scale(self.config, progress.loss_scale, overflowed)

    def _accumulate(self) -> GlobalBatch:
        """Leave this rank's part of the next batch's gradients and losses with the optimizers."""
        forward_backward = self._build_forward_backward()
        batch = self.batches.draw(self.progress.windows, self.progress.batch_size, self.micro_batch)
        factors = self._loss_factors(self.progress.loss_scale.scale / batch.total_weight)
        self.optimizers.sums.zero_()
        is_eager = self.mode == "eager"
        with self.optimizers.backbone_frozen(is_eager) if self.objective.backbone_is_frozen else nullcontext():
            for micro_batch in batch.micro_batches:
                forward_backward(micro_batch | factors)
        return batch

    def _loss_factors(self, scale: float) -> Batch:
        return on_host({"factors": (scale * self.objective.loss_shares).astype(np.float32)}, self.device)

    def _add_gradients(self, batch: Batch) -> None:
        with forward.autocast(self.dtype, self.device):
            losses = self._losses(batch)
        self.optimizers.add(losses, batch["factors"])

    def _schedule(self, lr_factor: float, total_weight: float) -> Batch:
        """The numbers that change from one update to the next, as a tensor that a CUDA graph can read."""
        scalars = [total_weight, self.progress.loss_scale.scale, self.average.rate(self.progress.step + 1)]
        rates = self.optimizers.rates(lr_factor, self.objective.backbone_is_frozen)
        with np.errstate(over="ignore"):  # an absurd rate is infinite, and the stage diverges
            schedule = np.array(scalars + rates, np.float32)
        return on_host({"schedule": schedule}, self.device)

    def _apply_gradients(self, inputs: Batch) -> None:
        total_weight, loss_scale, averaging_rate = inputs["schedule"][:3]
        norm = self.optimizers.gradient_norm() / loss_scale
        torch.cat([norm[None], self.optimizers.losses / total_weight], out=self._norm_and_losses)
        self._halted |= ~self._norm_and_losses.isfinite().all()
        divisor = loss_scale * (norm / self.config.clip_norm).clamp(min=1) if self.config.clip_norm else loss_scale
        self.optimizers.step(inputs["schedule"][3:], divisor, self._halted)
        self.average.update(averaging_rate * ~self._halted)

    def _within_memory(self, passes: Callable[[], T]) -> T:
        """Run forward and backward passes, again with half the micro-batch if need be."""
        while True:
            try:
                return passes()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            self._halve_micro_batch()  # out here, where the traceback no longer holds the activations

    def _rounded_to_groups(self, windows: float) -> int:
        return math.ceil(windows / self.objective.group_size) * self.objective.group_size

    def _halve_micro_batch(self) -> None:
        if self.micro_batch == self.objective.group_size:
            fewest = "a single window" if self.micro_batch == 1 else f"{self.micro_batch} windows"
            raise ConfigError(
                f"Out of memory with {fewest} per forward pass. Lower model.window or model.size, or free some memory."
            )
        self.micro_batch = self._rounded_to_groups(self.micro_batch / 2)
        self._forward_backward = None
        warning = f"Out of memory: the micro-batch is now {self.micro_batch}. The global batch stays the same."
        self.job.reporter.warn(warning)
        if self.compiled:
            self._losses = forward.compile_losses(self.objective.losses)
        free_memory()
