"""A large table's context and its events as read, in segments of whole days, which a later day does not change.

segments.json       how many events each has
context/N.arrow     their context, but for the attributes, which are fitted anew each time and lie in labels.arrow
events/N.parquet    as events.parquet

Within a segment the order is that of all files. In labels.arrow, `place` counts through the segments in turn.
"""

from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np

from txnflow.training.features.columns import open_columns
from txnflow.training.store.files import Document

SEGMENTS = "segments.json"
PLACE, OWN_CONTEXT = "place", "attributes"


class Segments(Document):
    rows: list[int]


def context_file(number: int) -> str:
    return f"context/{number:04}.arrow"


def events_file(number: int) -> str:
    return f"events/{number:04}.parquet"


class SegmentedContext:
    """As much of an array [events, features] as it takes to look up rows."""

    def __init__(self, folder: Path, labels: dict[str, np.ndarray]) -> None:
        self._place, self._own = labels[PLACE], labels.get(OWN_CONTEXT)
        self._starts = np.cumsum([0, *Segments.read(folder / SEGMENTS).rows])
        self._segment: Callable[[int], np.ndarray] = cache(
            lambda at: open_columns(folder / context_file(at))["context"]
        )

    @property
    def shape(self) -> tuple[int, int]:
        return len(self._place), self._segment(0).shape[1] + (0 if self._own is None else self._own.shape[1])

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        places, width = self._place[rows].ravel(), self._segment(0).shape[1]
        found, order = np.empty((len(places), self.shape[1]), np.float32), places.argsort(kind="stable")
        bounds = places[order].searchsorted(self._starts)
        for number in np.flatnonzero(np.diff(bounds)).tolist():
            own = order[bounds[number] : bounds[number + 1]]
            found[own, :width] = self._segment(number).take(places[own] - self._starts[number], axis=0)
        if self._own is not None:
            found[:, width:] = self._own[rows.ravel()]
        return found.reshape(*rows.shape, found.shape[1])


Context = np.ndarray | SegmentedContext
