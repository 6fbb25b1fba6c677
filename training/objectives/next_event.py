"""Pretraining by predicting each field of the next event."""

import math

import numpy as np
import torch
from torch import Tensor

from txnflow.features.prepared import Sequences
from txnflow.features.tokenizer import Tokenizer
from txnflow.features.windows import Sampler, positions
from txnflow.training.engine.devices import World
from txnflow.training.engine.inference import scoring_windows, states_of
from txnflow.training.engine.objective import SAMPLES, EvaluationSet
from txnflow.training.model.kernels import cross_entropies
from txnflow.training.model.networks import Batch, PretrainedModel

_BASELINE_WINDOWS = 2_000


class NextEvent:
    def __init__(
        self, network: PretrainedModel, sequences: Sequences, tokenizer: Tokenizer, sets: dict[str, EvaluationSet]
    ) -> None:
        self.network, self.sets, self._sequences, self._fields = network, sets, sequences, tokenizer.fields
        self._logits, self._classes = network.logits, network.spec.classes
        self.parts = [field.name for field in self._fields]

    def targets(self, tokens: np.ndarray) -> np.ndarray:
        return self._capped(np.roll(tokens, -1, axis=1))

    def losses(self, states: Tensor, batch: Batch) -> Tensor:
        """[fields]."""
        return self.network.next_event(states, batch["targets"][..., None, :], batch["weights"])[0]

    @torch.no_grad()
    def evaluate(self, period: str, world: World) -> dict[str, float]:
        rows = self.sets[period].rows
        sums = np.zeros((3, len(self.parts)))
        for places, states in states_of(self.network, self._sequences, rows, world, back=1):
            logits = self._logits(states)
            targets = torch.from_numpy(self._targets(rows[places])).to(states.device)
            guesses = torch.stack([field.argmax(-1) for field in logits], dim=-1)
            sums[0] += cross_entropies(logits, targets).sum(0).cpu().numpy()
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

    def baselines(self, sampler: Sampler) -> dict[str, float]:
        """The validation loss of the training frequencies alone, and of those mixed with the last value."""
        seen = sampler.rows(0, min(_BASELINE_WINDOWS, sampler.windows_per_epoch))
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
