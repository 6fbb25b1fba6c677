"""The fine-tuning objective of a target: what is the answer for this entity at this cutoff?"""

import math

import numpy as np
from torch import Tensor

from txnflow.config.stages import TrainingConfig
from txnflow.config.targets import direction
from txnflow.features.cutoffs import TARGET_SPEC, Cutoffs, TargetSpec
from txnflow.features.prepared import Sequences
from txnflow.features.sampling import stratified_weights
from txnflow.features.windows import PADDING, ExampleSampler, RandomStream, generator
from txnflow.prediction.task import PredictionTask
from txnflow.store.job import Job
from txnflow.training.engine.devices import World
from txnflow.training.engine.inference import cutoff_inputs, target_outputs
from txnflow.training.engine.objective import (
    SAMPLES,
    EvaluationSet,
    backbone_rate,
    head_dropout,
    head_of,
    most_windows,
    new_network,
    suitable_steps,
)
from txnflow.training.model.networks import Batch, Network, TargetModel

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
        question = TargetSpec.read(labelled / TARGET_SPEC)
        self._output = output = PredictionTask.of_target(question).output
        cutoffs, train, length = self._cutoffs, self._cutoffs.of_part("train"), job.config.model.window
        head = head_of(config, len(train))
        network = new_network(job, TargetModel, context=len(question.context), outputs=output.width, **head)
        sample = train[:: 1 + len(train) // _ADAPTED_ON]
        network.trainable_head.pieces.fit(
            cutoffs.context[sample], output.correlates(cutoffs.label[sample]), len(sample)
        )
        network.start_from(*output.initial_state(cutoffs.label[train]))
        self._scale = float(cutoffs.label[train].std())
        self._members = network.member_outputs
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
        is_informative = self._output.informative(self._cutoffs.label[examples])
        weights = stratified_weights(is_informative, most, generator(seed, RandomStream.EVALUATION))
        return EvaluationSet(examples[weights > 0], weights[weights > 0], self.network.spec.model.window)

    def weights(self, rows: np.ndarray) -> np.ndarray:
        return (rows[:, : 1 + self.sampler.companions] != PADDING).astype(np.float32)

    def arrays(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        chosen = np.where(rows == PADDING, self.sampler.examples[0], rows)[:, : 1 + self.sampler.companions]
        targets = self._output.training_targets(self._cutoffs.label[chosen])
        inputs = cutoff_inputs(self._sequences, self._cutoffs, chosen[:, 0], rows.shape[1])
        return {**inputs, "context": self._cutoffs.context.take(chosen, axis=0), "targets": targets.astype(np.float32)}

    def losses(self, batch: Batch) -> Tensor:
        outputs = self._members(batch)
        targets = batch["targets"][:, :, None].expand_as(outputs)
        losses = self._output.training_losses(outputs, targets, self._scale)
        return (losses.sum(-1).mean(-1) * batch["weights"]).sum()[None]

    def evaluate(self, period: str, world: World) -> dict[str, float]:
        chosen = self.sets[period]
        outputs = target_outputs(self.network, self._sequences, self._cutoffs, chosen.rows, world)
        if not np.isfinite(outputs).all():
            return {self.monitor: math.nan}
        figures = self._output.figures(self._cutoffs.label[chosen.rows], self._output.link(outputs), chosen.weights)
        return {name: value or 0.0 for name, value in figures.items()}

    def samples(self) -> list[dict[str, object]]:
        chosen = self.sets["validation"].rows
        chosen = chosen[:: max(1, len(chosen) // SAMPLES)][:SAMPLES]
        scores = self._output.link(target_outputs(self.network, self._sequences, self._cutoffs, chosen, World()))
        truths = self._output.readable(self._cutoffs.label[chosen])
        rows = zip(chosen.tolist(), truths.tolist(), self._output.readable(scores).tolist(), strict=True)
        return [{"example": example, "truth": truth, "prediction": prediction} for example, truth, prediction in rows]

    def baselines(self) -> dict[str, float]:
        chosen = self.sets["validation"]
        if not self._output.is_scalar:
            return {}
        return {"mean": float(np.average(self._cutoffs.label[chosen.rows], weights=chosen.weights))}
