"""Writing a model's folder, whose files `model.py` lists.

Fraud's stages write a complete model, and a target's stages only its own folder. A run with targets assembles these.
"""

import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from txnflow.config import Config
from txnflow.errors import DamagedError
from txnflow.features.aggregate_plan import AGGREGATE_PLAN
from txnflow.features.attributes import ATTRIBUTES, AttributeEncoder
from txnflow.features.cutoffs import TARGET_SPEC, Cutoffs, TargetSpec
from txnflow.features.event_targets import EventTargetSpec, LabelledEvents
from txnflow.features.feature_groups import event_features, prepared_groups
from txnflow.features.input_profile import INPUT_PROFILE
from txnflow.features.item_factors import read_item_factors, write_item_factors
from txnflow.features.linear_model import LINEAR_MODEL
from txnflow.features.metadata import FEATURE_METADATA, TYPICAL_SAMPLE_SIZE, FeatureMetadata
from txnflow.features.prepared import JOINS, TOKENIZER
from txnflow.features.short_list import ShortList
from txnflow.features.spec import FeatureSpec
from txnflow.features.tokenizer import Tokenizer
from txnflow.inference.bundle.model import BACKBONE
from txnflow.inference.bundle.model_card import MODEL_CARD, as_markdown, model_card
from txnflow.inference.bundle.model_info import MODEL_INFO, ModelInfo
from txnflow.inference.bundle.reference_profile import FIELD_PROFILE, TASK_PROFILE, FieldProfile, TaskProfile
from txnflow.prediction.anchors import CutoffInputs, EventInputs, EventTargetInputs, Inputs
from txnflow.prediction.task import PredictionTask
from txnflow.store.files import digest, replacing_folder, write_text
from txnflow.store.graph import MODEL, TARGETS
from txnflow.store.manifest import Manifest, Parent, files_under, read_manifest, seal, verify
from txnflow.store.progress import PROGRESS, SUMMARY
from txnflow.training.model.spec import NETWORK, WEIGHTS, final_weights, fingerprints

BACKBONE_FILES = (WEIGHTS, NETWORK, TOKENIZER, SUMMARY, PROGRESS)
"""With its manifest, what a pretraining stage hands to a model that is exported or pinned."""
Stages = Mapping[str, Path]
"""The folders of finished stages, by the stage's name."""


def complete_model(folder: Path, config: Config, stages: Stages, key: str) -> None:
    """Add what the earlier stages made to a folder, which may hold fraud's candidate models, and seal it."""
    prepare = stages["prepare"]
    tokenizer = Tokenizer.read(prepare / TOKENIZER)
    tokenizer.write(folder / TOKENIZER)
    info = ModelInfo.of(config, prepare, stages.get("pretrain"))
    info.write(folder / MODEL_INFO)
    FieldProfile.of(prepare, "train").write(folder / FIELD_PROFILE)
    _copy(prepare, folder, [name for name in (INPUT_PROFILE, ATTRIBUTES, AGGREGATE_PLAN) if (prepare / name).exists()])
    if (prepare / JOINS).exists():
        shutil.copytree(prepare / JOINS, folder / JOINS)
    if "pretrain" in stages:
        copy_backbone(stages["pretrain"], folder / BACKBONE)
    if "finetune" in stages:
        _copy_network(stages["finetune"], folder)
        inputs = EventInputs.open(prepare)
        train = inputs.examples.between(*info.periods.bounds("train"))
        genuine = train[inputs.examples.target[train] != 1]
        _write_feature_metadata(folder, event_features(tokenizer, prepared_groups(config, prepare)), inputs, genuine)
    manifest = Manifest(stage=MODEL, key=key, fingerprints=fingerprints(config.model, tokenizer))
    _seal_in_stage(folder, manifest, config, stages)


def complete_target(folder: Path, config: Config, stages: Stages, is_fresh: bool) -> None:
    """Add what the target's label and finetune stages made. A fresh model has been fitted on the test's labels too."""
    label = stages["label"]
    is_on_events = PredictionTask.of(label).anchor is EventTargetInputs
    spec = (EventTargetSpec if is_on_events else TargetSpec).read(label / TARGET_SPEC)
    examples = (LabelledEvents if is_on_events else Cutoffs).open(label)
    if is_fresh:
        spec.test_start = int(examples.time.max()) + 1
    spec.warnings = []  # they may quote a row, and the model is shared
    spec.write(folder / TARGET_SPEC)
    _copy_network(stages["finetune"], folder)
    _copy(label, folder, [name for name in (LINEAR_MODEL, FEATURE_METADATA) if (label / name).exists()])
    if (label / JOINS).exists():
        shutil.copytree(label / JOINS, folder / JOINS)
    if not isinstance(spec, TargetSpec):
        return
    factors = read_item_factors(label)
    write_item_factors(factors, folder)
    tokenizer = Tokenizer.read(stages["prepare"] / TOKENIZER)
    from txnflow.data.encoding.histories import cutoff_features  # loads DuckDB, which a GPU node may not have

    features = cutoff_features(config.data, tokenizer, AttributeEncoder.of(stages["prepare"]), spec, factors)
    _write_feature_metadata(folder, features, CutoffInputs.open(label), examples.of_part("train"), spec.short_list)


