"""Writing a network's weights, and loading them into a network that may have another head."""

from pathlib import Path

from safetensors.torch import load_file, save
from torch import Tensor

from txnflow.errors import FormatError, MismatchError
from txnflow.store.manifest import Fingerprint, check_fingerprints, verify
from txnflow.training.model.event_targets import EventTargetModel
from txnflow.training.model.networks import FraudModel, Network, PretrainedModel
from txnflow.training.model.spec import NETWORK, WEIGHTS, NetworkSpec
from txnflow.training.model.targets import HistoryModel, WindowModel

HEADS: dict[str, type[Network]] = {
    "next_event": PretrainedModel,
    "fraud": FraudModel,
    "history": HistoryModel,
    "event_target": EventTargetModel,
    "target": WindowModel,
}
"""The network's class for each `NetworkSpec.task`."""


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    """This writes through Python's own file, so that a full disk is an OSError."""
    path.write_bytes(save({name: tensor.contiguous() for name, tensor in tensors.items()}))


def load_network(folder: Path, weights: str = WEIGHTS) -> Network:
    """The network of a folder with network.json and model.safetensors, on the CPU, ready to score."""
    spec = NetworkSpec.read(folder / NETWORK)
    network = _network_class(spec, folder)(spec)
    load_weights(network, folder / weights)
    return network.eval()


def load_backbone(network: Network, parent: Path, expected: dict[str, Fingerprint]) -> None:
    """Give a network the embedding and backbone of a pretraining stage."""
    check_fingerprints(parent, verify(parent, [WEIGHTS]).fingerprints, expected)
    dropped = _network_class(NetworkSpec.read(parent / NETWORK), parent).head_prefix
    load_weights(network, parent / WEIGHTS, new=network.head_prefix, dropped=dropped)


def _network_class(spec: NetworkSpec, folder: Path) -> type[Network]:
    if spec.task not in HEADS:
        raise FormatError(f'The network in {folder} has the head "{spec.task}", which is newer. Upgrade txnflow.')
    return HEADS[spec.task]


def load_weights(network: Network, path: Path, new: tuple[str, ...] = (), dropped: tuple[str, ...] = ()) -> None:
    """Load with strict=False, then refuse any difference but the prefixes that are `new` and `dropped`."""
    weights = load_file(path)
    problems = [
        f"{name} has shape {list(weights[name].shape)}, not {list(expected.shape)}"
        for name, expected in network.state_dict().items()
        if name in weights and weights[name].shape != expected.shape
    ]
    if not problems:
        outcome = network.load_state_dict(weights, strict=False)
        problems = [f"{name} is missing" for name in outcome.missing_keys if not name.startswith(new)]
        problems += [f"{name} is unexpected" for name in outcome.unexpected_keys if not name.startswith(dropped)]
    if problems:
        more = f", and {len(problems) - 6} more" if len(problems) > 6 else ""
        raise MismatchError(
            f"The weights in {path} do not fit the network: {'; '.join(problems[:6])}{more}. "
            "Use weights that txnflow wrote for this architecture, or train them again."
        )
