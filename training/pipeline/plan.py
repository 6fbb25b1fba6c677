"""A stage's key: a hash of its version, its settings and the files it reads."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from txnflow.training.config import Config
from txnflow.training.sources.source import checksums_of, sources_of
from txnflow.training.store.files import digest
from txnflow.training.store.graph import Stage, node_of
from txnflow.training.store.home import Home
from txnflow.training.store.manifest import Parent, read_manifest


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
    """The checksums of the source from which the key was made."""

    @property
    def definition(self) -> Stage:
        return node_of(self.config, self.stage).stage

    @property
    def workers(self) -> int:
        return self.config.runtime.workers if self.definition.trains else 1


def plan_stage(home: Home, config: Config, name: str, earlier: Mapping[str, Path]) -> Plan:
    """`earlier` has the complete folders of the nodes before this one."""
    node = node_of(config, name)
    stage, inputs = node.stage, {role: earlier[other] for role, other in node.after.items()}
    read: dict[str, Any] = {}
    if stage.reads_source:
        found = {role: source.identity() for role, source in sources_of(config.data).items()}
        read = {"sources": checksums_of(found), "partitions": [p for one in found.values() for p in one.partitions]}
        if config.pretrain.pinned:
            from txnflow.training.tracking.locating import locate_backbone  # may import MLflow

            inputs["pinned"] = locate_backbone(home, config.pretrain.pinned, config.tracking)
    parents = []
    for role, folder in inputs.items():
        manifest = read_manifest(folder)
        parents.append(Parent(stage=manifest.stage, key=manifest.key, step=manifest.step))
        read[role] = {file: value for file, value in manifest.files.items() if file.startswith(stage.reads[role])}
    if stage.cites_parents:
        read["parents"] = [parent.key for parent in parents]

    key = digest({"stage": stage.name, "version": stage.version, "settings": stage.settings(config), "read": read})[:20]
    return Plan(
        stage=name,
        key=key,
        config=config,
        folder=home.stage_folder(name, key),
        lock=home.stage_lock(name, key),
        inputs=inputs,
        parents=parents,
        sources=read.get("sources", {}),
    )