def _write_feature_metadata(
    folder: Path, features: list[FeatureSpec], inputs: Inputs, typical: np.ndarray, short_list: ShortList | None = None
) -> None:
    sample = inputs.features(typical[:: 1 + len(typical) // TYPICAL_SAMPLE_SIZE])
    FeatureMetadata.of(features, short_list.levelled(sample) if short_list else sample).write(folder / FEATURE_METADATA)


def reseal_model(folder: Path, config: Config, stages: Stages, key: str) -> None:
    """Seal a copy of evaluate's model, in the folder of a stage that has measured it again."""
    _seal_in_stage(folder, read_manifest(folder).model_copy(update={"key": key}), config, stages)


def assemble_model(path: Path, config: Config, shared: Stages, results: Mapping[str | None, Path]) -> None:
    """Make one model from prepare and pretrain, and from the last stage of each task. Fraud's is under None."""
    parents = [Parent(stage=stage.stage, key=stage.key) for stage in map(read_manifest, results.values())]
    joins = [join.path for join in config.data.joins]
    key = digest([[folder.name for folder in shared.values()], sorted(parent.key for parent in parents), joins])[:20]
    with suppress(DamagedError):
        if verify(path).key == key:
            return
    with replacing_folder(path) as draft:
        if None in results:
            shutil.copytree(results[None] / MODEL, draft, dirs_exist_ok=True)
        else:
            complete_model(draft, config, shared, key)
        for target in filter(None, results):
            shutil.copytree(results[target] / MODEL, draft / TARGETS / target)
        manifest = read_manifest(draft)
        lineage = manifest.parents + sorted(parents, key=lambda parent: parent.stage)
        _seal(draft, manifest.model_copy(update={"key": key, "parents": lineage}), config, shared["prepare"], results)


def _seal_in_stage(folder: Path, manifest: Manifest, config: Config, stages: Stages) -> None:
    """If fraud was trained, its metrics lie beside the folder."""
    manifests = map(read_manifest, stages.values())
    parents = [Parent(stage=stage.stage, key=stage.key, step=stage.step) for stage in manifests]
    lineage = manifest.parents + [parent for parent in parents if parent not in manifest.parents]
    config = config.model_copy(update={"targets": {}})  # the targets are not in the keys of these stages
    results: dict[str | None, Path] = {None: folder.parent} if (folder / WEIGHTS).exists() else {}
    _seal(folder, manifest.model_copy(update={"parents": lineage}), config, stages["prepare"], results)


def _seal(folder: Path, manifest: Manifest, config: Config, prepare: Path, results: Mapping[str | None, Path]) -> None:
    """Write what depends on the tasks' test results, and then the manifest."""
    training = FieldProfile.read(folder / FIELD_PROFILE)
    for target, result_folder in results.items():
        task_folder = folder / TARGETS / target if target else folder
        output = PredictionTask.of(task_folder).output
        TaskProfile.of(output, result_folder, prepare, training).write(task_folder / TASK_PROFILE)
    write_text(folder / MODEL_CARD, as_markdown(model_card(config, prepare, results, manifest.parents)))
    seal(folder, manifest, files_under(folder))


def copy_model(source: Path, target: Path) -> None:
    with suppress(DamagedError):
        if verify(target) == read_manifest(source):
            return
    with replacing_folder(target) as draft:
        shutil.copytree(source, draft, dirs_exist_ok=True)


def copy_backbone(source: Path, target: Path) -> None:
    target.mkdir(exist_ok=True)
    _copy(source, target, BACKBONE_FILES)
    # It is sealed anew, since the stage's own manifest also lists logs, which differ from one training to the next.
    seal(target, verify(source, BACKBONE_FILES), BACKBONE_FILES)


def _copy_network(finetuned: Path, target: Path) -> None:
    _copy(finetuned, target, [NETWORK])
    shutil.copyfile(finetuned / final_weights(finetuned), target / WEIGHTS)


def _copy(source: Path, target: Path, names: Sequence[str]) -> None:
    for name in names:
        shutil.copyfile(source / name, target / name)
