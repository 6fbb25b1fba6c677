"""One optimizer update, and all the state that it changes.

A step never waits for the device. One whose numbers are not finite halts every update from itself on, and the host
learns of it when it reads them.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from txnflow.errors import ConfigError, TxnflowError
from txnflow.store.job import Job
from txnflow.store.progress import Progress
from txnflow.training.engine.batches import Batches
from txnflow.training.engine.cuda_graphs import Graph, Work, launched
from txnflow.training.engine.devices import World, free_memory, is_out_of_memory
from txnflow.training.engine.forward import (
    Losses,
    autocast,
    choose_micro_batch,
    compile_losses,
    compute_type,
    first_loss_scale,
    keep_in_fp32,
    repays_compiling,
    update_loss_scale,
)
from txnflow.training.engine.inference import on_host
from txnflow.training.engine.objective import Objective, shares_of
from txnflow.training.engine.optimizers import Optimizers, WeightAverage, freeze, rate_factor, total_steps
from txnflow.training.model.networks import Batch

T = TypeVar("T")
_MOVED_BY_A_STEP = ("step", "steps_since_best", "windows", "events", "tokens", "loss_scale")


@dataclass(frozen=True)
class Step:
    """An attempted update."""

    step: int
    rows: np.ndarray
    cursor: int
    lr: float
    seconds: float
    before: dict[str, Any]
    """The progress to go back to, should it turn out to have overflowed."""
    arriving: Tensor
    arrived: torch.cuda.Event | None
    overflowed: bool = False

    def numbers(self) -> np.ndarray:
        """The gradient's norm, then each part of the loss. It waits for the device to finish this step."""
        if self.arrived:
            self.arrived.synchronize()
        return self.arriving.numpy()


