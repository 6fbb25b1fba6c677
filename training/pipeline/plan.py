"""A stage's key: a hash of its version, its settings and the files it reads."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from txnflow.training.config import Config
from txnflow.training.config.added import stable_dump
from txnflow.training.errors import DataError
from txnflow.training.sources.files import source_files
from txnflow.training.store.files import checksum, digest
from txnflow.training.store.home import STAGES, Home
from txnflow.training.store.manifest import Parent, read_manifest

VERSIONS = {"prepare": 3, "pretrain": 3, "finetune": 5, "evaluate": 4, "report": 1}
"""Raise a stage's version when the same settings and inputs give another result."""

# Each stage lists what it ignores, so that a new setting is in every key until someone says otherwise.
_OUTSIDE_EVERY_KEY = {"name", "runtime", "tracking", "promotion", "study"}
_IGNORED = {
    "prepare": {"model", "pretrain", "finetune", "evaluate"},
    "pretrain": {"data", "split", "features", "finetune", "evaluate"},
    "finetune": {"data", "split", "features", "pretrain", "evaluate"},
    "evaluate": set(),
    "report": set(),
}
_LABEL_FREE = ("tokenizer.json", "periods.json", "sequences.arrow", "pinned/")
_READS: dict[str, dict[str, tuple[str, ...]]] = {
    "pretrain": {"prepare": _LABEL_FREE},
    "finetune": {"prepare": (*_LABEL_FREE, "labels.arrow"), "pretrain": ("model.safetensors",)},
}
"""The files, by prefix, that the training stages read. The later stages may read all that came before them."""
_WHAT_TRAINING_MADE = ("model.safetensors", "network.json", "tokenizer.json", "summary.json")


class Plan(BaseModel):
    """All that a process needs to run one stage."""

    stage: str
    key: str
    config: Config
    folder: Path
    lock: Path
    inputs: dict[str, Path]
    parents: list[Parent]
    sources: dict[str, list[str]] = {}
    """For prepare: the checksums of the files from which the key was made."""

    @property
    def pinned(self) -> bool:
        return self.stage == "pretrain" and self.config.pretrain.pinned is not None

    @property
    def trains(self) -> bool:
        return self.stage in ("pretrain", "finetune") and not self.pinned


def why_skipped(config: Config, stage: str) -> str | None:
    if stage == "pretrain" and config.pretrain.steps == 0 and not config.pretrain.pinned:
        return "pretrain.steps is 0, so fine-tuning starts from scratch"
    if STAGES.index(stage) > STAGES.index("pretrain") and not config.data.labelled:
        return "there are no labels"
    return None


def plan_stage(home: Home, config: Config, stage: str, earlier: Mapping[str, Path]) -> Plan:
    """`earlier` has the complete folders of the stages before this one."""
    settings = _settings(config, stage)
    inputs, parents, sources = dict(earlier), [], {}
    read: dict[str, Any] = {}
    if stage == "prepare":
        files = {"data": source_files(config.data.path)}
        files["labels"] = source_files(config.data.label_file.path) if config.data.label_file else []
        sources = {role: [_source_checksum(file) for file in found] for role, found in files.items()}
        # Hive partitions keep columns in the names of folders.
        partitions = [[part for part in file.parent.parts if "=" in part] for found in files.values() for file in found]
        read = {"sources": sources, "partitions": partitions}
        if config.pretrain.pinned:
            from txnflow.training.tracking.locating import locate_backbone  # may import MLflow

            inputs["pinned"] = locate_backbone(home, config.pretrain.pinned, config.tracking)
    for name, folder in inputs.items():
        manifest = read_manifest(folder)
        parents.append(Parent(stage=manifest.stage, key=manifest.key, step=manifest.step))
        prefixes = _READS.get(stage, {}).get(name, _WHAT_TRAINING_MADE if manifest.step is not None else ("",))
        read[name] = {file: value for file, value in manifest.files.items() if file.startswith(prefixes)}
    if stage not in _READS:  # these write their parents' keys into what they make
        read["parents"] = [parent.key for parent in parents]

    key = digest({"stage": stage, "version": VERSIONS[stage], "settings": settings, "read": read})[:20]
    folder, lock = home.stage_folder(stage, key), home.stage_lock(stage, key)
    return Plan(
        stage=stage,
        key=key,
        config=config,
        folder=folder,
        lock=lock,
        inputs=inputs,
        parents=parents,
        sources=sources,
    )


def _settings(config: Config, stage: str) -> dict[str, Any]:
    settings = stable_dump(config)
    del settings["data"]["path"], settings["model"]["size"]
    if settings["data"]["label_file"]:
        del settings["data"]["label_file"]["path"]
    pinned = settings["pretrain"].pop("from") is not None
    ignored = _OUTSIDE_EVERY_KEY | _IGNORED[stage]
    if pinned:  # nothing is pretrained, and prepare checks the backbone against the model's settings
        ignored = ignored - {"model"} | {"pretrain"}
    if stage == "prepare" and config.split.label_share == 1:
        ignored = ignored | {"seed"}
    return {name: value for name, value in settings.items() if name not in ignored}


def _source_checksum(file: Path) -> str:
    try:
        return checksum(file)
    except (PermissionError, FileNotFoundError) as error:
        raise DataError(f"Cannot read {file}: {error.strerror}. Check the file and your right to read it.") from None
