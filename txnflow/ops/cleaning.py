"""Find and delete the folders of a home that no retained run, pin or live process needs."""

import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from txnflow.config.addresses import is_address
from txnflow.data.sources.local_copies import FOLDER as COPIES
from txnflow.errors import DamagedError
from txnflow.ops.retraining import last_ticks
from txnflow.pipeline.study.state import all_studies
from txnflow.pipeline.tuning.state import Search
from txnflow.store.graph import SELECT, STAGE_DEFINITIONS
from txnflow.store.home import Home
from txnflow.store.runs import Run

# A stage that no run names may be from `txnflow stage`, and waiting for the run that will reuse it.
UNCLAIMED_DAYS = 7


@dataclass(frozen=True)
class CleanupItem:
    kind: Literal["run", "stage", "download"]
    path: Path
    bytes: int


def unneeded_items(home: Home, keep: int, aliased: set[str]) -> list[CleanupItem]:
    """All but the newest `keep` runs of each name and what they need. `aliased` are runs that hold an alias."""
    storage = home.storage
    runs = _readable_runs(home)
    stored = home.stage_folders()
    kept_runs, pins = _kept_runs(home, runs, keep, aliased)
    claimed = {folder for run in runs for folder in _stages_of(run)}
    needed = {folder for run in kept_runs for folder in _stages_of(run)}
    needed |= _inputs_of_live_stages(home, stored, needed)
    recent = time.time() - UNCLAIMED_DAYS * 86_400
    items = [CleanupItem("run", run.folder, storage.usage(run.folder).bytes) for run in runs if run not in kept_runs]
    for folder in stored:
        if folder not in needed and not any(pin.is_relative_to(folder) for pin in pins):
            usage = storage.usage(folder)
            if usage.exists and (folder in claimed or usage.modified < recent):
                items.append(CleanupItem("stage", folder, usage.bytes))
    for parent in (home.path / "models", *storage.folders(home.path / COPIES)):
        for folder in storage.folders(parent):
            usage = storage.usage(folder)
            if usage.modified < recent:
                items.append(CleanupItem("download", folder, usage.bytes))
    return items


def free(home: Home, items: list[CleanupItem]) -> list[CleanupItem]:
    """Delete those that have not come into use since they were listed, and return them."""
    freed = []
    for item in items:
        lock = Run(home, item.path.name).lock if item.kind == "run" else home.lock_beside(item.path)
        if not home.storage.usage(item.path).exists or not lock.acquire():
            continue
        try:
            # A run writes a stage's key down before it looks into the folder.
            if item.kind == "stage" and any(item.path in _stages_of(run) for run in _readable_runs(home)):
                continue
            home.storage.delete(item.path, lock)
            lock.forget()
            freed.append(item)
        finally:
            lock.release()
    return freed


def _kept_runs(home: Home, runs: list[Run], keep: int, aliased: set[str]) -> tuple[set[Run], list[Path]]:
    """The runs to keep, and the folders that are pinned."""
    kept_ids = set(aliased)
    references = []
    trials = set()
    for study in all_studies(home):
        ids = {run.id for run in study.runs().values()}
        trials |= ids
        if study.id.startswith(Search.PREFIX) and (best := Search(home, study.id).best_run()):
            trials.remove(best.id)
        if study.record().state != "completed":
            kept_ids |= ids
            references.append(study.config.pretrain.pinned)
    for last in last_ticks(home):
        if last.run:
            kept_ids.add(last.run)
        references.append(last.pinned)
    newer_runs = Counter[tuple[str, bool, bool]]()
    for run in reversed(runs):
        if run.lock.may_be_held() or _is_starting(run):
            kept_ids.add(run.id)
        # Neither trials nor failed runs may push out the models that work, so they are not counted together.
        if run.id not in trials:
            record = run.record()
            group = record.name, record.ran_every_stage, record.is_search_trial
            if newer_runs[group] < keep:
                kept_ids.add(run.id)
            newer_runs[group] += 1
    references += [run.config.pretrain.pinned for run in runs if run.id in kept_ids]
    pins = [_pinned_folder(home, reference) for reference in references if reference]
    return {run for run in runs if run.id in kept_ids or any(pin.is_relative_to(run.folder) for pin in pins)}, pins


def _pinned_folder(home: Home, reference: str) -> Path:
    return Home.around(reference)[1] if is_address(reference) else (home.runs / reference).resolve()


def _is_starting(run: Run) -> bool:
    """A command takes its run's lock only once Prefect is up."""
    return run.record().state == "created" and time.time() - run.home.storage.usage(run.folder).modified < 600


def _inputs_of_live_stages(home: Home, stored: list[Path], run_stages: set[Path]) -> set[Path]:
    """A stage that runs on its own does not say what it reads, so all of the kinds that it may read stay."""
    # One that has published nothing yet has a lock and no folder.
    locks = (file for file in home.storage.files(home.store) if file.parent.parent == home.store)
    begun = {lock.with_name(lock.stem[1:]) for lock in locks if lock.suffix == ".lock"}
    live = {folder for folder in begun - run_stages if home.lock_beside(folder).may_be_held()}
    kinds = {folder.parent.name.partition(".")[0] for folder in live} - {SELECT}  # that one is always part of a run
    earlier = {role for kind in kinds for role in STAGE_DEFINITIONS[kind].reads}
    if any("." in folder.parent.name for folder in live):  # a target's stage
        earlier.add("label")
    return live | {folder for folder in stored if folder.parent.name.startswith(tuple(earlier))}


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
