"""Encoding sorted segments, as tasks over partitions. The result does not depend on how many there are."""

import math
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import takewhile
from pathlib import Path

from txnflow.data.database import one
from txnflow.data.distributed_query import DistributedQuery
from txnflow.data.encoding.entity_ranges import EntityRanges
from txnflow.data.encoding.partition_tasks import EncodingSpec, PartitionTasks, Task
from txnflow.data.encoding.segments import Segment
from txnflow.data.shards import Shard, Shards
from txnflow.features.feature_groups import feature_specs
from txnflow.features.prepared import EVENTS, LABELS, SEGMENTS, SEQUENCES, Segments, events_file, features_file
from txnflow.store.files import checksum, sync
from txnflow.store.graph import TASK_OUTPUTS
from txnflow.store.task_cache import TaskCache, link

_ROWS_IN_A_PARTITION = 500_000
"""A task holds its partition in memory, at some hundreds of bytes an event."""
_FEWEST_ROWS = 50_000
_FEWEST_PARTITIONS = 16
"""If there are rows for so many. Small tasks reuse their memory, end together, and leave little to sync at the end."""
_MOST_PARTITIONS = 1_000
"""Each reads a shard of every other's output."""
_FEATURES = "context.arrow"


def encode_events(
    spec: EncodingSpec,
    events: Shards,
    segments: list[Segment],
    folder: Path,
    on_progress: Callable[[float], None],
    resumes: bool = False,
) -> dict[str, str]:
    """Write sequences.arrow, labels.arrow and the events as read. Returns their checksums."""
    runner = events.runner
    assert isinstance(runner, DistributedQuery)
    executor = runner.executor
    count = sum(segment.rows for segment in segments)
    folder = folder.absolute()
    keys = _feature_keys(spec, events, segments, runner) if len(segments) > 1 else []
    cached = sum(takewhile(bool, executor.map(runner.cache.find, keys)))
    fewest = min(max(_FEWEST_PARTITIONS, 2 * executor.width), count // _FEWEST_ROWS)
    suitable = max(math.ceil(count / _ROWS_IN_A_PARTITION), fewest)
    partitions = spec.config.runtime.partitions or min(suitable, _MOST_PARTITIONS)
    label_query = events.with_reports(Shard("FROM stretch")).apply(spec.label_query())
    segment_keys = [segment.folder.name for segment in segments]
    scratch = folder / TASK_OUTPUTS / runner.key(partitions, cached, label_query, segment_keys)
    ranges = EntityRanges.of(segments, partitions, executor)
    is_durable = resumes and len(ranges) > 1
    tasks = PartitionTasks(spec, label_query, segments, cached, ranges, scratch, executor.memory_bytes, is_durable)
    created = tasks.marker(("created",))
    if not (is_durable and created.exists()):
        shutil.rmtree(folder / TASK_OUTPUTS, ignore_errors=True)
        scratch.mkdir(parents=True)
        tasks.create_files()
        if is_durable:
            for path in (*scratch.rglob("*"), scratch):
                sync(path)
        created.touch()

    rounds = tasks.rounds()
    total = sum(map(len, rounds))
    done = 0
    names = (SEQUENCES, LABELS)
    with _finishing_in_background(tasks) as run_here:
        for task_round in rounds:
            unfinished = [task for task in task_round if not tasks.marker(task).exists()]
            done += len(task_round) - len(unfinished)
            # On a cluster, only the node that wrote a file can sync it.
            for _ in executor.map(tasks.run if executor.ray else run_here, unfinished):
                done += 1
                on_progress(done / total)
        list(executor.map(partial(_cache_features, runner.cache, scratch), list(enumerate(keys))[cached:]))
        checksums = dict(zip(names, executor.map(checksum, [scratch / name for name in names]), strict=True))
    created.unlink()
    for name in names:
        (scratch / name).replace(folder / name)
    shutil.rmtree(folder / TASK_OUTPUTS, ignore_errors=True)
    return checksums | _link_from_cache(runner.cache, segments, keys, folder)


@contextmanager
def _finishing_in_background(tasks: PartitionTasks) -> Iterator[Callable[[Task], None]]:
    """As `tasks.run`, but another thread waits for the disk, so that the core can go on to the next task."""
    errors: list[Exception] = []

    def finish(task: Task, files: list[Path]) -> None:
        # Tasks share files, and only one sync learns of a failed write. It may have been any task's.
        try:
            if not errors:
                tasks.finish(task, files)
        except Exception as error:
            errors.append(error)

    def run(task: Task) -> None:
        if errors:
            raise errors[0]
        pool.submit(finish, task, tasks.compute(task))

    with ThreadPoolExecutor(1, "sync") as pool:
        yield run
    if errors:
        raise errors[0]


def _feature_keys(spec: EncodingSpec, events: Shards, segments: list[Segment], runner: DistributedQuery) -> list[str]:
    """A segment's features depend on its events, all earlier ones, and the frauds that were reported by its end."""
    features = feature_specs([group for group in spec.groups if not group.attributes])
    settings = [
        [(feature.name, feature.version) for feature in features],
        spec.plan.model_dump(exclude={"filled"}) if spec.plan else None,  # `filled` only chooses among the names
        [str(spec.config.features.context_windows), str(spec.config.data.label_delay)],
        spec.selection.labelled,
    ]
    keys = [runner.key(settings)]
    for segment in segments:
        reported = f"SELECT sum(hash(hash(id, reported))) FROM {events.reports} WHERE reported <= {segment.last}"
        frauds = one(events.con, reported)[0] if events.reports else None
        keys.append(runner.key(keys[-1], segment.folder.name, min(segment.last, spec.selection.as_of), frauds))
    return keys[1:]


def _cache_features(cache: TaskCache, scratch: Path, segment: tuple[int, str]) -> None:
    number, key = segment
    cache.entry(key, lambda folder: link(scratch / features_file(number), folder / _FEATURES))


def _link_from_cache(cache: TaskCache, segments: list[Segment], keys: list[str], folder: Path) -> dict[str, str]:
    sources = {EVENTS: (segments[0].folder.name, EVENTS)}
    if keys:
        Segments(rows=[segment.rows for segment in segments]).write(folder / SEGMENTS)
        sources = {events_file(index): (segment.folder.name, EVENTS) for index, segment in enumerate(segments)}
        sources |= {features_file(index): (key, _FEATURES) for index, key in enumerate(keys)}
    for name, (key, file) in sources.items():
        link(cache.folder / key / file, folder / name)
    return {name: cache.checksums(key)[file] for name, (key, file) in sources.items()}
