"""A model's folder, which is all that scoring needs and can be copied anywhere.

manifest.json       each file's checksum, and the stages that made the model
model.json          how a table is read, and what the model was trained on
tokenizer.json      the fields
profile.json        their distribution in training, for drift
usual.json          what its inputs usually look like; absent in a model of the first release
network.json, model.safetensors, gbdt.txt, arms.json    the arms; absent if there were no labels
backbone/           the pretrained backbone; absent if nothing was pretrained
"""

import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from txnflow.training.bundle.drift import PROFILE, Profile
from txnflow.training.config import Config
from txnflow.training.config.added import completed, stable_dump
from txnflow.training.config.loading import parse_config
from txnflow.training.config.root import RuntimeConfig
from txnflow.training.errors import ConfigError, DamagedError, MismatchError
from txnflow.training.features import prepared
from txnflow.training.features.periods import Periods
from txnflow.training.features.prepared import TOKENIZER, Examples, Sequences, places_between
from txnflow.training.features.tokenizer import Tokenizer
from txnflow.training.features.usual import USUAL, Usual
from txnflow.training.model.spec import NETWORK, WEIGHTS, NetworkSpec, fingerprints
from txnflow.training.store.files import Document, replacing_folder
from txnflow.training.store.graph import MODEL
from txnflow.training.store.manifest import Manifest, Parent, files_under, read_manifest, seal, verify
from txnflow.training.store.progress import PROGRESS, SUMMARY

if TYPE_CHECKING:
    import torch

    from txnflow.training.evaluation.arms import Arms
    from txnflow.training.model.networks import Network

BACKBONE = "backbone"
BACKBONE_FILES = (WEIGHTS, NETWORK, TOKENIZER, SUMMARY, PROGRESS)
"""With its manifest, what a pretraining stage hands to a model that is exported or pinned."""
CARD = "model.json"

# These describe the training file and not the model. They are detected again, with `formats` to settle doubts.
_OF_THE_FILE = {"path", "as_of", "delimiter", "sheet", "decimal"}
_READING = (
    *("id", "entity", "time", "label", "label_values", "label_file"),
    *("time_format", "timezone", "on_bad_rows", "decimal", "delimiter", "encoding", "sheet"),
)
_FOR_SCORING = ("seed", "data", "features", "model")
_RUNTIME = ("device", "threads", "memory_limit")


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
    if (stages["prepare"] / USUAL).exists():
        shutil.copyfile(stages["prepare"] / USUAL, folder / USUAL)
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


class ModelCard(Document):
    """model.json."""

    settings: dict[str, Any]
    """The part of the config that scoring needs, without any path."""
    formats: dict[str, str]
    """The order of dates and the decimal marks that the training table had."""
    context: list[str]
    """The name of each context feature."""
    integer_ids: bool
    periods: Periods
    fitted_until: int
    """No event from this time on had a say in the model."""
    prepare_key: str
    sources: dict[str, list[str]]
    """The SHA-256 of each file that it was trained on, under `data` and `labels`."""

    @classmethod
    def of(cls, config: Config, prepare: Path, backbone: Path | None) -> "ModelCard":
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
            integer_ids=summary.integer_ids,
            periods=periods,
            fitted_until=max(periods.validation_end, seen_until),
            prepare_key=prepare.name,
            sources=summary.sources,
        )

    def config(self, overrides: Sequence[str] = ()) -> Config:
        """The model's settings, with paths that name nothing. `overrides` may only change how files are read."""
        keys = [override.partition("=")[0].strip() for override in overrides]
        for override, key in zip(overrides, keys, strict=True):
            section, name, *_ = (*key.split("."), "")
            if name not in {"data": _READING, "runtime": _RUNTIME}.get(section, ()) or key.endswith(".path"):
                raise ConfigError(
                    f"--set {override}: a trained model can only be told how to read files and where to "
                    f"compute. Set data.{{{','.join(_READING)}}} or runtime.{{{','.join(_RUNTIME)}}}."
                )
        data = self.settings["data"] | {"path": "DATA"}
        if data["label_file"]:
            data["label_file"] = data["label_file"] | {"path": "LABELS"}
        elif any(key.startswith("data.label_file.") for key in keys):
            overrides = [*overrides, "data.label_file.path=LABELS"]
        return parse_config(completed(Config, self.settings | {"data": data}), overrides, origin="the model's settings")


