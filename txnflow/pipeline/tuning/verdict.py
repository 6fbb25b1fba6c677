"""Whether the leading trial is ahead of the config as it is by more than the noise.

The leader was picked for its figure, so that figure has luck of two kinds in it. Fresh seeds remove the luck of
training. The luck of suiting these validation entities stays, so that part of the interval is widened to hold for
every trial at once (Bonferroni).
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import ndtri, stdtrit

from txnflow.evaluation.report.wording import tone_of
from txnflow.evaluation.results import Estimate
from txnflow.pipeline.tuning.state import Outcome, SearchVerdict

FEWEST_SEEDS = 2
_TAIL = 0.025


def judge(leader: int, searched: np.ndarray, repeated: Sequence[np.ndarray], challengers: int) -> SearchVerdict:
    """Each array is the leader's gain, and then its gain on each resample of the entities.

    `searched` is from the search itself, and `repeated` has one for each fresh seed. `challengers` is the number of
    trials that the leader was picked from.
    """
    has_seeds = len(repeated) >= FEWEST_SEEDS
    gain = _interval(np.stack(repeated if has_seeds else [searched]), challengers)
    tone = tone_of(gain)
    outcome: Outcome = "tie" if tone == "level" else tone
    if outcome == "better" and not has_seeds:  # it may be a lucky seed
        outcome = "unknown"
    return SearchVerdict(**dict(gain), outcome=outcome, trial=leader, seeds=len(repeated) if has_seeds else 0)


def _interval(gains: np.ndarray, challengers: int) -> Estimate:
    """From [seeds, 1 + resamples]."""
    seeds = len(gains)
    mean, *resampled = gains.mean(axis=0).tolist()
    resampled = list(filter(math.isfinite, resampled))
    if len(resampled) < 2:
        return Estimate(value=mean)
    by_entities = ndtri(1 - _TAIL / challengers) * np.std(resampled, ddof=1)
    by_seeds = stdtrit(seeds - 1, 1 - _TAIL) * gains[:, 0].std(ddof=1) / math.sqrt(seeds) if seeds > 1 else 0
    margin = math.hypot(by_entities, by_seeds)
    return Estimate(value=mean, low=mean - margin, high=mean + margin)
