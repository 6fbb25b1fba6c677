"""The pretraining objective: predict each field of the next event."""

import math

import numpy as np
import torch
from torch import Tensor

from txnflow.training.config.stages import TrainingConfig
from txnflow.training.engine.devices import World
from txnflow.training.engine.inference import inputs, scoring_windows, states_of
from txnflow.training.engine.objective import SAMPLES, DropoutSites, EvaluationSet, most_windows, new_network
from txnflow.training.errors import DataError
from txnflow.training.features.periods import Periods
from txnflow.training.features.prepared import PERIODS_FILE, TOKENIZER, Sequences, Withheld
from txnflow.training.features.tokenizer import Tokenizer
from txnflow.training.features.windows import Sampler, Stream, first_row_from, positions
from txnflow.training.model.kernels import cross_entropy
from txnflow.training.model.networks import Batch, Network, NextEventModel
from txnflow.training.store.job import Job

_BASELINE_WINDOWS = 2_000


class NextEventObjective:
    monitor = "loss"
    higher_is_better = False
    dropout_sites: DropoutSites = {}
    backbone_lr_ratio = 1.0

    def __init__(self, job: Job) -> None:
        config, seed, prepared = job.config.pretrain, job.config.seed, job.inputs["prepare"]
        sequences, periods = Sequences.open(prepared), Periods.read(prepared / PERIODS_FILE)
        network = new_network(job, NextEventModel, max_classes=config.max_classes)
        self.config: TrainingConfig = config
        self.network: Network = network
        self._logits, self._classes = network.logits, network.spec.classes
        self._sequences, self._fields = sequences, Tokenizer.read(prepared / TOKENIZER).fields
        self.parts = [field.name for field in self._fields]

        entities = np.arange(sequences.entity[-1] + 1)
        limits = Withheld.of(prepared).limits(len(entities))
        starts, ends = (first_row_from(sequences, entities, limits.clip(max=time)) for time in periods.bounds("train"))
        has_a_next = ends - starts > 1
        self.sets: dict[str, EvaluationSet] = {}
        for period, batches in (("train", config.train_eval_batches), ("validation", config.eval_batches)):
            rows = sequences.rows_between(*periods.bounds(period))
            windows = scoring_windows(network, sequences, rows[sequences.time[rows] < limits[sequences.entity[rows]]])
            windows = windows[windows.end - windows.start > 1]
            if not len(windows):
                raise DataError(
                    f"No event in the {period} period follows another of its entity within model.lookback, so there "
                    "is nothing to pretrain on. Check data.entity, raise model.lookback, or set pretrain.steps: 0."
                )
            self.sets[period] = EvaluationSet.draw(windows, most_windows(batches, config.batch_size), seed, starts[:0])
        self.sampler = Sampler(Stream.of(starts[has_a_next], ends[has_a_next]), network.spec.model.window, seed)

    def weights(self, rows: np.ndarray) -> np.ndarray:
        return (np.roll(positions(self._sequences, rows), -1, axis=1) > 0).astype(np.float32)

    def arrays(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        arrays = inputs(self._sequences, rows)
        return {**arrays, "targets": self._capped(np.roll(arrays["tokens"], -1, axis=1))}

    def losses(self, batch: Batch) -> Tensor:
        return (_cross_entropies(self.network(batch), batch["targets"]) * batch["weights"][..., None]).sum((0, 1))

    @torch.no_grad()
    def evaluate(self, period: str, world: World) -> dict[str, float]:
        rows = self.sets[period].rows
        sums = np.zeros((3, len(self.parts)))
        for places, states in states_of(self.network, self._sequences, rows, world, back=1):
            logits = self._logits(states)
            targets = torch.from_numpy(self._targets(rows[places])).to(states.device)
            guesses = torch.stack([field.argmax(-1) for field in logits], dim=-1)
            sums[0] += _cross_entropies(logits, targets).sum(0).cpu().numpy()
            sums[1] += (guesses == targets).sum(0).cpu().numpy()
            sums[2] += len(places)
        world.add_up(sums)
        losses, accuracies = sums[:2] / sums[2]
        metrics = {"loss": float(losses.mean())}
        for name, loss, accuracy in zip(self.parts, losses.tolist(), accuracies.tolist(), strict=True):
            perplexity = math.exp(min(loss, 700))
            metrics |= {f"loss/{name}": loss, f"perplexity/{name}": perplexity, f"accuracy/{name}": accuracy}
        return metrics

    @torch.no_grad()
    def samples(self) -> list[dict[str, object]]:
        rows = self._predictable("validation")
        rows = rows[:: max(1, len(rows) // SAMPLES)][:SAMPLES]
        samples: list[dict[str, object]] = []
        for places, states in states_of(self.network, self._sequences, rows, World(), back=1):
            chances = [field.softmax(-1).cpu() for field in self._logits(states)]
            for at, row in enumerate(rows[places].tolist()):
                for index, truth in enumerate(self._targets(np.array(row)).tolist()):
                    chance, guess = chances[index][at].max(0)
                    samples.append(
                        {
                            "row": row,
                            "field": self.parts[index],
                            "truth": self._describe(index, truth),
                            "prediction": self._describe(index, int(guess)),
                            "probability": round(float(chance), 4),
                        }
                    )
        return samples

    def baselines(self) -> dict[str, float]:
        """The validation loss of the training frequencies alone, and of those mixed with the last value."""
        seen = self.sampler.rows(0, min(_BASELINE_WINDOWS, self.sampler.windows_per_epoch))
        seen = seen[positions(self._sequences, seen) > 0]
        rows = self._predictable("validation")
        trained, truth = self._targets(seen), self._targets(rows)
        repeated, repeats = trained == self._targets(seen - 1), truth == self._targets(rows - 1)
        shares = np.linspace(0, 0.99, 34)[:, None]
        metrics = {}
        for index, name in enumerate(self.parts):
            counts = np.bincount(trained[:, index], minlength=self._classes[index]) + 0.5
            frequency = counts / counts.sum()
            fit = np.log(shares * repeated[:, index] + (1 - shares) * frequency[trained[:, index]]).mean(1)
            share, plain = shares[fit.argmax()], frequency[truth[:, index]]
            metrics[f"most_frequent/{name}"] = float(-np.log(plain).mean())
            metrics[f"same_as_last/{name}"] = float(-np.log(share * repeats[:, index] + (1 - share) * plain).mean())
        return metrics

    def _predictable(self, period: str) -> np.ndarray:
        rows = self.sets[period].rows
        windows = scoring_windows(self.network, self._sequences, rows)
        return np.setdiff1d(rows, windows.first[windows.first == windows.start])

    def _targets(self, rows: np.ndarray) -> np.ndarray:
        return self._capped(self._sequences.tokens[rows])

    def _capped(self, tokens: np.ndarray) -> np.ndarray:
        return np.minimum(tokens, np.array(self._classes) - 1)

    def _describe(self, index: int, token: int) -> str:
        field = self._fields[index]
        return "another value" if token + 1 == self._classes[index] < field.size else field.describe(token)


def _cross_entropies(logits: tuple[Tensor, ...], targets: Tensor) -> Tensor:
    """[..., fields], from each field's [..., classes] logits."""
    return torch.stack([cross_entropy(*field) for field in zip(logits, targets.unbind(-1), strict=True)], dim=-1)
