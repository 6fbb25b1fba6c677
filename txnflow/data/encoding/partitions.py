"""Encoding sorted segments, as tasks over partitions. The result does not depend on how many there are."""

import math
import shutil
from collections.abc import Callable
from functools import partial
from itertools import takewhile
from pathlib import Path

from txnflow.data.database import one
from txnflow.data.distributed_query import DistributedQuery
from txnflow.data.encoding.entity_ranges import Ranges
from txnflow.data.encoding.partition_tasks import EncodingSpec, PartitionTasks
from txnflow.data.encoding.segments import Segment
from txnflow.data.shards import Shard, Shards
from txnflow.features.prepared import EVENTS, LABELS, SEQUENCES
from txnflow.features.segments import SEGMENTS, Segments, context_file, events_file
from txnflow.store.files import checksum, sync
from txnflow.store.graph import TASK_OUTPUTS
from txnflow.store.task_cache import TaskCache, link

_ROWS_IN_A_PARTITION, _FEWEST_ROWS = 500_000, 50_000
_MOST_PARTITIONS = 1_000
"""Each reads a shard of every other's output."""
_CONTEXT = "context.arrow"


def encode_events(
    encoding: EncodingSpec,
    events: Shards,
    segments: list[Segment],
    folder: Path,
    on_progress: Callable[[float], None],
    resumes: bool = False,
) -> dict[str, str]:
    """Write sequences.arrow, labels.arrow and the events as read. Gives their checksums."""
    runner = events.runner
    assert isinstance(runner, DistributedQuery)
    executor = runner.executor
    count = sum(segment.rows for segment in segments)
    folder = folder.absolute()
    keys = _context_keys(encoding, events, segments, runner) if len(segments) > 1 else []
    known = sum(takewhile(bool, executor.map(runner.cache.find, keys)))
    suitable = max(math.ceil(count / _ROWS_IN_A_PARTITION), min(2 * executor.width, count // _FEWEST_ROWS))
    wanted = encoding.config.runtime.partitions or min(suitable, _MOST_PARTITIONS)
    verdicts = events.with_reports(Shard("FROM stretch")).apply(encoding.verdicts())
    shared = folder / TASK_OUTPUTS / runner.key(wanted, known, verdicts, [segment.folder.name for segment in segments])
    ranges = Ranges.of(segments, wanted, executor)
    is_durable = resumes and len(ranges) > 1
    work = PartitionTasks(encoding, verdicts, segments, known, ranges, shared, executor.memory_bytes, is_durable)
    if not (is_durable and work.mark(("created",)).exists()):
        shutil.rmtree(folder / TASK_OUTPUTS, ignore_errors=True)
        shared.mkdir(parents=True)
        work.create_files()
        for file in shared.rglob("*") if is_durable else ():
            sync(file)
        work.mark(("created",)).touch()

    rounds = work.rounds()
    total = sum(map(len, rounds))
    done = 0
    for tasks in rounds:
        left = [task for task in tasks if not work.mark(task).exists()]
        done += len(tasks) - len(left)
        for _ in executor.map(work.run, left):
            done += 1
            on_progress(done / total)
    list(executor.map(partial(_cache_context, runner.cache, shared), list(enumerate(keys))[known:]))
    names = (SEQUENCES, LABELS)
    checksums = dict(zip(names, executor.map(checksum, [shared / name for name in names]), strict=True))
    work.mark(("created",)).unlink()
    for name in names:
        (shared / name).replace(folder / name)
    shutil.rmtree(folder / TASK_OUTPUTS, ignore_errors=True)
    return checksums | _take_from(runner.cache, segments, keys, folder)


def _context_keys(
    encoding: EncodingSpec, events: Shards, segments: list[Segment], runner: DistributedQuery
) -> list[str]:
    """A segment's context comes of its events, all earlier ones, and the frauds that were reported by its end."""
    config = encoding.config
    selection = encoding.selection
    settings = [
        [(spec.name, spec.version) for group in encoding.context if not group.attributes for spec in group.features],
        encoding.plan and encoding.plan.model_dump(exclude={"filled"}),  # which only chooses among the names
        [str(config.features.context_windows), str(config.data.label_delay)],
        selection.in_context,
    ]
    keys = [runner.key(settings)]
    for segment in segments:
        reported = f"SELECT sum(hash(hash(id, reported))) FROM {events.reports} WHERE reported <= {segment.last}"
        frauds = one(events.con, reported)[0] if events.reports else None
        keys.append(runner.key(keys[-1], segment.folder.name, min(segment.last, selection.as_of), frauds))
    return keys[1:]


def _cache_context(cache: TaskCache, shared: Path, segment: tuple[int, str]) -> None:
    number, key = segment
    cache.entry(key, lambda folder: link(shared / context_file(number), folder / _CONTEXT))


def _take_from(cache: TaskCache, segments: list[Segment], context_keys: list[str], folder: Path) -> dict[str, str]:
    taken = {EVENTS: (segments[0].folder.name, EVENTS)}
    if context_keys:
        Segments(rows=[segment.rows for segment in segments]).write(folder / SEGMENTS)
        taken = {events_file(at): (segment.folder.name, EVENTS) for at, segment in enumerate(segments)}
        taken |= {context_file(at): (key, _CONTEXT) for at, key in enumerate(context_keys)}
    for name, (key, file) in taken.items():
        link(cache.folder / key / file, folder / name)
    return {name: cache.checksums(key)[file] for name, (key, file) in taken.items()}
