"""Dropout masks, drawn on the host for each window.

A window gets the same masks on any device, worker or micro-batch, compiled or not, and no RNG has state to save.
"""

import math

import numpy as np

from txnflow.training.config.training import FinetuneConfig, TrainingConfig
from txnflow.training.features.sampling import Draw
from txnflow.training.model.spec import NetworkSpec


def dropout_masks(
    config: TrainingConfig, spec: NetworkSpec, seed: int, cursor: int, windows: int
) -> dict[str, np.ndarray]:
    """[windows, sites, width] factors for the windows that follow the first `cursor`."""
    wanted = {"keep_backbone": (config.dropout, (2 * len(spec.model.blocks) + 1, spec.model.width))}
    if isinstance(config, FinetuneConfig):
        wanted["keep_head"] = config.head_dropout, (1, spec.head_width)
    masks = {}
    for number, (name, (rate, shape)) in enumerate(wanted.items()):
        if rate:
            bits = np.random.PCG64([seed, Draw.DROPOUT, number]).advance(cursor * math.prod(shape))
            masks[name] = ((np.random.Generator(bits).random((windows, *shape)) >= rate) / (1 - rate)).astype("f4")
    return masks
