"""Writing a target's part of a model, which becomes targets/<name>/ in the model's folder."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from txnflow.config import Config
from txnflow.data.encoding.histories import cutoff_features
from txnflow.features.attributes import AttributeEncoder
from txnflow.features.cutoffs import TARGET_SPEC, Cutoffs, TargetSpec
from txnflow.features.metadata import FEATURE_METADATA, TYPICAL_SAMPLE_SIZE, FeatureMetadata
from txnflow.features.prepared import JOINS, TOKENIZER
from txnflow.features.tokenizer import Tokenizer
from txnflow.training.model.spec import NETWORK, WEIGHTS


def complete_target(folder: Path, config: Config, stages: Mapping[str, Path], is_fresh: bool) -> None:
    """Add what the target's label and finetune stages made. A fresh model has been fitted on the test's labels too."""
    question = TargetSpec.read(stages["label"] / TARGET_SPEC)
    cutoffs = Cutoffs.open(stages["label"])
    if is_fresh:
        question.test_start = int(cutoffs.time.max()) + 1
    question.write(folder / TARGET_SPEC)
    for name in (NETWORK, WEIGHTS):
        shutil.copyfile(stages["finetune"] / name, folder / name)
    if (stages["label"] / JOINS).exists():
        shutil.copytree(stages["label"] / JOINS, folder / JOINS)
    train = cutoffs.of_part("train")
    tokenizer = Tokenizer.read(stages["prepare"] / TOKENIZER)
    features = cutoff_features(config.data, tokenizer, AttributeEncoder.of(stages["prepare"]), question)
    sample = cutoffs.context[train[:: 1 + len(train) // TYPICAL_SAMPLE_SIZE]]
    FeatureMetadata.of(features, sample).write(folder / FEATURE_METADATA)
