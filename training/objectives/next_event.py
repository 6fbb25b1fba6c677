"""Pretraining by predicting each field of the next event, or of the next visit's events."""

import math

import numpy as np
import torch
from torch import Tensor

from txnflow.features.windows import RandomStream, Sampler, fill_padding, positions, window_uniforms
from txnflow.training.engine.devices import World
from txnflow.training.engine.inference import hidden_states, scoring_windows
from txnflow.training.engine.objective import SAMPLES, EvaluationSet
from txnflow.training.model.kernels import cross_entropies
from txnflow.training.model.networks import Batch
from txnflow.training.objectives.pretext_tasks import PretrainingData

_BASELINE_WINDOWS = 2_000
_VISIT_DRAWS = 4


class NextEvent:
    def __init__(self, data: PretrainingData, evaluation_sets: dict[str, EvaluationSet]) -> None:
        self._data = data
        self._network = data.network
        self._sequences = data.sequences
        self._evaluation_sets = evaluation_sets
        self.field_names = [field.name for field in data.fields]

    def arrays(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """[windows, length, draws, fields] tokens of a few events of each next visit. Next events are in the inputs."""
        if not self._network.spec.visits:
            return {}
        next_rows = np.roll(fill_padding(rows), -1, axis=1)[..., None]
        count = rows.shape[1] * _VISIT_DRAWS
        uniforms = window_uniforms(self._sequences, rows, count, self._data.seed, RandomStream.NEXT_EVENT)
        return {"targets": self._sequences.draw_tokens(next_rows, uniforms.reshape(*rows.shape, _VISIT_DRAWS))}

    def losses(self, states: Tensor, batch: Batch) -> Tensor:
        """A loss for each field."""
        network = self._network
        tokens = batch["targets"] if network.spec.visits else batch["tokens"].roll(-1, dims=1)[:, :, None]
        return network.next_event(states, network.classes_of(tokens), batch["weights"])[0]

    def evaluate(self, period: str, world: World) -> dict[str, float]:
        rows = self._evaluation_sets[period].rows
        sums = np.zeros((3, len(self.field_names)))  # of the losses, the correct predictions and the events
        for indices, states in hidden_states(self._network, self._sequences, rows, world, back=1):
            logits = self._network.logits(states)
            targets = torch.from_numpy(self._classes_at(rows[indices])).to(states.device)
            predictions = torch.stack([field.argmax(-1) for field in logits], dim=-1)
            sums[0] += cross_entropies(logits, targets).sum(0).cpu().numpy()
            sums[1] += (predictions == targets).sum(0).cpu().numpy()
            sums[2] += len(indices)
        world.all_sum(sums)
        losses, accuracies = sums[:2] / sums[2]
        metrics = {"loss": float(losses.mean())}
        for name, loss, accuracy in zip(self.field_names, losses.tolist(), accuracies.tolist(), strict=True):
            perplexity = math.exp(min(loss, 700))
            metrics |= {f"loss/{name}": loss, f"perplexity/{name}": perplexity, f"accuracy/{name}": accuracy}
        return metrics

    def samples(self) -> list[dict[str, object]]:
        rows = self._predictable_validation_rows()
        rows = rows[:: max(1, len(rows) // SAMPLES)][:SAMPLES]
        samples: list[dict[str, object]] = []
        for indices, states in hidden_states(self._network, self._sequences, rows, World(), back=1):
            probabilities = [field.softmax(-1).cpu() for field in self._network.logits(states)]
            for position, row in enumerate(rows[indices].tolist()):
                for index, truth in enumerate(self._classes_at(np.array(row)).tolist()):
                    probability, prediction = probabilities[index][position].max(0)
                    samples.append(
                        {
                            "row": row,
                            "field": self.field_names[index],
                            "truth": self._describe(index, truth),
                            "prediction": self._describe(index, int(prediction)),
                            "probability": round(float(probability), 4),
                        }
                    )
        return samples

    def baselines(self, sampler: Sampler) -> dict[str, float]:
        """The validation loss of the training frequencies alone, and of those mixed with the last value."""
        train_rows = sampler.rows(0, min(_BASELINE_WINDOWS, sampler.windows_per_epoch))
        train_rows = train_rows[positions(self._sequences, train_rows) > 0]
        rows = self._predictable_validation_rows()
        train = self._classes_at(train_rows)
        train_repeats = train == self._classes_at(train_rows - 1)
        truth = self._classes_at(rows)
        repeats = truth == self._classes_at(rows - 1)
        shares = np.linspace(0, 0.99, 34)[:, None]
        metrics = {}
        for index, name in enumerate(self.field_names):
            counts = np.bincount(train[:, index], minlength=self._network.spec.classes[index]) + 0.5
            frequency = counts / counts.sum()
            likelihoods = shares * train_repeats[:, index] + (1 - shares) * frequency[train[:, index]]
            share = shares[np.log(likelihoods).mean(1).argmax()]
            prior = frequency[truth[:, index]]
            metrics[f"most_frequent/{name}"] = float(-np.log(prior).mean())
            metrics[f"same_as_last/{name}"] = float(-np.log(share * repeats[:, index] + (1 - share) * prior).mean())
        return metrics

    def _predictable_validation_rows(self) -> np.ndarray:
        """An event that opens its window has no earlier state to be predicted from."""
        rows = self._evaluation_sets["validation"].rows
        windows = scoring_windows(self._network, self._sequences, rows)
        return np.setdiff1d(rows, windows.first[windows.first == windows.start])

    def _classes_at(self, rows: np.ndarray) -> np.ndarray:
        return np.minimum(self._sequences.tokens.take(rows, axis=0), np.array(self._network.spec.classes) - 1)

    def _describe(self, index: int, token: int) -> str:
        field = self._data.fields[index]
        return "another value" if token + 1 == self._network.spec.classes[index] < field.size else field.describe(token)
