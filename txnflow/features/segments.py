"""A large table's features and its events as read, in segments of whole days, which a later day does not change.

segments.json       how many events each has
context/N.arrow     their features, but for the attributes, which are fitted anew each time and lie in labels.arrow
events/N.parquet    as events.parquet

Within a segment the order is that of all files. In labels.arrow, `place` counts through the segments in turn.
"""

from functools import cache
from pathlib import Path

import numpy as np

from txnflow.features.column_files import open_columns
from txnflow.store.files import Document

SEGMENTS = "segments.json"
PLACE = "place"
OWN_CONTEXT = "attributes"


class Segments(Document):
    rows: list[int]


def context_file(number: int) -> str:
    return f"context/{number:04}.arrow"


def events_file(number: int) -> str:
    return f"events/{number:04}.parquet"


class SegmentedContext:
    """As much of an array [events, features] as it takes to look up rows."""

    def __init__(self, folder: Path, labels: dict[str, np.ndarray]) -> None:
        self._place = labels[PLACE]
        self._attributes = labels.get(OWN_CONTEXT)
        self._starts = np.cumsum([0, *Segments.read(folder / SEGMENTS).rows])
        self._segment = cache(lambda number: open_columns(folder / context_file(number))["context"])

    @property
    def shape(self) -> tuple[int, int]:
        attributes = 0 if self._attributes is None else self._attributes.shape[1]
        return len(self._place), self._segment(0).shape[1] + attributes

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        places = self._place[rows].ravel()
        width = self._segment(0).shape[1]
        context = np.empty((len(places), self.shape[1]), np.float32)
        order = places.argsort(kind="stable")
        bounds = places[order].searchsorted(self._starts)
        for number in np.flatnonzero(np.diff(bounds)).tolist():
            in_segment = order[bounds[number] : bounds[number + 1]]
            context[in_segment, :width] = self._segment(number).take(places[in_segment] - self._starts[number], axis=0)
        if self._attributes is not None:
            context[:, width:] = self._attributes[rows.ravel()]
        return context.reshape(*rows.shape, context.shape[1])


Context = np.ndarray | SegmentedContext
