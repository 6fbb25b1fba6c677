"""One question that a model answers. Evaluation, scoring, monitoring and promotion are written once, over it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from txnflow.features.cutoffs import TARGET_SPEC, BaseTargetSpec
from txnflow.prediction.anchors import CutoffInputs, EventInputs, EventTargetInputs, Inputs
from txnflow.prediction.outputs import OUTPUT_TYPES, Binary, OutputType


@dataclass(frozen=True)
class PredictionTask:
    target: str | None
    """Its name under `targets` in the config, or None for fraud."""
    anchor: type[Inputs]
    output: OutputType

    @property
    def name(self) -> str:
        return self.target or "fraud"

    @classmethod
    def fraud(cls, metric: str = "average_precision") -> Self:
        return cls(None, EventInputs, Binary(metric))

    @classmethod
    def of_target(cls, spec: BaseTargetSpec) -> Self:
        output = OUTPUT_TYPES[spec.kind].of(spec.metric, spec.classes, spec.one_signed_mean)
        return cls(spec.name, EventTargetInputs if spec.target.event_label else CutoffInputs, output)

    @classmethod
    def of(cls, folder: Path) -> Self:
        """The task of a stage's or a model's folder. Only a target's folder has a question.json."""
        if (folder / TARGET_SPEC).exists():
            return cls.of_target(BaseTargetSpec.read(folder / TARGET_SPEC))
        return cls.fraud()
