"""The fine-tuning objective of a target: what is the answer for this entity at this cutoff?"""

import math

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from txnflow.training.config.stages import TrainingConfig
from txnflow.training.config.targets import direction
from txnflow.training.engine.devices import World
from txnflow.training.engine.inference import answers, cutoff_inputs
from txnflow.training.engine.objective import SAMPLES, EvaluationSet, most_windows, new_network, stratified
from txnflow.training.features.cutoffs import QUESTION, Cutoffs, Question
from txnflow.training.features.prepared import Sequences
from txnflow.training.features.windows import PADDING, Draw, ExampleSampler, generator
from txnflow.training.model.networks import Batch, Network, TargetModel
from txnflow.training.store.job import Job

_STANDARDISED_ON = 50_000
_SOONEST_VALIDATION = 10


class TargetObjective:
    """A window is one example, and the sampler gives its number in place of each of its rows."""

    def __init__(self, job: Job) -> None:
        config, seed, labelled = job.config.finetune, job.config.seed, job.inputs["label"]
        self._sequences, self._cutoffs = Sequences.open(labelled), Cutoffs.open(labelled)
        self._question = question = Question.read(labelled / QUESTION)
        cutoffs, train = self._cutoffs, self._cutoffs.of_part("train")
        network = new_network(
            job, TargetModel, context=len(question.context), head_width=config.head_width, outputs=question.outputs
        )
        network.head.standardise(cutoffs.context[train[:: 1 + len(train) // _STANDARDISED_ON]])
        self._scale = network.start_from(question.kind, cutoffs.label[train])
        self.network: Network = network
        # A small table is learnt by heart within a few steps, so it is validated after each pass over it.
        epoch = max(math.ceil(len(train) / config.batch_size), _SOONEST_VALIDATION)
        self.config: TrainingConfig = config.model_copy(update={"eval_every": min(config.eval_every, epoch)})
        self.monitor, self.higher_is_better = question.metric, direction(question.metric) > 0
        self.dropout_sites = {"keep_head": (config.head_dropout, (1, config.head_width))}
        self.backbone_lr_ratio = config.backbone_lr_ratio if "pretrain" in job.inputs else 1.0
        self.parts = [question.name]
        self.sampler = ExampleSampler(train, network.spec.model.window, seed)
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
        return (rows[:, 0] != PADDING).astype(np.float32)

    def arrays(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        chosen = np.where(rows[:, 0] == PADDING, self.sampler.examples[0], rows[:, 0])
        targets = self._cutoffs.label[chosen]
        if self._question.kind == "multiclass":
            targets = np.eye(self._question.outputs)[targets.astype(int)]
        inputs = cutoff_inputs(self._sequences, self._cutoffs, chosen, rows.shape[1])
        return {**inputs, "targets": targets.astype(np.float32)}

    def losses(self, batch: Batch) -> Tensor:
        outputs, targets = self.network(batch), batch["targets"]
        if self._question.kind == "multiclass":
            each = -(outputs.log_softmax(-1) * targets).sum(-1)
        elif self._question.kind == "binary":
            each = F.binary_cross_entropy_with_logits(outputs[:, 0], targets, reduction="none")
        else:
            errors = (outputs[:, 0] - targets) / self._scale
            each = errors.abs() if self.monitor == "mae" else errors.square()
        return (each * batch["weights"]).sum()[None]

    def evaluate(self, period: str, world: World) -> dict[str, float]:
        chosen = self.sets[period]
        outputs = answers(self.network, self._sequences, self._cutoffs, chosen.rows, world)
        return self._measure(outputs, chosen) if np.isfinite(outputs).all() else {self.monitor: math.nan}

    def _measure(self, outputs: np.ndarray, chosen: EvaluationSet) -> dict[str, float]:
        from sklearn import metrics  # takes a second, which pretraining need not wait

        label, weights = self._cutoffs.label[chosen.rows], chosen.weights
        if self._question.kind == "binary":
            found = {
                "log_loss": np.average(np.logaddexp(0, np.where(label == 1, -outputs, outputs)), weights=weights),
                "roc_auc": metrics.roc_auc_score(label, outputs, sample_weight=weights),
                "average_precision": metrics.average_precision_score(label, outputs, sample_weight=weights),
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
                "rmse": metrics.root_mean_squared_error(label, outputs),
                "r2": metrics.r2_score(label, outputs),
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
