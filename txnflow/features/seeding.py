"""Uniform numbers from many generators, each with a seed of its own.

numpy takes ten times as long to seed a generator as to draw a window's numbers from it, and holds the GIL meanwhile.
So the hash of its `SeedSequence` is computed here for all seeds at once, and a test holds the two equal. The hash does
not change between versions, because numpy promises that a seed always gives `PCG64` the same stream.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.random.bit_generator import ISeedSequence

SEED_WORDS = 4


def _powers(first: int, factor: int, count: int) -> np.ndarray:
    return np.array([[first * factor**power % 2**32] for power in range(count + 1)], np.uint32)


_POOL_CONSTANTS = _powers(0x43B0D7E5, 0x931E8875, SEED_WORDS**2)
_STATE_CONSTANTS = _powers(0x8B51F9DD, 0x58F38DED, 2 * SEED_WORDS)


def seeded_uniforms(seeds: np.ndarray, count: int) -> np.ndarray:
    """For each of [generators, SEED_WORDS] uint32 seeds, what `np.random.default_rng(seed).random(count)` gives."""
    uniforms = np.empty((len(seeds), count))
    for state, row in zip(_initial_states(seeds), uniforms, strict=True):
        np.random.Generator(np.random.PCG64(_HashedSeed(state))).random(out=row)  # type: ignore[arg-type]
    return uniforms


@dataclass
class _HashedSeed(ISeedSequence):
    state: np.ndarray

    def generate_state(self, n_words: int, dtype: Any = None) -> np.ndarray:
        return self.state


def _initial_states(seeds: np.ndarray) -> np.ndarray:
    """[generators, 4] uint64. Each word of the seed is hashed, and then mixed into each of the others."""
    pool = _hash(seeds.T, _POOL_CONSTANTS[: SEED_WORDS + 1])
    for source in range(SEED_WORDS):
        others = np.arange(SEED_WORDS) != source
        used = SEED_WORDS + source * (SEED_WORDS - 1)
        hashed = _hash(pool[source], _POOL_CONSTANTS[used : used + SEED_WORDS])
        mixed = 0xCA01F9DD * pool[others] - 0x4973F715 * hashed
        pool[others] = mixed ^ (mixed >> 16)
    halves = _hash(np.concatenate([pool, pool]), _STATE_CONSTANTS)
    return np.ascontiguousarray(halves.T).view(np.uint64)


def _hash(words: np.ndarray, constants: np.ndarray) -> np.ndarray:
    """A row for each pair of consecutive constants."""
    product = (words ^ constants[:-1]) * constants[1:]
    return product ^ (product >> 16)
