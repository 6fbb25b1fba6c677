"""What the loop needs to know about the thing it trains."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from txnflow.config.stages import FinetuneConfig, TrainingConfig
from txnflow.features.sampling import stratified_weights
from txnflow.features.windows import (
    ExampleSampler,
    RandomStream,
    Sampler,
    ScoringWindows,
    concatenated_ranges,
    generator,
)
from txnflow.store.job import Job
from txnflow.training.engine.architecture import new_network
from txnflow.training.engine.devices import World
from txnflow.training.model.networks import Batch, Network

SAMPLES = 20
_DEFAULT_STEPS = 1_000
_EXAMPLES_FOR_DEFAULT_STEPS = 2_000_000
DEFAULT_BATCH_SIZE = 32
_MIN_BATCH_SIZE = 4
_REFIT_STEP_SHARE = 0.5


class Objective(ABC):
    config: TrainingConfig
    network: Network
    sampler: Sampler | ExampleSampler
    batch_size: int
    """The global batch at the start, with `auto` settled."""
    loss_names: list[str]
    loss_shares: np.ndarray = np.ones(1)
    """The weight of each loss in the sum that is minimised."""
    monitor: str
    """The validation metric that selects the best step."""
    higher_is_better = False
    evaluation_sets: dict[str, "EvaluationSet"]
    """The rows that `evaluate` measures, by period."""
    auto_steps: int
    """What `steps: auto` stands for."""
    head_dropout = 0.0
    backbone_lr_ratio = 1.0
    backbone_frozen_share = 0.0
    """The backbone is frozen for this share of the steps, from the start."""
    backbone_is_frozen = False
    """Whether the latest step was one of those."""
    group_size = 1
    """This many windows are compared with each other, and must share a forward pass."""
    has_fixed_shapes = True
    """Whether all batches have the same shapes, as compiling and CUDA graphs need."""

    @abstractmethod
    def weights(self, rows: np.ndarray) -> np.ndarray:
        """For [windows, length] rows, how much each target counts. Their sum divides the losses."""

    @abstractmethod
    def arrays(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """The inputs and `targets` of these rows."""

    @abstractmethod
    def losses(self, batch: Batch) -> Tensor:
        """A loss for each of `loss_names`, summed over the batch by its `weights`."""

    @abstractmethod
    def evaluate(self, period: str, world: World) -> dict[str, float]:
        """The metrics of `train` or `validation`, the same on every rank. It is called without gradients."""

    @abstractmethod
    def samples(self) -> list[dict[str, object]]:
        """Some validation predictions beside the truth. It is called without gradients."""

    @abstractmethod
    def baselines(self) -> dict[str, float]:
        """The metrics of naive predictors, to compare with."""

    def dropout_masks(self, seed: int, cursor: int, windows: int) -> dict[str, np.ndarray]:
        """[windows, sites, width] masks for the windows that follow the first `cursor`.

        A window gets the same masks on any device, worker or micro-batch, compiled or not, and no RNG state is saved.
        """
        spec = self.network.spec
        sites = [
            ("keep_backbone", self.config.dropout, (2 * len(spec.model.blocks) + 1, spec.model.width)),
            ("keep_head", self.head_dropout, (1, spec.members * spec.head_width)),
        ]
        masks = {}
        for index, (name, rate, shape) in enumerate(sites):
            if rate:
                bits = np.random.PCG64([seed, RandomStream.DROPOUT, index]).advance(cursor * math.prod(shape))
                masks[name] = ((np.random.Generator(bits).random((windows, *shape)) >= rate) / (1 - rate)).astype("f4")
        return masks

    def _batch_of_windows(self) -> int:
        """`auto` takes fewer windows where they are long, so that a step costs about the same."""
        model = self.network.spec.model
        fitting = DEFAULT_BATCH_SIZE * max(model.width, 64) // model.window
        auto_batch = min(max(fitting, _MIN_BATCH_SIZE), DEFAULT_BATCH_SIZE)
        return auto_batch if self.config.batch_size == "auto" else self.config.batch_size

    def _evaluation_limits(self) -> dict[str, int | None]:
        """By period, the largest number of windows to evaluate. None means all of them."""
        batches = {"validation": self.config.eval_batches, "train": self.config.train_eval_batches}
        return {period: None if count is None else count * self.batch_size for period, count in batches.items()}

    def _steps_for(self, windows: int, examples: int, min_steps: int = 100) -> int:
        """Enough steps to draw the windows, but at most a thousand, or more for millions of examples."""
        max_steps = _DEFAULT_STEPS * max(1, math.sqrt(examples / _EXAMPLES_FOR_DEFAULT_STEPS))
        return 10 * math.ceil(min(max(windows / self.batch_size, min_steps), max_steps) / 10)


@dataclass(frozen=True)
class EvaluationSet:
    """The same rows at every validation, weighted to stand for their whole period."""

    rows: np.ndarray
    weights: np.ndarray

    @classmethod
    def draw(cls, windows: ScoringWindows, limit: int | None, seed: int, rare: np.ndarray) -> "EvaluationSet":
        """At most `limit` windows. Those that hold a `rare` row may fill half of them."""
        is_rare = np.searchsorted(rare, windows.end) > np.searchsorted(rare, windows.first)
        weights = stratified_weights(is_rare, limit, generator(seed, RandomStream.EVALUATION))
        chosen = windows[weights > 0]
        row_weights = np.repeat(weights[weights > 0], chosen.end - chosen.first)
        return cls(concatenated_ranges(chosen.first, chosen.end), row_weights)


class FineTuningObjective(Objective):
    """What the fraud objective and a target's have in common: an ensemble head on a backbone that may be pretrained."""

    config: FinetuneConfig

    def __init__(self, job: Job, network_class: type[Network], label_count: int, **head: Any) -> None:
        """`label_count` sizes the head. It is the number of frauds, or of a target's examples."""
        self.job = job
        self.config = config = job.config.finetune
        auto_width = 32 * 2 ** sum(label_count > count for count in (30_000, 300_000))
        head_width = auto_width if config.head_width == "auto" else config.head_width
        self.network = new_network(job, network_class, members=config.members, head_width=head_width, **head)
        self.batch_size = self._batch_of_windows()
        self.head_dropout = config.head_dropout
        if "pretrain" in job.inputs and config.backbone_lr_ratio == "auto":
            # A free backbone may overfit to few labels. If it is frozen at first, validation can choose.
            self.backbone_lr_ratio = 0.1
            self.backbone_frozen_share = 0.4
        elif "pretrain" in job.inputs:
            self.backbone_lr_ratio = float(config.backbone_lr_ratio)


def refit_settings(config: FinetuneConfig, best_step: int, lr_share: float = 1.0) -> FinetuneConfig:
    """For going on with the best weights' head, on training and validation together. Nothing is left to validate on."""
    steps = math.ceil(best_step * _REFIT_STEP_SHARE)
    only_at_the_end = {"eval_every": max(steps, 1), "eval_batches": 1, "train_eval_batches": 1}
    return config.model_copy(update={"steps": steps, "epochs": None, "lr": config.lr * lr_share, **only_at_the_end})