class StoredModel:
    """A model's folder, opened. Its parts load when first needed: a boosted arm scores without torch."""

    def __init__(self, folder: Path) -> None:
        try:
            self.manifest = verify(folder)
        except DamagedError as damage:
            raise DamagedError(f"{damage} Copy the model again, or train it again.") from None
        self.folder = folder
        self.card = ModelCard.read(folder / CARD)
        self.tokenizer = Tokenizer.read(folder / TOKENIZER)
        self.profile = Profile.read(folder / PROFILE)
        self.usual = (
            Usual.read(folder / USUAL)
            if USUAL in self.manifest.files
            else Usual.from_profile(self.tokenizer, self.profile.counts, self.card.periods)
        )
        self.can_score = WEIGHTS in self.manifest.files
        self.is_pretrained = f"{BACKBONE}/{WEIGHTS}" in self.manifest.files

    @cached_property
    def arms(self) -> "Arms":
        if not self.can_score:
            raise ConfigError(
                f"{self.folder} holds only a pretrained backbone: its run had no labels, or ended before evaluate. "
                "Use it with txnflow embed or pretrain.from; to score, train a model with labels."
            )
        from txnflow.training.evaluation.arms import Arms

        return Arms.load(self.folder)

    @cached_property
    def network(self) -> "Network":
        return _load_network(self.folder)

    @cached_property
    def backbone(self) -> "Network":
        """The pretrained one, whose vectors know no label and stay the same while it is pinned."""
        return _load_network(self.folder / BACKBONE) if self.is_pretrained else self.network

    def check_context(self, names: list[str]) -> None:
        """Refuse to feed the model other context features than it was trained on."""
        for theirs, ours in zip_longest(self.card.context, names, fillvalue="nothing"):
            if theirs != ours:
                raise MismatchError(
                    f'The model in {self.folder} reads the context "{theirs}" where this txnflow computes "{ours}". '
                    f"Score with txnflow {self.manifest.version}, which trained it, or train it again."
                )

    def scores(
        self, sequences: Sequences, examples: Examples, chosen: np.ndarray, runtime: RuntimeConfig
    ) -> np.ndarray:
        """The shipped arm's probability for each of the chosen examples, which are sorted."""
        blend, logits = self.arms.choices.blends[self.arms.shipped], {}
        if "gbdt" in blend.weights:
            from txnflow.training.evaluation.gbdt import gbdt_features

            features = gbdt_features(sequences, examples, chosen)
            booster, threads = self.arms.gbdt.booster, runtime.threads or 0
            logits["gbdt"] = np.asarray(booster.predict(features, raw_score=True, num_threads=threads))
        if "finetuned" in blend.weights:
            from txnflow.training.engine.inference import score_examples

            found = score_examples(self.network, sequences, examples, chosen, _device(runtime))
            logits["finetuned"] = found.astype(np.float64)
        return blend.probabilities(logits)

    def vectors(self, sequences: Sequences, rows: np.ndarray, runtime: RuntimeConfig) -> np.ndarray:
        from txnflow.training.engine.inference import embed_rows

        return embed_rows(self.backbone, sequences, rows, _device(runtime))


def _load_network(folder: Path) -> "Network":
    import torch

    from txnflow.training.engine.devices import set_threads
    from txnflow.training.model.networks import load_network

    set_threads(None)
    with torch.random.fork_rng(devices=[]):  # building it draws weights, which must not disturb the caller
        return load_network(folder)


def _device(runtime: RuntimeConfig) -> "torch.device":
    """Unlike training's set-up, this leaves alone all that the caller has not asked to change."""
    import torch

    from txnflow.training.engine.devices import set_threads

    set_threads(runtime.threads)
    if runtime.device == "cuda" and not torch.cuda.is_available():
        raise ConfigError("runtime.device is cuda, and torch finds no GPU. Leave the setting out.")
    return torch.device("cuda" if runtime.device != "cpu" and torch.cuda.is_available() else "cpu")
