"""The fine-tuning objective of a target: what is the answer for this entity at this cutoff?"""

import math

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from txnflow.training.config.stages import TrainingConfig
from txnflow.training.config.targets import direction
from txnflow.training.engine.devices import World
from txnflow.training.engine.inference import answers, cutoff_inputs
from txnflow.training.engine.objective import (
    SAMPLES,
    EvaluationSet,
    backbone_rate,
    head_dropout,
    head_of,
    most_windows,
    new_network,
    stratified,
    suitable_steps,
    weighted_ranking,
)
from txnflow.training.features.cutoffs import QUESTION, Cutoffs, Question, answer_columns
from txnflow.training.features.prepared import Sequences
from txnflow.training.features.windows import PADDING, Draw, ExampleSampler, generator
from txnflow.training.model.networks import Batch, Network, TargetModel
from txnflow.training.store.job import Job

_ADAPTED_ON = 10_000
_EPOCHS = 6
_MOST_COMPANIONS = 7


class TargetObjective:
    """A window is one example, and the sampler gives its number in place of its rows.

    The backbone takes most of the time, and on a large table the head needs more examples than it can read. So each
    window brings companions, which the head answers from their context alone.
    """

    together = 1
    shares: list[float] | None = None

    def __init__(self, job: Job) -> None:
        config, seed, labelled = job.config.finetune, job.config.seed, job.inputs["label"]
        self._sequences, self._cutoffs = Sequences.open(labelled), Cutoffs.open(labelled)
        self._question = question = Question.read(labelled / QUESTION)
        cutoffs, train, length = self._cutoffs, self._cutoffs.of_part("train"), job.config.model.window
        head = head_of(config, len(train))
        network = new_network(job, TargetModel, context=len(question.context), outputs=question.outputs, **head)
        sample = train[:: 1 + len(train) // _ADAPTED_ON]
        network.head.adapt(
            cutoffs.context[sample], answer_columns(cutoffs.label[sample], question.classes), len(sample)
        )
        self._scale, self._members = network.start_from(question.kind, cutoffs.label[train]), network.members
        self.network: Network = network
        self.config: TrainingConfig = config
        self.monitor, self.higher_is_better = question.metric, direction(question.metric) > 0
        self.dropout_sites = head_dropout(config, network.spec)
        self.backbone_rate = backbone_rate(job)
        self.parts = [question.name]
        self.steps = suitable_steps(config, len(train), _EPOCHS, len(train) * length // 8)
        wanted = round(_EPOCHS * len(train) / (self.steps * config.batch_size)) - 1
        self.sampler = ExampleSampler(train, length, seed, max(0, min(wanted, _MOST_COMPANIONS, length - 1)))
        self.sets = {
            period: self._draw(cutoffs.of_part(period), most_windows(batches, config.batch_size), seed)
            for period, batches in (("train", config.train_eval_batches), ("validation", config.eval_batches))
        }

    def _draw(self, examples: np.ndarray, most: int | None, seed: int) -> EvaluationSet:
        """Of a binary target, the rarer class may fill half."""
        label, length = self._cutoffs.label[examples], self.network.spec.model.window
        is_rare = label == (label.mean() < 0.5) if self._question.kind == "binary" else np.zeros(len(label), bool)
        weights = stratified(is_rare, most, generator(seed, Draw.EVALUATION))
        return EvaluationSet(examples[weights > 0], weights[weights > 0], length)

    def weights(self, rows: np.ndarray) -> np.ndarray:
        return (rows[:, : 1 + self.sampler.companions] != PADDING).astype(np.float32)

    def arrays(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        chosen = np.where(rows == PADDING, self.sampler.examples[0], rows)[:, : 1 + self.sampler.companions]
        targets = self._cutoffs.label[chosen][..., None]
        if self._question.kind == "multiclass":
            targets = targets == np.arange(self._question.outputs)
        inputs = cutoff_inputs(self._sequences, self._cutoffs, chosen[:, 0], rows.shape[1])
        return {**inputs, "context": self._cutoffs.context.take(chosen, axis=0), "targets": targets.astype(np.float32)}

    def losses(self, batch: Batch) -> Tensor:
        outputs = self._members(batch)
        targets = batch["targets"][:, :, None].expand_as(outputs)
        if self._question.kind == "multiclass":
            each = -outputs.log_softmax(-1) * targets
        elif self._question.kind == "binary":
            each = F.binary_cross_entropy_with_logits(outputs, targets, reduction="none")
        else:
            errors = (outputs - targets) / self._scale
            each = errors.abs() if self.monitor == "mae" else errors.square()
        return (each.sum(-1).mean(-1) * batch["weights"]).sum()[None]

    def evaluate(self, period: str, world: World) -> dict[str, float]:
        chosen = self.sets[period]
        outputs = answers(self.network, self._sequences, self._cutoffs, chosen.rows, world)
        return self._measure(outputs, chosen) if np.isfinite(outputs).all() else {self.monitor: math.nan}

    def _measure(self, outputs: np.ndarray, chosen: EvaluationSet) -> dict[str, float]:
        label, weights = self._cutoffs.label[chosen.rows], chosen.weights
        if self._question.kind == "binary":
            found = {
                "log_loss": np.average(np.logaddexp(0, np.where(label == 1, -outputs, outputs)), weights=weights),
                **weighted_ranking(label, outputs, weights),
            }
        elif self._question.kind == "multiclass":
            truth = outputs[np.arange(len(label)), label.astype(int)]
            found = {
                "log_loss": (np.logaddexp.reduce(outputs, axis=1) - truth).mean(),
                "accuracy": (outputs.argmax(axis=1) == label).mean(),
            }
        else:
            found = {
                "mae": np.abs(outputs - label).mean(),
                "rmse": np.sqrt(squares := np.square(outputs - label).mean()),
                "r2": 1 - squares / label.var() if label.var() else float(squares == 0),
            }
        return {name: float(value) for name, value in found.items()}

    def samples(self) -> list[dict[str, object]]:
        chosen, classes = self.sets["validation"].rows, self._question.classes
        chosen = chosen[:: max(1, len(chosen) // SAMPLES)][:SAMPLES]
        outputs, label = (
            answers(self.network, self._sequences, self._cutoffs, chosen, World()),
            self._cutoffs.label[chosen],
        )
        if classes:
            label, outputs = np.array(classes)[label.astype(int)], np.array(classes)[outputs.argmax(axis=1)]
        else:
            outputs = ((1 + np.tanh(outputs / 2)) / 2 if self._question.kind == "binary" else outputs).round(4)
        rows = zip(chosen.tolist(), label.tolist(), outputs.tolist(), strict=True)
        return [{"example": example, "truth": truth, "prediction": guess} for example, truth, guess in rows]

    def baselines(self) -> dict[str, float]:
        chosen = self.sets["validation"]
        return (
            {}
            if self._question.classes
            else {"mean": float(np.average(self._cutoffs.label[chosen.rows], weights=chosen.weights))}
        )
