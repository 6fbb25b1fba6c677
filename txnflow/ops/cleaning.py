"""Find and delete the folders of a home that no retained run, pin or live process needs."""

import os
import shutil
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from txnflow.data.sources.local_copies import FOLDER as COPIES
from txnflow.errors import DamagedError
from txnflow.ops.retraining import FOLDER, LastTick
from txnflow.pipeline.study.state import all_studies
from txnflow.store.files import Lock
from txnflow.store.graph import STAGE_DEFINITIONS
from txnflow.store.home import Home
from txnflow.store.runs import Run

# A stage that no run names may be from `txnflow stage`, and waiting for the run that will reuse it.
UNCLAIMED_DAYS = 7
_TRASH = ".trash"


@dataclass(frozen=True)
class CleanupItem:
    kind: Literal["run", "stage", "download"]
    path: Path
    bytes: int


def unneeded_items(home: Home, keep: int, aliased: set[str]) -> list[CleanupItem]:
    """All but the newest `keep` runs of each name and what they need. `aliased` are runs that hold an alias."""
    runs = _readable_runs(home)
    kept_runs, pins = _kept_runs(home, runs, keep, aliased)
    claimed = {folder for run in runs for folder in _stages_of(run)}
    needed = {folder for run in kept_runs for folder in _stages_of(run)} | _inputs_of_live_stages(home, kept_runs)
    recent = time.time() - UNCLAIMED_DAYS * 86_400
    stages = [
        folder
        for folder in sorted(home.store.glob("*/[!.]*"))
        if folder not in needed
        and not any(pin.is_relative_to(folder) for pin in pins)
        and (folder in claimed or folder.stat().st_mtime < recent)
    ]
    fetched = sorted([*home.path.glob("models/[!.]*"), *home.path.glob(f"{COPIES}/*/[!.]*")])
    downloads = [folder for folder in fetched if folder.stat().st_mtime < recent]
    return [
        *(CleanupItem("run", run.folder, _size(run.folder)) for run in runs if run not in kept_runs),
        *(CleanupItem("stage", folder, _size(folder)) for folder in stages),
        *(CleanupItem("download", folder, _size(folder)) for folder in downloads),
    ]


def free(home: Home, items: list[CleanupItem]) -> list[CleanupItem]:
    """Delete those that have not come into use since they were listed, and return them."""
    trash = home.path / _TRASH
    freed = []
    for item in items:
        lock = _lock_of(home, item)
        if not item.path.exists() or not lock.acquire():
            continue
        try:
            # A run writes a stage's key down before it looks into the folder.
            if item.kind == "stage" and any(item.path in _stages_of(run) for run in _readable_runs(home)):
                continue
            # Renamed first, so that a kill leaves it either complete or gone.
            trash.mkdir(exist_ok=True)
            item.path.rename(trash / f"{item.path.name}-{time.time_ns()}")
            freed.append(item)
        finally:
            lock.release()
    shutil.rmtree(trash, ignore_errors=True)
    return freed


def _kept_runs(home: Home, runs: list[Run], keep: int, aliased: set[str]) -> tuple[set[Run], list[Path]]:
    """The runs to keep, and the folders that are pinned."""
    kept_ids = set(aliased)
    references = []
    trials = set()
    for study in all_studies(home):
        ids = {run.id for run in study.runs().values()}
        trials |= ids
        if study.record().state != "completed":
            kept_ids |= ids
            references.append(study.config.pretrain.pinned)
    for path in (home.path / FOLDER).glob("*.json"):
        with suppress(DamagedError):
            last = LastTick.read(path)
            if last.run:
                kept_ids.add(last.run)
            references.append(last.pinned)
    newer_runs = Counter[tuple[str, bool]]()
    for run in reversed(runs):
        if run.lock.is_held() or _is_starting(run):
            kept_ids.add(run.id)
        # Neither a study's trials nor failed runs may push out the models that work, so they are not counted together.
        if run.id not in trials:
            record = run.record()
            group = record.name, record.state == "completed" and not record.until
            if newer_runs[group] < keep:
                kept_ids.add(run.id)
            newer_runs[group] += 1
    references += [run.config.pretrain.pinned for run in runs if run.id in kept_ids]
    pins = [(home.runs / reference).resolve() for reference in references if reference]
    return {run for run in runs if run.id in kept_ids or any(pin.is_relative_to(run.folder) for pin in pins)}, pins


def _is_starting(run: Run) -> bool:
    """A command takes its run's lock only once Prefect is up."""
    return run.record().state == "created" and time.time() - (run.folder / "run.json").stat().st_mtime < 600


def _inputs_of_live_stages(home: Home, kept_runs: set[Run]) -> set[Path]:
    """A stage that runs on its own does not say what it reads, so all of the kinds that it may read stay."""
    run_stages = {folder for run in kept_runs for folder in _stages_of(run)}
    live = {
        folder
        for folder in home.store.glob("*/[!.]*")
        if folder not in run_stages and Lock(home.stage_lock(folder.parent.name, folder.name)).is_held()
    }
    earlier = {role for folder in live for role in STAGE_DEFINITIONS[folder.parent.name.partition(".")[0]].reads}
    if any("." in folder.parent.name for folder in live):  # a target's stage
        earlier.add("label")
    return live | {folder for stage in earlier for folder in home.store.glob(f"{stage}*/[!.]*")}


def _readable_runs(home: Home) -> list[Run]:
    """A damaged run is left alone. One from a newer txnflow raises: what it needs cannot be known."""
    runs = []
    for run in Run.all(home):
        with suppress(DamagedError):
            run.record()
            runs.append(run)
    return runs


def _stages_of(run: Run) -> set[Path]:
    return {run.home.stage_folder(stage, record.key) for stage, record in run.record().stages.items() if record.key}


def _lock_of(home: Home, item: CleanupItem) -> Lock:
    if item.kind == "run":
        return Run(home, item.path.name).lock
    return Lock(item.path.with_name(f".{item.path.name}.lock"))


def _size(folder: Path) -> int:
    total = 0
    for root, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                status = Path(root, name).lstat()
                total += status.st_size // max(status.st_nlink, 1)  # stages share files by hard links
    return total
