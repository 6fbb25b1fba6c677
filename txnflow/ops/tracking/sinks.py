"""Mirroring entries into MLflow and into Weights & Biases."""

import hashlib
import os
import re
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any

from pydantic import Field

from txnflow.config import Config
from txnflow.errors import DamagedError, TxnflowError
from txnflow.ops.tracking.client import IDENTITY_TAG, MAX_VALUE_LENGTH, experiment_id, open_client, run_url, search_run
from txnflow.ops.tracking.entries import ERROR_TAG, FOLDER_TAG, RUN_TAG, SINK_STATUS, Entry, JournalCursor, MetricPoint
from txnflow.ops.tracking.redaction import upload
from txnflow.store.files import Document, digest
from txnflow.store.home import Home
from txnflow.store.runs import Run

_METRICS_PER_CALL = 900


@dataclass
class _MlflowRun:
    run_id: str
    parameters: dict[str, str]
    cursor: JournalCursor
    sent: Entry | None = None


class MlflowSink:
    def __init__(self, home: Home, config: Config, uploading: Callable[[], AbstractContextManager[None]]) -> None:
        self._home = home
        self._tracking = config.tracking
        self._uploading = uploading
        self._client = open_client(home, config.tracking)
        self._experiment = experiment_id(self._client, home, config.tracking.experiment or config.name)
        self._runs: dict[str, _MlflowRun] = {}
        self._end_abandoned_runs()

    def send(self, entry: Entry) -> None:
        if entry.identity not in self._runs:
            self._runs[entry.identity] = self._find_or_create(entry)
        mirror = self._runs[entry.identity]
        results = [MetricPoint(name, value, 0, time.time()) for name, value in entry.results.items()]
        self._send_points(mirror, mirror.cursor.read(entry.folder) + results)
        if entry != mirror.sent:
            self._send_description(mirror, entry)
            for path in entry.files:
                with self._uploading():
                    upload(self._client, mirror.run_id, path, self._tracking.send_events)
            if entry.status == "RUNNING":
                self._client.update_run(mirror.run_id, entry.status)
            else:
                self._client.set_terminated(mirror.run_id, entry.status)
            mirror.sent = entry

    def link(self, entry: Entry) -> str | None:
        return run_url(self._home, self._tracking, self._experiment, self._runs[entry.identity].run_id)

    def close(self) -> None:
        """Every call was synchronous, so nothing is left to send."""

    def _end_abandoned_runs(self) -> None:
        """A worker that was destroyed took its tracker along, so MLflow would show its run as running for ever."""
        for mirror in self._client.search_runs([self._experiment], "attributes.status = 'RUNNING'"):
            tags = mirror.data.tags
            if RUN_TAG in tags and tags.get(FOLDER_TAG, "").startswith(f"{self._home}/"):
                run = Run(self._home, tags[RUN_TAG])
                with suppress(TxnflowError):
                    status = SINK_STATUS[run.record().state] if run.exists() else "KILLED"
                    if status != "RUNNING":
                        self._client.set_terminated(mirror.info.run_id, status)

    def _find_or_create(self, entry: Entry) -> _MlflowRun:
        run = search_run(self._client, self._experiment, entry.identity)
        run = run or self._client.create_run(self._experiment, None, {IDENTITY_TAG: entry.identity}, entry.name)
        run_id = run.info.run_id
        if ERROR_TAG in run.data.tags:  # It is that of an earlier attempt, and is set again if it still holds.
            self._client.delete_tag(run_id, ERROR_TAG)
        last_step = {
            name: max(point.step for point in self._client.get_metric_history(run_id, name))
            for name in run.data.metrics
        }
        return _MlflowRun(run_id, dict(run.data.params), JournalCursor(last_step))

    def _send_points(self, mirror: _MlflowRun, points: list[MetricPoint]) -> None:
        from mlflow.entities import Metric

        metrics = [
            Metric(clean_name(point.name), point.value, int(point.time * 1000), point.step)
            for point in points
            if mirror.cursor.is_new(clean_name(point.name), point.step)
        ]
        for start in range(0, len(metrics), _METRICS_PER_CALL):
            self._client.log_batch(mirror.run_id, metrics[start : start + _METRICS_PER_CALL], synchronous=True)
        mirror.cursor.last_step |= {metric.key: metric.step for metric in metrics}

    def _send_description(self, mirror: _MlflowRun, entry: Entry) -> None:
        from mlflow.entities import Param, RunTag

        tags = entry.tags | {"mlflow.runName": entry.name, "mlflow.source.name": "txnflow"}
        if entry.parent:
            tags["mlflow.parentRunId"] = self._runs[entry.parent].run_id
        new_parameters = []
        for name, value in entry.parameters.items():
            name = clean_name(name)
            value = value[:MAX_VALUE_LENGTH]
            if name not in mirror.parameters:
                new_parameters.append(Param(name, value))
            elif mirror.parameters[name] != value:  # MLflow refuses to change a parameter.
                tags[f"resumed_with.{name}"] = value
        run_tags = [RunTag(name, value[:MAX_VALUE_LENGTH]) for name, value in tags.items()]
        self._client.log_batch(mirror.run_id, params=new_parameters, tags=run_tags, synchronous=True)
        mirror.parameters |= {parameter.key: parameter.value for parameter in new_parameters}


