"""A step's micro-batches, which for a GPU are built ahead by other threads."""

import math
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from txnflow.features.windows import PADDING
from txnflow.training.engine.devices import World
from txnflow.training.engine.inference import on_host
from txnflow.training.engine.objective import Objective
from txnflow.training.model.networks import Batch

_THREADS = {"cpu": 0, "cuda": 2}
"""On a CPU, prefetching threads would only take their time from the step."""


class GlobalBatch(NamedTuple):
    rows: np.ndarray
    total_weight: float
    """The summed weight of its targets, which divides its losses."""
    micro_batches: list[Batch]
    """This rank's part of it, on the host."""


@dataclass
class BatchLoader:
    objective: Objective
    seed: int
    world: World
    device: torch.device
    _prefetched: dict[tuple[int, int, int], Future[GlobalBatch]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._threads = _THREADS[self.device.type]
        self._pool = ThreadPoolExecutor(max(1, self._threads), "batches")

    def build(self, rows: np.ndarray, cursor: int | None = None) -> Batch:
        """Given `cursor`, the number of windows before these, the batch includes their dropout masks."""
        arrays = {**self.objective.arrays(rows), "weights": self.objective.weights(rows)}
        if cursor is not None:
            arrays |= self.objective.dropout_masks(self.seed, cursor, len(rows))
        return on_host(arrays, self.device)

    def draw(self, cursor: int, size: int, micro_batch: int) -> GlobalBatch:
        """The batch that follows the first `cursor` windows."""
        sample = self.objective.sampler.rows
        if not self._threads:
            return self._split(sample(cursor, size), cursor, micro_batch)
        keys = [(cursor + ahead * size, size, micro_batch) for ahead in range(2 * self._threads + 1)]
        self._prefetched = {
            key: self._prefetched.get(key) or self._pool.submit(self._split, sample(key[0], size), key[0], micro_batch)
            for key in keys
        }
        return self._prefetched.pop(keys[0]).result()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _split(self, rows: np.ndarray, cursor: int, micro_batch: int) -> GlobalBatch:
        """A rank's rows do not depend on its micro-batch size, so ranks may differ in it. The last one is padded."""
        group_size = self.objective.group_size
        rows_per_rank = group_size * math.ceil(len(rows) / (group_size * self.world.size))
        start = rows_per_rank * self.world.rank
        local_rows = rows[start : start + rows_per_rank]
        padded = np.concatenate([local_rows, np.full((-len(local_rows) % micro_batch, rows.shape[1]), PADDING)])
        offsets = range(0, len(local_rows), micro_batch)
        micro_batches = [self.build(padded[at : at + micro_batch], cursor + start + at) for at in offsets]
        is_whole = self.world.size == len(micro_batches) == 1
        weights = micro_batches[0]["weights"].numpy() if is_whole else self.objective.weights(rows)
        return GlobalBatch(rows, max(1.0, float(weights.sum())), micro_batches)
