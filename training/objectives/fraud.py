"""The fine-tuning objective: is this event a fraud?"""

import math

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from txnflow.config.stages import TrainingConfig
from txnflow.features.periods import Periods
from txnflow.features.prepared import PERIODS_FILE, UNKNOWN, Examples, Sequences
from txnflow.features.windows import PADDING, RandomStream, Sampler, Stream, first_row_from, window_uniforms
from txnflow.prediction.calibration import fit_logistic
from txnflow.prediction.outputs import Binary
from txnflow.store.job import Job
from txnflow.training.engine.devices import World
from txnflow.training.engine.inference import CPU, event_inputs, inputs, on_device, predictions, scoring_windows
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
from txnflow.training.model.networks import Batch, FraudModel, Network

_STANDARDISED_ON = 50_000
_EPOCHS, _FEWEST_STEPS = 20, 500
_CALIBRATED = "calibrated_loss"
_OUTPUT = Binary("average_precision")


class FraudObjective:
    """Every event is an example, so an example's number is its row.

    The head trains on a quarter of each window, in which frauds come first, since most other events teach little.
    """

    together = 1
    shares: list[float] | None = None

    def __init__(self, job: Job) -> None:
        config, seed, prepared = job.config.finetune, job.config.seed, job.inputs["prepare"]
        sequences, examples = Sequences.open(prepared), Examples.open(prepared)
        periods, length = Periods.read(prepared / PERIODS_FILE), job.config.model.window
        train = examples.to_fit(*periods.bounds("train"))
        frauds = train[examples.target[train] == 1]
        network = new_network(job, FraudModel, context=examples.context.shape[1], **head_of(config, len(frauds)))
        self.config: TrainingConfig = config
        self.network: Network = network
        self.monitor, self.higher_is_better = _CALIBRATED, False
        self.dropout_sites = head_dropout(config, network.spec)
        self.backbone_rate = backbone_rate(job)
        self.parts = ["fraud"]
        self._sequences, self._examples, self._members, self._seed = sequences, examples, network.member_logits, seed
        self._asked = max(length // 4, 2)
        self.sets: dict[str, EvaluationSet] = {}
        for period, batches in (("train", config.train_eval_batches), ("validation", config.eval_batches)):
            rows = train if period == "train" else examples.to_fit(*periods.bounds(period))
            most, rare = most_windows(batches, config.batch_size), rows[examples.target[rows] == 1]
            drawn = EvaluationSet.draw(scoring_windows(network, sequences, rows), most, seed, rare)
            known = examples.target[drawn.rows] != UNKNOWN
            self.sets[period] = EvaluationSet(drawn.rows[known], drawn.weights[known])
        stream = _labelled_stream(sequences, train, periods.start, length // 2)
        self.sampler = Sampler(stream, length, seed, stream.places_of(frauds), config.fraud_share)
        self.steps = suitable_steps(config, self.sampler.windows_per_epoch, _EPOCHS, len(train), _FEWEST_STEPS)

        sample = train[:: 1 + len(train) // _STANDARDISED_ON]
        sample = sample[:: 1 + len(sample) // 6_000]
        # Frauds are added so that the piecewise-linear encoding has bins where they are.
        sample = np.append(sample, _evenly(frauds, len(sample) // 2 + 1))
        features = network.features(on_device(event_inputs(sequences, examples, sample), CPU)).numpy()
        network.trainable_head.pieces.fit(
            features, examples.target[sample, None] == 1, min(4 * len(frauds), len(sample))
        )

    def weights(self, rows: np.ndarray) -> np.ndarray:
        return ((self._examples.target[rows] != UNKNOWN) & (rows != PADDING)).astype(np.float32)

    def arrays(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        present = np.where(rows == PADDING, self.sampler.stream.starts[0], rows)
        arrays, shares = inputs(self._sequences, rows), self.weights(rows)
        if self._asked < rows.shape[1]:
            places, shares = self._choose(rows, shares * (1 + (self._examples.target[present] == 1)))
            arrays["asked"] = (places[..., None] == np.arange(rows.shape[1])).astype(np.float32)
            present = np.take_along_axis(present, places, axis=1)
        own = event_inputs(self._sequences, self._examples, present)
        targets = (self._examples.target[present] == 1).astype(np.float32)
        return (
            arrays | {f"asked_{name}": values for name, values in own.items()} | {"targets": targets, "shares": shares}
        )

    def _choose(self, rows: np.ndarray, kind: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Some places in each window, and weights by which they stand for all. Kinds: 0 unknown, 1 genuine, 2 fraud."""
        chance = window_uniforms(self._sequences, rows, rows.shape[1], self._seed, RandomStream.ASKED)
        turn = np.argsort(np.argsort(chance - (kind == 2), axis=1), axis=1)  # frauds have the first turns
        is_first = (kind == 2) & (turn < self._asked // 2)
        places = np.argsort(chance + 2 * (kind != 1) + (kind == 0) - 4 * is_first, axis=1)[:, : self._asked]
        chosen, shares = np.take_along_axis(kind, places, axis=1), np.zeros(places.shape, np.float32)
        for each in (1, 2):
            counts = [(kinds == each).sum(axis=1, keepdims=True) for kinds in (kind, chosen)]
            shares += (chosen == each) * counts[0] / counts[1].clip(1)
        return places, shares

    def losses(self, batch: Batch) -> Tensor:
        states = self.network.states(batch)
        states = batch["asked"] @ states if "asked" in batch else states  # a product, whose gradient needs no scatter
        events = {name: batch[f"asked_{name}"] for name in ("tokens", "values", "context")}
        logits = self._members(states, events, batch.get("keep_head"))
        targets, shares = batch["targets"][..., None].expand_as(logits), batch["shares"][..., None] / logits.shape[-1]
        return F.binary_cross_entropy_with_logits(logits, targets, shares, reduction="sum")[None]

    def evaluate(self, period: str, world: World) -> dict[str, float]:
        chosen = self.sets[period]
        logits = predictions(self.network, self._sequences, self._examples, chosen.rows, world)
        if not np.isfinite(logits).all():
            return dict.fromkeys(["loss", "accuracy", "average_precision", self.monitor], math.nan)
        truth = self._examples.target[chosen.rows] == 1
        logits = logits.astype(np.float64)
        figures = _OUTPUT.figures(truth, _OUTPUT.link(logits), chosen.weights)
        return {
            "loss": float(np.average(_OUTPUT.losses(logits, truth), weights=chosen.weights)),
            "accuracy": float(np.average((logits > 0) == truth, weights=chosen.weights)),
            "average_precision": figures["average_precision"] or 0.0,
            _CALIBRATED: _calibrated_loss(logits, truth, chosen.weights),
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


def _evenly(rows: np.ndarray, count: int) -> np.ndarray:
    return rows[np.arange(count) * len(rows) // count]


def _calibrated_loss(logits: np.ndarray, truth: np.ndarray, weights: np.ndarray) -> float:
    """The log loss after the best shift and scale: steadier than average precision, and blind to `fraud_share`."""
    centred = logits - logits[truth].mean()
    _, _, summed_loss = fit_logistic(centred, truth, weights, weights[truth].sum(), start=(1, 0))
    return summed_loss / float(weights.sum())


def _labelled_stream(sequences: Sequences, labelled: np.ndarray, start: int, lead: int) -> Stream:
    """Each entity from its first labelled event to its last, after up to `lead` earlier events."""
    entity = sequences.entity[labelled]
    opens = np.append(True, entity[1:] != entity[:-1])
    earliest = first_row_from(sequences, entity[opens], start)
    return Stream.of(np.maximum(labelled[opens] - lead, earliest), labelled[np.roll(opens, -1)] + 1)
