"""The pretraining objective: any of `pretrain.objectives` together, on one backbone."""

import math

import numpy as np
import torch
from torch import Tensor

from txnflow.errors import ConfigError, DataError
from txnflow.features.periods import Periods
from txnflow.features.prepared import PERIODS_FILE, TOKENIZER, Sequences, WithheldEvents
from txnflow.features.tokenizer import Tokenizer
from txnflow.features.windows import Sampler, Stream, first_row_from, has_next
from txnflow.store.job import Job
from txnflow.training.engine.architecture import new_network
from txnflow.training.engine.devices import World
from txnflow.training.engine.inference import backbone_inputs, on_device, scoring_windows, within_memory
from txnflow.training.engine.objective import EvaluationSet, Objective
from txnflow.training.model.networks import Batch, PretrainedModel
from txnflow.training.objectives.next_event import NextEvent
from txnflow.training.objectives.next_items import NextItems, large_category_columns
from txnflow.training.objectives.pretext_tasks import (
    ContrastiveSlices,
    Limits,
    MaskedFields,
    PretextTask,
    PretrainingData,
    SpanSummary,
)

PRETEXTS: dict[str, type[PretextTask]] = {
    "future": SpanSummary,
    "past": SpanSummary,
    "next_items": NextItems,
    "contrastive": ContrastiveSlices,
    "masked": MaskedFields,
}
_EPOCHS = {"muon": 8, "adamw": 20}
"""For `steps: auto`. Muon reaches the same loss in about a third of the steps."""
_CONTRASTIVE_GROUP = 32
"""The contrastive objective compares this many windows, which therefore always share a forward pass."""


