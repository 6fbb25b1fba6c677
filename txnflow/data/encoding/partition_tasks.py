"""The tasks that make the encoded files from sorted segments. They share nothing but a folder.

1. By time: apply the labels, and shuffle the events into buckets by a hash of each counterparty.
2. By bucket: compute the counterparties' features.
3. By range of entities: merge the segments, compute the other features, and write a slice of each file.

A task yields the files that it writes. Once they are on the disk it gets a marker file, and is not run again.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from txnflow.config import Config
from txnflow.data.database import connect
from txnflow.data.encoding.entity_ranges import EntityRanges, entities_between
from txnflow.data.encoding.label_times import cleared_at, fraud_at
from txnflow.data.encoding.segments import BATCH_ROWS, FIELDS, EventSelection, Segment
from txnflow.features.aggregate_plan import AggregatePlan
from txnflow.features.column_files import FORMAT, Layout, create_columns, open_columns, write_rows
from txnflow.features.event_encoding import Columns, compute_group, event_records
from txnflow.features.feature_groups import FeatureGroup, feature_names
from txnflow.features.periods import NEVER, microseconds
from txnflow.features.prepared import (
    ATTRIBUTE_FEATURES,
    EVENTS,
    LABELS,
    PLACE,
    SEQUENCES,
    UNKNOWN,
    Sequences,
    features_file,
)
from txnflow.features.tokenizer import Tokenizer, text_hash
from txnflow.store.files import replacing, sync

_LABEL_TIMES = "verdicts.arrow"
_LABELS = {"label": "i1", "target": "i1", "reported": "i8"}
_TIMES = {"cleared_at": "i8", "fraud_at": "i8"}
_ROW_GROUPS_AT_ONCE = 8
Task = tuple[Any, ...]
"""The name of a method of `PartitionTasks`, and its arguments."""


@dataclass(frozen=True)
class EncodingSpec:
    config: Config
    tokenizer: Tokenizer
    groups: list[FeatureGroup]
    selection: EventSelection
    plan: AggregatePlan | None = None
    """That of `groups`. Only the cache key of a segment's features needs it."""

    def label_query(self) -> str:
        """A query of `events`: their labels, and the times at which they are cleared or reported as frauds."""
        delay = microseconds(self.config.data.label_delay)
        selection = self.selection

        def known(time: str, condition: str = selection.labelled) -> str:
            return f"CASE WHEN {condition} AND {time} < {selection.as_of} THEN {time} ELSE {NEVER} END"

        return f"""SELECT place, {known(cleared_at(delay))} AS cleared_at, {known(fraud_at(delay))} AS fraud_at,
            {known(fraud_at(delay), "true")} AS reported, {selection.labels} FROM events"""


