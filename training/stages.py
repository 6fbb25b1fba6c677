"""Pretrain and finetune: start the loop on an objective, then write out what it made."""

import csv
import shutil
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Generic, TypeVar

import numpy as np

from txnflow.config.loading import dump_config
from txnflow.features.prepared import TOKENIZER
from txnflow.features.tokenizer import Tokenizer
from txnflow.store.graph import CHECKPOINTS, DUMP
from txnflow.store.job import Job, Outcome
from txnflow.store.progress import PROGRESS, SUMMARY, Progress, TrainingSummary
from txnflow.text import escape_formula
from txnflow.training.engine.checkpoints import snapshot
from txnflow.training.engine.devices import World, setup_torch
from txnflow.training.engine.loop import evaluating, train
from txnflow.training.engine.objective import Objective, refit_settings
from txnflow.training.engine.stepper import Stepper
from txnflow.training.model.loading import write_tensors
from txnflow.training.model.networks import Network
from txnflow.training.model.spec import NETWORK, REFIT_WEIGHTS, VALIDATION_OUTPUTS, WEIGHTS, fingerprints
from txnflow.training.objectives.event_target import EventTargetObjective
from txnflow.training.objectives.fraud import FraudObjective
from txnflow.training.objectives.pretraining import PretrainingObjective
from txnflow.training.objectives.target import LabelledObjective, TargetObjective
from txnflow.training.objectives.target_selection import TargetSelection

AnObjective = TypeVar("AnObjective", bound=Objective)
_REFIT_LR_SHARE = 0.3
_EXAMPLES_AT_ONCE = 1 << 12


def pretrain(job: Job) -> Outcome:
    """Train the backbone on the events themselves. This reads no labels."""
    run = _TrainingStage(job, PretrainingObjective)
    run.write_outputs()
    return run.outcome


def finetune(job: Job) -> Outcome:
    """Put a new head on the pretrained backbone, and train it on the labels."""
    job = replace(job, config=job.config.for_finetuning(job.target))
    if job.target is None:
        return _finetune_fraud(job)
    return _finetune_event_target(job) if job.config.targets[job.target].event_label else _finetune_target(job)


def _finetune_fraud(job: Job) -> Outcome:
    run = _TrainingStage(job, FraudObjective)
    run.write_outputs()
    if job.config.finetune.refit:
        objective = run.objective
        objective.plan(refit_settings(objective.config, run.best_step), periods=("train", "validation"))
        objective.backbone_frozen_share = 1.0
        run.train_further("refit", objective)
        run.write_weights(REFIT_WEIGHTS, objective.network)
    return run.outcome


def _finetune_target(job: Job) -> Outcome:
    run = _TrainingStage(job, TargetObjective)
    selection = TargetSelection(run.objective, run.stepper.progress, run.train_further)
    run.write_outputs(network=selection.select(), network_losses=selection.losses)
    _write_validation_outputs(run.objective)
    if job.config.finetune.refit:
        selection.refit()
        run.write_weights(REFIT_WEIGHTS, run.objective.network)
    return run.outcome


def _finetune_event_target(job: Job) -> Outcome:
    run = _TrainingStage(job, EventTargetObjective)
    objective = run.objective
    config = job.config.finetune
    best_step = run.best_step
    if not objective.is_frozen:  # the backbone took most of each step's time, so the head has seen few examples
        objective.plan(config, objective.labelled.of_part("train"), freeze_backbone=True)
        best = run.train_further("head", objective).best
        best_step = best.step if best else 0
    run.write_outputs()
    _write_validation_outputs(objective)
    if config.refit:
        examples = np.flatnonzero(objective.labelled.part < 2)
        objective.plan(refit_settings(config, best_step, _REFIT_LR_SHARE), examples, freeze_backbone=True)
        run.train_further("refit", objective)
        run.write_weights(REFIT_WEIGHTS, objective.network)
    return run.outcome


