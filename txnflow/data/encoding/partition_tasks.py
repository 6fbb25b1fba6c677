"""The tasks that make the encoded files from sorted segments. They share nothing but a folder.

1. By time: apply the labels, and deal the events out by a hash of each counterparty.
2. By that hash: compute the counterparties' context.
3. By range of entities: merge the segments, compute the rest of the context, and write a stretch of each file.

One that has finished leaves a mark, and is not run again.
"""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from txnflow.config import Config
from txnflow.data.database import connect
from txnflow.data.encoding.entity_ranges import Ranges, entities_between
from txnflow.data.encoding.label_times import cleared_at, fraud_at
from txnflow.data.encoding.segments import FIELDS, EventSelection, Segment
from txnflow.features.aggregate_plan import AggregatePlan
from txnflow.features.column_files import FORMAT, create_columns, open_columns, write_rows
from txnflow.features.event_aggregates import compare_with_recent_events
from txnflow.features.event_encoding import (
    BATCH_ROWS,
    Columns,
    grouped_context,
    sequence_layout,
    timeline_of,
)
from txnflow.features.feature_groups import FeatureGroup, feature_names
from txnflow.features.periods import NEVER, microseconds
from txnflow.features.prepared import EVENTS, LABELS, SEQUENCES, UNKNOWN, Sequences
from txnflow.features.segments import OWN_CONTEXT, PLACE, context_file
from txnflow.features.tokenizer import Tokenizer, text_hash
from txnflow.store.files import replacing, sync

_VERDICTS = "verdicts.arrow"
_LABELS = {"label": "i1", "target": "i1", "reported": "i8"}
_KNOWN = {"cleared_at": "i8", "fraud_at": "i8"}
_GROUPS_AT_ONCE = 8
Task = tuple[Any, ...]
"""The name of a method of `PartitionTasks`, and its arguments."""


@dataclass(frozen=True)
class EncodingSpec:
    config: Config
    tokenizer: Tokenizer
    context: list[FeatureGroup]
    selection: EventSelection
    plan: AggregatePlan | None = None
    """That of `context`. Only the key of a segment's context needs it."""

    def verdicts(self) -> str:
        """A query of `events`: their labels, and the times at which their verdicts become known."""
        delay = microseconds(self.config.data.label_delay)
        selection = self.selection

        def known(verdict: str, counts: str = selection.in_context) -> str:
            return f"CASE WHEN {counts} AND {verdict} < {selection.as_of} THEN {verdict} ELSE {NEVER} END"

        return f"""SELECT place, {known(cleared_at(delay))} AS cleared_at, {known(fraud_at(delay))} AS fraud_at,
            {known(fraud_at(delay), "true")} AS reported, {selection.labels} FROM events"""