@cache
def clean_name(name: str) -> str:
    """A name that MLflow accepts. One that had to change ends in a hash, so that two never merge."""
    parts = (re.sub(r"[^\w.\- :]", "_", part) for part in name.split("/"))
    cleaned = "/".join(part if part.strip(".") else "_" for part in parts)[:230]
    return name if cleaned == name else f"{cleaned}-{hashlib.sha256(name.encode()).hexdigest()[:4]}"


class SentSteps(Document):
    """This is stored locally, because an offline W&B run cannot be queried."""

    last_step: dict[str, dict[str, int]] = Field(default_factory=dict)
    """By W&B run, then by metric."""


class WandbSink:
    def __init__(self, folder: Path, config: Config) -> None:
        os.environ.setdefault("WANDB_SILENT", "true")
        os.environ.setdefault("WANDB_CONSOLE", "off")
        self._folder = folder
        self._tracking = config.tracking
        try:
            self._sent = SentSteps.read(folder / "wandb-steps.json")
        except DamagedError:
            self._sent = SentSteps()
        self._cursors: dict[str, JournalCursor] = {}
        self._open_runs: dict[str, Any] = {}
        self._finished_entries: dict[str, Entry] = {}
        self._links: dict[str, str | None] = {}

    def send(self, entry: Entry) -> None:
        run_id = digest([self._tracking.wandb_project, entry.identity])[:20]
        cursor = self._cursors.setdefault(run_id, JournalCursor(self._sent.last_step.setdefault(run_id, {})))
        points = [point for point in cursor.read(entry.folder) if cursor.is_new(point.name, point.step)]
        is_wanted = entry.parent is None or points or cursor.last_step
        if not is_wanted or (entry == self._finished_entries.get(run_id) and not points):
            return
        run = self._open_runs.get(run_id) or self._open_run(run_id, entry)
        for step, group in groupby(points, key=lambda point: point.step):
            run.log({"step": step} | {point.name: point.value for point in group})
        if points:
            cursor.last_step.update({point.name: point.step for point in points})
            self._sent.write(self._folder / "wandb-steps.json", durable=False)
        if entry.status != "RUNNING":
            run.summary.update(entry.results)
            self._open_runs.pop(run_id).finish(exit_code=int(entry.status != "FINISHED"))
            self._finished_entries[run_id] = entry

    def link(self, entry: Entry) -> str | None:
        return self._links.get(entry.identity)

    def close(self) -> None:
        import wandb

        wandb.teardown()

    def _open_run(self, run_id: str, entry: Entry) -> Any:
        import wandb

        group = self._tracking.run_name or entry.parent or entry.name
        run = self._open_runs[run_id] = wandb.init(
            project=self._tracking.wandb_project,
            id=run_id,
            name=f"{group} {entry.name}" if entry.parent else entry.name,
            group=group,
            job_type=entry.kind,
            config=entry.parameters,
            allow_val_change=True,
            dir=self._folder,
            resume="allow",
            reinit="create_new",
            # These statistics would describe the tracker's process, not the one that trains.
            settings=wandb.Settings(x_disable_stats=True, x_disable_meta=True, disable_git=True),
        )
        # W&B's own step only goes forward, and a validation may follow a later training line.
        run.define_metric("*", step_metric="step")
        self._links[entry.identity] = None if run.offline else run.url
        return run
