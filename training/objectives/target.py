"""The fine-tuning objective of a target: predicting an entity's label at a cutoff."""

import math

import numpy as np
from torch import Tensor

from txnflow.config.targets import direction
from txnflow.features.cutoffs import TARGET_SPEC, Cutoffs, TargetSpec
from txnflow.features.prepared import Sequences
from txnflow.features.sampling import stratified_weights
from txnflow.features.windows import PADDING, ExampleSampler, RandomStream, generator
from txnflow.prediction.task import PredictionTask
from txnflow.store.job import Job
from txnflow.training.engine.devices import World
from txnflow.training.engine.inference import cutoff_inputs, target_outputs
from txnflow.training.engine.objective import SAMPLES, EvaluationSet, FineTuningObjective
from txnflow.training.model.networks import Batch, TargetModel

_ENCODING_SAMPLE_SIZE = 10_000
_EPOCHS = 6
_MAX_COMPANIONS = 7


class TargetObjective(FineTuningObjective):
    """A window is one example, and the sampler gives its number in place of its rows.

    The backbone takes most of the time, and on a large table the head needs more examples than the backbone can read.
    So each window brings companion examples, which the head predicts from their context alone.
    """

    network: TargetModel
    sampler: ExampleSampler

    def __init__(self, job: Job) -> None:
        folder = job.inputs["label"]
        length = job.config.model.window
        spec = TargetSpec.read(folder / TARGET_SPEC)
        self._sequences = Sequences.open(folder)
        self._cutoffs = cutoffs = Cutoffs.open(folder)
        self._output = output = PredictionTask.of_target(spec).output
        train = cutoffs.of_part("train")
        super().__init__(job, TargetModel, len(train), context=len(spec.context), outputs=output.width)
        sample = train[:: 1 + len(train) // _ENCODING_SAMPLE_SIZE]
        labels = output.correlates(cutoffs.label[sample])
        self.network.trainable_head.pieces.fit(cutoffs.context[sample], labels, len(sample))
        self.network.start_from(*output.initial_state(cutoffs.label[train]))
        self._scale = float(cutoffs.label[train].std())
        self.monitor = spec.metric
        self.higher_is_better = direction(spec.metric) > 0
        self.loss_names = [spec.name]
        self.auto_steps = self._steps_for(_EPOCHS * len(train), len(train) * length // 8)
        companions = round(_EPOCHS * len(train) / (self.auto_steps * self.config.batch_size)) - 1
        companions = max(0, min(companions, _MAX_COMPANIONS, length - 1))
        self.sampler = ExampleSampler(train, length, job.config.seed, companions)
        self.evaluation_sets = {
            period: self._draw(cutoffs.of_part(period), limit, job.config.seed)
            for period, limit in self._evaluation_limits().items()
        }

    def _draw(self, examples: np.ndarray, limit: int | None, seed: int) -> EvaluationSet:
        is_informative = self._output.informative(self._cutoffs.label[examples])
        weights = stratified_weights(is_informative, limit, generator(seed, RandomStream.EVALUATION))
        return EvaluationSet(examples[weights > 0], weights[weights > 0], self.network.spec.model.window)

    def weights(self, rows: np.ndarray) -> np.ndarray:
        return (rows[:, : 1 + self.sampler.companions] != PADDING).astype(np.float32)

    def arrays(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        chosen = np.where(rows == PADDING, self.sampler.examples[0], rows)[:, : 1 + self.sampler.companions]
        targets = self._output.training_targets(self._cutoffs.label[chosen])
        inputs = cutoff_inputs(self._sequences, self._cutoffs, chosen[:, 0], rows.shape[1])
        return {**inputs, "context": self._cutoffs.context.take(chosen, axis=0), "targets": targets.astype(np.float32)}

    def losses(self, batch: Batch) -> Tensor:
        outputs = self.network.member_outputs(batch)
        targets = batch["targets"][:, :, None].expand_as(outputs)
        losses = self._output.training_losses(outputs, targets, self._scale)
        return (losses.sum(-1).mean(-1) * batch["weights"]).sum()[None]

    def evaluate(self, period: str, world: World) -> dict[str, float]:
        chosen = self.evaluation_sets[period]
        outputs = target_outputs(self.network, self._sequences, self._cutoffs, chosen.rows, world)
        if not np.isfinite(outputs).all():
            return {self.monitor: math.nan}
        figures = self._output.figures(self._cutoffs.label[chosen.rows], self._output.link(outputs), chosen.weights)
        return {name: value or 0.0 for name, value in figures.items()}

    def samples(self) -> list[dict[str, object]]:
        chosen = self.evaluation_sets["validation"].rows
        chosen = chosen[:: max(1, len(chosen) // SAMPLES)][:SAMPLES]
        scores = self._output.link(target_outputs(self.network, self._sequences, self._cutoffs, chosen, World()))
        truths = self._output.readable(self._cutoffs.label[chosen])
        rows = zip(chosen.tolist(), truths.tolist(), self._output.readable(scores).tolist(), strict=True)
        return [{"example": example, "truth": truth, "prediction": prediction} for example, truth, prediction in rows]

    def baselines(self) -> dict[str, float]:
        chosen = self.evaluation_sets["validation"]
        if not self._output.is_scalar:
            return {}
        return {"mean": float(np.average(self._cutoffs.label[chosen.rows], weights=chosen.weights))}
