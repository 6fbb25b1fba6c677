"""What the loop needs to know about the thing it trains."""

import math
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from txnflow.config.stages import FinetuneConfig, TrainingConfig
from txnflow.features.periods import Periods
from txnflow.features.prepared import PERIODS_FILE, TOKENIZER, WithheldEvents
from txnflow.features.sampling import stratified_weights
from txnflow.features.tokenizer import Tokenizer
from txnflow.features.windows import (
    ExampleSampler,
    RandomStream,
    Sampler,
    ScoringWindows,
    concatenated_ranges,
    generator,
)
from txnflow.store.job import Job
from txnflow.training.engine.devices import World
from txnflow.training.model.networks import HEADS, Batch, Network
from txnflow.training.model.spec import NetworkSpec

SAMPLES = 20
_USUAL_STEPS, _USUAL_EXAMPLES = 1_000, 2_000_000
N = TypeVar("N", bound=Network)
DropoutSites = dict[str, tuple[float, tuple[int, int]]]
"""By a mask's name in the batch: its rate, and its sites and width."""


class Objective(Protocol):
    config: TrainingConfig
    network: Network
    parts: list[str]
    """The names of the losses."""
    shares: list[float] | None
    """Each one's share of what is trained on. None is their mean."""
    monitor: str
    """The validation metric that picks the best step."""
    higher_is_better: bool
    sets: dict[str, "EvaluationSet"]
    """The rows that `evaluate` measures, by period."""
    dropout_sites: DropoutSites
    """Those of its head."""
    backbone_rate: tuple[float, float]
    """As a share of the head's, and the share of the steps for which it is held still."""
    together: int
    """So many windows are compared with each other, and must share a forward pass."""
    steps: int
    """What `steps: auto` stands for."""

    @property
    def sampler(self) -> Sampler | ExampleSampler: ...

    def weights(self, rows: np.ndarray) -> np.ndarray:
        """For [windows, length] rows, how much each target counts. Their sum divides the losses."""

    def arrays(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """The inputs and `targets` of these rows."""

    def losses(self, batch: Batch) -> Tensor:
        """[parts]: each loss, summed over the batch by its `weights`."""

    def evaluate(self, period: str, world: World) -> dict[str, float]:
        """The metrics of `train` or `validation`, the same on every rank."""

    def samples(self) -> list[dict[str, object]]:
        """Some validation predictions beside the truth."""

    def baselines(self) -> dict[str, float]:
        """The metrics of naive predictors, to compare with."""


@dataclass(frozen=True)
class EvaluationSet:
    """The same rows at every validation, weighted to stand for their whole period."""

    rows: np.ndarray
    weights: np.ndarray
    events_each: int = 1
    """How many events the network reads for each."""

    @classmethod
    def draw(cls, windows: ScoringWindows, most: int | None, seed: int, rare: np.ndarray) -> "EvaluationSet":
        """At most `most` windows. Those that hold a `rare` row may fill half of them."""
        is_rare = np.searchsorted(rare, windows.end) > np.searchsorted(rare, windows.first)
        weights = stratified_weights(is_rare, most, generator(seed, RandomStream.EVALUATION))
        chosen = windows[weights > 0]
        return cls(
            concatenated_ranges(chosen.first, chosen.end), np.repeat(weights[weights > 0], chosen.end - chosen.first)
        )


def shares_of(objective: Objective) -> np.ndarray:
    return np.array(objective.shares or [1 / len(objective.parts)] * len(objective.parts))


def suitable_steps(
    config: TrainingConfig, windows_per_epoch: int, epochs: int, examples: int, fewest: int = 100
) -> int:
    """So many passes over a small table, a thousand steps on a larger one, and more for millions of examples."""
    most = _USUAL_STEPS * max(1, math.sqrt(examples / _USUAL_EXAMPLES))
    return 10 * math.ceil(min(max(epochs * windows_per_epoch / config.batch_size, fewest), most) / 10)


def head_of(config: FinetuneConfig, evidence: int) -> dict[str, int]:
    """The part of a network's spec that sizes its head. `evidence` counts the frauds, or a target's examples."""
    suitable = 32 * 2 ** sum(evidence > count for count in (30_000, 300_000))
    return {"members": config.members, "head_width": suitable if config.head_width == "auto" else config.head_width}


def backbone_rate(job: Job) -> tuple[float, float]:
    """A backbone that is free to move may learn few labels by heart. If it is held at first, validation can choose."""
    ratio = job.config.finetune.backbone_lr_ratio
    if "pretrain" not in job.inputs:
        return 1.0, 0.0
    return (0.1, 0.4) if ratio == "auto" else (ratio, 0.0)


def head_dropout(config: FinetuneConfig, spec: NetworkSpec) -> DropoutSites:
    return {"keep_head": (config.head_dropout, (1, spec.members * spec.head_width))}


def most_windows(batches: int | None, batch_size: int) -> int | None:
    return None if batches is None else batches * batch_size


def new_network(job: Job, kind: type[N], **head: Any) -> N:
    """A network for the job's prepared data, with weights drawn from the seed. `head` is the rest of its spec."""
    prepared = job.inputs["prepare"]
    tokenizer = Tokenizer.read(prepared / TOKENIZER)
    spec = NetworkSpec(
        task=next(task for task, known in HEADS.items() if known is kind),
        model=job.config.model,
        field_sizes=[field.size for field in tokenizer.fields],
        numbers=len(tokenizer.numbers),
        seen_until=Periods.read(prepared / PERIODS_FILE).validation_end,
        withheld=WithheldEvents.of(prepared).digest,
        **head,
    )
    torch.default_generator.manual_seed(int(generator(job.config.seed, RandomStream.WEIGHTS).integers(2**62)))
    return kind(spec)


def dropout_masks(objective: Objective, seed: int, cursor: int, windows: int) -> dict[str, np.ndarray]:
    """[windows, sites, width] factors for the windows that follow the first `cursor`.

    A window gets the same masks on any device, worker or micro-batch, compiled or not, and no RNG has state to save.
    """
    model, masks = objective.network.spec.model, {}
    backbone = {"keep_backbone": (objective.config.dropout, (2 * len(model.blocks) + 1, model.width))}
    for number, (name, (rate, shape)) in enumerate((backbone | objective.dropout_sites).items()):
        if rate:
            bits = np.random.PCG64([seed, RandomStream.DROPOUT, number]).advance(cursor * math.prod(shape))
            masks[name] = ((np.random.Generator(bits).random((windows, *shape)) >= rate) / (1 - rate)).astype("f4")
    return masks
