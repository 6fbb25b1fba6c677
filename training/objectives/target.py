"""The fine-tuning objectives of targets: what all share, and predicting an entity's label at a cutoff."""

import math
from abc import abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from txnflow.config.stages import FinetuneConfig
from txnflow.config.targets import direction
from txnflow.features.cutoffs import TARGET_SPEC, BaseTargetSpec, Cutoffs, TargetSpec
from txnflow.features.event_targets import LabelledEvents
from txnflow.features.history_windows import history_inputs
from txnflow.features.prepared import Sequences
from txnflow.features.sampling import stratified_weights
from txnflow.features.windows import PADDING, ExampleSampler, RandomStream, generator
from txnflow.prediction.task import PredictionTask
from txnflow.store.job import Job
from txnflow.training.engine.devices import World, setup_torch
from txnflow.training.engine.inference import target_head_outputs, target_outputs
from txnflow.training.engine.objective import DEFAULT_BATCH_SIZE, SAMPLES, EvaluationSet, FineTuningObjective
from txnflow.training.model.networks import Batch, Network
from txnflow.training.model.targets import HistoryModel
from txnflow.training.objectives.frozen_states import FrozenStates, backbone_digest

_ENCODING_SAMPLE_SIZE = 10_000
_EPOCHS = 6
_MAX_FROZEN_BATCH = 256
_MAX_TUNED_WINDOWS = 2
_MAX_TUNED_VISIT_EVENTS = 16
"""A step that tunes the backbone reads at most two windows of an example's events, or 16 events for each position of
a window of visits, which bounds its time and memory. Validation and scoring read the whole history."""
_FROZEN_STEPS = 500
"""With a frozen backbone a step is cheap, so the batch grows until the epochs fit into about this many steps."""


