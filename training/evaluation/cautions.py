"""Warnings about results that look like a leak, or rest on too little."""

from collections.abc import Iterator

import numpy as np

from txnflow.training.evaluation.metrics import headline
from txnflow.training.evaluation.results import Counts, Metrics
from txnflow.training.features.prepared import Examples, Sequences
from txnflow.training.features.tokenizer import Tokenizer

FEW_FRAUDS = 50
FEW_ENTITIES = 10
_ENOUGH_TO_SUSPECT = 10
_FIELD_ALONE = 0.9
_TOO_GOOD = 0.995


def telling_fields(
    tokenizer: Tokenizer, sequences: Sequences, examples: Examples, train: np.ndarray, validation: np.ndarray
) -> Iterator[str]:
    """Fields whose fraud rate by token, taken from training, all but gives validation's labels away."""
    known, label = examples.target[train], examples.target[validation]
    if label.sum() < _ENOUGH_TO_SUSPECT:
        return
    for column, field in enumerate(tokenizer.fields):
        tokens = sequences.tokens[examples.rows(train), column]
        frauds, events = (np.bincount(tokens, values, field.size) for values in (known, None))
        rate = (frauds + known.mean()) / (events + 1)
        precision = (
            headline(label, rate[sequences.tokens[examples.rows(validation), column]])["average_precision"] or 0.0
        )
        # Where most events are fraud, any guess has a high average precision.
        if precision - label.mean() >= _FIELD_ALONE * (1 - label.mean()):
            yield (
                f'This looks like a leak: the field "{field.name}" alone has an average precision of '
                f"{precision:.3f} on validation. If it is filled in after the event, leave it out."
            )


def cautions(metrics: Metrics) -> Iterator[str]:
    validation, test = metrics.counts["validation"], metrics.counts["test"]
    if _thin(validation):
        yield (
            f"Validation has only {_frauds(validation)}, so the choice of arm, its calibration and its "
            "threshold are uncertain. Lengthen the validation period."
        )
    if not test.events:
        yield "The test period has no labelled events, so nothing was measured. Check split and data.as_of."
    elif not test.frauds:
        yield "The test period has no frauds, so the arms cannot be compared on it. Lengthen or move it."
    elif _thin(test):
        yield (
            f"The test figures rest on only {_frauds(test)}; even their intervals may be too narrow. "
            "Lengthen the test period, or measure several with txnflow study."
        )
    precision = metrics.test[metrics.shipped]["average_precision"] or 0.0
    if precision >= _TOO_GOOD and test.frauds >= _ENOUGH_TO_SUSPECT:
        yield (
            f"This looks like a leak: an average precision of {precision:.3f} is almost never real. Check "
            "that every field was known at its event's time, and that data.label_delay is not too short."
        )


def _thin(counts: Counts) -> bool:
    return counts.frauds < FEW_FRAUDS or counts.entities_with_fraud < FEW_ENTITIES


def _frauds(counts: Counts) -> str:
    frauds = "1 fraud" if counts.frauds == 1 else f"{counts.frauds:,} frauds"
    entities = counts.entities_with_fraud
    return f"{frauds} in {'1 entity' if entities == 1 else f'{entities:,} entities'}"
