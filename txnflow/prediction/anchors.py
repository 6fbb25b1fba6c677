"""What a model reads for each example, for the two anchors: an event, and an entity at a cutoff.

torch is imported only when a network runs, so that a model whose selected candidate is LightGBM scores without it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Protocol, Self

import numpy as np

from txnflow.config.root import RuntimeConfig
from txnflow.features.cutoff_candidates import open_candidates
from txnflow.features.cutoffs import Cutoffs
from txnflow.features.event_targets import LabelledEvents
from txnflow.features.prepared import Examples, Sequences
from txnflow.features.tokenizer import LONGEST_GAP, MISSING

if TYPE_CHECKING:
    import torch

    from txnflow.training.model.networks import Network


class Inputs(Protocol):
    """The encoded examples of one anchor. `chosen` is always a sorted array of example numbers."""

    chunk_size: ClassVar[int]
    """How many examples one task scores."""

    @property
    def sequences(self) -> Sequences: ...

    @classmethod
    def open(cls, folder: Path) -> Self: ...

    def features(self, chosen: np.ndarray) -> np.ndarray:
        """[chosen, features] float32: the table that LightGBM reads."""

    def network_outputs(self, network: "Network", chosen: np.ndarray, device: "torch.device") -> np.ndarray:
        """The network's raw outputs in float64."""


class Booster(Protocol):
    def logits(self, features: np.ndarray, threads: int | None = None) -> np.ndarray: ...


@dataclass(frozen=True)
class EventInputs:
    """Each example is an event, which sees itself and its entity's earlier events."""

    sequences: Sequences
    examples: Examples
    chunk_size: ClassVar[int] = 1 << 14

    @classmethod
    def open(cls, folder: Path) -> Self:
        return cls(Sequences.open(folder), Examples.open(folder))

    def features(self, chosen: np.ndarray) -> np.ndarray:
        """The event's fields, the fields of its entity's previous event, and its point-in-time features."""
        sequences = self.sequences
        rows = self.examples.rows(chosen)
        previous_rows = np.maximum(rows - 1, 0)
        has_previous = (rows > 0) & (sequences.entity[previous_rows] == sequences.entity[rows])
        has_previous &= sequences.time[rows] - sequences.time[previous_rows] <= LONGEST_GAP
        previous_fields = self._fields(previous_rows)
        previous_fields[~has_previous] = np.nan
        return np.concatenate([self._fields(rows), previous_fields, self.examples.context[chosen]], axis=1)

    def _fields(self, rows: np.ndarray) -> np.ndarray:
        """Numbers keep their value, and other fields their token."""
        tokens = self.sequences.tokens[rows]
        values = self.sequences.values[rows]
        fields = tokens.astype(np.float32)
        fields[:, : values.shape[1]] = values
        fields[tokens == MISSING] = np.nan
        return fields

    def network_outputs(self, network: "Network", chosen: np.ndarray, device: "torch.device") -> np.ndarray:
        from txnflow.training.engine.inference import score_examples

        return score_examples(network, self.sequences, self.examples, chosen, device).astype(np.float64)


class EventTargetInputs(EventInputs):
    """The same for a target, whose examples are some of the events, with features of its own."""

    chunk_size: ClassVar[int] = 1 << 12

    @classmethod
    def open(cls, folder: Path) -> Self:
        events = LabelledEvents.open(folder)
        unused = np.zeros(0, np.int8)
        examples = Examples(events.time, unused, unused, unused, events.entity_hash, events.context, events.row)
        return cls(Sequences.open(folder), examples)


@dataclass(frozen=True)
class CutoffInputs:
    """Each example is an entity at a cutoff, which sees the entity's events before that time."""

    sequences: Sequences
    cutoffs: Cutoffs
    candidates: np.ndarray | None = None
    """With many classes, the short list that LightGBM scores."""
    chunk_size: ClassVar[int] = 1 << 12

    @classmethod
    def open(cls, folder: Path) -> Self:
        return cls(Sequences.open(folder), Cutoffs.open(folder), open_candidates(folder))

    def features(self, chosen: np.ndarray) -> np.ndarray:
        context = self.cutoffs.context[chosen]
        return context if self.candidates is None else np.column_stack([context, self.candidates[chosen]])

    def network_outputs(self, network: "Network", chosen: np.ndarray, device: "torch.device") -> np.ndarray:
        from txnflow.training.engine.devices import World
        from txnflow.training.engine.inference import target_outputs

        return target_outputs(network.to(device), self.sequences, self.cutoffs, chosen, World())


def raw_outputs(
    anchor: type[Inputs],
    folder: Path,
    network: "Network | None",
    boosters: Mapping[str, Booster],
    runtime: RuntimeConfig,
    chosen: np.ndarray,
) -> dict[str, np.ndarray]:
    """The outputs of each booster, and of any network under `finetuned`. It is a task for `Executor.map`."""
    inputs = anchor.open(folder)
    outputs = {}
    if network is not None:
        from txnflow.training.engine.devices import scoring_device

        outputs["finetuned"] = inputs.network_outputs(network, chosen, scoring_device(runtime))
    if boosters:
        features = inputs.features(chosen)
        outputs |= {name: booster.logits(features, runtime.threads) for name, booster in boosters.items()}
    return outputs
