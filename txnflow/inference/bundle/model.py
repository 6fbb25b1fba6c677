"""A model's folder, which is all that scoring needs and can be copied anywhere.

manifest.json       each file's checksum, and the stages that made the model
model.json          how a table is read, and what the model was trained on
tokenizer.json      the fields
context.json        what the point-in-time features take from the training period; absent in format 1
profile.json, usual.json, tested.json    its reference profile; see `reference_profile.py`
network.json, model.safetensors, gbdt.txt, arms.json    fraud's candidate models; absent without fraud labels
backbone/           the pretrained backbone; absent if nothing was pretrained
attributes.json, joins/    how attributes are encoded, and what was read of the side tables; if it has any
card.md, features.json    its card, and what each feature means
targets/<name>/     each target's definition and candidate models
"""

import glob
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from safetensors.numpy import load_file

from txnflow.config import Config
from txnflow.config.addresses import is_address
from txnflow.errors import ConfigError, DamagedError, argument, did_you_mean, override_argument
from txnflow.features.aggregate_plan import AggregatePlan
from txnflow.features.attributes import AttributeEncoder
from txnflow.features.event_targets import EventTargetEncoder
from txnflow.features.feature_groups import FeatureGroup, event_features, feature_groups, feature_specs
from txnflow.features.metadata import FEATURE_METADATA, FeatureMetadata
from txnflow.features.prepared import JOINS, TOKENIZER
from txnflow.features.spec import FeatureSpec
from txnflow.features.tokenizer import Tokenizer
from txnflow.inference.bundle.model_info import MODEL_INFO, ModelInfo
from txnflow.inference.bundle.networks import load_for_scoring
from txnflow.inference.bundle.reference_profile import ReferenceProfile
from txnflow.inference.bundle.task import StoredTask
from txnflow.prediction.anchors import EventTargetInputs
from txnflow.store.graph import TARGETS
from txnflow.store.manifest import verify
from txnflow.training.model.spec import WEIGHTS

if TYPE_CHECKING:
    from txnflow.training.model.networks import Network

BACKBONE = "backbone"


class StoredModel:
    """An opened model. Its networks load when they are first needed."""

    def __init__(self, folder: Path) -> None:
        try:
            self.manifest = verify(folder)
        except DamagedError as damage:
            raise DamagedError(f"{damage} Copy the model again, or train it again.") from None
        self.folder = folder
        self.info = ModelInfo.read(folder / MODEL_INFO)
        self.tokenizer = Tokenizer.read(folder / TOKENIZER)
        target_files = [name for name in self.manifest.files if name.startswith(f"{TARGETS}/")]
        target_names = list(dict.fromkeys(name.split("/")[1] for name in target_files))
        self.reference = ReferenceProfile.read(folder, self.tokenizer, self.info.periods, target_names)
        self.attributes = AttributeEncoder.of(folder)
        self.aggregate_plan = AggregatePlan.of(folder)
        self.is_pretrained = f"{BACKBONE}/{WEIGHTS}" in self.manifest.files
        self.targets = {
            name: StoredTask(folder / TARGETS / name, FeatureMetadata.read(folder / TARGETS / name / FEATURE_METADATA))
            for name in target_names
        }
        self.event_targets = {name: task for name, task in self.targets.items() if task.anchor is EventTargetInputs}
        """Those of `targets` that label each event. The others are on entities."""
        self.tasks: dict[str | None, StoredTask] = {}
        """Fraud under None, if the model had fraud labels, and then each of `targets`."""
        if WEIGHTS in self.manifest.files:
            self.tasks[None] = StoredTask(folder, self._fraud_metadata())
        self.tasks.update(self.targets.items())

    @cached_property
    def feature_groups(self) -> list[FeatureGroup]:
        """What computes exactly the features that fraud was trained on. It raises if this release cannot."""
        return feature_groups(self.info.config(), self.tokenizer, self.attributes, self.aggregate_plan, self.info)

    @cached_property
    def event_features(self) -> list[FeatureSpec]:
        """The columns of fraud's feature table."""
        return event_features(self.tokenizer, self.feature_groups)

    @cached_property
    def encoders(self) -> dict[str, EventTargetEncoder]:
        """What computes the features of each of `event_targets`."""
        data = self.info.config().data
        shared = feature_specs(self.feature_groups) if self.event_targets else []
        return {
            name: EventTargetEncoder(task.event_spec, data, self.tokenizer, shared)
            for name, task in self.event_targets.items()
        }

    def _fraud_metadata(self) -> FeatureMetadata:
        """A model of format 1 lacks features.json, but has its token counts, and its features' means in its head."""
        if FEATURE_METADATA in self.manifest.files:
            return FeatureMetadata.read(self.folder / FEATURE_METADATA)
        numbers = len(self.tokenizer.numbers)
        most_frequent = [
            1.0 + np.argmax(self.reference.token_counts[field.name][1:]) for field in self.tokenizer.fields[numbers:]
        ]
        fields = [0.0] * numbers + most_frequent
        typical = np.concatenate([fields, fields, load_file(self.folder / WEIGHTS)["head.centre"]])
        return FeatureMetadata.of(self.event_features, typical[None])

    def task(self, target: str | None) -> StoredTask:
        """The task that a user means. Without a name it is fraud, or the only task that the model has."""
        if target is None:
            return next(iter(self.tasks.values())) if len(self.tasks) == 1 else self.fraud()
        if target not in self.targets:
            cure = f"Its targets are {', '.join(self.targets)}." if self.targets else "Add it under targets, and train."
            raise ConfigError(f'The model has no target "{target}".{did_you_mean(target, self.targets)} {cure}')
        return self.targets[target]

    def fraud(self) -> StoredTask:
        if None in self.tasks:
            return self.tasks[None]
        if self.targets:
            choice = argument("target", "|".join(self.targets))
            raise ConfigError(f"The model has no fraud labels. Name one of its targets: {choice}")
        raise ConfigError(
            f"{self.folder} holds only a pretrained backbone: its run had no labels, or ended before evaluate. "
            "Use it with txnflow embed or pretrain.from; to score, train a model with labels."
        )

    def with_side_tables(self, config: Config, folder: Path) -> tuple[Config, list[str]]:
        """Where a side table is no longer at its place, the copy in `folder` stands in, with a warning."""
        joins = list(config.data.joins)
        warnings = []
        trained_joins = self.info.settings["data"].get("joins", [])
        for number, (join, trained) in enumerate(zip(joins, trained_joins, strict=False)):
            exists = is_address(join.path) or Path(join.path).exists() or glob.glob(join.path, recursive=True)  # noqa: PTH207
            if join.path == trained["path"] and not exists:
                copy = str(folder / JOINS / f"{number}.parquet")
                joins[number] = join.model_copy(update={"path": copy, "time_format": None})
                warnings.append(
                    f"{join.path} is not there, so that side table is taken as it was in training. "
                    f"To give today's: {override_argument(f'data.joins.{number}.path=FILE')}"
                )
        return config.model_copy(update={"data": config.data.model_copy(update={"joins": joins})}), warnings

    @cached_property
    def backbone(self) -> "Network":
        """The pretrained network, if any. Its embeddings have seen no label, and are stable while it is pinned."""
        if self.is_pretrained:
            return load_for_scoring(self.folder / BACKBONE)
        return next(iter(self.tasks.values())).network
