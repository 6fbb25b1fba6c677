"""Calibrating the network, LightGBM and the controls, and blending them.

Only validation is seen here. Each share is the best one averaged over bootstrap resamples of the entities, and then
shrunk toward a prior, so that a few examples cannot mislead it.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import product

import numpy as np

from txnflow.config.targets import direction
from txnflow.evaluation.bootstrap import estimate, number_entities, resample
from txnflow.prediction.calibration import Blend
from txnflow.prediction.outputs import OutputType
from txnflow.store.executors import SEQUENTIAL, Executor

_NETWORK_SHARES = np.linspace(0, 1, 11)
_RESAMPLES = 200
_PRIOR_ENTITIES = 10
"""The prior of equal shares for the network and LightGBM counts as much as so many entities."""

_CONTROL_TENTHS = (0, 1, 3, 6, 10)
"""The shares that are tried for each control."""
_CONTROL_RESAMPLES = 100
_CONTROL_PRIOR_SHARE = 0.1
_CONTROL_PRIOR_ENTITIES = 150
"""A control's prior is firmer, because one period says little about how the models will age."""
_FAR_BEHIND = 0.05
"""A control gets no weight if, beyond the 95% interval, it trails the models by this share of their figure."""
_USELESS_BELOW = 0.05
"""Nor if it helps in less than this share of the resamples."""
_MAX_CONTROL_EXAMPLES = 50_000
_MAX_CONTROL_SCORES = 5_000_000


def calibrate(output: OutputType, name: str, raw: np.ndarray, label: np.ndarray) -> Blend:
    slope, intercept = output.calibration(raw, label)
    return Blend(weights={name: slope}, bias=intercept)


def fit_blends(
    output: OutputType,
    raw: Mapping[str, np.ndarray],
    label: np.ndarray,
    entity: np.ndarray,
    controls: Sequence[str] = (),
    pool: Executor = SEQUENTIAL,
) -> tuple[dict[str, Blend], dict[str, float]]:
    """Each candidate's blend of the raw outputs, and the shares of `fused`. `controls` are keys of `raw`."""
    calibrations = {name: calibrate(output, name, raw[name], label) for name in ("finetuned", "gbdt", *controls)}
    calibrated = {name: blend.total(raw) for name, blend in calibrations.items()}
    entity = number_entities(entity)

    def mixed(network_share: float) -> np.ndarray:
        return network_share * calibrated["finetuned"] + (1 - network_share) * calibrated["gbdt"]

    def losses_at(network_share: float) -> np.ndarray:
        return output.losses(mixed(network_share), label)

    network_share = _network_share(losses_at, entity, output.informative(label), pool)
    shares = {"finetuned": network_share, "gbdt": 1 - network_share}
    if controls:
        parts = np.stack([mixed(network_share), *(calibrated[name] for name in controls)], axis=-1)
        models_share, *control_shares = _control_shares(output, parts, label, entity, pool).tolist()
        shares = {name: models_share * share for name, share in shares.items()}
        shares |= {name: share for name, share in zip(controls, control_shares, strict=True) if share}

    mixture = Blend(weights={name: share * calibrations[name].weights[name] for name, share in shares.items()})
    slope, intercept = output.recalibration(mixture.total(raw), label)
    fused = Blend(weights={name: slope * weight for name, weight in mixture.weights.items()}, bias=intercept)
    return {"finetuned": calibrations["finetuned"], "gbdt": calibrations["gbdt"], "fused": fused}, shares


def _network_share(
    losses_at: Callable[[float], np.ndarray], entity: np.ndarray, informative: np.ndarray, pool: Executor
) -> float:
    """The network's share beside LightGBM, by the least loss."""
    random = np.random.default_rng(0)
    by_share = pool.map(lambda share: np.bincount(entity, losses_at(share)), _NETWORK_SHARES.tolist())
    losses = np.stack(list(by_share), axis=1)
    losses -= losses[:, [len(_NETWORK_SHARES) // 2]]
    totals = np.stack([losses[random.integers(len(losses), size=len(losses))].sum(axis=0) for _ in range(_RESAMPLES)])
    is_best = totals <= totals.min(axis=1, keepdims=True) + 1e-9
    share = ((is_best * _NETWORK_SHARES).sum(axis=1) / is_best.sum(axis=1)).mean()
    evidence = len(np.unique(entity[informative]))
    return round(float(evidence * share + _PRIOR_ENTITIES / 2) / (evidence + _PRIOR_ENTITIES), 3)


def _control_shares(
    output: OutputType, parts: np.ndarray, label: np.ndarray, entity: np.ndarray, pool: Executor
) -> np.ndarray:
    """The share of each of the [..., parts] raw outputs: the models' mixture, and then each control's.

    They are judged by the task's own metric, in which the blend is to be no worse than any control.
    """
    is_sampled = entity % (1 + len(label) // min(_MAX_CONTROL_EXAMPLES, _MAX_CONTROL_SCORES // output.width)) == 0
    parts = parts[is_sampled]
    label = label[is_sampled]
    entity = number_entities(entity[is_sampled])
    informative = output.informative(label)

    def merits_of(mixtures: np.ndarray) -> np.ndarray:
        """[mixtures, 1 + resamples] from [mixtures, parts]. Higher is better."""
        scores = (output.link((parts * shares).sum(axis=-1)) for shares in mixtures)
        meters = {str(number): [output.meter(label, score, entity)] for number, score in enumerate(scores)}
        draws = resample(meters, informative, entity, _CONTROL_RESAMPLES, 0, pool)
        return direction(output.metric) * np.stack([figures[output.metric] for figures in draws.values()])

    of_models, *of_controls = merits_of(np.eye(parts.shape[-1]))
    is_close = [(estimate(of_models - merits).low or 0) <= _FAR_BEHIND * abs(of_models[0]) for merits in of_controls]
    mixtures = _mixtures(is_close)
    winners = mixtures[np.nan_to_num(merits_of(mixtures)).argmax(axis=0)]
    is_useful = (winners > 0).mean(axis=0) >= _USELESS_BELOW
    best = winners.mean(axis=0) * is_useful
    best /= best.sum()

    prior = _CONTROL_PRIOR_SHARE * is_useful
    prior[0] = 1 - prior[1:].sum()
    evidence = len(np.unique(entity[informative]))
    shrunk = (evidence * best + _CONTROL_PRIOR_ENTITIES * prior) / (evidence + _CONTROL_PRIOR_ENTITIES)

    # The prior trusts the models. It gives way if that leaves the blend behind a control, beyond the 95% interval.
    [of_shrunk] = merits_of(shrunk[None])
    is_beaten = any((estimate(merits - of_shrunk).low or 0) > 0 for merits in of_controls)
    return best if is_beaten else shrunk


def _mixtures(is_offered: Sequence[bool]) -> np.ndarray:
    """[mixtures, 1 + controls]: the shares to try. The models' share falls, so that a tie goes to the models."""
    combinations = product(*(_CONTROL_TENTHS if offered else (0,) for offered in is_offered))
    tenths = sorted((shares for shares in combinations if sum(shares) <= 10), key=sum)
    return np.array([(10 - sum(shares), *shares) for shares in tenths]) / 10
