"""What a training stage writes as it goes: its log, steps.csv, the journal, TensorBoard events and diagnostics.

Checkpoints hold a copy of steps.csv and the journal. A resumed stage starts from that copy and writes its
TensorBoard events anew, so each step stands once however the last attempt ended.
"""

import json
import re
import shutil
import textwrap
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from datetime import UTC, datetime
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import IO, Any

import torch
from torch import Tensor, nn

from txnflow.config.loading import dump_config
from txnflow.store.files import replacing
from txnflow.store.job import Job
from txnflow.store.progress import JOURNAL, STEPS, Progress, read_journal
from txnflow.training.model.networks import PredictionHead

LOG = "stage.log"
TENSORBOARD = "tensorboard"
_FIRST_LINES = {STEPS: b"step,loss,lr,step_time_ms\n", JOURNAL: b""}


class Recorder:
    """Only the leader's recorder writes anything."""

    def __init__(self, job: Job, checkpoint: Path | None, is_leader: bool) -> None:
        self._folder = job.output
        self._stack = ExitStack()
        self._files: dict[str, IO[str]] = {}
        self._tensorboard: Any = None
        if not is_leader:
            return
        for name, first_line in _FIRST_LINES.items():
            with replacing(job.output / name, durable=False) as temporary:
                temporary.write_bytes((checkpoint / name).read_bytes() if checkpoint else first_line)
        for name in (*_FIRST_LINES, LOG):
            self._files[name] = self._stack.enter_context((job.output / name).open("a", 1, "utf-8"))
        shutil.rmtree(job.output / TENSORBOARD, ignore_errors=True)
        if find_spec("tensorboard"):  # a bare GPU node does without, since the journal has it all
            self._open_tensorboard(job)
        self.note(f"resumed from {checkpoint.name}" if checkpoint else "started")

    def _open_tensorboard(self, job: Job) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # A TensorBoard that is already open has read the old events; `purge_step` makes it drop them.
        writer = SummaryWriter(job.output / TENSORBOARD, purge_step=0, flush_secs=10)
        self._tensorboard = self._stack.enter_context(writer)
        writer.add_text("config", textwrap.indent(dump_config(job.config.without_secrets()), "    "), 0)
        for entry in read_journal(job.output):
            self._plot(entry)

    def step(self, step: int, loss: float, lr: float, seconds: float) -> None:
        self._write(STEPS, f"{step},{loss!r},{lr!r},{1000 * seconds:.3f}")

    def metrics(self, step: int, metrics: dict[str, float]) -> None:
        entry = {"step": step, "time": round(time.time(), 3), "metrics": metrics}
        self._write(JOURNAL, json.dumps(entry))
        self._plot(entry)

    def validation(self, progress: Progress, monitor: str, value: float) -> None:
        conditions = {
            "the best so far": progress.is_at_best,
            "plateau, rate cut": progress.step in progress.rate_cuts,
            f"plateau, batch grown to {progress.batch_size}": progress.step in progress.batch_increases,
            "plateau, stopping early": progress.stopped_early,
        }
        remarks = "".join(f"; {remark}" for remark, applies in conditions.items() if applies)
        self.note(f"step {progress.step}, epoch {progress.epoch:.2f}: validation {monitor} {value:.5f}{remarks}")

    def note(self, message: str) -> None:
        self._write(LOG, f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ} {message}")

    def journals(self) -> dict[str, bytes]:
        return {name: (self._folder / name).read_bytes() for name in _FIRST_LINES if self._files}

    def close(self) -> None:
        self._stack.close()

    def _write(self, name: str, line: str) -> None:
        if self._files:
            self._files[name].write(line + "\n")

    def _plot(self, entry: dict[str, Any]) -> None:
        if self._tensorboard:
            for name, value in entry["metrics"].items():
                self._tensorboard.add_scalar(re.sub(r"\s", "_", name), value, entry["step"], walltime=entry["time"])


@torch.no_grad()
def diagnostics(network: nn.Module, forward: Callable[[], object]) -> dict[str, float]:
    """`<statistic>/<module>` and `<statistic>/mean`. Gradients are those that the last update used.

    They are norms, and whatever a module or a parameter publishes with a `diagnostics()` that gives a dict of numbers.
    """
    statistics: dict[str, dict[str, float]] = defaultdict(dict)
    modules = {name: module for name, module in network.named_modules() if list(module.parameters(recurse=False))}
    for name, module in modules.items():
        weights = list(module.parameters(recurse=False))
        statistics["weight_norm"][name] = float(nn.utils.get_total_norm(weights))
        if gradients := [weight.grad for weight in weights if weight.grad is not None]:
            statistics["gradient_norm"][name] = float(nn.utils.get_total_norm(gradients))
    for name, part in (*network.named_modules(), *network.named_parameters()):
        for statistic, value in getattr(part, "diagnostics", dict)().items():
            statistics[statistic][name or "network"] = float(value)

    def measure(name: str, module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor | tuple[Tensor, ...]) -> None:
        if isinstance(module, PredictionHead):  # its output may have been losses
            output = module.forward(inputs[0])
        output = torch.cat(output, dim=-1) if isinstance(output, tuple) else output
        statistics["activation_rms"][name] = float(output.float().square().mean().sqrt())

    with ExitStack() as hooks:
        for name, module in modules.items():
            hooks.enter_context(module.register_forward_hook(partial(measure, name)))
        forward()
    return {
        f"{statistic}/{name}": value
        for statistic, values in statistics.items()
        for name, value in {**values, "mean": fmean(values.values())}.items()
    }
