"""The pretraining objective: any of `pretrain.objectives` together, on one backbone."""

import numpy as np
import torch
from torch import Tensor

from txnflow.config.stages import TrainingConfig
from txnflow.errors import DataError
from txnflow.features.periods import Periods
from txnflow.features.prepared import PERIODS_FILE, TOKENIZER, Sequences, WithheldEvents
from txnflow.features.tokenizer import Tokenizer
from txnflow.features.windows import Sampler, Stream, first_row_from, positions
from txnflow.store.job import Job
from txnflow.training.engine.devices import World
from txnflow.training.engine.inference import inputs, on_device, scoring_windows, within_memory
from txnflow.training.engine.objective import DropoutSites, EvaluationSet, most_windows, new_network, suitable_steps
from txnflow.training.model.networks import Batch, Network, PretrainedModel
from txnflow.training.objectives.next_event import NextEvent
from txnflow.training.objectives.pretext_tasks import PRETEXTS, Learnable

_EPOCHS = 20
_COMPARED = 32


class PretrainingObjective:
    """The next event has a loss for each field, which together count as much as another objective's one."""

    monitor = "loss"
    higher_is_better = False
    dropout_sites: DropoutSites = {}
    backbone_rate = 1.0, 0.0

    def __init__(self, job: Job) -> None:
        config, seed, prepared = job.config.pretrain, job.config.seed, job.inputs["prepare"]
        sequences, periods = Sequences.open(prepared), Periods.read(prepared / PERIODS_FILE)
        network = new_network(job, PretrainedModel, max_classes=config.max_classes, objectives=config.objectives)
        self.config: TrainingConfig = config
        self.network: Network = network
        self.together = min(config.batch_size, _COMPARED) if "contrastive" in config.objectives else 1
        self._sequences, tokenizer = sequences, Tokenizer.read(prepared / TOKENIZER)

        entities = np.arange(sequences.entity[-1] + 1)
        limits = WithheldEvents.of(prepared).limits(len(entities))
        self.sets: dict[str, EvaluationSet] = {}
        self._limits, self._windows = {}, {}
        for period, batches in (("validation", config.eval_batches), ("train", config.train_eval_batches)):
            rows, most = sequences.rows_between(*periods.bounds(period)), most_windows(batches, config.batch_size)
            windows = scoring_windows(network, sequences, rows[sequences.time[rows] < limits[sequences.entity[rows]]])
            windows = windows[windows.end - windows.start > 1]
            if not len(windows):
                raise DataError(
                    f"No event in the {period} period follows another of its entity within model.lookback, so there "
                    "is nothing to pretrain on. Check data.entity, raise model.lookback, or set pretrain.steps: 0."
                )
            self.sets[period] = EvaluationSet.draw(windows, most, seed, entities[:0])
            bounds = [limits.clip(max=time) for time in periods.bounds(period)]
            starts, ends = (first_row_from(sequences, entities, time) for time in bounds)
            kept = ends - starts > (period == "train")
            self.sampler = Sampler(Stream.of(starts[kept], ends[kept]), network.spec.model.window, seed)
            count = min(self.sampler.windows_per_epoch, most or self.sampler.windows_per_epoch)
            self._limits[period] = bounds[1]
            self._windows[period] = self.sampler.rows(0, -(-count // self.together) * self.together)
        self.steps = suitable_steps(config, self.sampler.windows_per_epoch, _EPOCHS, len(self.sampler.stream))

        self._next = NextEvent(network, sequences, tokenizer, self.sets) if "next_event" in config.objectives else None
        span = periods.validation_start - periods.start
        learnable = Learnable(network, sequences, tokenizer, seed, span, self.together)
        self._pretexts = {name: PRETEXTS[name](learnable, name) for name in config.objectives if name in PRETEXTS}
        fields, share = self._next.parts if self._next else [], 1 / len(config.objectives)
        self.parts = [*fields, *(f"objective/{name}" for name in self._pretexts)]
        self.shares = [share / len(fields) for _ in fields] + [share] * len(self._pretexts) if self._pretexts else None

    def weights(self, rows: np.ndarray) -> np.ndarray:
        return (np.roll(positions(self._sequences, rows), -1, axis=1) > 0).astype(np.float32)

    def arrays(self, rows: np.ndarray, period: str = "train") -> dict[str, np.ndarray]:
        arrays = inputs(self._sequences, rows)
        for name, pretext in self._pretexts.items():
            arrays |= {f"{name}_{key}": each for key, each in pretext.arrays(rows, self._limits[period]).items()}
        return arrays | ({"targets": self._next.targets(arrays["tokens"])} if self._next else {})

    def losses(self, batch: Batch) -> Tensor:
        states = self._states(batch)
        if not self._next:
            return self._pretext_losses(states, batch)
        assert states is not None
        fields = self._next.losses(states, batch)
        return torch.cat([fields, self._pretext_losses(states, batch)]) if self._pretexts else fields

    def _states(self, batch: Batch) -> Tensor | None:
        needed = self._next or {"future", "past"} & self._pretexts.keys()
        return self.network.states(batch) if needed else None

    def _pretext_losses(self, states: Tensor | None, batch: Batch) -> Tensor:
        def own(name: str) -> Batch:
            return {key.removeprefix(f"{name}_"): each for key, each in batch.items() if key.startswith(f"{name}_")}

        return torch.stack([pretext.loss(states, own(name)) for name, pretext in self._pretexts.items()])

    @torch.no_grad()
    def evaluate(self, period: str, world: World) -> dict[str, float]:
        metrics = self._next.evaluate(period, world) if self._next else {}
        if not self._pretexts:
            return metrics
        device, windows = self.network.device, self._windows[period]
        size = self.together if self.together > 1 else _COMPARED
        sums = np.zeros(len(self._pretexts))

        def summed(rows: np.ndarray) -> Tensor:
            batch = on_device(self.arrays(rows, period), device)
            return self._pretext_losses(self._states(batch), batch)[None]

        for start in range(world.rank * size, len(windows), world.size * size):
            sums += within_memory(summed, windows[start : start + size]).sum(0).cpu().numpy()
        world.add_up(sums)
        losses = {"next_event": metrics["loss"]} if metrics else {}
        losses |= zip(self._pretexts, (sums / windows.size).tolist(), strict=True)
        return metrics | {"loss": sum(losses.values()) / len(losses)} | {f"objective/{n}": v for n, v in losses.items()}

    def samples(self) -> list[dict[str, object]]:
        return self._next.samples() if self._next else []

    def baselines(self) -> dict[str, float]:
        return self._next.baselines(self.sampler) if self._next else {}
