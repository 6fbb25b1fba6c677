"""A step's micro-batches, which for a GPU are built ahead by other threads."""

import math
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch

from txnflow.features.windows import PADDING
from txnflow.training.engine.devices import World
from txnflow.training.engine.inference import on_host
from txnflow.training.engine.objective import Objective, dropout_masks
from txnflow.training.model.networks import Batch

_THREADS = {"cpu": 0, "cuda": 2}
"""On a CPU they would only take their time from the step."""


class Drawn(NamedTuple):
    rows: np.ndarray
    """Of the global batch."""
    targets: float
    """What divides its losses."""
    passes: list[Batch]
    """This rank's, on the host."""


class Batches:
    def __init__(self, objective: Objective, seed: int, world: World, device: torch.device) -> None:
        self._objective, self._seed, self._world, self._device = objective, seed, world, device
        self._threads = _THREADS[device.type]
        self._pool = ThreadPoolExecutor(max(1, self._threads), "batches")
        self._ahead: dict[tuple[int, int, int], Future[Drawn]] = {}

    def build(self, rows: np.ndarray, cursor: int | None = None) -> Batch:
        """With `cursor`, the count of windows before these, it has their dropout masks too."""
        arrays = {**self._objective.arrays(rows), "weights": self._objective.weights(rows)}
        if cursor is not None:
            arrays |= dropout_masks(self._objective, self._seed, cursor, len(rows))
        return on_host(arrays, self._device)

    def draw(self, cursor: int, size: int, micro_batch: int) -> Drawn:
        """The batch that follows the first `cursor` windows."""
        rows = self._objective.sampler.rows
        if not self._threads:
            return self._sliced(rows(cursor, size), cursor, micro_batch)
        wanted = [(cursor + turn * size, size, micro_batch) for turn in range(2 * self._threads + 1)]
        self._ahead = {
            key: self._ahead.get(key) or self._pool.submit(self._sliced, rows(key[0], size), key[0], micro_batch)
            for key in wanted
        }
        return self._ahead.pop(wanted[0]).result()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _sliced(self, rows: np.ndarray, cursor: int, micro_batch: int) -> Drawn:
        """A rank's share owes nothing to its micro-batch, so each may have its own. What is left over is padding."""
        together = self._objective.together
        share = together * math.ceil(len(rows) / (together * self._world.size))
        start = share * self._world.rank
        own = rows[start : start + share]
        padded = np.full((micro_batch * math.ceil(len(own) / micro_batch), rows.shape[1]), PADDING)
        padded[: len(own)] = own
        passes = [
            self.build(padded[at : at + micro_batch], cursor + start + at) for at in range(0, len(own), micro_batch)
        ]
        return Drawn(rows, max(1.0, float(self._objective.weights(rows).sum())), passes)
