"""Ranges of entities. The encoded files are in order of entity, so a range is one slice of each."""

from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from txnflow.data.encoding.segments import Segment
from txnflow.store.executors import Executor

_SAMPLED_PER_RANGE = 32


@dataclass(frozen=True)
class EntityRanges:
    cuts: np.ndarray
    """[segments, ranges + 1]: the row of a segment at which each range begins."""
    first_entities: np.ndarray
    """[ranges + 1]"""

    @classmethod
    def of(cls, segments: list[Segment], count: int, executor: Executor) -> Self:
        """Ranges with about equal numbers of rows. One entity can fill several, which leaves fewer."""
        step = max(1, sum(segment.rows for segment in segments) // (count * _SAMPLED_PER_RANGE))
        sampled = []
        for segment in segments:
            names, starts = segment.entities()
            rows = np.arange(-segment.start % step, segment.rows, step)
            sampled += names.take(starts.searchsorted(rows, "right") - 1).to_pylist()
        sampled.sort()
        bounds = sorted({sampled[len(sampled) * index // count] for index in range(count)} - {sampled[0]})
        cuts = np.array(list(executor.map(partial(_cuts, bounds), segments)))
        counts = executor.map(partial(_count_entities, segments), pairwise(cuts.T))
        return cls(cuts, np.cumsum([0, *counts]))

    def __len__(self) -> int:
        return self.cuts.shape[1] - 1

    @cached_property
    def starts(self) -> np.ndarray:
        """[ranges + 1]: the row of the encoded files at which each begins."""
        return self.cuts.sum(axis=0)

    def numbers(self, segment: int, rows: np.ndarray) -> np.ndarray:
        """For rows of a segment, their places if events are ordered by range and only then by segment."""
        entity_range = self.cuts[segment].searchsorted(rows, "right") - 1
        before = np.diff(self.cuts[:segment]).sum(axis=0)
        return (self.starts[:-1] + before - self.cuts[segment, :-1])[entity_range] + rows


def entities_between(segments: list[Segment], starts: np.ndarray, ends: np.ndarray) -> tuple[pa.Array, np.ndarray]:
    """The names in those rows of each segment, in order; and for those rows in turn, the places of their names."""
    names, counts = _names(segments, starts, ends)
    encoded = names.dictionary_encode()
    order = pc.sort_indices(encoded.dictionary).to_numpy()
    return encoded.dictionary.take(order), order.argsort().astype(np.int32)[encoded.indices.to_numpy()].repeat(counts)


def _names(segments: list[Segment], starts: np.ndarray, ends: np.ndarray) -> tuple[pa.Array, np.ndarray]:
    chunks = []
    counts = []
    for segment, start, end in zip(segments, starts, ends, strict=True):
        names, entity_starts = segment.entities()
        first, last = entity_starts.searchsorted([start, end])
        chunks.append(names[first:last])
        counts.append(np.diff(entity_starts[first : last + 1]))
    return pa.concat_arrays(chunks), np.concatenate(counts)


def _cuts(bounds: list[str], segment: Segment) -> np.ndarray:
    names, starts = segment.entities()
    return starts[[0, *(bisect_left(names, bound, key=pa.LargeStringScalar.as_py) for bound in bounds), -1]]


def _count_entities(segments: list[Segment], rows: tuple[np.ndarray, np.ndarray]) -> int:
    return len(pc.unique(_names(segments, *rows)[0]))