class Stepper:
    def __init__(self, job: Job, objective: Objective, device: torch.device, world: World) -> None:
        self.job, self.objective, self.device, self.world = job, objective, device, world
        self.config = config = objective.config
        self.network = objective.network.to(device)
        freeze(self.network, config.freeze, job.section)
        keep_in_fp32(self.network, config.fp32_modules, job.section)
        self.dtype = compute_type(config.precision, device, self.network.spec.model.width, {})
        self.optimizers = Optimizers(self.network, config, objective.backbone_rate[0], len(objective.parts))
        self.average = WeightAverage(self.optimizers.parameters, config.weight_averaging)
        self.progress = Progress(
            seed=job.config.seed, batch_size=config.batch_size, loss_scale=first_loss_scale(config)
        )
        self._steps_at_first = self.total_steps
        suitable = min(max(self.total_steps // 10, 10), 1000)
        self.eval_every = suitable if config.eval_every == "auto" else config.eval_every
        self.best_weights: dict[str, Tensor] = {}
        self.batches = Batches(objective, job.config.seed, world, device)
        self._halted = torch.zeros((), dtype=torch.bool, device=device)
        self._numbers = torch.zeros(1 + len(objective.parts), device=device)

        chosen = choose_micro_batch(job.config.runtime, config.batch_size, world, device, self.probe)
        self.micro_batch = self._whole_groups(chosen)
        self._losses: Losses = objective.losses
        self._pass: Work | None = None
        self._update = launched(self._apply_gradients, device)
        self.compiled, self.graphed, self.compile_seconds = False, False, 0.0

    @property
    def mode(self) -> str:
        """The path that runs, after any fallback."""
        return " and ".join(["compiled"] * self.compiled + ["graphed"] * self.graphed) or "eager"

    @property
    def precision(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def total_steps(self) -> int:
        return total_steps(self.config, self.progress, self.objective.sampler.windows_per_epoch, self.objective.steps)

    @property
    def finished(self) -> bool:
        return self.progress.stopped_early or self.progress.step >= self.total_steps

    def get_ready(self) -> None:
        """Compile and capture. It comes after a checkpoint is loaded, and before the first step."""
        choice, spec = self.job.config.runtime.compile, self.network.spec
        self.dtype = compute_type(self.config.precision, self.device, spec.model.width, self.progress.environment)
        size = sum(weight.numel() for weight in self.network.backbone.parameters()), len(spec.model.blocks)
        events = self.config.batch_size * spec.model.window // self.world.size
        if choice == "on" or (choice == "auto" and repays_compiling(self.device, *size, events, self._steps_at_first)):
            self.job.reporter.progress(self.progress.step, self.total_steps, "compiling")
            self._losses, self.compiled = compile_losses(self.objective.losses), True
        self.graphed = self.device.type == "cuda" and choice != "off"
        started = time.perf_counter()
        self._within_memory(self._make_passes)
        self.compile_seconds = time.perf_counter() - started

    def _make_passes(self) -> Work:
        """Try out each faster way on the first windows, and do without one that fails."""
        if self._pass:
            return self._pass
        self._pass = made = launched(self._add_gradients, self.device)
        if not self.compiled and not self.graphed:
            return made
        example = self.batches.build(self.objective.sampler.rows(0, self.micro_batch), 0) | self._factors(0.0)
        if self.compiled and not self._works("compiling", lambda: made(example)):
            self._losses, self.compiled = self.objective.losses, False
        self.graphed = self.graphed and self._works("CUDA graphs", lambda: self._capture(example))
        return self._pass

    def _capture(self, example: Batch) -> None:
        passes = Graph(self._add_gradients, self.device, example)
        was_halted = self._halted.clone()
        self._halted.fill_(True)  # capturing runs an update
        try:
            self._update = Graph(self._apply_gradients, self.device, self._schedule(0.0, 1.0))
        finally:
            self._halted.copy_(was_halted)
        self._pass = passes

    def _works(self, way: str, trial: Callable[[], None]) -> bool:
        try:
            trial()
        except Exception as error:  # compilers and drivers fail in many ways, and training can do without
            if isinstance(error, TxnflowError) or is_out_of_memory(error):
                raise
            reason = (str(error).strip() or type(error).__name__).splitlines()[0]
            self.job.reporter.warn(f"Training without {way}, which failed: {reason}")
            return False
        return True

    def probe(self, windows: int = 1) -> Tensor:
        """A forward pass over the first windows, which changes nothing."""
        batch = self.batches.build(self.objective.sampler.rows(0, windows))
        with autocast(self.dtype, self.device):
            return self.objective.losses({name: tensor.to(self.device) for name, tensor in batch.items()})

    def step(self) -> Step:
        started, progress, config = time.perf_counter(), self.progress, self.config
        factor = rate_factor(config, progress.step + 1, self.total_steps)
        factor /= config.plateau.factor ** len(progress.rate_cuts)
        rows, targets = self._within_memory(self._accumulate)
        self.world.add_up(self.optimizers.sums)
        self._update(self._schedule(factor, targets))
        numbers = self._numbers.to("cpu", non_blocking=True, copy=True)
        arrived = torch.cuda.current_stream().record_event() if self.device.type == "cuda" else None

        number, cursor = progress.step + 1, progress.windows
        before = progress.model_dump(include=set(_MOVED_BY_A_STEP)) if self.dtype == torch.float16 else {}
        self._advance(rows, overflowed=False)
        return Step(number, rows, cursor, config.lr * factor, time.perf_counter() - started, before, numbers, arrived)

    def take_back(self, step: Step) -> Step:
        """It overflowed, so neither it nor any later step was made. It has used up its batch, and they have not."""
        before = Progress(seed=0, batch_size=0, **step.before)
        for name in _MOVED_BY_A_STEP:
            setattr(self.progress, name, getattr(before, name))
        self._advance(step.rows, overflowed=True)
        self._halted.fill_(False)
        return replace(step, overflowed=True)

    def _advance(self, rows: np.ndarray, overflowed: bool) -> None:
        progress = self.progress
        progress.step += not overflowed
        progress.steps_since_best += not overflowed
        progress.windows += len(rows)
        progress.epoch = progress.windows / self.objective.sampler.windows_per_epoch
        progress.events.add(rows.size)
        progress.tokens.add(rows.size * len(self.network.spec.field_sizes))
        if self.dtype == torch.float16:
            update_loss_scale(self.config, progress.loss_scale, overflowed)

    def _accumulate(self) -> tuple[np.ndarray, float]:
        """Leave this rank's part of the next batch's gradients and losses with the optimizers."""
        progress, forward_and_back = self.progress, self._make_passes()
        drawn = self.batches.draw(progress.windows, progress.batch_size, self.micro_batch)
        factors = self._factors(progress.loss_scale.scale / drawn.targets)
        self.optimizers.sums.zero_()
        for batch in drawn.passes:
            forward_and_back(batch | factors)
        return drawn.rows, drawn.targets

    def _factors(self, weight: float) -> Batch:
        return on_host({"factors": (weight * shares_of(self.objective)).astype(np.float32)}, self.device)

    def _add_gradients(self, batch: Batch) -> None:
        with autocast(self.dtype, self.device):
            losses = self._losses(batch)
        self.optimizers.add(losses, batch["factors"])

    def _schedule(self, factor: float, targets: float) -> Batch:
        progress = self.progress
        is_held = progress.step < self.objective.backbone_rate[1] * self._steps_at_first
        numbers = [targets, progress.loss_scale.scale, self.average.share(progress.step + 1)]
        with np.errstate(over="ignore"):  # an absurd rate is infinite, and the stage diverges
            schedule = np.array(numbers + self.optimizers.rates(factor, is_held), np.float32)
        return on_host({"schedule": schedule}, self.device)

    def _apply_gradients(self, given: Batch) -> None:
        (targets, scale, share), rates = given["schedule"][:3], given["schedule"][3:]
        norm, clip = self.optimizers.gradient_norm() / scale, self.config.clip_norm
        torch.cat([norm[None], self.optimizers.losses / targets], out=self._numbers)
        self._halted |= ~self._numbers.isfinite().all()
        self.optimizers.step(rates, scale * (norm / clip).clamp(min=1) if clip else scale, self._halted)
        self.average.update(share * ~self._halted)

    def _within_memory(self, passes: Callable[[], T]) -> T:
        """Run forward and backward passes, again with half the micro-batch if need be."""
        while True:
            try:
                return passes()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            self._halve_micro_batch()  # out here, where the traceback no longer holds the activations

    def _whole_groups(self, windows: int) -> int:
        return -(-windows // self.objective.together) * self.objective.together

    def _halve_micro_batch(self) -> None:
        if self.micro_batch == self.objective.together:
            fewest = "a single window" if self.micro_batch == 1 else f"{self.micro_batch} windows"
            raise ConfigError(
                f"Out of memory with {fewest} per forward pass. Lower model.window or model.size, or free some memory."
            )
        self.micro_batch, self._pass = self._whole_groups(-(-self.micro_batch // 2)), None
        self.job.reporter.warn(
            f"Out of memory: the micro-batch is now {self.micro_batch}. The global batch stays the same."
        )
        if self.compiled:
            self._losses = compile_losses(self.objective.losses)
        free_memory()
