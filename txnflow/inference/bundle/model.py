"""A model's folder, which is all that scoring needs and can be copied anywhere.

manifest.json       each file's checksum, and the stages that made the model
model.json          how a table is read, and what the model was trained on
tokenizer.json      the fields
context.json        what context takes from the training period; absent in a model of the first release
profile.json, usual.json, tested.json    its reference profile; see `reference_profile.py`
network.json, model.safetensors, gbdt.txt, arms.json    the arms; absent if there were no labels
backbone/           the pretrained backbone; absent if nothing was pretrained
attributes.json, joins/    how attributes are encoded, and what was read of the side tables; if it has any
card.md, features.json    its card, and what each feature means
targets/<name>/     each target's question and arms
"""

import glob
import re
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from safetensors.numpy import load_file

from txnflow.config import Config
from txnflow.config.added_fields import Added, stable_dump
from txnflow.config.addresses import is_address
from txnflow.config.loading import parse_stored_config
from txnflow.errors import ConfigError, DamagedError, argument, did_you_mean, override_argument
from txnflow.features import prepared
from txnflow.features.aggregate_plan import AGGREGATE_PLAN, AggregatePlan
from txnflow.features.attributes import ATTRIBUTES, AttributeEncoder
from txnflow.features.feature_groups import FeatureGroup, event_features, feature_groups, prepared_groups
from txnflow.features.input_profile import INPUT_PROFILE
from txnflow.features.metadata import FEATURE_METADATA, TYPICAL_SAMPLE_SIZE, FeatureMetadata
from txnflow.features.periods import Periods
from txnflow.features.prepared import JOINS, TOKENIZER
from txnflow.features.spec import FeatureSpec
from txnflow.features.tokenizer import Tokenizer
from txnflow.inference.bundle.model_card import MODEL_CARD, as_markdown, model_card
from txnflow.inference.bundle.networks import load_quietly
from txnflow.inference.bundle.reference_profile import (
    FIELD_PROFILE,
    TASK_PROFILE,
    FieldProfile,
    ReferenceProfile,
    TaskProfile,
)
from txnflow.inference.bundle.task import StoredTask
from txnflow.prediction.anchors import EventInputs
from txnflow.prediction.task import PredictionTask
from txnflow.store.files import Document, digest, replacing_folder, write_text
from txnflow.store.graph import MODEL, TARGETS
from txnflow.store.manifest import Manifest, Parent, files_under, read_manifest, seal, verify
from txnflow.store.progress import PROGRESS, SUMMARY
from txnflow.training.model.spec import NETWORK, WEIGHTS, NetworkSpec, fingerprints

if TYPE_CHECKING:
    from txnflow.training.model.networks import Network

BACKBONE = "backbone"
BACKBONE_FILES = (WEIGHTS, NETWORK, TOKENIZER, SUMMARY, PROGRESS)
"""With its manifest, what a pretraining stage hands to a model that is exported or pinned."""
MODEL_INFO = "model.json"

# These describe the training file and not the model. They are detected again, with `formats` to settle doubts.
_OF_THE_FILE = {"path", "as_of", "delimiter", "sheet", "decimal"}
_READING = (
    *("id", "entity", "time", "label", "label_values", "label_file"),
    *("time_format", "timezone", "on_bad_rows", "decimal", "delimiter", "encoding", "sheet"),
)
_FOR_SCORING = ("seed", "data", "features", "model")
_POLICY = ("threshold", "costs")
_RUNTIME = ("device", "threads", "memory_limit", "engine", "partitions")


def copy_backbone(source: Path, target: Path) -> None:
    target.mkdir(exist_ok=True)
    for name in BACKBONE_FILES:
        shutil.copyfile(source / name, target / name)
    # Sealed anew: the stage's own manifest also lists logs, which differ from one training to the next.
    seal(target, verify(source, BACKBONE_FILES), BACKBONE_FILES)