def _write_validation_outputs(objective: LabelledObjective) -> None:
    """The backbone is frozen by now and its states are at hand, which spares evaluate reading every history again."""
    if not World.current().is_leader:
        return
    examples = objective.labelled.of_part("validation")
    chunks = np.array_split(examples, 1 + len(examples) // _EXAMPLES_AT_ONCE)
    outputs = [objective.raw_outputs(chunk, World()).astype(np.float32) for chunk in chunks]
    np.save(objective.job.output / VALIDATION_OUTPUTS, np.concatenate(outputs))


class _TrainingStage(Generic[AnObjective]):
    """Making it runs the loop on a new objective, and leaves the best weights in the objective's network."""

    def __init__(self, job: Job, objective_type: Callable[[Job], AnObjective]) -> None:
        self.job = job
        device = setup_torch(job.config.runtime)
        self.objective = objective_type(job)
        self.stepper = stepper = Stepper(job, self.objective, device, World.current())
        self._parameter_counts = _parameter_counts(stepper)
        self._fingerprints = fingerprints(job.config.model, Tokenizer.read(job.inputs["prepare"] / TOKENIZER))
        if stepper.world.is_leader:
            _write_description(job, stepper)
        resumed = train(stepper, self._fingerprints)
        stepper.network.load_state_dict(stepper.best_weights)
        assert stepper.progress.best
        self.best_step = stepper.progress.best.step
        self.outcome = Outcome("resumed" if resumed else "computed", self.best_step, self._fingerprints)

    def train_further(self, name: str, objective: Objective) -> Progress:
        """Run the loop once more, with its checkpoints and records in a folder among the stage's checkpoints."""
        folder = self.job.output / CHECKPOINTS / name
        folder.mkdir(parents=True, exist_ok=True)
        stepper = Stepper(replace(self.job, output=folder), objective, self.stepper.device, self.stepper.world)
        train(stepper, self._fingerprints)
        stepper.network.load_state_dict(stepper.best_weights)
        return stepper.progress

    def write_weights(self, name: str, network: Network) -> None:
        if self.stepper.world.is_leader:
            write_tensors(self.job.output / name, snapshot(network.state_dict()))

    def write_outputs(self, **summary: Any) -> None:
        """Write the network as it is now. `summary` has further fields of summary.json."""
        stepper = self.stepper
        if not stepper.world.is_leader:
            return
        folder = self.job.output
        progress = stepper.progress
        self.write_weights(WEIGHTS, stepper.network)
        stepper.network.spec.write(folder / NETWORK)
        shutil.copyfile(self.job.inputs["prepare"] / TOKENIZER, folder / TOKENIZER)
        progress.write(folder / PROGRESS)
        shutil.rmtree(folder / DUMP, ignore_errors=True)

        with evaluating(stepper):
            samples = stepper.objective.samples()
        with (folder / "samples.csv").open("w", newline="", encoding="utf-8") as file:
            rows = [*samples[:1], *(sample.values() for sample in samples)]
            csv.writer(file).writerows(map(escape_formula, row) for row in rows)

        at_best = next(entry.metrics for entry in progress.history if entry.step == self.best_step)
        trainable, total = self._parameter_counts
        TrainingSummary(
            best_step=self.best_step,
            metrics=at_best | {f"baseline/{name}": value for name, value in stepper.objective.baselines().items()},
            steps=progress.step,
            stopped_early=progress.stopped_early,
            events=progress.events.total,
            parameters=total,
            trainable_parameters=trainable,
            **summary,
        ).write(folder / SUMMARY)


def _parameter_counts(stepper: Stepper) -> tuple[int, int]:
    """The numbers of trainable parameters and of all parameters."""
    trainable = stepper.optimizers.parameters.values()
    return sum(weight.numel() for weight in trainable), sum(weight.numel() for weight in stepper.network.parameters())


def _write_description(job: Job, stepper: Stepper) -> None:
    config = job.config.without_secrets()
    (job.output / "config.yaml").write_text(dump_config(config), "utf-8")
    (job.output / "config.json").write_text(config.model_dump_json(indent=2) + "\n", "utf-8")
    lines = [str(stepper.network), ""]
    for name, weight in stepper.network.named_parameters():
        lines.append(f"{name} {list(weight.shape)}{'' if weight.requires_grad else ' frozen'}")
    trainable, total = _parameter_counts(stepper)
    lines += ["", f"{trainable:,} of {total:,} parameters are trainable."]
    (job.output / "architecture.txt").write_text("\n".join(lines) + "\n", "utf-8")
