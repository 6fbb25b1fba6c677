"""Running a network over chosen events, each in its scoring window, or over entities' histories up to a cutoff."""

import functools
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from txnflow.errors import ConfigError
from txnflow.features.cutoffs import Cutoffs
from txnflow.features.history_windows import history_batches, history_inputs, pooled_width
from txnflow.features.periods import microseconds
from txnflow.features.prepared import Examples, Mask, Sequences
from txnflow.features.windows import ScoringWindows, fill_padding, positions
from txnflow.training.engine.devices import World, is_out_of_memory
from txnflow.training.model.networks import Batch, EventModel, FraudModel, Network
from txnflow.training.model.shared_windows import plan_sharing
from txnflow.training.model.targets import TargetModel

CPU = torch.device("cpu")
_SHARED_EVENTS_PER_BATCH = {"cpu": 12_288, "cuda": 65_536}
_HISTORY_POSITIONS_PER_BATCH = {"cpu": 8_192, "cuda": 65_536}
_EVENTS_PER_VISIT = 4
"""A batch of visits may have this many times the events."""


def on_host(arrays: dict[str, np.ndarray], device: torch.device) -> Batch:
    """For a GPU the tensors are in pinned memory, from which it copies without the host waiting."""
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    if device.type == "cuda":
        with torch.cuda.device(device):  # a new thread starts out on the first GPU
            for name, tensor in tensors.items():
                tensors[name] = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
                np.copyto(tensors[name].numpy(), arrays[name])  # torch's copy would wake a thread per core
    return tensors


def on_device(arrays: dict[str, np.ndarray], device: torch.device) -> Batch:
    return {name: tensor.to(device, non_blocking=True) for name, tensor in on_host(arrays, device).items()}


def within_memory(compute: Callable[[np.ndarray], Tensor], windows: np.ndarray) -> Tensor:
    """Call `compute` on the windows, or if memory runs out, on each half of them in turn."""
    try:
        return compute(windows)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    if len(windows) == 1:
        raise ConfigError("Out of memory with a single window per forward pass. Free some memory.")
    return torch.cat([within_memory(compute, half) for half in np.array_split(windows, 2)])


def backbone_inputs(sequences: Sequences, rows: np.ndarray, mask: Mask | None = None) -> dict[str, np.ndarray]:
    """What the backbone reads for [windows, length] rows. Padding is a history of its own, which nothing sees."""
    return sequences.inputs(fill_padding(rows), mask) | {"positions": positions(sequences, rows)}


def event_inputs(
    sequences: Sequences, examples: Examples, chosen: np.ndarray, with_ngrams: bool = False
) -> dict[str, np.ndarray]:
    """What a head on events reads of each chosen example."""
    rows = examples.rows(chosen)
    inputs = {
        "tokens": sequences.tokens.take(rows, axis=0),
        "values": sequences.values.take(rows, axis=0),
        "context": examples.context[chosen],
    }
    if with_ngrams and sequences.ngrams is not None:
        inputs["ngrams"] = sequences.ngrams.take(rows, axis=0).astype(np.int64)
    return inputs


def scoring_windows(network: Network, sequences: Sequences, rows: np.ndarray) -> ScoringWindows:
    model = network.spec.model
    return ScoringWindows.of(sequences, rows, model.window, microseconds(model.lookback))


