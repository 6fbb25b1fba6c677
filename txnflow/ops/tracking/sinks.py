"""Mirroring entries into MLflow and into Weights & Biases."""

import hashlib
import os
import re
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any

from pydantic import Field

from txnflow.config import Config
from txnflow.errors import DamagedError
from txnflow.masking import without_secrets
from txnflow.ops.tracking.client import experiment_id, open_client, run_url
from txnflow.ops.tracking.entries import ERROR_TAG, Cursor, Entry, Point
from txnflow.store.files import Document, digest
from txnflow.store.home import Home

IDENTITY_TAG = "txnflow.id"
_BATCH = 900
_LONGEST_VALUE = 5000


@dataclass
class _Mirrored:
    run_id: str
    parameters: dict[str, str]
    cursor: Cursor
    sent: Entry | None = None


class MlflowSink:
    def __init__(self, home: Home, config: Config, uploading: Callable[[], AbstractContextManager[None]]) -> None:
        self._home, self._tracking, self._uploading = home, config.tracking, uploading
        self._client = open_client(home, config.tracking)
        self._experiment = experiment_id(self._client, home, config.tracking.experiment or config.name)
        self._mirrored: dict[str, _Mirrored] = {}

    def send(self, entry: Entry) -> None:
        if entry.identity not in self._mirrored:
            self._mirrored[entry.identity] = self._find_or_create(entry)
        mirrored = self._mirrored[entry.identity]
        results = [Point(name, value, 0, time.time()) for name, value in entry.results.items()]
        self._send_points(mirrored, mirrored.cursor.read(entry.folder) + results)
        if entry != mirrored.sent:
            self._send_description(mirrored, entry)
            for path in entry.files:
                with self._uploading():
                    self._send_file(mirrored, path)
            if entry.status == "RUNNING":
                self._client.update_run(mirrored.run_id, entry.status)
            else:
                self._client.set_terminated(mirrored.run_id, entry.status)
            mirrored.sent = entry

    def link(self, entry: Entry) -> str | None:
        return run_url(self._home, self._tracking, self._experiment, self._mirrored[entry.identity].run_id)

    def close(self) -> None:
        """Every call was synchronous, so nothing is left to send."""

    def _find_or_create(self, entry: Entry) -> _Mirrored:
        found = self._client.search_runs(
            [self._experiment], f"tags.`{IDENTITY_TAG}` = '{entry.identity}'", max_results=1
        )
        if not found:
            tags = {IDENTITY_TAG: entry.identity}
            return _Mirrored(
                self._client.create_run(self._experiment, None, tags, entry.name).info.run_id, {}, Cursor()
            )
        run_id, data = found[0].info.run_id, found[0].data
        if ERROR_TAG in data.tags:  # of an earlier attempt; it is set again if it still holds
            self._client.delete_tag(run_id, ERROR_TAG)
        last_step = {
            name: max(point.step for point in self._client.get_metric_history(run_id, name)) for name in data.metrics
        }
        return _Mirrored(run_id, dict(data.params), Cursor(last_step))

    def _send_points(self, mirrored: _Mirrored, points: list[Point]) -> None:
        from mlflow.entities import Metric

        metrics = [
            Metric(clean_name(point.name), point.value, int(point.time * 1000), point.step)
            for point in points
            if mirrored.cursor.is_new(clean_name(point.name), point.step)
        ]
        for start in range(0, len(metrics), _BATCH):
            self._client.log_batch(mirrored.run_id, metrics[start : start + _BATCH], synchronous=True)
        mirrored.cursor.last_step |= {metric.key: metric.step for metric in metrics}

    def _send_description(self, mirrored: _Mirrored, entry: Entry) -> None:
        from mlflow.entities import Param, RunTag

        tags = entry.tags | {"mlflow.runName": entry.name, "mlflow.source.name": "txnflow"}
        if entry.parent:
            tags["mlflow.parentRunId"] = self._mirrored[entry.parent].run_id
        new = []
        for name, value in entry.parameters.items():
            name, value = clean_name(name), value[:_LONGEST_VALUE]
            if name not in mirrored.parameters:
                new.append(Param(name, value))
            elif mirrored.parameters[name] != value:  # MLflow refuses to change a parameter
                tags[f"resumed_with.{name}"] = value
        run_tags = [RunTag(name, value[:_LONGEST_VALUE]) for name, value in tags.items()]
        self._client.log_batch(mirrored.run_id, params=new, tags=run_tags, synchronous=True)
        mirrored.parameters |= {parameter.key: parameter.value for parameter in new}

    def _send_file(self, mirrored: _Mirrored, path: Path) -> None:
        if path.stem != "config":
            self._client.log_artifact(mirrored.run_id, str(path))
            return
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(folder) / path.name
            copy.write_text(without_secrets(path.read_text(encoding="utf-8")), encoding="utf-8")
            self._client.log_artifact(mirrored.run_id, str(copy))