class LabelledObjective(FineTuningObjective):
    """What the objectives of targets share. A batch's rows are the numbers of its examples."""

    sampler: ExampleSampler
    has_fixed_shapes = False

    def __init__(
        self,
        job: Job,
        network_class: type[Network],
        spec: BaseTargetSpec,
        labelled: Cutoffs | LabelledEvents,
        **head: Any,
    ) -> None:
        self.labelled = labelled
        self.output = output = PredictionTask.of_target(spec).output
        train = labelled.of_part("train")
        head |= {"context": len(spec.context), "outputs": output.width, "link": output.head_link}
        super().__init__(job, network_class, len(train), **head)
        self.label_scale = float(labelled.label[train].std())
        self.monitor = spec.metric
        self.higher_is_better = direction(spec.metric) > 0
        self.loss_names = [spec.name]
        self.backbone_frozen_share = 0

    @abstractmethod
    def member_outputs(self, batch: Batch) -> Tensor:
        """[examples, members, outputs]."""

    @abstractmethod
    def raw_outputs(self, examples: np.ndarray, world: World) -> np.ndarray:
        """Those of the network as it is now, for training and validation examples."""

    def _plan(self, config: FinetuneConfig, examples: np.ndarray, freeze_backbone: bool, auto_batch: int) -> None:
        self.config = config
        self.network.requires_grad_(True)
        self.network.embedding.requires_grad_(not freeze_backbone)
        self.network.backbone.requires_grad_(not freeze_backbone)
        self.batch_size = auto_batch if config.batch_size == "auto" else config.batch_size
        self.sampler = ExampleSampler(examples, self.job.config.seed)
        limits = self._evaluation_limits()
        self.evaluation_sets = {period: self._draw(self.labelled.of_part(period), limits[period]) for period in limits}

    def _draw(self, examples: np.ndarray, limit: int | None) -> EvaluationSet:
        is_informative = self.output.informative(self.labelled.label[examples])
        weights = stratified_weights(is_informative, limit, generator(self.job.config.seed, RandomStream.EVALUATION))
        return EvaluationSet(examples[weights > 0], weights[weights > 0])

    def weights(self, rows: np.ndarray) -> np.ndarray:
        return (rows[:, 0] != PADDING).astype(np.float32)

    def losses(self, batch: Batch) -> Tensor:
        outputs = self.member_outputs(batch)
        losses = self.output.training_losses(outputs, batch["targets"][:, None].expand_as(outputs), self.label_scale)
        return (losses.sum(-1).mean(-1) * batch["weights"]).sum()[None]

    def evaluate(self, period: str, world: World) -> dict[str, float]:
        chosen = self.evaluation_sets[period]
        outputs = self.raw_outputs(chosen.rows, world)
        if not np.isfinite(outputs).all():
            return {self.monitor: math.nan}
        figures = self.output.figures(self.labelled.label[chosen.rows], self.output.link(outputs), chosen.weights)
        return {name: value or 0.0 for name, value in figures.items()}

    def samples(self) -> list[dict[str, object]]:
        chosen = self.evaluation_sets["validation"].rows
        chosen = chosen[:: max(1, len(chosen) // SAMPLES)][:SAMPLES]
        scores = self.output.link(self.raw_outputs(chosen, World()))
        truths = self.output.readable(self.labelled.label[chosen])
        rows = zip(chosen.tolist(), truths.tolist(), self.output.readable(scores).tolist(), strict=True)
        return [{"example": example, "truth": truth, "prediction": prediction} for example, truth, prediction in rows]

    def baselines(self) -> dict[str, float]:
        chosen = self.evaluation_sets["validation"]
        if not self.output.is_scalar:
            return {}
        return {"mean": float(np.average(self.labelled.label[chosen.rows], weights=chosen.weights))}


class TargetObjective(LabelledObjective):
    """For entities at cutoffs. While the backbone is frozen, a batch brings its examples' stored states."""

    network: HistoryModel

    def __init__(self, job: Job) -> None:
        folder = job.inputs["label"]
        self.sequences = Sequences.open(folder)
        self.cutoffs = cutoffs = Cutoffs.open(folder)
        super().__init__(job, HistoryModel, TargetSpec.read(folder / TARGET_SPEC), cutoffs)
        output = self.output
        train = cutoffs.of_part("train")
        sample = train[:: 1 + len(train) // _ENCODING_SAMPLE_SIZE]
        correlates = output.correlates(cutoffs.label[sample])
        self.network.trainable_head.pieces.fit(cutoffs.context[sample], correlates, len(sample))
        self.network.start_from(*output.initial_state(cutoffs.label[train]))
        self.network.to(setup_torch(job.config.runtime))
        self._states_by_backbone: dict[str, FrozenStates] = {}
        is_pretrained = "pretrain" in job.inputs
        if is_pretrained:
            self.network.standardizer.fit(self._present_states().raw(sample))
        self.plan(self.config, train, freeze_backbone=is_pretrained and self.config.backbone_lr_ratio == "auto")

    def plan(self, config: FinetuneConfig, examples: np.ndarray, freeze_backbone: bool) -> None:
        """Set up the next run of the loop, which goes on from the network's present weights."""
        self.frozen_states = self._present_states() if freeze_backbone else None
        largest_batch = _MAX_FROZEN_BATCH if freeze_backbone else DEFAULT_BATCH_SIZE
        auto_batch = min(max(_EPOCHS * len(examples) // _FROZEN_STEPS, DEFAULT_BATCH_SIZE), largest_batch)
        self._plan(config, examples, freeze_backbone, auto_batch)
        self.auto_steps = self._steps_for(_EPOCHS * len(examples), 8 * len(examples))

    def _present_states(self) -> FrozenStates:
        digest = backbone_digest(self.network)
        if digest not in self._states_by_backbone:
            self._states_by_backbone[digest] = FrozenStates(self.job, self.network, self.cutoffs)
        return self._states_by_backbone[digest]

    def arrays(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        cutoffs = self.cutoffs
        chosen = np.where(rows[:, 0] == PADDING, self.sampler.examples[0], rows[:, 0])
        if self.frozen_states:
            inputs = {"states": self.frozen_states.raw(chosen).numpy()}
        else:
            spec = self.network.spec
            end = cutoffs.end[chosen]
            max_events = spec.model.window * (_MAX_TUNED_VISIT_EVENTS if spec.visits_to_read else _MAX_TUNED_WINDOWS)
            bounds = np.maximum(cutoffs.first[chosen], end - max_events), end, cutoffs.time[chosen]
            inputs = history_inputs(self.sequences, *bounds, spec.model.window, spec.visits_to_read, share=False)
        targets = self.output.training_targets(cutoffs.label[chosen]).astype(np.float32)
        return inputs | {"context": cutoffs.context.take(chosen, axis=0), "targets": targets}

    def member_outputs(self, batch: Batch) -> Tensor:
        network = self.network
        states = network.standardizer(batch["states"]) if "states" in batch else network.pooled(batch)
        return network.member_outputs(states, batch["context"], batch.get("keep_head"))

    @torch.no_grad()
    def raw_outputs(self, examples: np.ndarray, world: World) -> np.ndarray:
        if not self.frozen_states:
            return target_outputs(self.network, self.sequences, self.cutoffs, examples, world)
        states = self.frozen_states.standardized(examples).numpy()
        return target_head_outputs(self.network, states, self.cutoffs.context[examples])
