"""Visits: an entity's events that belong together in time, such as the lines of a receipt, as one position each."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from pydantic import BaseModel

from txnflow.features.ngrams import NO_NGRAM, distinct_texts
from txnflow.features.periods import DAY, SECOND
from txnflow.features.prepared import Mask, Sequences
from txnflow.features.tokenizer import MISSING, NumberField, Tokenizer
from txnflow.features.windows import concatenated_ranges

VISIT_GAP = 30 * 60 * SECOND
"""A longer pause ends a visit, and so does midnight in UTC, so that a stream without pauses is not one visit."""
_SIZE_EDGES = [2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128]
_TOTAL_EDGES = [-16, -1, -0.01, 0.01, *(2 ** (power / 2) for power in range(-4, 21))]
"""In units of a typical event's amount."""


def opens_a_visit(sequences: Sequences, rows: np.ndarray | slice = slice(1, None)) -> np.ndarray:
    """For rows that are not the very first, whether each begins a visit."""
    previous = slice(None, -1) if isinstance(rows, slice) else rows - 1
    time = sequences.time[rows]
    previous_time = sequences.time[previous]
    is_new_entity = sequences.entity[rows] != sequences.entity[previous]
    return is_new_entity | (time - previous_time > VISIT_GAP) | (time // DAY != previous_time // DAY)


def visit_starts(sequences: Sequences, breaks: np.ndarray | None = None) -> np.ndarray:
    """The first row of each visit, and at last the number of rows. A visit also begins at each row in `breaks`."""
    is_start = np.ones(len(sequences) + 1, bool)
    is_start[1:-1] = opens_a_visit(sequences)
    if breaks is not None:
        is_start[breaks] = True
    return np.flatnonzero(is_start)


class VisitEncoder(BaseModel):
    """How a network reads visits. It follows from the tokenizer, and nothing more is fitted."""

    numbers: list[NumberField]
    """The scale of each number of the table, whose sum over a visit is scaled in the same way."""
    item_columns: list[int]
    """The fields that are columns of the table, and so differ within a visit. The others tell when it began."""
    fields: list[NumberField]
    """A visit's own fields, which follow those of an event: its size and, with an amount, its total."""
    field_sizes: list[int]
    """Those of an event's fields, and then those of `fields`."""

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> Self:
        fields = [NumberField(name="visit size", edges=_SIZE_EDGES)]
        if tokenizer.amount_unit:
            fields.append(
                NumberField(name="visit total", edges=[tokenizer.amount_unit * edge for edge in _TOTAL_EDGES])
            )
        return cls(
            numbers=[field.model_copy(update={"edges": []}) for field in tokenizer.number_columns],
            item_columns=[tokenizer.place(field) for field in tokenizer.columns],
            fields=fields,
            field_sizes=[field.size for field in (*tokenizer.fields, *fields)],
        )

    def group(self, events: Sequences, breaks: np.ndarray | None = None) -> "Visits":
        """`breaks` are as for `visit_starts`."""
        starts = visit_starts(events, breaks)
        first = starts[:-1]
        values = events.values[first]
        totals = []
        for column, field in enumerate(self.numbers):
            is_present = events.tokens[:, column] != MISSING
            total = np.add.reduceat(field.unscaled(events.values[:, column]) * is_present, first)
            total[~np.logical_or.reduceat(is_present, first)] = np.nan
            values[:, column] = field.values(total)
            totals.append(total)
        measures = [np.diff(starts), *totals[:1]]
        visit_tokens = [field.tokens(measure) for field, measure in zip(self.fields, measures, strict=False)]
        tokens = np.column_stack([events.tokens[first], *visit_tokens]).astype(np.int32)
        return Visits(events.entity[first], events.time[starts[1:] - 1], tokens, values, events, starts, self)


@dataclass(frozen=True)
class Visits(Sequences):
    """A row for each visit, with the time of its last event, the tokens of its first, and the sums of its numbers."""

    events: Sequences
    starts: np.ndarray
    encoder: VisitEncoder

    def draw_tokens(self, rows: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
        first = self.starts.take(rows)
        drawn = first + (uniforms * (self.starts.take(rows + 1) - first)).astype(np.int64)
        tokens = self.tokens.take(np.broadcast_to(rows, drawn.shape), axis=0)
        event_tokens = self.events.tokens.take(drawn, axis=0)
        for column in self.encoder.item_columns:
            tokens[..., column] = event_tokens[..., column]
        return tokens

    def inputs(self, rows: np.ndarray, mask: Mask | None = None) -> dict[str, np.ndarray]:
        """A visit is a bag: the tokens and texts of its events, over the root of their number, and its own tokens."""
        flat_rows = rows.ravel()
        encoder = self.encoder
        field_offsets = np.cumsum([0, *encoder.field_sizes[:-1]], dtype=np.int32)
        item_columns = np.array(encoder.item_columns, np.int64)
        other_columns = np.setdiff1d(np.arange(len(field_offsets)), item_columns)
        first = self.starts[flat_rows]
        end = self.starts[flat_rows + 1]
        sizes = end - first
        event_rows = concatenated_ranges(first, end)
        event_tokens = self.events.tokens.take(event_rows, axis=0)
        other_tokens = self.tokens.take(flat_rows, axis=0)[:, other_columns]
        values = self.values.take(rows, axis=0)
        if mask is not None:
            masked_fields = mask.fields.reshape(len(flat_rows), -1)
            event_tokens[masked_fields[:, : event_tokens.shape[1]].repeat(sizes, axis=0)] = MISSING
            other_tokens[masked_fields[:, other_columns]] = MISSING
            values = values * ~mask.fields[..., : values.shape[-1]]
        bag_tokens = np.empty((len(event_rows), len(item_columns)), np.int32)
        for place, column in enumerate(item_columns):  # numpy is slow along a short last axis
            np.add(event_tokens[:, column], field_offsets[column], out=bag_tokens[:, place])
        inputs = {
            "tokens": (other_tokens + field_offsets[other_columns]).reshape(*rows.shape, -1),
            "values": values,
            "bag_tokens": bag_tokens.ravel(),
            "bag_offsets": (np.cumsum(sizes) - sizes) * len(item_columns),
            "bag_scales": (sizes**-0.5).astype(np.float32),
        }
        if self.events.ngrams is not None:  # the same texts recur, so each is embedded once
            ngrams = self.events.ngrams.take(event_rows, axis=0)
            if mask is not None:
                ngrams[mask.ngrams.reshape(len(flat_rows), -1).repeat(sizes, axis=0)] = NO_NGRAM
            texts, places = distinct_texts(ngrams)
            inputs |= {"ngrams": texts.astype(np.int64), "bag_texts": places, "text_offsets": np.cumsum(sizes) - sizes}
        return inputs