@dataclass(frozen=True)
class PartitionTasks:
    encoding: EncodingSpec
    verdicts: str
    """The encoding's query, of the table `stretch` and with the frauds of any label file."""
    segments: list[Segment]
    known: int
    """So many segments have their context already."""
    ranges: Ranges
    folder: Path
    memory_bytes: int
    is_durable: bool
    """Whether what a task writes survives a power cut. Else its mark is not believed by a later attempt."""

    def create_files(self) -> None:
        count = self.ranges.starts[-1]
        width = self._attributes_width
        labels = {name: np.dtype(kind) for name, kind in (_LABELS | {"entity_hash": "u4"}).items()}
        attributes = {OWN_CONTEXT: np.dtype(("f4", (width,)))} if width else {}
        verdicts = {name: np.dtype(kind) for name, kind in (_LABELS | _KNOWN).items()}
        create_columns(self.folder / _VERDICTS, count, verdicts | attributes, sparse=True)
        create_columns(self.folder / SEQUENCES, count, sequence_layout(self.encoding.tokenizer), sparse=True)
        layout = {"context": np.dtype(("f4", (len(feature_names(self._groups)),)))}
        if not self.is_segmented:
            create_columns(self.folder / LABELS, count, labels | layout, sparse=True)
            return
        labels |= {PLACE: np.dtype("i8")} | attributes
        create_columns(self.folder / LABELS, count, labels, sparse=True, version=FORMAT)
        (self.folder / context_file(0)).parent.mkdir()
        for number in range(self.known, len(self.segments)):
            create_columns(self.folder / context_file(number), self.segments[number].rows, layout, sparse=True)

    def rounds(self) -> list[list[Task]]:
        parties = [column for column in self._dealt_by if column > 0]
        longest_first = np.argsort(-np.diff(self.ranges.starts), kind="stable").tolist()
        return [
            [("by_time", *stretch) for stretch in self._stretches],
            [("by_counterparty", column, bucket) for column in parties for bucket in range(len(self.ranges))],
            [("by_entity", number) for number in longest_first],
        ]

    def run(self, task: Task) -> None:
        name, *arguments = task
        getattr(self, name)(*arguments)
        self.mark(task).touch()

    def mark(self, task: Task) -> Path:
        return self.folder / f"{'-'.join(map(str, task))}.done"

    def by_time(self, number: int, start: int) -> None:
        segment = self.segments[number]
        rows = np.arange(start, min(start + _GROUPS_AT_ONCE * BATCH_ROWS, segment.rows))
        fields = {name: values[start : rows[-1] + 1] for name, values in open_columns(segment.folder / FIELDS).items()}
        verdicts = self._verdicts_of(segment, rows, fields)
        self._write(_VERDICTS, segment.start + start, verdicts)
        if not self._dealt_by:
            return
        columns = fields | verdicts | {"row": self.ranges.numbers(number, rows)}
        columns["wanted"] = fields["wanted"] * (number >= self.known)
        matters = self._matters(columns)
        buckets = len(self.ranges)
        for column in self._dealt_by:
            present = np.flatnonzero(matters & (fields["keys"][:, column] != 0))
            bucket = (fields["keys"][present, column] % buckets).astype(np.int16)
            self._save(f"dealt-{column}-{number}-{start}", timeline_of(columns, present[bucket.argsort(kind="stable")]))
            self._save(f"ends-{column}-{number}-{start}", np.append(0, np.bincount(bucket, minlength=buckets).cumsum()))

    def by_counterparty(self, column: int, bucket: int) -> None:
        events = self._gathered(column, bucket)
        wanted = np.flatnonzero(events["wanted"])
        wanted = wanted[events["row"][wanted].argsort()]
        slots = np.empty(len(events), np.int64)
        slots[wanted] = np.arange(len(wanted))
        self._save(f"rows-{column}-{bucket}", events["row"][wanted])
        for number, group in enumerate(self.encoding.context):
            if group.key_columns == [column]:
                values = np.empty((len(wanted), len(group.features)), np.float32)
                past = self._gathered(0, bucket) if group.as_entity else events
                for places, computed in grouped_context(group, past, events):
                    values[slots[places]] = computed
                self._save(f"values-{number}-{bucket}", values)

    def by_entity(self, number: int) -> None:
        """Its rows are first one segment after another. `order` merges them."""
        starts = self.ranges.cuts[:, number]
        ends = self.ranges.cuts[:, number + 1]
        names, entity = entities_between(self.segments, starts, ends)
        order = entity.argsort(kind="stable")
        first_row = int(self.ranges.starts[number])
        stretches = list(zip(self.segments, starts, ends, strict=True))
        place = np.concatenate([segment.start + np.arange(start, end) for segment, start, end in stretches])[order]
        fields = [open_columns(segment.folder / FIELDS) for segment in self.segments]

        def merged(name: str) -> np.ndarray:
            parts = [columns[name][start:end] for columns, start, end in zip(fields, starts, ends, strict=True)]
            return np.concatenate(parts).take(order, axis=0)

        entity = entity[order]
        inputs = {name: merged(name) for name in ("time", "tokens", "values")}
        elapsed = np.diff(inputs["time"], prepend=0)
        self.encoding.tokenizer.encode_gaps(
            inputs["tokens"], inputs["values"], elapsed, np.diff(entity, prepend=-1) > 0
        )
        self._write(SEQUENCES, first_row, inputs | {"entity": entity + self.ranges.first_entities[number]})

        verdicts = {name: values.take(place, axis=0) for name, values in open_columns(self.folder / _VERDICTS).items()}
        labels = {name: verdicts[name] for name in _LABELS}
        labels["entity_hash"] = np.fromiter(map(text_hash, names.to_pylist()), np.uint32)[entity]
        if self.is_segmented:
            labels |= {PLACE: place} | ({OWN_CONTEXT: verdicts[OWN_CONTEXT]} if self._attributes_width else {})
        self._write(LABELS, first_row, labels)
        if self.known == len(self.segments):
            return

        skipped = int((ends - starts)[: self.known].sum())
        columns = verdicts | {
            "time": inputs["time"],
            "row": order - skipped,
            "wanted": merged("wanted") * (order >= skipped),
        }
        columns |= {name: merged(name) for name in ("amount", "keys")}
        context = self._context(Sequences(entity, **inputs), columns, first_row + skipped, len(order) - skipped)
        for at, (_, start, end) in enumerate(stretches[self.known :], self.known):
            of_segment, context = np.split(context, [end - start])
            self._write(context_file(at) if self.is_segmented else LABELS, start, {"context": of_segment})

    def _context(self, sequences: Sequences, columns: Columns, first_row: int, count: int) -> np.ndarray:
        """Of a range's last `count` rows before they were merged. `row` is an event's place among those."""
        groups = self._groups
        timeline = timeline_of(columns, np.flatnonzero(self._matters(columns)))
        context = np.full((count, len(feature_names(groups))), np.nan, np.float32)
        end = 0
        for number, group in enumerate(groups):
            end += len(group.features)
            block = context[:, end - len(group.features) : end]
            if group.attributes:
                block[columns["row"]] = columns[OWN_CONTEXT]
            elif not group.parts:
                wanted = np.flatnonzero(columns["wanted"])
                rows = columns["row"][wanted]
                for values in compare_with_recent_events(sequences, wanted):
                    block[rows[: len(values)]] = values[:, group.columns]
                    rows = rows[len(values) :]
            elif "entity" in group.by:
                for places, values in grouped_context(group, timeline, timeline):
                    block[timeline["row"][places]] = values
            else:
                for bucket in range(len(self.ranges)):
                    rows = self._load(f"rows-{group.key_columns[0]}-{bucket}")
                    within = slice(*rows.searchsorted([first_row, first_row + count]))
                    block[rows[within] - first_row] = self._load(f"values-{number}-{bucket}")[within]
        return context

    def _verdicts_of(self, segment: Segment, rows: np.ndarray, fields: Columns) -> Columns:
        last_group = self.encoding.context[-1]
        attributes = last_group.attributes
        data = self.encoding.config.data
        names = [column.alias for column in data.attribute_columns] if attributes else []
        names += ["id"] if data.label_file else []
        names += ["entity"] if self.encoding.config.split.label_share < 1 else []
        with pq.ParquetFile(segment.folder / EVENTS) as file:
            read = file.read_row_groups(
                range(rows[0] // BATCH_ROWS, rows[-1] // BATCH_ROWS + 1), names, use_threads=False
            )
        stretch = {name: read[name] for name in names} | {"place": rows - rows[0], "time": fields["time"]}
        for name, none in (("label", UNKNOWN), ("known_at", NEVER)):
            stretch[name] = pa.array(fields[name], mask=fields[name] == none)
        with connect(self.folder, self.memory_bytes, 1) as con:
            con.register("stretch", pa.table(stretch))
            queried = con.sql(self.verdicts).to_arrow_table()
        order = queried["place"].to_numpy().argsort(kind="stable")  # a join may have changed it
        verdicts = {name: queried[name].fill_null(UNKNOWN).to_numpy()[order] for name in _LABELS | _KNOWN}
        return verdicts | ({OWN_CONTEXT: attributes.encode(read)[:, last_group.columns]} if attributes else {})

    def _matters(self, columns: Columns) -> np.ndarray:
        """Which events can have a part in the context that is still to be computed."""
        since = self.segments[self.known].first - max(group.reach for group in self.encoding.context if group.parts)
        return (columns["time"] >= since) | (columns["fraud_at"] < NEVER)

    @property
    def is_segmented(self) -> bool:
        return len(self.segments) > 1

    @property
    def _groups(self) -> list[FeatureGroup]:
        """Those whose columns are stored together."""
        return [group for group in self.encoding.context if not (group.attributes and self.is_segmented)]

    @property
    def _attributes_width(self) -> int:
        return sum(len(group.features) for group in self.encoding.context if group.attributes)

    @cached_property
    def _stretches(self) -> list[tuple[int, int]]:
        step = _GROUPS_AT_ONCE * BATCH_ROWS
        return [
            (number, start) for number, segment in enumerate(self.segments) for start in range(0, segment.rows, step)
        ]

    @property
    def _dealt_by(self) -> list[int]:
        """The columns of `keys`. The entity is one if a counterparty's past is that of the entity with its id."""
        if self.known == len(self.segments):
            return []
        first = 0 if any(group.as_entity for group in self.encoding.context) else 1
        return [*range(first, 1 + len(self.encoding.config.data.counterparties))]

    def _gathered(self, column: int, bucket: int) -> np.ndarray:
        names = (f"{column}-{number}-{start}" for number, start in self._stretches)
        return np.concatenate(
            [self._load(f"dealt-{name}")[slice(*self._load(f"ends-{name}")[bucket : bucket + 2])] for name in names]
        )

    def _write(self, name: str, start: int, columns: Columns) -> None:
        write_rows(self.folder / name, start, columns)
        if self.is_durable:
            sync(self.folder / name)

    def _save(self, name: str, array: np.ndarray) -> None:
        with replacing(self.folder / name, self.is_durable) as temporary, temporary.open("wb") as file:
            np.lib.format.write_array_header_2_0(file, np.lib.format.header_data_from_array_1_0(array))
            file.write(array.ravel().view(np.uint8).data)  # numpy's own writing does not say that a disk is full

    def _load(self, name: str) -> np.ndarray:
        return np.asarray(np.load(self.folder / name, mmap_mode="r"))
