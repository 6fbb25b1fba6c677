"""A network on one event at a time, by replaying its forward pass. The outputs are those of `event_outputs`."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from txnflow.features.periods import microseconds
from txnflow.features.prepared import Examples, Sequences
from txnflow.features.windows import scoring_window_start
from txnflow.training.engine.inference import event_inputs
from txnflow.training.engine.replay import Replay
from txnflow.training.model.networks import Batch, EventModel, FraudModel, Network
from txnflow.training.model.shared_windows import SharingPlan, plan_sharing

_SHORTEST_WINDOW = 16
_MOST_ACTIVATIONS = 1 << 18
"""A window's events, times the width, times the blocks. Beyond it a replay saves little, and holds much memory."""


class SingleEventNetwork:
    """A replay has fixed shapes, so a window is padded at its end to one of a few lengths, which no event sees."""

    def __init__(self, network: Network) -> None:
        assert isinstance(network, EventModel)
        self._network = network
        model = network.spec.model
        self._lookback = microseconds(model.lookback)
        lengths = [model.window]
        while lengths[0] >= 2 * _SHORTEST_WINDOW:
            lengths.insert(0, lengths[0] // 2)
        self._plans = {length: self._plan(length) for length in lengths}
        self._replays: dict[int, Replay] = {}

    @staticmethod
    def suits(network: Network) -> bool:
        model = network.spec.model
        return model.window * model.width * len(model.blocks) <= _MOST_ACTIVATIONS

    def _plan(self, length: int) -> SharingPlan[np.ndarray]:
        """For the last event of a full window, and before it for the previous one, if there is a surprise."""
        wanted = np.arange(length)[-2 if self._network.spec.surprise else -1 :]
        return plan_sharing(self._network.spec.model.blocks, np.zeros(1, np.int64), np.zeros_like(wanted), wanted)[1]

    def output(self, sequences: Sequences, examples: Examples, chosen: np.ndarray) -> np.ndarray:
        """`chosen` has one example. The first call records the passes."""
        row = examples.rows(chosen).item()
        start = scoring_window_start(sequences, row, self._network.spec.model.window, self._lookback)
        event = event_inputs(sequences, examples, chosen, self._network.reads_ngrams)
        if not self._replays:
            self._replays = {
                length: Replay(partial(self._forward, plan), self._window(sequences, row, row, length), event)
                for length, plan in self._plans.items()
            }
        length = next(length for length in self._plans if length > row - start)
        return self._replays[length](self._window(sequences, start, row, length), event)

    def _window(self, sequences: Sequences, start: int, row: int, length: int) -> dict[str, np.ndarray]:
        """The rows from `start` to `row`, and the parts of the plan that move back by the padding."""
        plan = self._plans[length]
        queries = plan.groups[0].queries
        padding = start + length - 1 - row
        shift = min(padding, queries.item(0))
        return sequences.inputs(np.minimum(np.arange(start, start + length), row)) | {
            "queries": queries - shift,
            "wanted": np.maximum(plan.wanted - (padding - shift), 0),
            "has_previous": np.array([row > start]),
        }

    def _forward(self, full_plan: SharingPlan[np.ndarray], window: Batch, event: Batch) -> Tensor:
        network = self._network
        plan = full_plan.map(torch.from_numpy)
        plan = plan._replace(groups=[plan.groups[0]._replace(queries=window["queries"])], wanted=window["wanted"])
        states = network.backbone.forward_shared(network.embedding(window), plan)
        if network.spec.surprise:
            assert isinstance(network, FraudModel)
            states = network.with_surprise(states[1:], states[:1], window["has_previous"], event["tokens"])
        return network.predict(states, event)
