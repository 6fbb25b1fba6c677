"""Listing the checkpoints in a stage's folder, and describing one for `txnflow inspect`."""

import re
from pathlib import Path
from typing import Any

from txnflow.config.addresses import is_address, resolve
from txnflow.errors import ConfigError, DamagedError
from txnflow.store.graph import CHECKPOINTS
from txnflow.store.home import Home
from txnflow.store.manifest import MANIFEST, read_manifest, verify
from txnflow.store.runs import Run


def is_checkpoint(folder: Path) -> bool:
    return re.fullmatch(r"step-\d+", folder.name) is not None


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def checkpoints_in(stage_folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted(filter(is_checkpoint, (stage_folder / CHECKPOINTS).glob("step-*")), key=step_of)


def describe(home: Home, target: str) -> dict[str, Any]:
    """`target` is a checkpoint's or a stage's folder, a file in one, or a run, which stands for its latest weights."""
    home, folder = _locate(home, target)
    try:
        home.storage.fetch_sealed(folder)
        verify(folder)
        damage = None
    except DamagedError as error:
        damage = str(error)
    return {
        "path": home.address(folder),
        **read_manifest(folder).model_dump(mode="json", exclude={"checksum", "warnings"}),
        "checkpoints": [step_of(checkpoint) for checkpoint in _stored_checkpoints(home, folder)],
        "whole": damage is None,
        "damage": damage,
    }


def _stored_checkpoints(home: Home, stage_folder: Path) -> list[Path]:
    folders = filter(is_checkpoint, home.storage.folders(stage_folder / CHECKPOINTS))
    return sorted((folder for folder in folders if home.storage.exists(folder / MANIFEST)), key=step_of)


def _locate(home: Home, target: str) -> tuple[Home, Path]:
    place = resolve(target, "TARGET")
    is_path = is_address(place) or Path(place).exists()
    if is_address(place):
        home, path = Home.around(place)
    else:
        path = Path(place).absolute()
        if is_path:
            home = Home(path.parent.parent)
    if is_path and not home.storage.exists(path / "run.json"):
        is_file = home.storage.exists(path) and not path.is_dir()
        folders = [path.parent if is_file else path]
    else:
        run = Run.open(home, path.name if is_path else target)
        nodes = run.record().stages
        names = [name for stage in ("finetune", "pretrain", "prepare") for name in nodes if name.startswith(stage)]
        folders = list(filter(None, map(run.stage_folder, names)))
    for folder in folders:
        if home.storage.exists(folder / MANIFEST):
            return home, folder
        if checkpoints := _stored_checkpoints(home, folder):
            return home, checkpoints[-1]
    raise ConfigError(f"{target} has no checkpoint or finished stage. Give a RUN, or a folder with a {MANIFEST}.")
