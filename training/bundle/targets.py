"""One target of a model: targets/<name>/ has its question.json, its arms, and its copies of the side tables."""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from txnflow.training.bundle.computing import device_of, load_quietly
from txnflow.training.config.root import RuntimeConfig
from txnflow.training.features.cutoffs import QUESTION, Cutoffs, Question
from txnflow.training.features.meanings import MEANINGS, Meanings
from txnflow.training.features.prepared import Sequences

if TYPE_CHECKING:
    from txnflow.training.evaluation.arms import Arms
    from txnflow.training.model.networks import Network


class StoredTarget:
    """Its parts load when first needed: a boosted arm scores without torch."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.question = Question.read(folder / QUESTION)
        self.meanings = Meanings.read(folder / MEANINGS)

    @cached_property
    def arms(self) -> "Arms":
        from txnflow.training.evaluation.arms import Arms

        return Arms.load(self.folder)

    @cached_property
    def network(self) -> "Network":
        return load_quietly(self.folder)

    def scores(self, sequences: Sequences, cutoffs: Cutoffs, chosen: np.ndarray, runtime: RuntimeConfig) -> np.ndarray:
        """The shipped arm's, for each of the chosen examples."""
        from txnflow.training.evaluation.target_arms import combine

        blend, outputs = self.arms.choices.blends[self.arms.shipped], {}
        if "gbdt" in blend.weights:
            outputs["gbdt"] = self.arms.gbdt.logits(cutoffs.context[chosen], runtime.threads)
        if "finetuned" in blend.weights:
            from txnflow.training.engine.devices import World
            from txnflow.training.engine.inference import answers

            outputs["finetuned"] = answers(self.network.to(device_of(runtime)), sequences, cutoffs, chosen, World())
        return combine(self.question, blend, outputs)
