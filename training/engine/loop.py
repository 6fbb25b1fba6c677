"""The one loop that trains every objective: step, log, validate, save."""

import math
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager

import torch

from txnflow.errors import Stopped
from txnflow.store.manifest import Fingerprint
from txnflow.store.progress import Validation
from txnflow.training.engine.checkpoints import Checkpoints, check_step, check_weights, diverge, snapshot
from txnflow.training.engine.forward import autocast
from txnflow.training.engine.optimizers import track_validation
from txnflow.training.engine.recorder import Recorder, diagnostics
from txnflow.training.engine.stepper import Step, Stepper

_LONG_VALIDATION_SECONDS = 3.0
_IN_FLIGHT = {"cpu": 0, "cuda": 3}
"""The results of this many steps are left unread, so that a GPU has work while the host writes."""


def train(stepper: Stepper, fingerprints: dict[str, Fingerprint]) -> bool:
    """Train to the end, from the newest checkpoint if there is one, and return whether there was."""
    with closing(Checkpoints(stepper, fingerprints)) as checkpoints, closing(stepper.batches):
        resumed_from = checkpoints.restore()
        if not stepper.finished:
            stepper.warm_up()
            checkpoints.warn_of_changes()
        with closing(Recorder(stepper.job, resumed_from, stepper.world.is_leader)) as recorder:
            stepper.job.reporter.defer_stops()
            _TrainingLoop(stepper, checkpoints, recorder).run()
    return resumed_from is not None


class _TrainingLoop:
    def __init__(self, stepper: Stepper, checkpoints: Checkpoints, recorder: Recorder) -> None:
        self.stepper = stepper
        self.checkpoints = checkpoints
        self.recorder = recorder
        self.runtime = stepper.job.config.runtime
        self.reporter = stepper.job.reporter
        self.unread: deque[Step] = deque()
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
            stop, save = stepper.world.all_max(self.reporter.stop_signal or 0, self.should_save(step))
            validate = _due(step, stepper.eval_every) or stepper.finished
            diagnose = _due(step, self.runtime.diagnostics_every)
            must_wait = stop or save or validate or diagnose
            if overflowed := self.log(leave_unread=0 if must_wait else _IN_FLIGHT[stepper.device.type]):
                step = overflowed
                save = validate = diagnose = False
            if diagnose and stepper.world.is_leader:
                self.diagnose()
            improved = self.validate(step) if validate else False
            if stop or save or improved or stepper.finished:
                check_weights(stepper, step)
                self.checkpoints.save(self.recorder.journals())
            if stop:
                self.checkpoints.wait()
                stepper.world.barrier()  # no rank leaves before the leader has saved
                raise Stopped(stop)
            self.report()
        if stepper.progress.best is None:  # a stage of no steps still outputs weights and metrics
            self.validate(None)
        self.checkpoints.save(self.recorder.journals())
        self.checkpoints.wait()

    def should_save(self, step: Step) -> bool:
        """A checkpoint is also saved just before a long validation, so that a signal need not wait for its end."""
        stepper = self.stepper
        if (step.step + 1) % stepper.eval_every == 0 or step.step + 1 == stepper.total_steps:
            subsets = stepper.objective.evaluation_sets.values()
            events = sum(len(subset.rows) for subset in subsets)
            if max(step.seconds, self.step_seconds) * events / step.rows.size > _LONG_VALIDATION_SECONDS:
                return True
        return self.checkpoints.due()

    def stop_if_saved(self, *_: object) -> None:
        if self.reporter.stop_signal and self.checkpoints.saved_step == self.stepper.progress.step - 1:
            self.checkpoints.wait()
            raise Stopped(self.reporter.stop_signal)

    def report(self, doing: str = "training") -> None:
        events = self.stepper.progress.events.total - self.events_before
        self.reporter.progress(self.stepper.progress.step, self.stepper.total_steps, doing, events)

    def log(self, leave_unread: int) -> Step | None:
        """Read and record all but the newest steps. If one overflowed, return it: training goes on from there."""
        stepper = self.stepper
        while len(self.unread) > leave_unread:
            step = self.unread.popleft()
            started = time.perf_counter()
            norm, *losses = step.norm_and_losses().tolist()
            self.step_seconds = step.seconds + time.perf_counter() - started
            if stepper.dtype == torch.float16 and math.isfinite(sum(losses)) and not math.isfinite(norm):
                step = stepper.roll_back(step)
                self.unread.clear()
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
        loss = float(objective.loss_shares @ losses)
        self.recorder.step(step.step, loss, step.lr, self.step_seconds)
        if _due(step, self.runtime.log_every) or step.step in (1, self.stepper.total_steps):
            metrics = {"loss": loss, "lr": step.lr, "gradient_norm": norm, "batch_size": len(step.rows)}
            if len(losses) > 1:
                metrics |= {f"loss/{name}": value for name, value in zip(objective.loss_names, losses, strict=True)}
            if step.progress_before:
                metrics["loss_scale"] = step.progress_before["loss_scale"]["scale"]
            self.recorder.metrics(step.step, _prefixed("train", metrics))

    def diagnose(self) -> None:
        with evaluating(self.stepper):
            statistics = diagnostics(self.stepper.network, self.stepper.probe)
        self.recorder.metrics(self.stepper.progress.step, _prefixed("diagnostics", statistics))

    def validate(self, step: Step | None) -> bool:
        """Return whether these are the best weights so far."""
        stepper = self.stepper
        progress = stepper.progress
        objective = stepper.objective
        self.report("validating")
        stop_hook = stepper.network.embedding.register_forward_pre_hook(self.stop_if_saved)
        with stop_hook, evaluating(stepper), stepper.average.applied():
            weights = snapshot(stepper.network.state_dict())
            metrics = _prefixed("validation", objective.evaluate("validation", stepper.world))
            metrics |= _prefixed("train_eval", objective.evaluate("train", stepper.world))
        if step and not all(map(math.isfinite, metrics.values())):
            diverge(stepper, step, "the validation loss is not finite")
        progress.history.append(Validation(step=progress.step, epoch=progress.epoch, metrics=metrics))
        self.recorder.metrics(progress.step, metrics)
        monitored = metrics[f"validation/{objective.monitor}"]
        improved = track_validation(stepper.config.plateau, progress, monitored, objective.higher_is_better)
        if improved:
            stepper.best_weights = weights
        self.recorder.validation(progress, objective.monitor, monitored)
        return improved


@contextmanager
def evaluating(stepper: Stepper) -> Iterator[None]:
    stepper.network.eval()
    with torch.no_grad(), autocast(stepper.dtype, stepper.device):
        yield
    stepper.network.train()


def _due(step: Step, every: int) -> bool:
    return every > 0 and step.step % every == 0


def _prefixed(prefix: str, metrics: dict[str, float]) -> dict[str, float]:
    return {f"{prefix}/{name}": value for name, value in metrics.items()}
