"""The fine-tuning objective of a target with a label for each event."""

import math

import numpy as np
from torch import Tensor

from txnflow.config.stages import FinetuneConfig
from txnflow.errors import Stopped
from txnflow.features.cutoffs import TARGET_SPEC
from txnflow.features.event_targets import EventTargetSpec, LabelledEvents
from txnflow.features.windows import PADDING
from txnflow.prediction.anchors import EventTargetInputs
from txnflow.store.job import Job
from txnflow.training.engine.devices import World, setup_torch
from txnflow.training.engine.inference import (
    CPU,
    backbone_inputs,
    event_inputs,
    event_outputs,
    head_logits,
    head_states,
    on_device,
    scoring_windows,
)
from txnflow.training.engine.objective import DEFAULT_BATCH_SIZE
from txnflow.training.model.event_targets import EventTargetModel
from txnflow.training.model.networks import Batch
from txnflow.training.objectives.target import LabelledObjective

_ENCODING_SAMPLE_SIZE = 5_000
_STATE_GAIN = 0.1
_EPOCHS = 2
_FROZEN_STEPS = 500
_MAX_FROZEN_BATCH = 512
_MIN_STEPS = 300
_EXAMPLES_AT_ONCE = 1 << 12


class EventTargetObjective(LabelledObjective):
    """While the backbone is frozen, a batch brings its examples' states. Otherwise it brings a window for each."""

    network: EventTargetModel
    labelled: LabelledEvents

    def __init__(self, job: Job) -> None:
        folder = job.inputs["label"]
        spec = EventTargetSpec.read(folder / TARGET_SPEC)
        self._inputs = EventTargetInputs.open(folder)
        labelled = LabelledEvents.open(folder)
        super().__init__(job, EventTargetModel, spec, labelled, state_gain=_STATE_GAIN, short_list=spec.short_list)
        train = labelled.of_part("train")
        sample = train[:: 1 + len(train) // _ENCODING_SAMPLE_SIZE]
        correlates = self.output.correlates(labelled.label[sample])
        initial_state = self.output.initial_state(labelled.label[train])
        self.network.start_from(on_device(self._events(sample), CPU), correlates, *initial_state)
        self.network.to(setup_torch(job.config.runtime))
        self._states: np.ndarray | None = None
        self.plan(self.config, train, "pretrain" in job.inputs and self.config.backbone_lr_ratio == "auto")

    @property
    def is_frozen(self) -> bool:
        return self._states is not None

    def plan(self, config: FinetuneConfig, examples: np.ndarray, freeze_backbone: bool) -> None:
        """Set up the next run of the loop. A backbone that has been frozen stays so."""
        if freeze_backbone and not self.is_frozen:
            self._states = self._frozen_states()
        largest_batch = _MAX_FROZEN_BATCH if freeze_backbone else self._batch_of_windows()
        batch_size = min(max(_EPOCHS * len(examples) // _FROZEN_STEPS, DEFAULT_BATCH_SIZE), largest_batch)
        self._plan(config, examples, freeze_backbone, batch_size)
        self.auto_steps = self._steps_for(_EPOCHS * len(examples), 8 * len(examples), _MIN_STEPS)

    def _frozen_states(self) -> np.ndarray:
        """[examples, width], of which the test's are left at 0."""
        labelled = self.labelled
        reporter = self.job.reporter
        states = np.zeros((len(labelled.row), self.network.head_state_width), np.float16)
        fitted = np.flatnonzero(labelled.part < 2)
        for start in range(0, len(fitted), _EXAMPLES_AT_ONCE):
            reporter.progress(start, len(fitted), "reading histories")
            if reporter.stop_signal:
                raise Stopped(reporter.stop_signal)
            chosen = fitted[start : start + _EXAMPLES_AT_ONCE]
            states[chosen] = head_states(
                self.network, self._inputs.sequences, labelled.row[chosen], self.network.device
            )
        return states

    def _events(self, examples: np.ndarray) -> dict[str, np.ndarray]:
        return event_inputs(self._inputs.sequences, self._inputs.examples, examples, with_ngrams=True)

    def arrays(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        chosen = np.where(rows[:, 0] == PADDING, self.sampler.examples[0], rows[:, 0])
        arrays = {f"event_{name}": values for name, values in self._events(chosen).items()}
        arrays["targets"] = self.output.training_targets(self.labelled.label[chosen]).astype(np.float32)
        if self._states is not None:
            return arrays | {"states": self._states[chosen].astype(np.float32)}
        sequences = self._inputs.sequences
        event_rows = self.labelled.row[chosen, None]
        windows = scoring_windows(self.network, sequences, np.unique(event_rows))
        starts = windows.start[windows.first.searchsorted(event_rows, "right") - 1]
        window_rows = starts + np.arange(self.network.spec.model.window)
        arrays["is_event"] = (window_rows == event_rows).astype(np.float32)
        return arrays | backbone_inputs(sequences, np.where(window_rows <= event_rows, window_rows, PADDING))

    def member_outputs(self, batch: Batch) -> Tensor:
        states = batch.get("states")
        if states is None:
            states = self.network.states(batch, batch["is_event"][:, None])[:, 0]
        events = {name.removeprefix("event_"): values for name, values in batch.items() if name.startswith("event_")}
        return self.network.member_outputs(states, events, batch.get("keep_head"))

    def raw_outputs(self, examples: np.ndarray, world: World) -> np.ndarray:
        if self._states is None:
            inputs = self._inputs
            return event_outputs(self.network, inputs.sequences, inputs.examples, examples, world).astype(np.float64)
        chunks = np.array_split(examples, math.ceil(len(examples) / _EXAMPLES_AT_ONCE))
        return np.concatenate(
            [head_logits(self.network, self._states[chunk].astype(np.float32), self._events(chunk)) for chunk in chunks]
        )
