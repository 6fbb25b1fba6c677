"""Listing the checkpoints in a stage's folder, and describing one for `txnflow inspect`."""

import os
import re
from pathlib import Path
from typing import Any

from txnflow.errors import ConfigError, DamagedError
from txnflow.store.home import Home
from txnflow.store.manifest import MANIFEST, read_manifest, verify
from txnflow.store.runs import Run

CHECKPOINTS = "checkpoints"


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def checkpoints_in(stage_folder: Path) -> list[Path]:
    """Oldest first."""
    folders = (stage_folder / CHECKPOINTS).glob("step-*")
    return sorted((folder for folder in folders if re.fullmatch(r"step-\d+", folder.name)), key=step_of)


def describe(home: Home, target: str) -> dict[str, Any]:
    """`target` is a checkpoint's or a stage's folder, a file in one, or a run, which stands for its latest weights."""
    folder = _locate(home, target)
    manifest = read_manifest(folder)
    try:
        verify(folder)
        damage = None
    except DamagedError as error:
        damage = str(error)
    return {
        "path": str(folder),
        **manifest.model_dump(mode="json", exclude={"checksum", "warnings"}),
        "checkpoints": [step_of(checkpoint) for checkpoint in checkpoints_in(folder)],
        "whole": damage is None,
        "damage": damage,
    }


def _locate(home: Home, target: str) -> Path:
    path = Path(os.path.expanduser(target)).absolute()  # noqa: PTH111 (Path's raises for ~nobody)
    if path.exists() and not (path / "run.json").exists():
        folders = [path.parent if path.is_file() else path]
    else:
        run = Run.open(Home(path.parent.parent), path.name) if path.exists() else Run.open(home, target)
        nodes = run.record().stages
        names = [name for stage in ("finetune", "pretrain", "prepare") for name in nodes if name.startswith(stage)]
        folders = list(filter(None, map(run.stage_folder, names)))
    for folder in folders:
        if (folder / MANIFEST).exists():
            return folder
        if checkpoints := checkpoints_in(folder):
            return checkpoints[-1]
    raise ConfigError(f"{target} has no checkpoint or finished stage. Give a RUN, or a folder with a {MANIFEST}.")
