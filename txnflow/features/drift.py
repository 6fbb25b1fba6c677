"""How far the fields of some events have drifted from those of training, by the population stability index (PSI)."""

from collections.abc import Iterable
from typing import Literal

import numpy as np
from pydantic import BaseModel

from txnflow.features.tokenizer import MISSING, FieldEncoder, Tokenizer

TokenCounts = dict[str, list[int]]
"""For each field, the number of events with each token."""
# These are the customary bands of the index.
MODERATE_PSI = 0.1
LARGE_PSI = 0.25
_GROUPS = 10


class Drift(BaseModel):
    field: str
    psi: float
    """Over about ten groups of values, and the missing ones."""
    level: Literal["small", "moderate", "large"]
    values: str
    """The group whose share moved most, and that share in training and now."""
    share_then: float
    share_now: float


def count_tokens(tokenizer: Tokenizer, batches: Iterable[np.ndarray]) -> TokenCounts:
    """Each batch holds tokens of shape [events, fields]."""
    counts = {field.name: np.zeros(field.size, np.int64) for field in tokenizer.fields}
    for batch in batches:
        for total, tokens in zip(counts.values(), batch.T, strict=True):
            total += np.bincount(tokens, minlength=len(total))
    return {name: total.tolist() for name, total in counts.items()}


def field_drift(tokenizer: Tokenizer, training: TokenCounts, current: TokenCounts) -> list[Drift]:
    """Largest first."""
    drifts = []
    for field in tokenizer.fields:
        before = field.counts_for_drift(np.array(training[field.name]))
        after = field.counts_for_drift(np.array(current[field.name]))
        if before.any() and after.any():
            drifts.append(_drift(field, before, after))
    return sorted(drifts, key=lambda drift: -drift.psi)


def stability_index(before: np.ndarray, after: np.ndarray) -> float:
    """From counts by group. An empty group counts as half an event of the smaller sample, the same on both sides."""
    floor = 0.5 / min(before.sum(), after.sum())
    before = before / before.sum()
    after = after / after.sum()
    return float(((after - before) * np.log(after.clip(floor) / before.clip(floor))).sum())


def _drift(field: FieldEncoder, before: np.ndarray, after: np.ndarray) -> Drift:
    groups = _groups(field, before)
    before = np.array([before[group].sum() for group in groups])
    after = np.array([after[group].sum() for group in groups])
    psi = stability_index(before, after)
    moved_most = int(np.abs(after / after.sum() - before / before.sum()).argmax())
    first, last = groups[moved_most][[0, -1]].tolist()
    return Drift(
        field=field.name,
        psi=psi,
        level="large" if psi >= LARGE_PSI else "moderate" if psi >= MODERATE_PSI else "small",
        values="missing" if first == MISSING else field.describe_range(first, last),
        share_then=before[moved_most] / before.sum(),
        share_now=after[moved_most] / after.sum(),
    )


def _groups(field: FieldEncoder, training: np.ndarray) -> list[np.ndarray]:
    """Neighbouring tokens, in groups of about equal size. A thousand small ones would measure only noise."""
    first_rare = field.first_rare_token
    tokens = np.arange(1, first_rare)
    counts = training[tokens]
    decile = _GROUPS * (np.cumsum(counts) - counts) // max(counts.sum(), 1)
    if not field.is_ordered and len(tokens) <= 2 * _GROUPS:
        decile = tokens
    groups = [np.array([MISSING]), *np.split(tokens, 1 + np.flatnonzero(np.diff(decile)))]
    return [group for group in (*groups, np.arange(first_rare, field.size)) if len(group)]
