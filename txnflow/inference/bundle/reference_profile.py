"""A model's reference profile: what training's inputs and each task's test scores looked like.

Input validation, promotion and monitoring all compare new data with it. It holds no id or value of a single event.

usual.json      the inputs of an ordinary day; the prepare stage writes it
profile.json    each field's token counts in the training period
tested.json     a task's test; a target has its own under targets/<name>/
"""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Self

import numpy as np
import pyarrow.parquet as pq

from txnflow.config.added_fields import Added
from txnflow.evaluation.results import Estimate, Metrics
from txnflow.features.drift import Drift, TokenCounts, count_tokens, field_drift, stability_index
from txnflow.features.input_profile import (
    AMOUNT_FACTOR,
    CUT_QUANTILES,
    INPUT_PROFILE,
    DailyRate,
    InputProfile,
    ShareRange,
    cuts_of,
)
from txnflow.features.periods import DAY, Periods
from txnflow.features.prepared import PERIODS_FILE, TOKENIZER, Sequences, places_between
from txnflow.features.tokenizer import MISSING, NumberField, Tokenizer
from txnflow.prediction.outputs import OutputType, score_array
from txnflow.store.files import Document
from txnflow.store.graph import METRICS, PREDICTIONS, TARGETS

FIELD_PROFILE = "profile.json"
TASK_PROFILE = "tested.json"
_SCORE_QUANTILES = (0.2, 0.4, 0.6, 0.8, 0.9, 0.95, 0.99)
_WIDE_RANGE = 0.2


class FieldProfile(Document):
    counts: TokenCounts

    @classmethod
    def of(cls, prepare: Path, period: str) -> Self:
        sequences = Sequences.open(prepare)
        batches = places_between(sequences.time, *Periods.read(prepare / PERIODS_FILE).bounds(period))
        tokenizer = Tokenizer.read(prepare / TOKENIZER)
        return cls(counts=count_tokens(tokenizer, (sequences.tokens[rows] for rows in batches)))


class TaskProfile(Document):
    """How the selected model of a task did on its test."""

    metric: Annotated[str | None, Added(was=None)]
    """The metric that monitoring checks, besides those of the alerts."""
    figures: dict[str, Estimate]
    daily_events: list[int]
    score_edges: list[float]
    score_counts: list[int]
    drift: dict[str, float]
    """Each field's population stability index since training."""

    @classmethod
    def of(cls, output: OutputType, results: Path, prepare: Path, training: FieldProfile) -> Self:
        """`results` is the folder with the task's metrics and predictions."""
        metrics = Metrics.read(results / METRICS)
        scores = output.sort_keys(score_array(pq.read_table(results / PREDICTIONS, columns=["score"])["score"]))
        edges = np.unique(np.quantile(scores, _SCORE_QUANTILES)) if len(scores) else np.zeros(0)
        sequences = Sequences.open(prepare)
        start, end = Periods.read(prepare / PERIODS_FILE).bounds("test")
        days = sequences.time[sequences.rows_between(start, end)] // DAY
        tokenizer = Tokenizer.read(prepare / TOKENIZER)
        drifts = field_drift(tokenizer, training.counts, FieldProfile.of(prepare, "test").counts)
        return cls(
            metric=metrics.metric,
            figures={name: metrics.estimate(metrics.shipped, name) for name in metrics.test[metrics.shipped]},
            daily_events=np.bincount(days - start // DAY).tolist(),
            score_edges=edges.tolist(),
            score_counts=_histogram(edges, scores).tolist(),
            drift={drift.field: drift.psi for drift in drifts},
        )

    def score_drift(self, sort_keys: np.ndarray) -> float | None:
        """The population stability index of some later scores."""
        if not any(self.score_counts) or not len(sort_keys):
            return None
        return stability_index(np.array(self.score_counts), _histogram(np.array(self.score_edges), sort_keys))


def _histogram(edges: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.bincount(np.searchsorted(edges, values), minlength=len(edges) + 1)


@dataclass(frozen=True)
class ReferenceProfile:
    tokenizer: Tokenizer
    inputs: InputProfile
    token_counts: TokenCounts
    tests: dict[str | None, TaskProfile]
    """By target, with fraud under None. A model of format 1 has none, and one of format 2 has only fraud's."""

    @classmethod
    def read(cls, folder: Path, tokenizer: Tokenizer, periods: Periods, targets: Iterable[str]) -> Self:
        """Read it from a model's folder of any format."""
        counts = FieldProfile.read(folder / FIELD_PROFILE).counts
        if (folder / INPUT_PROFILE).exists():
            inputs = InputProfile.read(folder / INPUT_PROFILE)
        else:
            inputs = _inputs_of_format_1(tokenizer, counts, periods)
        paths = {None: folder / TASK_PROFILE} | {name: folder / TARGETS / name / TASK_PROFILE for name in targets}
        tests = {task: TaskProfile.read(path) for task, path in paths.items() if path.exists()}
        return cls(tokenizer, inputs, counts, tests)

    def field_drift(self, current: TokenCounts) -> list[Drift]:
        return field_drift(self.tokenizer, self.token_counts, current)


def _inputs_of_format_1(tokenizer: Tokenizer, token_counts: TokenCounts, periods: Periods) -> InputProfile:
    """Such a model has only its token counts, so the ranges are wide."""
    fields = {}
    for field in [*tokenizer.numbers, *tokenizer.categories]:
        counts = np.array(token_counts[field.name])
        above = 1 - np.cumsum(counts[1:]) / max(1, counts[1:].sum())
        quantiles = [1 + int((above > 1 - share).sum()) for share in CUT_QUANTILES] if counts[1:].any() else []
        shares: dict[int | None, float] = {None: counts[MISSING] / counts.sum()}
        shares |= {cut: above[cut - 1] for cut in cuts_of(field, quantiles) if cut}
        fields[field.name] = [
            ShareRange(cut=cut, share=share, low=max(0, share - _WIDE_RANGE), high=min(1, share + _WIDE_RANGE))
            for cut, share in shares.items()
        ]
    daily = counts.sum() * DAY / (periods.validation_start - periods.start)
    # How many events had a label is not known, so only a history without any is found.
    rates = {"events": DailyRate(typical=daily, worst=2 * daily), "labelled": DailyRate(typical=1, worst=np.inf)}
    if tokenizer.amount_unit:
        amount = tokenizer.numbers[0]
        rates |= _amount_rates(amount, np.array(token_counts[amount.name]), tokenizer.amount_unit, daily)
    return InputProfile(first_day=periods.start // DAY + 1, counts=rates, since=periods.validation_start, fields=fields)


def _amount_rates(field: NumberField, counts: np.ndarray, unit: float, daily: float) -> dict[str, DailyRate]:
    """The least shares of amounts that were not large and not small, from the bins that hold only such amounts."""
    shares = counts[1:] / max(1, counts[1:].sum())
    lower = np.array([-np.inf, *field.edges])
    upper = np.array([*field.edges, np.inf])
    bins = {
        "not large": np.maximum(-lower, upper) <= unit * AMOUNT_FACTOR,
        "not small": np.maximum(lower, -upper) >= unit / AMOUNT_FACTOR,
    }
    return {name: DailyRate(typical=shares[chosen].sum(), worst=2 * daily) for name, chosen in bins.items()}
