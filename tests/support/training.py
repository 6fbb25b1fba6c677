"""Calling a training stage directly, and reading what it wrote."""

import csv
import pkgutil
import signal
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from safetensors.torch import load_file

from txnflow.evaluation.measurement import open_dataset
from txnflow.store.checkpoints import checkpoints_in, step_of
from txnflow.store.graph import node_of
from txnflow.store.job import Job, ProgressReporter
from txnflow.store.progress import Progress, read_journal
from txnflow.training.model.loading import load_network


@dataclass
class Onlooker(ProgressReporter):
    """Keeps warnings, knows the step, and asks to stop at the first step after `stop_after`."""

    stop_after: int | None = None
    step: int = 0
    warnings: list[str] = field(default_factory=list)

    def progress(self, done, total, doing="", events=None):
        self.step = done
        if self.stop_after is not None and done >= self.stop_after:
            self.stop_signal = signal.SIGTERM

    def warn(self, message):
        self.warnings.append(message)


@dataclass
class Trained:
    folder: Path

    @property
    def progress(self):
        return Progress.read(self.folder / "progress.json")

    @property
    def checkpoints(self):
        return [step_of(folder) for folder in checkpoints_in(self.folder)]

    def weights(self, step=None, file="model.safetensors"):
        """By default the last step's, which need not be the best ones that the stage hands on."""
        return load_file(self.folder / "checkpoints" / f"step-{self.checkpoints[-1] if step is None else step}" / file)

    def column(self, name):
        with (self.folder / "steps.csv").open() as file:
            return [float(row[name]) for row in csv.DictReader(file)]

    def metric(self, name):
        return {
            entry["step"]: entry["metrics"][name] for entry in read_journal(self.folder) if name in entry["metrics"]
        }

    def result(self):
        """All that must be the same, bit for bit, however often the stage was interrupted."""
        final = self.folder / "checkpoints" / f"step-{self.checkpoints[-1]}"
        files = [self.folder / "model.safetensors", final / "model.safetensors", final / "optimizers.safetensors"]
        journal = [(entry["step"], entry["metrics"]) for entry in read_journal(self.folder)]
        return [file.read_bytes() for file in files], self.column("step"), self.column("loss"), journal


def train(stage, config, inputs, folder, reporter=None):
    folder.mkdir(exist_ok=True)
    node = node_of(config, stage)
    inputs = {role: found for role, found in inputs.items() if role in node.stage.reads}
    pkgutil.resolve_name(node.stage.run)(Job(stage, config, inputs, folder, reporter=reporter or ProgressReporter()))
    return Trained(folder)


def largest_difference(weights, others):
    return max(float((weights[name] - others[name]).abs().max()) for name in weights)


def assert_validation_outputs_are_the_networks(run, target):
    """The stored ones come from states in half precision."""
    finetuned = run.outputs()[f"finetune.{target}"]
    dataset = open_dataset(run.config, target, {"label": run.outputs()[f"label.{target}"]})
    network = load_network(finetuned)
    inputs = dataset.task.anchor.open(dataset.folder)
    expected = inputs.network_outputs(network, dataset.examples("validation"), network.device)
    np.testing.assert_allclose(np.load(finetuned / "validation.npy"), expected, atol=0.01 * expected.std())
