"""How far the fields of some events have drifted from those of training, by the population stability index (PSI)."""

from collections.abc import Iterable
from typing import Literal

import numpy as np
from pydantic import BaseModel

from txnflow.training.features.tokenizer import MISSING, Field, Tokenizer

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
    """Largest first. The weekday is left out, because a few days of events would always differ in it."""
    drifts = []
    for field in tokenizer.fields:
        before = np.array(training[field.name])
        after = np.array(current[field.name])
        if field.kind == "gap":  # every entity lacks one where the training table begins
            before[MISSING] = after[MISSING] = 0
        if field.kind != "weekday" and before.any() and after.any():
            drifts.append(_drift(field, before, after))
    return sorted(drifts, key=lambda drift: -drift.psi)


def stability_index(before: np.ndarray, after: np.ndarray) -> float:
    """From counts by group. An empty group counts as half an event of the smaller sample, the same on both sides."""
    floor = 0.5 / min(before.sum(), after.sum())
    before = before / before.sum()
    after = after / after.sum()
    return float(((after - before) * np.log(after.clip(floor) / before.clip(floor))).sum())


def _drift(field: Field, before: np.ndarray, after: np.ndarray) -> Drift:
    groups = _groups(field, before)
    before = np.array([before[group].sum() for group in groups])
    after = np.array([after[group].sum() for group in groups])
    psi = stability_index(before, after)
    moved_most = int(np.abs(after / after.sum() - before / before.sum()).argmax())
    return Drift(
        field=field.name,
        psi=psi,
        level="large" if psi >= LARGE_PSI else "moderate" if psi >= MODERATE_PSI else "small",
        values=_describe(field, groups[moved_most]),
        share_then=before[moved_most] / before.sum(),
        share_now=after[moved_most] / after.sum(),
    )


def _groups(field: Field, training: np.ndarray) -> list[np.ndarray]:
    """Neighbouring tokens, in groups of about equal size. A thousand small ones would measure only noise."""
    first_rare = 1 + len(field.values) if field.kind == "category" else field.size
    tokens = np.arange(1, first_rare)
    counts = training[tokens]
    decile = _GROUPS * (np.cumsum(counts) - counts) // max(counts.sum(), 1)
    if field.kind == "category" and len(tokens) <= 2 * _GROUPS:
        decile = tokens
    groups = [np.array([MISSING]), *np.split(tokens, 1 + np.flatnonzero(np.diff(decile)))]
    return [group for group in (*groups, np.arange(first_rare, field.size)) if len(group)]


def _describe(field: Field, group: np.ndarray) -> str:
    first, last = (field.describe(int(token)) for token in group[[0, -1]])
    if group[0] == MISSING:
        return first
    if field.kind == "category":
        if group[0] > len(field.values):
            return "rare or new values"
        return first if len(group) == 1 else f"{first} and {len(group) - 1:,} more"
    if field.kind in ("number", "gap"):
        return f"{first.partition(',')[0]},{last.partition(',')[2]}" + (" s" if field.kind == "gap" else "")
    return first if first == last else f"{first} to {last[:2]}:59"
