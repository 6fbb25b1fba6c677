"""Optuna's part: proposing settings, telling when a trial has fallen behind, and which settings mattered.

The search's own state is the only record. Each question replays it into a new study in memory, so the answer is the
same after a kill.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState, create_trial

from txnflow.pipeline.tuning.space import Dimension, Settings
from txnflow.pipeline.tuning.state import SearchState

_RANDOM_TRIALS = 6
_CHEAP_TRIALS = 16
"""Until there are so many trials, the default space's costly settings stay as they are."""
_GUIDED_PROPOSALS = 3
_RANDOM_PROPOSALS = 300
_TRIALS_BEFORE_PRUNING = 3
_VALIDATIONS_BEFORE_PRUNING = 4
"""Of ten, by default. For fraud, that is when the backbone begins to train."""
FEWEST_FOR_IMPORTANCE = 10
_TOP_SHARE = 0.25

optuna.logging.set_verbosity(optuna.logging.ERROR)


def proposals(state: SearchState, seed: int) -> Iterator[Settings]:
    """Settings for the next trial, from TPE. If the caller can use none of those, random ones follow."""
    number = len(state.searched)
    seed = int(np.random.SeedSequence([seed, number]).generate_state(1)[0])
    guided = _replayed(state, optuna.samplers.TPESampler(seed=seed, n_startup_trials=_RANDOM_TRIALS))
    random = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed))
    distributions = _distributions(state)
    held = {
        key: state.history[0].settings[key]
        for key, dimension in state.space.items()
        if dimension.is_costly and number < _CHEAP_TRIALS
    }
    for study in [guided] * _GUIDED_PROPOSALS + [random] * _RANDOM_PROPOSALS:
        parameters = study.ask(distributions).params
        yield {key: _setting(state.space[key], parameter) for key, parameter in parameters.items()} | held


def _distributions(state: SearchState) -> dict[str, BaseDistribution]:
    """A list's parameter is the index into it, since a value may itself be a list."""
    distributions: dict[str, BaseDistribution] = {}
    for key, dimension in state.space.items():
        span = dimension.range
        if span is None:
            distributions[key] = CategoricalDistribution(range(len(dimension.choices)))
            continue
        high = span.high
        if span.step:  # Optuna wants the range to end on a step
            high = round(span.low + math.floor((high - span.low) / span.step + 1e-9) * span.step, 12)
        if dimension.is_whole:
            distributions[key] = IntDistribution(int(span.low), int(high), span.log, int(span.step or 1))
        else:
            distributions[key] = FloatDistribution(span.low, high, span.log, span.step)
    return distributions


def _setting(dimension: Dimension, parameter: Any) -> Any:
    """A number gets three digits, or more in a narrow range, so that it is easy to read."""
    span = dimension.range
    if span is None:
        return dimension.choices[parameter]
    if dimension.is_whole or span.step:
        return round(parameter, 12)
    scale = min(parameter, span.high - span.low) if span.log else span.high - span.low
    return min(max(round(parameter, 2 - math.floor(math.log10(scale))), span.low), span.high)


def _replayed(
    state: SearchState, sampler: optuna.samplers.BaseSampler | None = None, worst: float | None = None
) -> optuna.Study:
    """A trial that fell behind or failed ranks below those that completed. With `worst`, it has that value."""
    study = optuna.create_study(direction="maximize", sampler=sampler)
    distributions = _distributions(state)
    for trial in state.searched:
        if trial.state == "stopped":
            continue
        value = state.merit(trial) if trial.state == "completed" else worst
        ended = TrialState.PRUNED if value is None else TrialState.COMPLETE
        with suppress(ValueError, TypeError):  # the config's own values may lie outside the space
            parameters = {
                key: state.space[key].choices.index(setting) if state.space[key].choices else setting
                for key, setting in trial.settings.items()
            }
            study.add_trial(
                create_trial(
                    state=TrialState.RUNNING if trial.is_unfinished else ended,
                    value=value,
                    params=parameters,
                    distributions=distributions,
                    intermediate_values=dict(enumerate(trial.curve)),
                )
            )
    return study


def falls_behind_at(state: SearchState, curve: list[float], checked: int = 0) -> int | None:
    """The first number of validations, above `checked`, at which a curve is below the completed trials' median."""
    pruner = optuna.pruners.MedianPruner(_TRIALS_BEFORE_PRUNING, _VALIDATIONS_BEFORE_PRUNING - 1, n_min_trials=2)
    study = optuna.create_study(direction="maximize")
    for other in state.completed:
        # One that ended sooner, on a plateau, keeps its best figure.
        extended = other.curve + other.curve[-1:] * (len(curve) - len(other.curve))
        study.add_trial(create_trial(value=state.merit(other), intermediate_values=dict(enumerate(extended))))
    for length in range(checked + 1, len(curve) + 1):
        so_far = create_trial(state=TrialState.RUNNING, intermediate_values=dict(enumerate(curve[:length])))
        if pruner.prune(study, so_far):
            return length
    return None


def importance(state: SearchState) -> dict[str, float]:
    """Each setting's share, by PED-ANOVA, in what set the best trials apart. It is empty with too few to tell."""
    merits = {state.merit(trial) for trial in state.completed}
    study = _replayed(state, worst=min(merits) - 1)
    trials = study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
    varied = [key for key in state.space if len({trial.params[key] for trial in trials}) > 1]
    if len(trials) < FEWEST_FOR_IMPORTANCE or len(merits) < 2 or not varied:
        return {}
    top_share = min(_TOP_SHARE, len(state.completed) / len(trials))
    evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=top_share)
    shares = optuna.importance.get_param_importances(study, evaluator=evaluator, params=varied)
    return {key: round(float(share), 3) for key, share in shares.items()}
