"""What the tracking sinks receive: a run and its stages as they are on disk, and their unsent metrics."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from txnflow import __version__
from txnflow.config import Config
from txnflow.masking import without_secrets
from txnflow.ops.tracking.run_summary import run_metrics
from txnflow.store.home import Home
from txnflow.store.manifest import MANIFEST
from txnflow.store.progress import JOURNAL, read_journal
from txnflow.store.runs import HAS_OUTPUT, Run

ERROR_TAG = "txnflow.error"
FOLDER_TAG = "txnflow.folder"
RUN_TAG = "txnflow.run"
SinkStatus = Literal["RUNNING", "FINISHED", "FAILED", "KILLED"]

# Weights and data are not uploaded, since they are large and the store keeps them.
_STAGE_FILES = (
    MANIFEST,
    "summary.json",
    "progress.json",
    "config.yaml",
    "config.json",
    "architecture.txt",
    "samples.csv",
    "steps.csv",
    "stage.log",
)
_RUN_FILES = ("config.yaml", "metrics.json", "report.html", "promotion.json")
SINK_STATUS: dict[str, SinkStatus] = {
    **dict.fromkeys(("created", "running"), "RUNNING"),
    **dict.fromkeys(("completed", *HAS_OUTPUT), "FINISHED"),
    **dict.fromkeys(("stopped", "crashed"), "KILLED"),
    "failed": "FAILED",
}


@dataclass(frozen=True)
class Entry:
    """One run in a tracking tool."""

    identity: str
    """It stays the same after a resume, which is how a sink finds what it has already sent."""
    name: str
    kind: str
    """`run`, or the name of a stage."""
    status: SinkStatus
    parameters: dict[str, str]
    tags: dict[str, str]
    parent: str | None = None
    folder: Path | None = None
    """A stage's folder, which may hold a journal of metrics."""
    results: dict[str, float] = field(default_factory=dict)
    """Metrics that belong to no step."""
    files: dict[Path, int] = field(default_factory=dict)
    """The files to upload, with their modification times."""


def entries_of_run(run: Run, config: Config, flow_run_url: str | None = None) -> list[Entry]:
    """The run, then each stage that has begun."""
    record = run.record()
    status = SINK_STATUS[record.state]
    by_task = run_metrics(run)
    fraud = by_task.get(None)
    error = record.error
    if record.state == "failed" and not config.tracking.send_events:  # The error may quote a row.
        error = f"To see why it failed: txnflow status {run.id}"
    tags = {
        RUN_TAG: run.id,
        "txnflow.version": __version__,
        FOLDER_TAG: run.home.address(run.folder),
        "txnflow.flow_run": without_secrets(flow_run_url or ""),
        "mlflow.note.content": flow_run_url and f"[Open the flow run in Prefect](<{without_secrets(flow_run_url)}>)",
        ERROR_TAG: error or "",
        "txnflow.shipped": fraud.shipped if fraud else "",
        "txnflow.metric": fraud.metric if fraud else "",
    }
    results: dict[str, float] = {}
    for target, metrics in by_task.items():
        by_split = {"validation": metrics.validation, "test": metrics.test}
        results |= _numbers({"targets": {target: by_split}} if target else by_split)
    parent = Entry(
        identity=run.id,
        name=config.tracking.run_name or run.id,
        kind="run",
        status=status,
        parameters=config_parameters(config),
        tags={name: value for name, value in tags.items() if value},
        results=results,
        files=modification_times(run.folder, _RUN_FILES) if status != "RUNNING" else {},
    )
    return [parent] + [
        entry_of_stage(run.home, config, name, run.home.stage_folder(name, stage.key), stage.status, run.id)
        for name, stage in record.stages.items()
        if stage.key and stage.status in SINK_STATUS
    ]


def entry_of_stage(home: Home, config: Config, stage: str, folder: Path, status: str, run_id: str | None) -> Entry:
    tags = {"txnflow.stage": stage, "txnflow.key": folder.name, FOLDER_TAG: home.address(folder)}
    if run_id:
        tags[RUN_TAG] = run_id
    summary = {}
    if status in HAS_OUTPUT:
        with suppress(OSError, ValueError):
            summary = json.loads((folder / "summary.json").read_bytes())
    return Entry(
        identity="-".join(filter(None, [run_id, stage, folder.name])),
        name=stage if run_id else config.tracking.run_name or f"{stage} {folder.name}",
        kind=stage,
        status=SINK_STATUS[status],
        parameters=config_parameters(config),
        tags=tags | {"txnflow.status": status},
        parent=run_id,
        folder=folder,
        results=_numbers({"best": summary.pop("metrics", None), "summary": summary | {"format": None}}),
        files=modification_times(folder, _STAGE_FILES) if status != "running" else {},
    )


def config_parameters(config: Config) -> dict[str, str]:
    settings = config.model_dump(mode="json", exclude={"tracking": {"uri"}})
    return {
        name: without_secrets(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
        for name, value in _flatten(settings, ".")
    }


def _numbers(tree: Mapping[str, Any]) -> dict[str, float]:
    return {name: float(value) for name, value in _flatten(tree, "/") if type(value) in (int, float)}


def _flatten(tree: Mapping[str, Any], separator: str, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, separator, f"{prefix}{name}{separator}")
        else:
            yield prefix + name, value


def modification_times(folder: Path, names: tuple[str, ...]) -> dict[Path, int]:
    return {folder / name: (folder / name).stat().st_mtime_ns for name in names if (folder / name).is_file()}


class MetricPoint(NamedTuple):
    name: str
    value: float
    step: int
    time: float


@dataclass
class JournalCursor:
    """A resumed stage replays the steps since its checkpoint, so the cursor counts steps and not lines."""

    last_step: dict[str, int] = field(default_factory=dict)
    """The last step that was sent, by the sink's name for the metric."""
    _size_and_time: tuple[int, int] | None = None

    def is_new(self, name: str, step: int) -> bool:
        return step > self.last_step.get(name, -1)

    def read(self, folder: Path | None) -> list[MetricPoint]:
        """The whole journal, in order of steps, if it has changed since the last call."""
        if folder is None or not (folder / JOURNAL).exists():
            return []
        stat = (folder / JOURNAL).stat()
        if self._size_and_time == (stat.st_size, stat.st_mtime_ns):
            return []
        self._size_and_time = stat.st_size, stat.st_mtime_ns
        latest = {
            (line["step"], name): MetricPoint(name, value, line["step"], line["time"])
            for line in read_journal(folder)
            for name, value in line["metrics"].items()
            if value is not None
        }
        return sorted(latest.values(), key=lambda point: point.step)
