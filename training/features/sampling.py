"""Which windows a step trains on: a function of the seed and of how many windows came before."""

from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np

from txnflow.training.features.windows import Stream


class Draw(IntEnum):
    """What a random number is for. Each purpose has a stream of its own."""

    ORDER = 0
    FRAUDS = 1
    DROPOUT = 2
    WEIGHTS = 3
    EVALUATION = 4


def generator(seed: int, purpose: Draw, *counters: int) -> np.random.Generator:
    return np.random.default_rng([seed, purpose, *counters])


@dataclass
class Sampler:
    """An epoch covers the stream once, in windows whose order and cut points are drawn afresh."""

    stream: Stream
    length: int
    seed: int
    frauds: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    """The places in the stream around which `fraud_share` of the windows are drawn instead."""
    fraud_share: float = 0.0
    _epoch: tuple[int, np.ndarray] | None = None

    @property
    def windows_per_epoch(self) -> int:
        """Counting those drawn around a fraud, which come on top of the epoch's own."""
        own = self._own_windows
        return round(own / (1 - self.fraud_share)) if self.fraud_share < 1 else own

    @property
    def _own_windows(self) -> int:
        return -(-len(self.stream) // self.length)

    def rows(self, cursor: int, count: int) -> np.ndarray:
        """The [count, length] rows of the batch that follows the first `cursor` windows."""
        index = np.arange(cursor, cursor + count + 1)
        frauds_before = np.floor(index * self.fraud_share).astype(np.int64)
        around_fraud = np.diff(frauds_before) > 0
        epochs, turns = np.divmod((index - frauds_before)[:-1], self._own_windows)
        places = np.zeros(count, np.int64)
        for epoch in np.unique(epochs):
            places[epochs == epoch] = self._places(int(epoch))[turns[epochs == epoch]]
        if drawn := int(around_fraud.sum()):
            random = generator(self.seed, Draw.FRAUDS, cursor)
            # In the later half of its window, as when it is scored.
            behind = random.integers(self.length // 2, self.length, drawn)
            places[around_fraud] = random.choice(self.frauds, drawn) - behind
        return self.stream.windows(places, self.length)

    def _places(self, epoch: int) -> np.ndarray:
        if self._epoch is None or self._epoch[0] != epoch:
            random = generator(self.seed, Draw.ORDER, epoch)
            self._epoch = (
                epoch,
                random.integers(self.length) + random.permutation(self._own_windows) * self.length,
            )
        return self._epoch[1]
