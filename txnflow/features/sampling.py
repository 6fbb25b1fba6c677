"""Stratified sampling that keeps the examples of a rare class first."""

import numpy as np


def stratified_weights(
    is_rare: np.ndarray, limit: int | None, random: np.random.Generator, shuffle: bool = True
) -> np.ndarray:
    """Weights by which at most `limit` examples stand for all, and 0 for the others.

    Every rare example is kept, unless they alone would fill more than half of the sample. `shuffle` is numpy's: it
    changes which sample a seed gives, and leaving it off is faster for a large one.
    """
    rare = np.flatnonzero(is_rare)
    common = np.flatnonzero(~is_rare)
    limit = len(is_rare) if limit is None else max(limit, 2)
    rare_count = min(len(rare), max(limit // 2, limit - len(common)))
    common_count = min(len(common), limit - rare_count)
    weights = np.zeros(len(is_rare))
    for stratum, count in ((rare, rare_count), (common, common_count)):
        weights[random.choice(stratum, count, replace=False, shuffle=shuffle)] = len(stratum) / max(count, 1)
    return weights
