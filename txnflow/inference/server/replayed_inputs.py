"""Events as a served model reads them: a network scores a few of them one by one, by replaying its forward pass."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from txnflow.inference.bundle.task import StoredTask
from txnflow.prediction.anchors import EventInputs

if TYPE_CHECKING:
    import torch

    from txnflow.training.engine.single_events import SingleEventNetwork
    from txnflow.training.model.networks import Network

_MOST_REPLAYS = 4
"""More events take less time in one ordinary pass."""


def single_event_network(task: StoredTask) -> "SingleEventNetwork | None":
    if not task.uses_network:
        return None
    from txnflow.training.engine.single_events import SingleEventNetwork

    return SingleEventNetwork(task.network) if SingleEventNetwork.suits(task.network) else None


@dataclass(frozen=True)
class ReplayedInputs(EventInputs):
    single: "SingleEventNetwork | None"

    def network_outputs(self, network: "Network", chosen: np.ndarray, device: "torch.device") -> np.ndarray:
        if self.single is None or len(chosen) > _MOST_REPLAYS or device.type != "cpu":
            return super().network_outputs(network, chosen, device)
        outputs = [self.single.output(self.sequences, self.examples, example) for example in chosen[:, None]]
        return np.concatenate(outputs, dtype=np.float64)