@torch.no_grad()
def hidden_states(
    network: Network, sequences: Sequences, rows: np.ndarray, world: World, back: int = 0, surprise: bool = False
) -> Iterator[tuple[np.ndarray, Tensor]]:
    """This rank's share of the sorted `rows`, in batches: their indices in `rows`, and their states.

    With `back=1` it is the state of the event before, and rows that open their window are left out.
    With `surprise`, each state is followed by the surprise of its event, which a fraud network may have.
    """
    device = network.device
    windows = scoring_windows(network, sequences, rows)
    window_of = windows.first.searchsorted(rows, "right") - 1
    indices = (rows - back >= windows.start[window_of]).nonzero()[0]

    def states(batch: np.ndarray) -> Tensor:
        wanted = rows[batch] - back
        if not surprise:
            return states_at(window_of[batch], wanted)
        assert isinstance(network, FraudModel)
        previous = np.maximum(wanted - 1, windows.start[window_of[batch]])
        pairs = states_at(window_of[batch].repeat(2), np.column_stack([previous, wanted]).ravel())
        events = on_device({"has_previous": previous < wanted, "tokens": sequences.tokens[wanted]}, device)
        return network.with_surprise(pairs[1::2], pairs[::2], **events)

    def states_at(window: np.ndarray, wanted: np.ndarray) -> Tensor:
        used, inverse = np.unique(window, return_inverse=True)
        input_rows, plan = plan_sharing(network.spec.model.blocks, windows.start[used], inverse, wanted)
        events = network.embedding(on_device(sequences.inputs(input_rows), device))
        return network.backbone.forward_shared(events, plan.map(lambda array: torch.from_numpy(array).to(device)))

    batch_of = ((windows.end - windows.start).cumsum() // _SHARED_EVENTS_PER_BATCH[device.type])[window_of[indices]]
    batches = np.split(indices, 1 + np.flatnonzero(np.diff(batch_of))) if len(indices) else []
    for batch in batches[world.rank :: world.size]:
        yield batch, within_memory(states, batch)


@torch.inference_mode()
def event_outputs(
    network: Network,
    sequences: Sequences,
    examples: Examples,
    chosen: np.ndarray,
    world: World,
    batches: Iterable[tuple[np.ndarray, Tensor]] | None = None,
) -> np.ndarray:
    """The head's raw output for each of the chosen examples, which are sorted. `batches` are their `hidden_states`."""
    assert isinstance(network, EventModel)
    logits = np.zeros((len(chosen), network.spec.outputs) if network.spec.outputs > 1 else len(chosen), np.float32)
    if batches is None:
        batches = hidden_states(network, sequences, examples.rows(chosen), world, surprise=network.spec.surprise)
    for indices, states in batches:
        events = event_inputs(sequences, examples, chosen[indices], network.reads_ngrams)
        predict = functools.partial(_predict, network, states, events)
        logits[indices] = within_memory(predict, np.arange(len(indices))).cpu().numpy()
    world.all_sum(logits)
    return logits


def _predict(network: EventModel, states: Tensor, events: dict[str, np.ndarray], consecutive: np.ndarray) -> Tensor:
    part = slice(consecutive[0], consecutive[-1] + 1)
    batch = on_device({name: array[part] for name, array in events.items()}, states.device)
    return network.predict(states[part], batch)


def _for_scoring(network: Network, device: torch.device) -> Network:
    """`to` and `eval` visit every module, which takes as long as scoring one event, so they are skipped if possible."""
    return network if network.device == device and not network.training else network.to(device).eval()


def score_examples(
    network: Network, sequences: Sequences, examples: Examples, chosen: np.ndarray, device: torch.device = CPU
) -> np.ndarray:
    """`event_outputs` in this process alone, in fp32."""
    return event_outputs(_for_scoring(network, device), sequences, examples, chosen, World())


def _history_batches(network: Network, first: np.ndarray, end: np.ndarray) -> list[np.ndarray]:
    events_per_position = _EVENTS_PER_VISIT if network.spec.visits_to_read else 1
    return history_batches(first, end, _HISTORY_POSITIONS_PER_BATCH[network.device.type] * events_per_position)


@torch.no_grad()
def pooled_histories(
    network: Network,
    sequences: Sequences,
    first: np.ndarray,
    end: np.ndarray,
    cutoff: np.ndarray,
    share_windows: bool = False,
) -> np.ndarray:
    """[examples, pooled width]: the backbone's states of the events [first, end), pooled by their age at the cutoff."""
    spec = network.spec

    def pool(indices: np.ndarray) -> Tensor:
        bounds = first[indices], end[indices], cutoff[indices]
        inputs = history_inputs(sequences, *bounds, spec.model.window, spec.visits_to_read)
        return network.pooled_history(on_device(inputs, network.device), share_windows)

    vectors = np.zeros((len(first), pooled_width(spec.model.width)), np.float32)
    for indices in _history_batches(network, first, end):
        vectors[indices] = within_memory(pool, indices).cpu().numpy()
    return vectors


def _target_states(network: TargetModel, sequences: Sequences, cutoffs: Cutoffs, chosen: np.ndarray) -> Tensor:
    def pool(examples: np.ndarray) -> Tensor:
        return network.pooled(on_device(network.inputs(sequences, cutoffs, examples), network.device))

    return within_memory(pool, chosen)


@torch.no_grad()
def target_outputs(
    network: Network, sequences: Sequences, cutoffs: Cutoffs, chosen: np.ndarray, world: World
) -> np.ndarray:
    """A target's network on the chosen examples: a logit or a number each, or [chosen, classes] logits."""
    assert isinstance(network, TargetModel)
    outputs = np.zeros((len(chosen), network.spec.outputs), np.float32)
    for indices in _history_batches(network, cutoffs.first[chosen], cutoffs.end[chosen])[world.rank :: world.size]:
        states = _target_states(network, sequences, cutoffs, chosen[indices])
        context = torch.from_numpy(cutoffs.context[chosen[indices]]).to(network.device)
        outputs[indices] = network.head_outputs(states, context).cpu().numpy()
    world.all_sum(outputs)
    return (outputs if network.spec.outputs > 1 else outputs[:, 0]).astype(np.float64)


def embed_rows(
    network: Network, sequences: Sequences, rows: np.ndarray, device: torch.device = CPU, surprise: bool = False
) -> np.ndarray:
    """[rows, width]: the backbone's state at each of the sorted rows, in fp32, and after it any `surprise`."""
    spec = network.spec
    vectors = np.zeros((len(rows), spec.model.width + surprise * len(spec.field_sizes)), np.float32)
    for indices, states in hidden_states(_for_scoring(network, device), sequences, rows, World(), surprise=surprise):
        vectors[indices] = states.cpu().numpy()
    return vectors


def head_states(network: Network, sequences: Sequences, rows: np.ndarray, device: torch.device = CPU) -> np.ndarray:
    """What a head on events reads of the history at each of the sorted rows."""
    return embed_rows(network, sequences, rows, device, network.spec.surprise)


@torch.no_grad()
def head_logits(network: Network, states: np.ndarray, events: dict[str, np.ndarray]) -> np.ndarray:
    """A head on events alone, on states and inputs that need not be any real event's."""
    assert isinstance(network, EventModel)
    batch = on_device({"states": states, **events}, network.device)
    return network.predict(batch["states"], batch).cpu().numpy().astype(np.float64)


@torch.no_grad()
def pooled_states(network: Network, sequences: Sequences, cutoffs: Cutoffs, chosen: np.ndarray) -> np.ndarray:
    assert isinstance(network, TargetModel)
    batches = _history_batches(network, cutoffs.first[chosen], cutoffs.end[chosen])
    return (
        torch.cat([_target_states(network, sequences, cutoffs, chosen[indices]) for indices in batches]).cpu().numpy()
    )


@torch.no_grad()
def target_head_outputs(network: Network, states: np.ndarray, context: np.ndarray) -> np.ndarray:
    """Like `target_outputs`, but from the head alone, on given states."""
    assert isinstance(network, TargetModel)
    batch = on_device({"states": states, "context": context}, network.device)
    outputs = network.head_outputs(**batch).cpu().numpy().astype(np.float64)
    return outputs if network.spec.outputs > 1 else outputs[:, 0]
