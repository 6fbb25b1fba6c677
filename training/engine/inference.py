"""Running a network over chosen events, each in its scoring window."""

import functools
from collections.abc import Callable, Iterator
from itertools import islice, pairwise

import numpy as np
import torch
from torch import Tensor

from txnflow.errors import ConfigError
from txnflow.features.cutoffs import Cutoffs
from txnflow.features.periods import microseconds
from txnflow.features.prepared import Examples, Sequences
from txnflow.features.windows import PADDING, ScoringWindows, positions
from txnflow.training.engine.devices import World, is_out_of_memory
from txnflow.training.model.networks import Batch, Network, TargetModel
from txnflow.training.model.shared_windows import plan_sharing

CPU = torch.device("cpu")
_EVENTS_AT_ONCE = {"cpu": 4_096, "cuda": 32_768}
_WINDOWED_AT_ONCE = {"cpu": 12_288, "cuda": 65_536}
_SHORTEST_WINDOW = 8


def on_host(arrays: dict[str, np.ndarray], device: torch.device) -> Batch:
    """For a GPU in pinned memory, from which it copies without the host waiting."""
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    if device.type == "cuda":
        with torch.cuda.device(device):  # a new thread starts out on the first GPU
            tensors = {name: torch.empty(own.shape, dtype=own.dtype, pin_memory=True) for name, own in tensors.items()}
        for name, array in arrays.items():
            np.copyto(tensors[name].numpy(), array)  # torch's copy would wake a thread per core
    return tensors


def on_device(arrays: dict[str, np.ndarray], device: torch.device) -> Batch:
    return {name: tensor.to(device, non_blocking=True) for name, tensor in on_host(arrays, device).items()}


def within_memory(compute: Callable[[np.ndarray], Tensor], windows: np.ndarray) -> Tensor:
    """What it gives for the windows, or if memory runs out, for each half of them in turn."""
    try:
        return compute(windows)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    if len(windows) == 1:
        raise ConfigError("Out of memory with a single window per forward pass. Free some memory.")
    return torch.cat([within_memory(compute, half) for half in np.array_split(windows, 2)])


def inputs(sequences: Sequences, rows: np.ndarray) -> dict[str, np.ndarray]:
    """What the backbone reads for [windows, length] rows. Padding is a history of its own, which nothing sees."""
    present = np.where(rows < 0, rows[:, :1].clip(0), rows)
    return {
        "tokens": sequences.tokens.take(present, axis=0).astype(np.int64),
        "values": sequences.values.take(present, axis=0),
        "positions": positions(sequences, rows),
    }


def event_inputs(sequences: Sequences, examples: Examples, chosen: np.ndarray) -> dict[str, np.ndarray]:
    """What the fraud head reads of each chosen example."""
    rows = examples.rows(chosen)
    return {
        "tokens": sequences.tokens.take(rows, axis=0),
        "values": sequences.values.take(rows, axis=0),
        "context": examples.context[chosen],
    }


def scoring_windows(network: Network, sequences: Sequences, rows: np.ndarray) -> ScoringWindows:
    model = network.spec.model
    return ScoringWindows.of(sequences, rows, model.window, microseconds(model.lookback))


