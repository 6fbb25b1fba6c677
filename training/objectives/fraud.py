"""The fine-tuning objective: is this event a fraud?"""

import math

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from txnflow.training.config.stages import TrainingConfig
from txnflow.training.engine.devices import World
from txnflow.training.engine.inference import inputs, predictions, scoring_windows
from txnflow.training.engine.objective import SAMPLES, EvaluationSet, most_windows, new_network
from txnflow.training.features.periods import Periods
from txnflow.training.features.prepared import PERIODS_FILE, UNKNOWN, Examples, Sequences
from txnflow.training.features.windows import PADDING, Sampler, Stream, first_row_from
from txnflow.training.model.networks import Batch, FraudModel, Network
from txnflow.training.store.job import Job

_STANDARDISED_ON = 50_000


class FraudObjective:
    """Every event is an example, so an example's number is its row, and a window trains on all of its events."""

    monitor = "average_precision"
    higher_is_better = True

    def __init__(self, job: Job) -> None:
        config, seed, prepared = job.config.finetune, job.config.seed, job.inputs["prepare"]
        sequences, examples = Sequences.open(prepared), Examples.open(prepared)
        periods = Periods.read(prepared / PERIODS_FILE)
        network = new_network(job, FraudModel, context=examples.context.shape[1], head_width=config.head_width)
        self.config: TrainingConfig = config
        self.network: Network = network
        self.dropout_sites = {"keep_head": (config.head_dropout, (1, config.head_width))}
        self.backbone_lr_ratio = config.backbone_lr_ratio if "pretrain" in job.inputs else 1.0
        self.parts = ["fraud"]
        self._sequences, self._examples = sequences, examples
        self.sets: dict[str, EvaluationSet] = {}
        for period, batches in (("train", config.train_eval_batches), ("validation", config.eval_batches)):
            rows = examples.to_fit(*periods.bounds(period))
            frauds = rows[examples.target[rows] == 1]
            most = most_windows(batches, config.batch_size)
            drawn = EvaluationSet.draw(scoring_windows(network, sequences, rows), most, seed, frauds)
            known = examples.target[drawn.rows] != UNKNOWN
            self.sets[period] = EvaluationSet(drawn.rows[known], drawn.weights[known])
            if period == "train":
                network.head.standardise(examples.context[rows[:: 1 + len(rows) // _STANDARDISED_ON]])
                length = network.spec.model.window
                stream = _labelled_stream(sequences, rows, periods.start, length // 2)
                self.sampler = Sampler(stream, length, seed, stream.places_of(frauds), config.fraud_share)

    def weights(self, rows: np.ndarray) -> np.ndarray:
        return ((self._examples.target[rows] != UNKNOWN) & (rows != PADDING)).astype(np.float32)

    def arrays(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        present = np.where(rows == PADDING, self.sampler.stream.starts[0], rows)
        return {
            **inputs(self._sequences, rows),
            "context": self._examples.context.take(present, axis=0),
            "targets": (self._examples.target[present] == 1).astype(np.float32),
        }

    def losses(self, batch: Batch) -> Tensor:
        logits = self.network(batch)
        return F.binary_cross_entropy_with_logits(logits, batch["targets"], batch["weights"], reduction="sum")[None]

    def evaluate(self, period: str, world: World) -> dict[str, float]:
        from sklearn.metrics import average_precision_score  # takes a second, which pretraining need not wait

        chosen = self.sets[period]
        logits = predictions(self.network, self._sequences, self._examples, chosen.rows, world)
        if not np.isfinite(logits).all():
            return dict.fromkeys(["loss", "accuracy", "average_precision"], math.nan)
        truth = self._examples.target[chosen.rows] == 1
        return {
            "loss": float(np.average(np.logaddexp(0, np.where(truth, -logits, logits)), weights=chosen.weights)),
            "accuracy": float(np.average((logits > 0) == truth, weights=chosen.weights)),
            "average_precision": float(average_precision_score(truth, logits, sample_weight=chosen.weights)),
        }

    def samples(self) -> list[dict[str, object]]:
        rows, target = self.sets["validation"].rows, self._examples.target
        halves = [rows[target[rows] == label] for label in (0, 1)]
        rows = np.sort(np.concatenate([half[:: max(1, 2 * len(half) // SAMPLES)][: SAMPLES // 2] for half in halves]))
        logits = predictions(self.network, self._sequences, self._examples, rows, World())
        return [
            {"row": row, "truth": int(target[row]), "prediction": round((1 + math.tanh(logit / 2)) / 2, 4)}
            for row, logit in zip(rows.tolist(), logits.tolist(), strict=True)
        ]

    def baselines(self) -> dict[str, float]:
        chosen = self.sets["validation"]
        return {"base_rate": float(np.average(self._examples.target[chosen.rows], weights=chosen.weights))}


def _labelled_stream(sequences: Sequences, labelled: np.ndarray, start: int, lead: int) -> Stream:
    """Each entity from its first labelled event to its last, after up to `lead` earlier events."""
    entity = sequences.entity[labelled]
    opens = np.append(True, entity[1:] != entity[:-1])
    earliest = first_row_from(sequences, entity[opens], start)
    return Stream.of(np.maximum(labelled[opens] - lead, earliest), labelled[np.roll(opens, -1)] + 1)
