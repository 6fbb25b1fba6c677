"""Pretrain and finetune: start the loop on an objective, then write out what it made."""

import csv
import shutil

from txnflow.config.loading import dump_config
from txnflow.features.prepared import TOKENIZER
from txnflow.features.tokenizer import Tokenizer
from txnflow.store.job import Job, Outcome
from txnflow.store.progress import PROGRESS, SUMMARY, TrainingSummary
from txnflow.text import escape_formula
from txnflow.training.engine.checkpoints import DUMP
from txnflow.training.engine.devices import World, setup_torch
from txnflow.training.engine.loop import evaluating, train
from txnflow.training.engine.objective import Objective
from txnflow.training.engine.stepper import Stepper
from txnflow.training.model.networks import load_backbone, write_tensors
from txnflow.training.model.spec import NETWORK, WEIGHTS, fingerprints
from txnflow.training.objectives import OBJECTIVES


def pretrain(job: Job) -> Outcome:
    """Train the backbone on the events themselves. This reads no labels."""
    return _fit(job, OBJECTIVES["pretraining"](job))


def finetune(job: Job) -> Outcome:
    """Put a new head on the pretrained backbone, and train both on the labels."""
    return _fit(job, OBJECTIVES["target" if job.target else "fraud"](job))


def _fit(job: Job, objective: Objective) -> Outcome:
    expected_fingerprints = fingerprints(job.config.model, Tokenizer.read(job.inputs["prepare"] / TOKENIZER))
    if "pretrain" in job.inputs:
        load_backbone(objective.network, job.inputs["pretrain"], expected_fingerprints)
    stepper = Stepper(job, objective, setup_torch(job.config.runtime), World.current())
    if stepper.world.is_leader:
        _write_description(job, stepper)
    resumed = train(stepper, expected_fingerprints)
    assert stepper.progress.best
    if stepper.world.is_leader:
        _write_outputs(job, stepper, stepper.progress.best.step)
    return Outcome("resumed" if resumed else "computed", stepper.progress.best.step, expected_fingerprints)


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


def _write_outputs(job: Job, stepper: Stepper, best_step: int) -> None:
    folder = job.output
    progress = stepper.progress
    write_tensors(folder / WEIGHTS, stepper.best_weights)
    stepper.network.spec.write(folder / NETWORK)
    shutil.copyfile(job.inputs["prepare"] / TOKENIZER, folder / TOKENIZER)
    progress.write(folder / PROGRESS)
    shutil.rmtree(folder / DUMP, ignore_errors=True)

    stepper.network.load_state_dict(stepper.best_weights)
    with evaluating(stepper):
        samples = stepper.objective.samples()
    with (folder / "samples.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([*samples[:1], *(map(escape_formula, sample.values()) for sample in samples)])

    at_best = next(entry.metrics for entry in progress.history if entry.step == best_step)
    trainable, total = _parameter_counts(stepper)
    TrainingSummary(
        best_step=best_step,
        metrics=at_best | {f"baseline/{name}": value for name, value in stepper.objective.baselines().items()},
        steps=progress.step,
        stopped_early=progress.stopped_early,
        events=progress.events.total,
        parameters=total,
        trainable_parameters=trainable,
    ).write(folder / SUMMARY)
