"""A model's folder, which is all that scoring needs and can be copied anywhere.

manifest.json       each file's checksum, and the stages that made the model
model.json          how a table is read, and what the model was trained on
tokenizer.json      the fields
profile.json        their distribution in training, for drift
network.json, model.safetensors, gbdt.txt, arms.json    the arms; absent if there were no labels
backbone/           the pretrained backbone; absent if nothing was pretrained
"""

import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from txnflow.training.bundle.card import CARD, ModelCard
from txnflow.training.bundle.drift import PROFILE, Profile
from txnflow.training.config import Config
from txnflow.training.errors import DamagedError
from txnflow.training.features.prepared import TOKENIZER, Sequences, places_between
from txnflow.training.features.tokenizer import Tokenizer
from txnflow.training.model.spec import NETWORK, WEIGHTS, fingerprints
from txnflow.training.store.files import replacing_folder
from txnflow.training.store.graph import MODEL
from txnflow.training.store.manifest import Manifest, Parent, files_under, read_manifest, seal, verify
from txnflow.training.store.progress import PROGRESS, SUMMARY

BACKBONE = "backbone"
BACKBONE_FILES = (WEIGHTS, NETWORK, TOKENIZER, SUMMARY, PROGRESS)
"""With its manifest, what a pretraining stage hands to a model that is exported or pinned."""


def copy_backbone(source: Path, target: Path) -> None:
    target.mkdir(exist_ok=True)
    for name in BACKBONE_FILES:
        shutil.copyfile(source / name, target / name)
    # Sealed anew: the stage's own manifest also lists logs, which differ from one training to the next.
    seal(target, verify(source, BACKBONE_FILES), BACKBONE_FILES)


def complete_model(folder: Path, config: Config, stages: Mapping[str, Path], key: str) -> None:
    """Add to a folder, which may hold the arms, what the earlier `stages` made; then seal it."""
    tokenizer, sequences = Tokenizer.read(stages["prepare"] / TOKENIZER), Sequences.open(stages["prepare"])
    tokenizer.write(folder / TOKENIZER)
    card = ModelCard.of(config, stages["prepare"], stages.get("pretrain"))
    card.write(folder / CARD)
    training = places_between(sequences.time, *card.periods.bounds("train"))
    Profile.of(tokenizer, sequences, training).write(folder / PROFILE)
    if "pretrain" in stages:
        copy_backbone(stages["pretrain"], folder / BACKBONE)
    if "finetune" in stages:
        for name in (NETWORK, WEIGHTS):
            shutil.copyfile(stages["finetune"] / name, folder / name)
    parents = [Parent(stage=made.stage, key=made.key, step=made.step) for made in map(read_manifest, stages.values())]
    manifest = Manifest(stage=MODEL, key=key, parents=parents, fingerprints=fingerprints(config.model, tokenizer))
    seal(folder, manifest, files_under(folder))


def copy_model(source: Path, target: Path) -> None:
    with suppress(DamagedError):
        if verify(target) == read_manifest(source):
            return
    with replacing_folder(target) as draft:
        shutil.copytree(source, draft, dirs_exist_ok=True)
