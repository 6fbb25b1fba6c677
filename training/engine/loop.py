"""The one loop that trains every objective: step, log, validate, save."""

import math
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

import torch

from txnflow.errors import Stopped
from txnflow.store.manifest import Fingerprint
from txnflow.store.progress import Validation
from txnflow.training.engine.checkpoints import Checkpoints, check_step, check_weights, diverge, snapshot
from txnflow.training.engine.forward import autocast
from txnflow.training.engine.objective import shares_of
from txnflow.training.engine.optimizers import judge
from txnflow.training.engine.recorder import Recorder, diagnostics
from txnflow.training.engine.stepper import Step, Stepper

_LONG_VALIDATION_SECONDS = 3.0
_IN_FLIGHT = {"cpu": 0, "cuda": 3}
"""So many steps are left unread, so that a GPU has work while the host writes."""


def train(stepper: Stepper, fingerprints: dict[str, Fingerprint]) -> bool:
    """Train to the end, from the newest checkpoint if there is one. Returns whether there was."""
    with closing(Checkpoints(stepper, fingerprints)) as checkpoints, closing(stepper.batches):
        resumed_from = checkpoints.restore()
        if not stepper.finished:
            stepper.get_ready()
            checkpoints.warn_of_changes()
        with closing(Recorder(stepper.job, resumed_from, stepper.world.leads)) as recorder:
            stepper.job.reporter.defer_stops()
            _Loop(stepper, checkpoints, recorder).run()
    return resumed_from is not None


class _Loop:
    def __init__(self, stepper: Stepper, checkpoints: Checkpoints, recorder: Recorder) -> None:
        self.stepper, self.checkpoints, self.recorder = stepper, checkpoints, recorder
        self.runtime, self.reporter = stepper.job.config.runtime, stepper.job.reporter
        self.unread: list[Step] = []
        self.step_seconds = 0.0
        self.events_before = stepper.progress.events.total

    def run(self) -> None:
        stepper = self.stepper
        self.recorder.note(f"running {stepper.mode} on {stepper.device}, in {stepper.precision}")
        if stepper.compiled and stepper.progress.step == 0:
            self.recorder.metrics(0, {"train/compile_seconds": stepper.compile_seconds})
        while not stepper.finished:
            step = stepper.step()
            self.unread.append(step)
            stop, save = stepper.world.highest(self.reporter.stop_signal or 0, self.should_save(step))
            validate = _due(step, stepper.eval_every) or stepper.finished
            diagnose = _due(step, self.runtime.diagnostics_every)
            is_needed = stop or save or validate or diagnose
            if overflowed := self.log(leave=0 if is_needed else _IN_FLIGHT[stepper.device.type]):
                step, save, validate, diagnose = overflowed, False, False, False
            if diagnose and stepper.world.leads:
                self.diagnose()
            improved = validate and self.validate(step)
            if stop or save or improved or stepper.finished:
                check_weights(stepper, step)
                self.checkpoints.save(self.recorder.journals())
            if stop:
                self.checkpoints.wait()
                stepper.world.highest(0)  # no rank leaves before the leader has saved
                raise Stopped(stop)
            self.report()
        if stepper.progress.best is None:  # a stage of no steps still hands on weights and metrics
            self.validate(None)
        self.checkpoints.save(self.recorder.journals())
        self.checkpoints.wait()

    def should_save(self, step: Step) -> bool:
        """Also just before a long validation, so that a signal during it need not wait for its end."""
        stepper, following = self.stepper, step.step + 1
        if following % stepper.eval_every == 0 or following == stepper.total_steps:
            events = sum(len(chosen.rows) * chosen.events_each for chosen in stepper.objective.sets.values())
            if max(step.seconds, self.step_seconds) * events / step.rows.size > _LONG_VALIDATION_SECONDS:
                return True
        return self.checkpoints.due()

    def stop_if_saved(self, *_: object) -> None:
        if self.reporter.stop_signal and self.checkpoints.saved_step == self.stepper.progress.step - 1:
            self.checkpoints.wait()
            raise Stopped(self.reporter.stop_signal)

    def report(self, doing: str = "training") -> None:
        progress = self.stepper.progress
        self.reporter.progress(
            progress.step, self.stepper.total_steps, doing, progress.events.total - self.events_before
        )

    def log(self, leave: int) -> Step | None:
        """Read all but the newest steps. Returns one that overflowed, from which training goes on."""
        stepper, count = self.stepper, max(0, len(self.unread) - leave)
        steps, self.unread = self.unread[:count], self.unread[count:]
        for step in steps:
            started = time.perf_counter()
            norm, *losses = step.numbers().tolist()
            self.step_seconds = step.seconds + time.perf_counter() - started
            if stepper.dtype == torch.float16 and math.isfinite(sum(losses)) and not math.isfinite(norm):
                step, self.unread = stepper.take_back(step), []
                scale = stepper.progress.loss_scale.scale
                self.recorder.note(f"fp16 overflow before step {step.step}: batch skipped, loss scale {scale:g}")
            check_step(stepper, step)
            if step.overflowed:
                return step
            self.record(step, norm, losses)
        self.checkpoints.wait(block=False)
        return None

    def record(self, step: Step, norm: float, losses: list[float]) -> None:
        objective = self.stepper.objective
        loss = float(shares_of(objective) @ losses)
        self.recorder.step(step.step, loss, step.lr, self.step_seconds)
        if _due(step, self.runtime.log_every) or step.step in (1, self.stepper.total_steps):
            metrics = {"loss": loss, "lr": step.lr, "gradient_norm": norm, "batch_size": len(step.rows)}
            if len(losses) > 1:
                metrics |= {f"loss/{part}": value for part, value in zip(objective.parts, losses, strict=True)}
            if step.before:
                metrics["loss_scale"] = step.before["loss_scale"]["scale"]
            self.recorder.metrics(step.step, _under("train", metrics))

    def diagnose(self) -> None:
        with evaluating(self.stepper):
            found = diagnostics(self.stepper.network, self.stepper.probe)
        self.recorder.metrics(self.stepper.progress.step, _under("diagnostics", found))

    def validate(self, step: Step | None) -> bool:
        """Returns whether these are the best weights so far."""
        stepper, progress, objective = self.stepper, self.stepper.progress, self.stepper.objective
        self.report("validating")
        listening = stepper.network.embedding.register_forward_pre_hook(self.stop_if_saved)
        with listening, evaluating(stepper), stepper.average.applied():
            weights = snapshot(stepper.network.state_dict())
            validation = objective.evaluate("validation", stepper.world)
            metrics = _under("validation", validation) | _under(
                "train_eval", objective.evaluate("train", stepper.world)
            )
        if step and not all(map(math.isfinite, metrics.values())):
            diverge(stepper, step, "the validation loss is not finite")
        progress.history.append(Validation(step=progress.step, epoch=progress.epoch, metrics=metrics))
        self.recorder.metrics(progress.step, metrics)
        improved = judge(stepper.config.plateau, progress, validation[objective.monitor], objective.higher_is_better)
        if improved:
            stepper.best_weights = weights
        self.recorder.validation(progress, objective.monitor, validation[objective.monitor])
        return improved


@contextmanager
def evaluating(stepper: Stepper) -> Iterator[None]:
    stepper.network.eval()
    with torch.no_grad(), autocast(stepper.dtype, stepper.device):
        yield
    stepper.network.train()


def _due(step: Step, every: int) -> bool:
    return every > 0 and step.step % every == 0


def _under(prefix: str, metrics: dict[str, float]) -> dict[str, float]:
    return {f"{prefix}/{name}": value for name, value in metrics.items()}