def complete_model(folder: Path, config: Config, stages: Mapping[str, Path], key: str) -> None:
    """Add to a folder, which may hold the arms, what the earlier `stages` made; then seal it."""
    tokenizer = Tokenizer.read(stages["prepare"] / TOKENIZER)
    tokenizer.write(folder / TOKENIZER)
    card = ModelInfo.of(config, stages["prepare"], stages.get("pretrain"))
    card.write(folder / MODEL_INFO)
    FieldProfile.of(stages["prepare"], "train").write(folder / FIELD_PROFILE)
    for name in (INPUT_PROFILE, ATTRIBUTES, AGGREGATE_PLAN):
        if (stages["prepare"] / name).exists():
            shutil.copyfile(stages["prepare"] / name, folder / name)
    if (stages["prepare"] / JOINS).exists():
        shutil.copytree(stages["prepare"] / JOINS, folder / JOINS)
    if "pretrain" in stages:
        copy_backbone(stages["pretrain"], folder / BACKBONE)
    if "finetune" in stages:
        for name in (NETWORK, WEIGHTS):
            shutil.copyfile(stages["finetune"] / name, folder / name)
        _feature_metadata(config, tokenizer, card, stages["prepare"]).write(folder / FEATURE_METADATA)
    manifest = Manifest(stage=MODEL, key=key, fingerprints=fingerprints(config.model, tokenizer))
    _seal(folder, manifest, config, stages, folder.parent if "finetune" in stages else None)


def reseal_model(folder: Path, config: Config, stages: Mapping[str, Path], key: str) -> None:
    """A copy of evaluate's model, in the folder of a stage that has measured it again."""
    _seal(folder, read_manifest(folder).model_copy(update={"key": key}), config, stages, folder.parent)


def _seal(folder: Path, manifest: Manifest, config: Config, stages: Mapping[str, Path], measured: Path | None) -> None:
    made = (Parent(stage=stage.stage, key=stage.key, step=stage.step) for stage in map(read_manifest, stages.values()))
    parents = manifest.parents + [parent for parent in made if parent not in manifest.parents]
    if measured:
        _write_task_profile(folder, folder, measured, stages["prepare"])
    # The targets are in no key of fraud's.
    fraud_config = config.model_copy(update={"targets": {}})
    card = model_card(fraud_config, stages["prepare"], {None: measured} if measured else {}, parents)
    write_text(folder / MODEL_CARD, as_markdown(card))
    seal(folder, manifest.model_copy(update={"parents": parents}), files_under(folder))


def _write_task_profile(model: Path, task_folder: Path, measured: Path, prepare: Path) -> None:
    training = FieldProfile.read(model / FIELD_PROFILE)
    TaskProfile.of(PredictionTask.of(task_folder).output, measured, prepare, training).write(task_folder / TASK_PROFILE)