@dataclass(frozen=True)
class PartitionTasks:
    spec: EncodingSpec
    label_query: str
    """That of the spec, over the table `stretch` and with the frauds of any label file."""
    segments: list[Segment]
    cached_segments: int
    """So many segments have their features already."""
    ranges: EntityRanges
    folder: Path
    memory_bytes: int
    is_durable: bool
    """Whether what a task writes survives a power cut. Else its marker is not believed by a later attempt."""

    def create_files(self) -> None:
        count = self.ranges.starts[-1]
        width = sum(len(group.features) for group in self.spec.groups if group.attributes)
        attributes: Layout = {ATTRIBUTE_FEATURES: ("f4", (width,))} if width else {}
        labels: Layout = _LABELS | {"entity_hash": "u4"}
        layout: Layout = {"context": ("f4", (len(feature_names(self._groups)),))}
        create_columns(self.folder / _LABEL_TIMES, count, _LABELS | _TIMES | attributes, sparse=True)
        create_columns(self.folder / SEQUENCES, count, Sequences.layout(self.spec.tokenizer), sparse=True)
        if not self.is_segmented:
            create_columns(self.folder / LABELS, count, labels | layout, sparse=True)
            return
        labels |= {PLACE: "i8"} | attributes
        create_columns(self.folder / LABELS, count, labels, sparse=True, version=FORMAT)
        (self.folder / features_file(0)).parent.mkdir()
        for number in range(self.cached_segments, len(self.segments)):
            create_columns(self.folder / features_file(number), self.segments[number].rows, layout, sparse=True)

    def rounds(self) -> list[list[Task]]:
        counterparties = [column for column in self._shuffle_columns if column > 0]
        longest_first = np.argsort(-np.diff(self.ranges.starts), kind="stable").tolist()
        return [
            [("by_time", *time_slice) for time_slice in self._time_slices],
            [("by_counterparty", column, bucket) for column in counterparties for bucket in range(len(self.ranges))],
            [("by_entity", number) for number in longest_first],
        ]

    def run(self, task: Task) -> None:
        self.finish(task, self.compute(task))

    def compute(self, task: Task) -> list[Path]:
        name, *arguments = task
        return list(getattr(self, name)(*arguments))

    def finish(self, task: Task, files: list[Path]) -> None:
        if self.is_durable:
            for path in (*files, self.folder):
                sync(path)
        self.marker(task).touch()

    def marker(self, task: Task) -> Path:
        return self.folder / f"{'-'.join(map(str, task))}.done"

    def by_time(self, number: int, start: int) -> Iterator[Path]:
        segment = self.segments[number]
        rows = np.arange(start, min(start + _ROW_GROUPS_AT_ONCE * BATCH_ROWS, segment.rows))
        fields = {name: values[start : rows[-1] + 1] for name, values in open_columns(segment.folder / FIELDS).items()}
        labels = self._labels_of(segment, rows, fields)
        yield self._write(_LABEL_TIMES, segment.start + start, labels)
        if not self._shuffle_columns:
            return
        columns = fields | labels | {"row": self.ranges.numbers(number, rows)}
        columns["wanted"] = fields["wanted"] & (number >= self.cached_segments)
        is_in_reach = self._is_in_reach(columns)
        buckets = len(self.ranges)
        for column in self._shuffle_columns:
            present = np.flatnonzero(is_in_reach & (fields["keys"][:, column] != 0))
            bucket = (fields["keys"][present, column] % buckets).astype(np.int16)
            records = event_records(columns, present[bucket.argsort(kind="stable")])
            yield self._save(f"dealt-{column}-{number}-{start}", records)
            ends = np.append(0, np.bincount(bucket, minlength=buckets).cumsum())
            yield self._save(f"ends-{column}-{number}-{start}", ends)

    def by_counterparty(self, column: int, bucket: int) -> Iterator[Path]:
        events = self._read_bucket(column, bucket)
        wanted = np.flatnonzero(events["wanted"])
        wanted = wanted[events["row"][wanted].argsort()]
        slots = np.empty(len(events), np.int64)
        slots[wanted] = np.arange(len(wanted))
        yield self._save(f"rows-{column}-{bucket}", events["row"][wanted])
        for number, group in enumerate(self.spec.groups):
            if group.key_columns == [column]:
                values = np.empty((len(wanted), len(group.features)), np.float32)
                past = self._read_bucket(0, bucket) if group.as_entity else events
                for rows, chunk in compute_group(group, past, events):
                    values[slots[rows]] = chunk
                yield self._save(f"values-{number}-{bucket}", values)

    def by_entity(self, number: int) -> Iterator[Path]:
        """The range's rows are read one segment after another, and `order` merges them."""
        starts = self.ranges.cuts[:, number]
        ends = self.ranges.cuts[:, number + 1]
        names, entity = entities_between(self.segments, starts, ends)
        order = entity.argsort(kind="stable")
        first_row = int(self.ranges.starts[number])
        slices = list(zip(self.segments, starts, ends, strict=True))
        place = np.concatenate([segment.start + np.arange(start, end) for segment, start, end in slices])[order]
        fields = [open_columns(segment.folder / FIELDS) for segment in self.segments]

        def merged(name: str) -> np.ndarray:
            parts = [columns[name][start:end] for columns, start, end in zip(fields, starts, ends, strict=True)]
            return np.concatenate(parts).take(order, axis=0)

        entity = entity[order]
        inputs = {name: merged(name) for name in Sequences.layout(self.spec.tokenizer) if name != "entity"}
        is_first = np.diff(entity, prepend=-1) > 0
        elapsed = np.diff(inputs["time"], prepend=0)
        self.spec.tokenizer.encode_gaps(inputs["tokens"], inputs["values"], elapsed, is_first)
        yield self._write(SEQUENCES, first_row, inputs | {"entity": entity + self.ranges.first_entities[number]})

        label_times = open_columns(self.folder / _LABEL_TIMES)
        columns = {name: values.take(place, axis=0) for name, values in label_times.items()}
        labels = {name: columns[name] for name in _LABELS}
        labels["entity_hash"] = np.fromiter(map(text_hash, names.to_pylist()), np.uint32)[entity]
        if self.is_segmented:
            labels[PLACE] = place
            if ATTRIBUTE_FEATURES in columns:
                labels[ATTRIBUTE_FEATURES] = columns[ATTRIBUTE_FEATURES]
        yield self._write(LABELS, first_row, labels)
        if self.cached_segments == len(self.segments):
            return

        skipped = int((ends - starts)[: self.cached_segments].sum())
        columns |= {"time": inputs["time"], "amount": merged("amount"), "keys": merged("keys"), "row": order - skipped}
        columns["wanted"] = merged("wanted") & (order >= skipped)
        features = self._features(Sequences(entity, **inputs), columns, first_row + skipped, len(order) - skipped)
        for index in range(self.cached_segments, len(self.segments)):
            of_segment, features = np.split(features, [ends[index] - starts[index]])
            name = features_file(index) if self.is_segmented else LABELS
            yield self._write(name, starts[index], {"context": of_segment})

    def _features(self, sequences: Sequences, columns: Columns, first_row: int, count: int) -> np.ndarray:
        """Of a range's last `count` rows before they were merged. `row` is an event's place among those."""
        records = event_records(columns, np.flatnonzero(self._is_in_reach(columns)))
        features = np.full((count, len(feature_names(self._groups))), np.nan, np.float32)
        blocks = np.split(features, np.cumsum([len(group.features) for group in self._groups[:-1]]), axis=1)
        for number, (group, block) in enumerate(zip(self._groups, blocks, strict=True)):
            if group.attributes:
                block[columns["row"]] = columns[ATTRIBUTE_FEATURES]
            elif group.from_sequences:
                wanted = np.flatnonzero(columns["wanted"])
                rows = columns["row"][wanted]
                for values in group.from_sequences(sequences, wanted):
                    block[rows[: len(values)]] = values[:, group.columns]
                    rows = rows[len(values) :]
            elif "entity" in group.by:
                for places, values in compute_group(group, records, records):
                    block[records["row"][places]] = values
            else:
                for bucket in range(len(self.ranges)):
                    rows = self._load(f"rows-{group.key_columns[0]}-{bucket}")
                    within = slice(*rows.searchsorted([first_row, first_row + count]))
                    block[rows[within] - first_row] = self._load(f"values-{number}-{bucket}")[within]
        return features

    def _labels_of(self, segment: Segment, rows: np.ndarray, fields: Columns) -> Columns:
        last_group = self.spec.groups[-1]
        config = self.spec.config
        names = [column.alias for column in config.data.attribute_columns] if last_group.attributes else []
        if config.data.label_file:
            names.append("id")
        if config.split.label_share < 1:
            names.append("entity")
        row_groups = range(rows[0] // BATCH_ROWS, rows[-1] // BATCH_ROWS + 1)
        with pq.ParquetFile(segment.folder / EVENTS) as file:
            events = file.read_row_groups(row_groups, names, use_threads=False)
        stretch = {name: events[name] for name in names} | {"place": rows - rows[0], "time": fields["time"]}
        for name, missing in (("label", UNKNOWN), ("known_at", NEVER)):
            stretch[name] = pa.array(fields[name], mask=fields[name] == missing)
        with connect(self.folder, self.memory_bytes, 1) as con:
            con.register("stretch", pa.table(stretch))
            queried = con.sql(self.label_query).to_arrow_table()
        order = queried["place"].to_numpy().argsort(kind="stable")  # a join may have changed it
        labels = {name: queried[name].fill_null(UNKNOWN).to_numpy()[order] for name in _LABELS | _TIMES}
        if last_group.attributes:
            labels[ATTRIBUTE_FEATURES] = last_group.attributes.encode(events)[:, last_group.columns]
        return labels

    def _is_in_reach(self, columns: Columns) -> np.ndarray:
        """Which events can change the features that are still to be computed."""
        since = self.segments[self.cached_segments].first - max(group.reach for group in self._groups if group.parts)
        return (columns["time"] >= since) | (columns["fraud_at"] < NEVER)

    @property
    def is_segmented(self) -> bool:
        return len(self.segments) > 1

    @property
    def _groups(self) -> list[FeatureGroup]:
        """Those whose columns are stored together."""
        return [group for group in self.spec.groups if not (group.attributes and self.is_segmented)]

    @cached_property
    def _time_slices(self) -> list[tuple[int, int]]:
        """The segment and the first row of each `by_time` task."""
        step = _ROW_GROUPS_AT_ONCE * BATCH_ROWS
        return [(index, row) for index, segment in enumerate(self.segments) for row in range(0, segment.rows, step)]

    @property
    def _shuffle_columns(self) -> list[int]:
        """The columns of `keys`. The entity is one if a counterparty's past is that of the entity with its id."""
        if self.cached_segments == len(self.segments):
            return []
        first = 0 if any(group.as_entity for group in self.spec.groups) else 1
        return [*range(first, 1 + len(self.spec.config.data.counterparties))]

    def _read_bucket(self, column: int, bucket: int) -> np.ndarray:
        chunks = []
        for number, start in self._time_slices:
            first, end = self._load(f"ends-{column}-{number}-{start}")[bucket : bucket + 2]
            chunks.append(self._load(f"dealt-{column}-{number}-{start}")[first:end])
        return np.concatenate(chunks)

    def _write(self, name: str, start: int, columns: Columns) -> Path:
        write_rows(self.folder / name, start, columns)
        return self.folder / name

    def _save(self, name: str, array: np.ndarray) -> Path:
        with replacing(self.folder / name, durable=False) as temporary, temporary.open("wb") as file:
            np.lib.format.write_array_header_2_0(file, np.lib.format.header_data_from_array_1_0(array))
            file.write(array.ravel().view(np.uint8).data)  # numpy's own writing does not say that a disk is full
        return self.folder / name

    def _load(self, name: str) -> np.ndarray:
        return np.asarray(np.load(self.folder / name, mmap_mode="r"))
