"""The fine-tuning objective: is this event a fraud?"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from txnflow.config.stages import FinetuneConfig
from txnflow.features.feature_groups import feature_specs, prepared_groups
from txnflow.features.periods import Periods
from txnflow.features.prepared import PERIODS_FILE, UNKNOWN, Examples, Sequences
from txnflow.features.spec import Tier
from txnflow.features.windows import PADDING, RandomStream, Sampler, Stream, first_row_from, window_uniforms
from txnflow.prediction.calibration import fit_logistic
from txnflow.prediction.outputs import Binary
from txnflow.store.job import Job
from txnflow.training.engine.devices import World
from txnflow.training.engine.inference import (
    CPU,
    backbone_inputs,
    event_inputs,
    event_outputs,
    hidden_states,
    on_device,
    scoring_windows,
)
from txnflow.training.engine.objective import SAMPLES, EvaluationSet, FineTuningObjective
from txnflow.training.model.networks import Batch, FraudModel
from txnflow.training.model.spec import NETWORK, NetworkSpec

_EPOCHS = 20
_MIN_STEPS = 500
_STATE_GAIN = 0.1
_DETAIL_GAIN = 0.1
"""Detailed aggregates are most of the inputs, and together they nearly identify an event, so they are learnt slowly."""
_MAX_KEPT_NUMBERS = 1 << 25
_NO_LABEL, _GENUINE, _FRAUD = range(3)
_OUTPUT = Binary("average_precision")


class FraudObjective(FineTuningObjective):
    """Every event is an example, so an example's number is its row.

    The head trains on a quarter of each window, in which frauds come first, since most other events teach little.
    """

    network: FraudModel
    sampler: Sampler
    monitor = "calibrated_loss"
    loss_names = ["fraud"]

    def __init__(self, job: Job) -> None:
        prepared = job.inputs["prepare"]
        self._split = Periods.read(prepared / PERIODS_FILE)
        self._seed = job.config.seed
        self._sequences = sequences = Sequences.open(prepared)
        self._examples = examples = Examples.open(prepared)
        self._events_per_window = max(job.config.model.max_window // 4, 2)
        train = examples.to_fit(*self._split.bounds("train"))
        frauds = train[examples.target[train] == 1]
        head = {"context": examples.context.shape[1], "state_gain": _STATE_GAIN, **_surprise_spec(job)}
        super().__init__(job, FraudModel, len(frauds), **head)
        self.plan(self.config, ("train",))

        sample = train[:: 1 + len(train) // 50_000]
        sample = sample[:: 1 + len(sample) // 6_000]
        # Frauds are added so that the piecewise-linear encoding has bins where they are.
        sample = np.append(sample, _evenly_spaced(frauds, len(sample) // 2 + 1))
        features = self.network.features(on_device(event_inputs(sequences, examples, sample), CPU)).numpy()
        effective_size = min(4 * len(frauds), len(sample))
        context_tiers = [feature.tier for feature in feature_specs(prepared_groups(job.config, prepared))]
        tiers = np.array([Tier.COLUMN] * sequences.tokens.shape[1] + context_tiers)
        priors = np.where(tiers >= Tier.DETAIL, _DETAIL_GAIN, 1)
        self.network.trainable_head.pieces.fit(features, examples.target[sample, None] == 1, effective_size, priors)

    def plan(self, config: FinetuneConfig, periods: tuple[str, ...]) -> None:
        """Set up the next run of the loop, whose batches are drawn from the labelled events of `periods`."""
        self.config = config
        sequences = self._sequences
        target = self._examples.target
        limits = self._evaluation_limits()
        period_rows = {period: self._examples.to_fit(*self._split.bounds(period)) for period in limits}
        self.evaluation_sets = {}
        self._frozen_states: dict[str, list[tuple[np.ndarray, Tensor]]] = {}
        for period, rows in period_rows.items():
            windows = scoring_windows(self.network, sequences, rows)
            subset = EvaluationSet.draw(windows, limits[period], self._seed, rare=rows[target[rows] == 1])
            known = target[subset.rows] != UNKNOWN
            self.evaluation_sets[period] = EvaluationSet(subset.rows[known], subset.weights[known])
        length = self.job.config.model.max_window
        labelled = np.sort(np.concatenate([period_rows[period] for period in periods]))
        stream = _labelled_stream(sequences, labelled, self._split.start, length // 2)
        fraud_places = stream.places_of(labelled[target[labelled] == 1])
        self.sampler = Sampler(stream, length, self._seed, fraud_places, config.fraud_share)
        self.auto_steps = self._steps_for(_EPOCHS * self.sampler.windows_per_epoch, len(labelled), _MIN_STEPS)

    def weights(self, rows: np.ndarray) -> np.ndarray:
        return ((self._examples.target.take(rows) != UNKNOWN) & (rows != PADDING)).astype(np.float32)

    def arrays(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        head_rows = np.where(rows == PADDING, self.sampler.stream.starts[0], rows)
        indices, weights = self._subsample(rows, self.weights(rows) * (1 + (self._examples.target[head_rows] == 1)))
        arrays = backbone_inputs(self._sequences, rows) | {"asked": indices}
        head_rows = np.take_along_axis(head_rows, indices, axis=1)
        for name, values in event_inputs(self._sequences, self._examples, head_rows).items():
            arrays[f"asked_{name}"] = values
        return arrays | {"targets": (self._examples.target[head_rows] == 1).astype(np.float32), "shares": weights}

    def _subsample(self, rows: np.ndarray, strata: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A stratified sample of indices in each window, and the weights by which they stand for the whole window."""
        count = self._events_per_window
        uniforms = window_uniforms(self._sequences, rows, rows.shape[1], self._seed, RandomStream.ASKED)
        has_priority = strata == _FRAUD
        crowded = np.flatnonzero(has_priority.sum(axis=1) > count // 2)
        ranks = (uniforms[crowded] - has_priority[crowded]).argsort(axis=1).argsort(axis=1)  # frauds come first
        has_priority[crowded] &= ranks < count // 2
        sort_keys = uniforms + 2 * (strata != _GENUINE) + (strata == _NO_LABEL) - 4 * has_priority
        indices = np.argsort(sort_keys, axis=1)[:, :count]
        sampled = np.take_along_axis(strata, indices, axis=1)
        weights = np.zeros(indices.shape, np.float32)
        for stratum in (_GENUINE, _FRAUD):
            in_window, in_sample = ((array == stratum).sum(axis=1, keepdims=True) for array in (strata, sampled))
            weights += (sampled == stratum) * in_window / in_sample.clip(1)
        return indices, weights

    def losses(self, batch: Batch) -> Tensor:
        network = self.network
        positions = batch["positions"]
        events = {name: batch[f"asked_{name}"] for name in ("tokens", "values", "context")}
        selection = (batch["asked"][..., None] == torch.arange(positions.shape[1], device=positions.device)).float()
        if network.spec.surprise:
            with_previous = torch.cat([selection, selection.roll(-1, dims=2)], dim=1)
            states, previous_states = network.states(batch, with_previous).chunk(2, dim=1)
            has_previous = positions.gather(1, batch["asked"]) > 0
            states = network.with_surprise(states, previous_states, has_previous, events["tokens"])
        else:
            states = network.states(batch, selection)
        logits = network.member_logits(states, events, batch.get("keep_head"))
        targets = batch["targets"][..., None].expand_as(logits)
        weights = batch["shares"][..., None] / logits.shape[-1]
        return F.binary_cross_entropy_with_logits(logits, targets, weights, reduction="sum")[None]

    def evaluate(self, period: str, world: World) -> dict[str, float]:
        chosen = self.evaluation_sets[period]
        states = self._evaluation_states(period, world)
        logits = event_outputs(self.network, self._sequences, self._examples, chosen.rows, world, states)
        if not np.isfinite(logits).all():
            return dict.fromkeys(["loss", "accuracy", "average_precision", self.monitor], math.nan)
        truth = self._examples.target[chosen.rows] == 1
        logits = logits.astype(np.float64)
        figures = _OUTPUT.figures(truth, _OUTPUT.link(logits), chosen.weights)
        return {
            "loss": float(np.average(_OUTPUT.losses(logits, truth), weights=chosen.weights)),
            "accuracy": float(np.average((logits > 0) == truth, weights=chosen.weights)),
            "average_precision": figures["average_precision"] or 0.0,
            self.monitor: _calibrated_loss(logits, truth, chosen.weights),
        }

    def _evaluation_states(self, period: str, world: World) -> Iterable[tuple[np.ndarray, Tensor]]:
        """Until the backbone is first updated, validations share its states, if they are few enough to keep."""
        network = self.network
        rows = self.evaluation_sets[period].rows
        batches = hidden_states(network, self._sequences, rows, world, surprise=network.spec.surprise)
        if not self.backbone_is_frozen or len(rows) * network.head_state_width > _MAX_KEPT_NUMBERS:
            self._frozen_states.pop(period, None)
            return batches
        if period not in self._frozen_states:
            self._frozen_states[period] = list(batches)
        return self._frozen_states[period]

    def samples(self) -> list[dict[str, object]]:
        rows = self.evaluation_sets["validation"].rows
        target = self._examples.target
        halves = [rows[target[rows] == label] for label in (0, 1)]
        rows = np.sort(np.concatenate([half[:: max(1, 2 * len(half) // SAMPLES)][: SAMPLES // 2] for half in halves]))
        logits = event_outputs(self.network, self._sequences, self._examples, rows, World())
        return [
            {"row": row, "truth": int(target[row]), "prediction": round((1 + math.tanh(logit / 2)) / 2, 4)}
            for row, logit in zip(rows.tolist(), logits.tolist(), strict=True)
        ]

    def baselines(self) -> dict[str, float]:
        chosen = self.evaluation_sets["validation"]
        return {"base_rate": float(np.average(self._examples.target[chosen.rows], weights=chosen.weights))}


def _surprise_spec(job: Job) -> dict[str, Any]:
    """The fields of the network's spec by which it keeps the backbone's next-event head, if there is one."""
    if "pretrain" not in job.inputs:
        return {}
    parent = NetworkSpec.read(job.inputs["pretrain"] / NETWORK)
    if "next_event" not in parent.objectives or parent.visits:  # for visits, that head predicts no single event
        return {}
    return {"surprise": True, "max_classes": parent.max_classes}


def _evenly_spaced(rows: np.ndarray, count: int) -> np.ndarray:
    return rows[np.arange(count) * len(rows) // count]


def _calibrated_loss(logits: np.ndarray, truth: np.ndarray, weights: np.ndarray) -> float:
    """The log loss after the best shift and scale: steadier than average precision, and blind to `fraud_share`."""
    centred = logits - logits[truth].mean()
    _, _, summed_loss = fit_logistic(centred, truth, weights, weights[truth].sum(), start=(1, 0))
    return summed_loss / float(weights.sum())


def _labelled_stream(sequences: Sequences, labelled: np.ndarray, start: int, lead: int) -> Stream:
    """Each entity from its first labelled event to its last, after up to `lead` earlier events."""
    entity = sequences.entity[labelled]
    is_first = np.append(True, entity[1:] != entity[:-1])
    earliest = first_row_from(sequences, entity[is_first], start)
    return Stream.of(np.maximum(labelled[is_first] - lead, earliest), labelled[np.roll(is_first, -1)] + 1)
