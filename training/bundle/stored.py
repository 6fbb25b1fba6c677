"""A model's folder, opened. Its parts load when first needed: a boosted arm scores without torch."""

from functools import cached_property
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from txnflow.training.bundle.card import CARD, ModelCard
from txnflow.training.bundle.drift import PROFILE, Profile
from txnflow.training.bundle.folder import BACKBONE
from txnflow.training.config.operations import RuntimeConfig
from txnflow.training.errors import ConfigError, DamagedError, MismatchError
from txnflow.training.features.prepared import TOKENIZER, Examples, Sequences
from txnflow.training.features.tokenizer import Tokenizer
from txnflow.training.model.spec import WEIGHTS
from txnflow.training.store.manifest import verify

if TYPE_CHECKING:
    import torch

    from txnflow.training.evaluation.arms import Arms
    from txnflow.training.model.networks import Network


class StoredModel:
    def __init__(self, folder: Path) -> None:
        try:
            self.manifest = verify(folder)
        except DamagedError as damage:
            raise DamagedError(f"{damage} Copy the model again, or train it again.") from None
        self.folder = folder
        self.card = ModelCard.read(folder / CARD)
        self.tokenizer = Tokenizer.read(folder / TOKENIZER)
        self.profile = Profile.read(folder / PROFILE)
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
            from txnflow.training.evaluation.features import gbdt_features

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

    from txnflow.training.model.stored import load_network

    with torch.random.fork_rng(devices=[]):  # building it draws weights, which must not disturb the caller
        return load_network(folder)


def _device(runtime: RuntimeConfig) -> "torch.device":
    """Unlike training's set-up, this leaves alone all that the caller has not asked to change."""
    import torch

    if runtime.threads:
        torch.set_num_threads(runtime.threads)
    if runtime.device == "cuda" and not torch.cuda.is_available():
        raise ConfigError("runtime.device is cuda, and torch finds no GPU. Leave the setting out.")
    return torch.device("cuda" if runtime.device != "cpu" and torch.cuda.is_available() else "cpu")