@cache
def clean_name(name: str) -> str:
    """A name that MLflow accepts. One that had to change ends in a hash, so that two never merge."""
    parts = (re.sub(r"[^\w.\- :]", "_", part) for part in name.split("/"))
    cleaned = "/".join(part if part.strip(".") else "_" for part in parts)[:230]
    return name if cleaned == name else f"{cleaned}-{hashlib.sha256(name.encode()).hexdigest()[:4]}"


class SentSteps(Document):
    """Kept here because an offline W&B run cannot be asked."""

    last_step: dict[str, dict[str, int]] = Field(default_factory=dict)
    """By W&B run, then by metric."""


class WandbSink:
    def __init__(self, folder: Path, config: Config) -> None:
        for name, value in {"WANDB_SILENT": "true", "WANDB_CONSOLE": "off"}.items():
            os.environ.setdefault(name, value)
        self._folder, self._tracking = folder, config.tracking
        try:
            self._sent = SentSteps.read(folder / "wandb-steps.json")
        except DamagedError:
            self._sent = SentSteps()
        self._cursors: dict[str, Cursor] = {}
        self._open: dict[str, Any] = {}
        self._ended: dict[str, Entry] = {}
        self._links: dict[str, str | None] = {}

    def send(self, entry: Entry) -> None:
        run_id = digest([self._tracking.wandb_project, entry.identity])[:20]
        cursor = self._cursors.setdefault(run_id, Cursor(self._sent.last_step.setdefault(run_id, {})))
        points = [point for point in cursor.read(entry.folder) if cursor.is_new(point.name, point.step)]
        is_wanted = entry.parent is None or points or cursor.last_step
        if not is_wanted or (entry == self._ended.get(run_id) and not points):
            return
        run = self._open.get(run_id) or self._begin(run_id, entry)
        for step, group in groupby(points, key=lambda point: point.step):
            run.log({"step": step} | {point.name: point.value for point in group})
        if points:
            cursor.last_step.update({point.name: point.step for point in points})
            self._sent.write(self._folder / "wandb-steps.json", durable=False)
        if entry.status != "RUNNING":
            run.summary.update(entry.results)
            self._open.pop(run_id).finish(exit_code=int(entry.status != "FINISHED"))
            self._ended[run_id] = entry

    def link(self, entry: Entry) -> str | None:
        return self._links.get(entry.identity)

    def close(self) -> None:
        import wandb

        wandb.teardown()

    def _begin(self, run_id: str, entry: Entry) -> Any:
        import wandb

        group = self._tracking.run_name or entry.parent or entry.name
        run = self._open[run_id] = wandb.init(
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
            # They would describe the tracker's process, not the one that trains.
            settings=wandb.Settings(x_disable_stats=True, x_disable_meta=True, disable_git=True),
        )
        # W&B's own step only goes forward, and a validation may follow a later training line.
        run.define_metric("*", step_metric="step")
        self._links[entry.identity] = None if run.offline else run.url
        return run
