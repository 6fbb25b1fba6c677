"""One prediction task of a stored model. Fraud's files are in the model's folder, and a target's in targets/<name>/."""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from txnflow.config import Config
from txnflow.config.root import RuntimeConfig
from txnflow.evaluation.policy import Policy
from txnflow.features.cutoffs import TARGET_SPEC, BaseTargetSpec, TargetSpec
from txnflow.features.event_targets import EventTargetSpec
from txnflow.features.item_factors import FactorsByCategory, read_item_factors
from txnflow.features.linear_model import LinearModel
from txnflow.features.metadata import FeatureMetadata
from txnflow.inference.bundle.networks import load_for_scoring
from txnflow.prediction.anchors import EventTargetInputs, Inputs
from txnflow.prediction.calibration import Blend
from txnflow.prediction.task import PredictionTask

if TYPE_CHECKING:
    from txnflow.evaluation.candidates import CandidateModels
    from txnflow.training.model.networks import Network


class StoredTask:
    """Its parts load when they are first needed, so that LightGBM scores without torch."""

    def __init__(self, folder: Path, metadata: FeatureMetadata) -> None:
        task = PredictionTask.of(folder)
        self.folder = folder
        self.metadata = metadata
        self.target = task.target
        """None for fraud."""
        self.anchor = task.anchor
        self.output = task.output

    @cached_property
    def target_spec(self) -> TargetSpec:
        """How the examples of a target on entities are made."""
        return TargetSpec.read(self.folder / TARGET_SPEC)

    @cached_property
    def event_spec(self) -> EventTargetSpec:
        """The same for a target on events."""
        return EventTargetSpec.read(self.folder / TARGET_SPEC)

    @property
    def spec(self) -> BaseTargetSpec:
        """Either of them. Fraud has none."""
        return self.event_spec if self.anchor is EventTargetInputs else self.target_spec

    @cached_property
    def linear_model(self) -> LinearModel:
        """That of a target on events, or of one with a short list."""
        return LinearModel.read(self.folder)

    @cached_property
    def item_factors(self) -> FactorsByCategory:
        return read_item_factors(self.folder)

    @cached_property
    def candidates(self) -> "CandidateModels":
        from txnflow.evaluation.candidates import CandidateModels

        return CandidateModels.load(self.folder)

    @cached_property
    def network(self) -> "Network":
        return load_for_scoring(self.folder)

    @property
    def blend(self) -> Blend:
        """How the selected model combines the network, LightGBM and the controls."""
        return self.candidates.choices.blends[self.candidates.shipped]

    @property
    def uses_network(self) -> bool:
        return "finetuned" in self.blend.weights

    @property
    def uses_gbdt(self) -> bool:
        return "gbdt" in self.blend.weights

    def load(self) -> None:
        """Read all that scoring needs, so that no later call waits for a file or misses it."""
        if self.target is not None:
            _ = self.item_factors
            if self.spec.target.event_label or self.spec.short_list:
                _ = self.linear_model
        if self.uses_gbdt:
            _ = self.candidates.gbdt.booster
        if self.uses_network:
            _ = self.network

    def policy(self, config: Config) -> Policy | None:
        """Which scores are alerts, if the task has alerts. A policy in `config` replaces the stored one."""
        if not self.output.has_alerts:
            return None
        stored = self.candidates.choices.policy(self.candidates.shipped)
        settings = config.evaluate
        if not settings.left_to_decide:
            return stored
        costs = settings.costs if self.target is None else None  # they weigh an event's amount
        return Policy(settings.threshold or stored.threshold, costs)

    def feature_outputs(self, features: np.ndarray, runtime: RuntimeConfig) -> dict[str, np.ndarray]:
        """The raw outputs of LightGBM and of the controls. No model has controls without LightGBM."""
        outputs = {name: control.raw_outputs(features) for name, control in self.candidates.choices.controls.items()}
        return outputs | {"gbdt": self.output.from_lightgbm(self.candidates.gbdt.logits(features, runtime.threads))}

    def scores(
        self, inputs: Inputs, chosen: np.ndarray, runtime: RuntimeConfig, network_outputs: np.ndarray | None = None
    ) -> np.ndarray:
        """The selected model's scores for the chosen examples, which are sorted. The network may have run already."""
        outputs = self.feature_outputs(inputs.features(chosen), runtime) if self.uses_gbdt else {}
        if network_outputs is not None:
            outputs["finetuned"] = network_outputs
        elif self.uses_network:
            from txnflow.training.engine.devices import scoring_device

            outputs["finetuned"] = inputs.network_outputs(self.network, chosen, scoring_device(runtime))
        return self.output.link(self.blend.total(outputs))
