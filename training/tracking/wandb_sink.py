"""Mirrors entries into Weights & Biases: a group per run, with a W&B run for each stage that trains."""

import os
from itertools import groupby
from pathlib import Path
from typing import Any

from pydantic import Field

from txnflow.training.config import Config
from txnflow.training.errors import DamagedError
from txnflow.training.store.files import Document, digest
from txnflow.training.tracking.entries import Entry
from txnflow.training.tracking.points import Cursor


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