def _feature_metadata(config: Config, tokenizer: Tokenizer, card: "ModelInfo", prepare: Path) -> FeatureMetadata:
    inputs = EventInputs.open(prepare)
    examples = inputs.examples
    train = examples.between(*card.periods.bounds("train"))
    genuine = train[examples.target[train] != 1]
    sample = inputs.features(genuine[:: 1 + len(genuine) // TYPICAL_SAMPLE_SIZE])
    return FeatureMetadata.of(event_features(tokenizer, prepared_groups(config, prepare)), sample)


def assemble_model(
    path: Path, config: Config, shared: Mapping[str, Path], evaluated: Mapping[str | None, Path]
) -> None:
    """One model from prepare and pretrain, and the evaluate stage of each target and, under None, of fraud."""
    parents = [Parent(stage=made.stage, key=made.key) for made in map(read_manifest, evaluated.values())]
    joins = [join.path for join in config.data.joins]
    key = digest([[folder.name for folder in shared.values()], sorted(parent.key for parent in parents), joins])[:20]
    with suppress(DamagedError):
        if verify(path).key == key:
            return
    with replacing_folder(path) as draft:
        if None in evaluated:
            shutil.copytree(evaluated[None] / MODEL, draft, dirs_exist_ok=True)
        else:
            complete_model(draft, config, shared, key)
        for name in filter(None, evaluated):
            shutil.copytree(evaluated[name] / MODEL, draft / TARGETS / name)
            _write_task_profile(draft, draft / TARGETS / name, evaluated[name], shared["prepare"])
        base = read_manifest(draft)
        lineage = base.parents + sorted(parents, key=lambda parent: parent.stage)
        write_text(draft / MODEL_CARD, as_markdown(model_card(config, shared["prepare"], evaluated, lineage)))
        seal(draft, base.model_copy(update={"key": key, "parents": lineage}), files_under(draft))


def copy_model(source: Path, target: Path) -> None:
    with suppress(DamagedError):
        if verify(target) == read_manifest(source):
            return
    with replacing_folder(target) as draft:
        shutil.copytree(source, draft, dirs_exist_ok=True)


class ModelInfo(Document):
    """model.json."""

    settings: dict[str, Any]
    """The part of the config that scoring needs, without any path but those of the side tables."""
    formats: dict[str, str]
    """The order of dates and the decimal marks that the training table had."""
    context: list[str]
    """The name of each context feature. Scoring computes exactly these."""
    formula_versions: Annotated[dict[str, int], Added(was={})] = {}
    """Those of the features whose formula is not at version 1."""
    integer_ids: bool
    periods: Periods
    fitted_until: int
    """No event from this time on had a say in the model."""
    prepare_key: str
    sources: dict[str, list[str]]
    """The SHA-256 of each file that it was trained on, under `data` and `labels`."""

    @classmethod
    def of(cls, config: Config, prepare: Path, backbone: Path | None) -> "ModelInfo":
        summary = prepared.PreparedSummary.read(prepare / prepared.SUMMARY)
        periods = Periods.read(prepare / prepared.PERIODS_FILE)
        settings = {name: value for name, value in stable_dump(config).items() if name in _FOR_SCORING}
        settings["data"] = {key: value for key, value in settings["data"].items() if key not in _OF_THE_FILE}
        settings["split"] = {"label_share": config.split.label_share}
        del settings["model"]["size"]  # it is outside the stage's key
        if config.data.label_file:
            del settings["data"]["label_file"]["path"]
        seen_until = NetworkSpec.read(backbone / NETWORK).seen_until if backbone else periods.start
        return cls(
            settings=settings,
            formats=summary.formats,
            context=summary.context,
            formula_versions=summary.formula_versions,
            integer_ids=summary.integer_ids,
            periods=periods,
            fitted_until=max(periods.test_end if config.refreshes else periods.validation_end, seen_until),
            prepare_key=prepare.name,
            sources=summary.sources,
        )

    def config(self, overrides: Sequence[str] = ()) -> Config:
        """The model's settings, with paths that name nothing. `overrides` may only change how files are read."""
        for override in overrides:
            _check_override(override)
        data = self.settings["data"] | {"path": "DATA"}
        if data["label_file"]:
            data["label_file"] = data["label_file"] | {"path": "LABELS"}
        elif any(_key_of(override).startswith("data.label_file.") for override in overrides):
            overrides = [*overrides, "data.label_file.path=LABELS"]
        thresholds = [override for override in overrides if _key_of(override) == "evaluate.threshold"]
        if data["label"] or data["label_file"] or not thresholds:
            return self._parse(data, overrides)
        # A config takes a threshold only beside fraud labels, but in scoring a binary target takes it too.
        config = self._parse(data, [override for override in overrides if override not in thresholds])
        evaluate = self._parse(data | {"label": "THE LABEL"}, thresholds).evaluate
        return config.model_copy(update={"evaluate": evaluate})

    def _parse(self, data: dict[str, Any], overrides: Sequence[str]) -> Config:
        return parse_stored_config(self.settings | {"data": data}, overrides, origin="the model's settings")


def _key_of(override: str) -> str:
    return override.partition("=")[0].strip()


def _check_override(override: str) -> None:
    key = _key_of(override)
    section, name, *_ = (*key.split("."), "")
    allowed = {"data": _READING, "runtime": _RUNTIME, "evaluate": _POLICY}
    if name in allowed.get(section, ()) and not key.endswith(".path"):
        return
    if not re.fullmatch(r"data\.joins\.\d+\.(path|time_format)", key):
        raise ConfigError(
            f"{override_argument(override)}: a trained model can only be told how to read files, when to alert and "
            f"where to compute. Set data.{{{','.join(_READING)},joins.N.path}}, "
            f"evaluate.{{{','.join(_POLICY)}}} or runtime.{{{','.join(_RUNTIME)}}}."
        )


def target_names(manifest: Manifest) -> list[str]:
    return list(dict.fromkeys(name.split("/")[1] for name in manifest.files if name.startswith(f"{TARGETS}/")))


class StoredModel:
    """A model's folder, opened. Networks load when they are first needed."""

    def __init__(self, folder: Path) -> None:
        try:
            self.manifest = verify(folder)
        except DamagedError as damage:
            raise DamagedError(f"{damage} Copy the model again, or train it again.") from None
        self.folder = folder
        self.info = ModelInfo.read(folder / MODEL_INFO)
        self.tokenizer = Tokenizer.read(folder / TOKENIZER)
        self.reference = ReferenceProfile.read(folder, self.tokenizer, self.info.periods, target_names(self.manifest))
        self.attributes = AttributeEncoder.of(folder)
        self.context_plan = AggregatePlan.of(folder)
        self.is_pretrained = f"{BACKBONE}/{WEIGHTS}" in self.manifest.files
        self.targets = {
            name: StoredTask(folder / TARGETS / name, FeatureMetadata.read(folder / TARGETS / name / FEATURE_METADATA))
            for name in target_names(self.manifest)
        }
        self.tasks: dict[str | None, StoredTask] = {}
        """Fraud under None, if the model had fraud labels, and then each of `targets`."""
        if WEIGHTS in self.manifest.files:
            self.tasks[None] = StoredTask(folder, self._fraud_metadata())
        self.tasks.update(self.targets.items())

    @cached_property
    def feature_groups(self) -> list[FeatureGroup]:
        """What computes exactly the features that fraud was trained on. It raises if this release cannot."""
        return feature_groups(self.info.config(), self.tokenizer, self.attributes, self.context_plan, self.info)

    @cached_property
    def event_features(self) -> list[FeatureSpec]:
        """The columns of fraud's feature table."""
        return event_features(self.tokenizer, self.feature_groups)

    def _fraud_metadata(self) -> FeatureMetadata:
        """A model from before features.json still has its fields' frequencies, and in its head its context's means."""
        if FEATURE_METADATA in self.manifest.files:
            return FeatureMetadata.read(self.folder / FEATURE_METADATA)
        numbers = len(self.tokenizer.numbers)
        commonest = [
            1.0 + np.argmax(self.reference.token_counts[field.name][1:]) for field in self.tokenizer.fields[numbers:]
        ]
        fields = [0.0] * numbers + commonest
        typical = np.concatenate([fields, fields, load_file(self.folder / WEIGHTS)["head.centre"]])
        return FeatureMetadata.of(self.event_features, typical[None])

    def task(self, target: str | None) -> StoredTask:
        """The task that a user means. Without a name it is fraud, or the only task that the model has."""
        if target is None:
            return next(iter(self.tasks.values())) if len(self.tasks) == 1 else self.fraud()
        if target not in self.targets:
            has = f"Its targets are {', '.join(self.targets)}." if self.targets else "Add it under targets, and train."
            raise ConfigError(f'The model has no target "{target}".{did_you_mean(target, self.targets)} {has}')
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
        for number, (join, trained) in enumerate(zip(joins, self.info.settings["data"].get("joins", []), strict=False)):
            is_there = is_address(join.path) or Path(join.path).exists() or glob.glob(join.path, recursive=True)  # noqa: PTH207
            if join.path == trained["path"] and not is_there:
                copy = str(folder / JOINS / f"{number}.parquet")
                joins[number] = join.model_copy(update={"path": copy, "time_format": None})
                warnings.append(
                    f"{join.path} is not there, so that side table is taken as it was in training. "
                    f"To give today's: {override_argument(f'data.joins.{number}.path=FILE')}"
                )
        return config.model_copy(update={"data": config.data.model_copy(update={"joins": joins})}), warnings

    @cached_property
    def backbone(self) -> "Network":
        """The pretrained one, whose vectors know no label and stay the same while it is pinned."""
        if self.is_pretrained:
            return load_quietly(self.folder / BACKBONE)
        return next(iter(self.tasks.values())).network