@torch.no_grad()
def states_of(
    network: Network,
    sequences: Sequences,
    rows: np.ndarray,
    world: World,
    back: int = 0,
) -> Iterator[tuple[np.ndarray, Tensor]]:
    """This rank's share of the sorted `rows`, in batches: their places among them, and their states.

    With `back=1` it is the state of the event before, and rows that open their window are left out.
    """
    device, windows = network.device, scoring_windows(network, sequences, rows)
    window = windows.first.searchsorted(rows, "right") - 1
    places = (rows - back >= windows.start[window]).nonzero()[0]

    def states(some: np.ndarray) -> Tensor:
        used, own = np.unique(window[some], return_inverse=True)
        read, plan = plan_sharing(network.spec.model.blocks, windows.start[used], own, rows[some] - back)
        tokens, values = (column.take(read, axis=0) for column in (sequences.tokens, sequences.values))
        events = network.embedding(**on_device({"tokens": tokens.astype(np.int64), "values": values}, device))
        return network.backbone.forward_shared(events, plan.map(lambda array: torch.from_numpy(array).to(device)))

    batch = ((windows.end - windows.start).cumsum() // _WINDOWED_AT_ONCE[device.type])[window[places]]
    bounds = [0, *(1 + (batch[1:] != batch[:-1]).nonzero()[0]), len(places)] if len(places) else []
    for first, end in islice(pairwise(bounds), world.rank, None, world.size):
        yield places[first:end], within_memory(states, places[first:end])


@torch.inference_mode()
def predictions(
    network: Network, sequences: Sequences, examples: Examples, chosen: np.ndarray, world: World
) -> np.ndarray:
    """The head's logit for each of the chosen examples, which are sorted."""
    rows, logits = examples.rows(chosen), np.zeros(len(chosen), np.float32)
    for places, states in states_of(network, sequences, rows, world):
        predict = functools.partial(_predicted, network, states, event_inputs(sequences, examples, chosen[places]))
        logits[places] = within_memory(predict, np.arange(len(places))).cpu().numpy()
    world.add_up(logits)
    return logits


def _predicted(network: Network, states: Tensor, events: dict[str, np.ndarray], run: np.ndarray) -> Tensor:
    own = slice(run[0], run[-1] + 1)
    return network.predict(states[own], on_device({name: each[own] for name, each in events.items()}, states.device))


def _ready(network: Network, device: torch.device) -> Network:
    """Asking every module takes as long as scoring one event."""
    return network if network.device == device and not network.training else network.to(device).eval()


def score_examples(
    network: Network, sequences: Sequences, examples: Examples, chosen: np.ndarray, device: torch.device = CPU
) -> np.ndarray:
    """`predictions` in this process alone, in fp32."""
    return predictions(_ready(network, device), sequences, examples, chosen, World())


def cutoff_inputs(sequences: Sequences, cutoffs: Cutoffs, chosen: np.ndarray, length: int) -> dict[str, np.ndarray]:
    """What a target's network reads: each example's latest events, their ages, and its context."""
    rows = cutoffs.windows(chosen, length)
    return {
        **inputs(sequences, rows),
        "present": (rows != PADDING).astype(np.float32),
        "ages": cutoffs.ages(chosen, sequences.time[rows]) * (rows != PADDING),
        "context": cutoffs.context.take(chosen[:, None], axis=0),
    }


@torch.no_grad()
def target_outputs(
    network: Network, sequences: Sequences, cutoffs: Cutoffs, chosen: np.ndarray, world: World
) -> np.ndarray:
    """A target's network on the chosen examples: a logit or a number each, or [chosen, classes] logits."""
    device, spec = network.device, network.spec
    outputs = np.zeros((len(chosen), spec.outputs), np.float32)
    lengths = (cutoffs.end - cutoffs.first)[chosen].clip(_SHORTEST_WINDOW)
    widths = np.minimum(2 ** np.ceil(np.log2(lengths)).astype(np.int64), spec.model.window)
    batches = (
        places
        for width in np.unique(widths).tolist()
        for alike in [np.flatnonzero(widths == width)]
        for places in np.array_split(alike, min(len(alike), -(-len(alike) * width // _EVENTS_AT_ONCE[device.type])))
    )

    def answered(places: np.ndarray) -> Tensor:
        return network(on_device(cutoff_inputs(sequences, cutoffs, chosen[places], int(widths[places[0]])), device))

    for places in islice(batches, world.rank, None, world.size):
        outputs[places] = within_memory(answered, places).cpu().numpy()
    world.add_up(outputs)
    return (outputs if spec.outputs > 1 else outputs[:, 0]).astype(np.float64)


def embed_rows(network: Network, sequences: Sequences, rows: np.ndarray, device: torch.device = CPU) -> np.ndarray:
    """[rows, width]: the backbone's state at each of the sorted rows, in fp32."""
    vectors = np.zeros((len(rows), network.spec.model.width), np.float32)
    for places, states in states_of(_ready(network, device), sequences, rows, World()):
        vectors[places] = states.cpu().numpy()
    return vectors


@torch.no_grad()
def head_logits(network: Network, states: np.ndarray, events: dict[str, np.ndarray]) -> np.ndarray:
    """The fraud head alone, on states and inputs that need not be any real event's."""
    batch = on_device({"states": states, **events}, network.device)
    return network.predict(batch["states"], batch).cpu().numpy().astype(np.float64)


@torch.no_grad()
def pooled_states(network: Network, sequences: Sequences, cutoffs: Cutoffs, chosen: np.ndarray) -> np.ndarray:
    assert isinstance(network, TargetModel)
    device, length = network.device, network.spec.model.window
    parts = np.array_split(chosen, -(-len(chosen) * length // _EVENTS_AT_ONCE[device.type]))
    batches = (on_device(cutoff_inputs(sequences, cutoffs, part, length), device) for part in parts if len(part))
    return np.concatenate([network.pooled(batch).cpu().numpy() for batch in batches])


@torch.no_grad()
def target_head_outputs(network: Network, states: np.ndarray, context: np.ndarray) -> np.ndarray:
    """A target's head alone, as `answers`."""
    assert isinstance(network, TargetModel)
    batch = on_device({"states": states, "context": context}, network.device)
    outputs = network.head_outputs(**batch).mean(-2).cpu().numpy().astype(np.float64)
    return outputs if network.spec.outputs > 1 else outputs[:, 0]