class PretrainingObjective(Objective):
    """The next event has a loss for each field, and these together count as much as another objective's one loss."""

    network: PretrainedModel
    sampler: Sampler
    monitor = "loss"

    def __init__(self, job: Job) -> None:
        prepared = job.inputs["prepare"]
        seed = job.config.seed
        periods = Periods.read(prepared / PERIODS_FILE)
        self.config = config = job.config.pretrain
        tokenizer = Tokenizer.read(prepared / TOKENIZER)
        item_columns = large_category_columns(tokenizer) if "next_items" in config.objectives else []
        objectives = [name for name in config.objectives if name != "next_items" or item_columns]
        if not objectives:
            raise ConfigError(
                "pretrain.objectives has only next_items, and no category has over 1,024 values. Add another objective."
            )
        head = {"max_classes": config.max_classes, "objectives": objectives, "item_columns": item_columns}
        self.network = new_network(job, PretrainedModel, **head)
        self.batch_size = self._batch_of_windows()
        if "contrastive" in objectives:
            self.group_size = min(self.batch_size, _CONTRASTIVE_GROUP)

        sequences = Sequences.open(prepared)
        entities = np.arange(sequences.entity[-1] + 1)
        withheld_from = WithheldEvents.of(prepared).limits(len(entities))
        if visits := self.network.spec.visits:
            # No visit may reach from one period into the next, or into withheld events.
            boundaries = [*periods.bounds("train"), *periods.bounds("validation")]
            breaks = [first_row_from(sequences, entities, withheld_from.clip(max=time)) for time in boundaries]
            sequences = visits.group(sequences, np.concatenate(breaks))
            self.has_fixed_shapes = False
        self._sequences = sequences
        self.evaluation_sets = {}
        self._limits = {}
        self._pretext_windows = {}
        samplers = {}
        for period, limit in self._evaluation_limits().items():
            rows = sequences.rows_between(*periods.bounds(period))
            rows = rows[sequences.time[rows] < withheld_from[sequences.entity[rows]]]
            windows = scoring_windows(self.network, sequences, rows)
            windows = windows[windows.end - windows.start > 1]
            if not len(windows):
                raise DataError(
                    f"No event in the {period} period follows another of its entity within model.lookback, so there "
                    "is nothing to pretrain on. Check data.entity, raise model.lookback, or set pretrain.steps: 0."
                )
            self.evaluation_sets[period] = EvaluationSet.draw(windows, limit, seed, rare=entities[:0])
            bounds = [withheld_from.clip(max=time) for time in periods.bounds(period)]
            starts, ends = (first_row_from(sequences, entities, time) for time in bounds)
            is_long_enough = ends - starts >= (2 if period == "train" else 1)
            stream = Stream.of(starts[is_long_enough], ends[is_long_enough])
            samplers[period] = sampler = Sampler(stream, self.network.spec.model.window, seed)
            count = sampler.windows_per_epoch
            if limit:
                count = min(count, math.ceil(config.pretext_eval_share * limit))
            self._limits[period] = Limits(bounds[1], ends)
            self._pretext_windows[period] = sampler.rows(0, math.ceil(count / self.group_size) * self.group_size)
        self.sampler = samplers["train"]
        epochs = _EPOCHS[config.optimizer]
        self.auto_steps = self._steps_for(epochs * self.sampler.windows_per_epoch, len(self.sampler.stream))

        span = periods.validation_start - periods.start
        data = PretrainingData(self.network, sequences, tokenizer, seed, span, self.group_size, self.sampler)
        self._next_event = NextEvent(data, self.evaluation_sets) if "next_event" in objectives else None
        self._pretexts = {name: PRETEXTS[name](data, name) for name in objectives if name in PRETEXTS}
        fields = self._next_event.field_names if self._next_event else []
        share = 1 / len(objectives) if self._pretexts else 1
        self.loss_names = [*fields, *(f"objective/{name}" for name in self._pretexts)]
        self.loss_shares = np.array([share / len(fields) for _ in fields] + [share for _ in self._pretexts])

    def weights(self, rows: np.ndarray) -> np.ndarray:
        return has_next(self._sequences, rows).astype(np.float32)

    def arrays(self, rows: np.ndarray, period: str = "train") -> dict[str, np.ndarray]:
        arrays = backbone_inputs(self._sequences, rows)
        for name, pretext in self._pretexts.items():
            arrays |= {f"{name}_{key}": array for key, array in pretext.arrays(rows, self._limits[period]).items()}
        if self._next_event:
            arrays |= self._next_event.arrays(rows)
        return arrays

    def losses(self, batch: Batch) -> Tensor:
        states = self._states(batch)
        if not self._next_event:
            return self._pretext_losses(states, batch)
        assert states is not None
        field_losses = self._next_event.losses(states, batch)
        return torch.cat([field_losses, self._pretext_losses(states, batch)]) if self._pretexts else field_losses

    def _states(self, batch: Batch) -> Tensor | None:
        needed = self._next_event or any(pretext.reads_states for pretext in self._pretexts.values())
        return self.network.states(batch) if needed else None

    def _pretext_losses(self, states: Tensor | None, batch: Batch) -> Tensor:
        losses = []
        for name, pretext in self._pretexts.items():
            inputs = {key.removeprefix(f"{name}_"): batch[key] for key in batch if key.startswith(f"{name}_")}
            losses.append(pretext.loss(states, inputs))
        return torch.stack(losses)

    def evaluate(self, period: str, world: World) -> dict[str, float]:
        metrics = self._next_event.evaluate(period, world) if self._next_event else {}
        if not self._pretexts:
            return metrics
        windows = self._pretext_windows[period]
        size = self.group_size if self.group_size > 1 else _CONTRASTIVE_GROUP
        sums = np.zeros(len(self._pretexts))

        def summed_losses(rows: np.ndarray) -> Tensor:
            batch = on_device(self.arrays(rows, period), self.network.device)
            return self._pretext_losses(self._states(batch), batch)[None]

        for start in range(world.rank * size, len(windows), world.size * size):
            sums += within_memory(summed_losses, windows[start : start + size]).sum(0).cpu().numpy()
        world.all_sum(sums)
        losses = {"next_event": metrics["loss"]} if metrics else {}
        losses |= zip(self._pretexts, (sums / windows.size).tolist(), strict=True)
        metrics["loss"] = sum(losses.values()) / len(losses)
        return metrics | {f"objective/{name}": loss for name, loss in losses.items()}

    def samples(self) -> list[dict[str, object]]:
        return self._next_event.samples() if self._next_event else []

    def baselines(self) -> dict[str, float]:
        return self._next_event.baselines(self.sampler) if self._next_event else {}
