"""How the fields were distributed in training, and how far later events have moved from that."""

from collections.abc import Iterable
from typing import Literal

import numpy as np
from pydantic import BaseModel

from txnflow.training.features.prepared import Sequences
from txnflow.training.features.tokenizer import MISSING, Field, Tokenizer
from txnflow.training.store.files import Document

PROFILE = "profile.json"
_GROUPS = 10
# The customary bands of the population stability index.
_MODERATE, _LARGE = 0.1, 0.25


class Profile(Document):
    counts: dict[str, list[int]]
    """Per field, the number of events with each token."""

    @classmethod
    def of(cls, tokenizer: Tokenizer, sequences: Sequences, chunks: Iterable[np.ndarray]) -> "Profile":
        counts = {field.name: np.zeros(field.size, np.int64) for field in tokenizer.fields}
        for rows in chunks:
            for total, tokens in zip(counts.values(), sequences.tokens[rows].T, strict=True):
                total += np.bincount(tokens, minlength=len(total))
        return cls(counts={name: total.tolist() for name, total in counts.items()})


class Drift(BaseModel):
    field: str
    psi: float
    """The population stability index, over about ten groups of values and the missing ones."""
    level: Literal["small", "moderate", "large"]
    values: str
    """The group whose share moved most, and that share in training and now."""
    share_then: float
    share_now: float


def measure_drift(tokenizer: Tokenizer, then: Profile, now: Profile) -> list[Drift]:
    """Largest first. The weekday is left out: a few days of events would always differ in it."""
    found = []
    for field in tokenizer.fields if now.counts else []:
        before, after = np.array(then.counts[field.name]), np.array(now.counts[field.name])
        if field.kind == "gap":  # every entity lacks one where the training table begins
            before[MISSING] = after[MISSING] = 0
        if field.kind != "weekday" and before.any() and after.any():
            found.append(_drift(field, before, after))
    return sorted(found, key=lambda drift: -drift.psi)


def stability_index(then: np.ndarray, now: np.ndarray) -> float:
    """From counts by group. An empty group counts as half an event of the smaller sample, the same on both sides."""
    before, after, floor = then / then.sum(), now / now.sum(), 0.5 / min(then.sum(), now.sum())
    return float(((after - before) * np.log(after.clip(floor) / before.clip(floor))).sum())


def _drift(field: Field, then: np.ndarray, now: np.ndarray) -> Drift:
    groups = _groups(field, then)
    before, after = (np.array([counts[group].sum() for group in groups]) / counts.sum() for counts in (then, now))
    psi = stability_index(before * then.sum(), after * now.sum())
    moved = int(np.abs(after - before).argmax())
    return Drift(
        field=field.name,
        psi=psi,
        level="large" if psi >= _LARGE else "moderate" if psi >= _MODERATE else "small",
        values=_describe(field, groups[moved]),
        share_then=before[moved],
        share_now=after[moved],
    )


def _groups(field: Field, then: np.ndarray) -> list[np.ndarray]:
    """Neighbouring tokens, in groups of about equal size. A thousand small ones would measure only noise."""
    ordered = 1 + len(field.values) if field.kind == "category" else field.size
    tokens, counts = np.arange(1, ordered), then[1:ordered]
    decile = _GROUPS * (np.cumsum(counts) - counts) // max(counts.sum(), 1)
    if field.kind == "category" and len(tokens) <= 2 * _GROUPS:
        decile = tokens
    groups = [np.array([MISSING]), *np.split(tokens, 1 + np.flatnonzero(np.diff(decile)))]
    return [group for group in (*groups, np.arange(ordered, field.size)) if len(group)]


def _describe(field: Field, group: np.ndarray) -> str:
    first, last = field.describe(int(group[0])), field.describe(int(group[-1]))
    if group[0] == MISSING:
        return first
    if field.kind == "category":
        if group[0] > len(field.values):
            return "rare or new values"
        return first if len(group) == 1 else f"{first} and {len(group) - 1:,} more"
    if field.kind in ("number", "gap"):
        return f"{first.partition(',')[0]},{last.partition(',')[2]}" + (" s" if field.kind == "gap" else "")
    return first if first == last else f"{first} to {last[:2]}:59"
