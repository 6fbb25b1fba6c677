"""Optuna's decisions and the verdict, on made-up trials."""

import numpy as np

from txnflow.config.tuning import Range
from txnflow.pipeline.tuning.sampling import falls_behind_at, importance, proposals
from txnflow.pipeline.tuning.space import Dimension
from txnflow.pipeline.tuning.state import SearchState, SearchTrial
from txnflow.pipeline.tuning.verdict import judge

SPACE = {
    "lr": Dimension(range=Range(low=1e-4, high=1, log=True)),
    "width": Dimension(range=Range(low=16, high=70, step=16), is_whole=True),
    "blocks": Dimension(choices=[["conv"], ["conv", "attention"]]),
    "backbone": Dimension(choices=["own", "other"], is_costly=True),
}


def new_state():
    outside_the_space = {"lr": 5.0, "width": None, "blocks": [], "backbone": "own"}
    first = SearchTrial(number=0, settings=outside_the_space, state="completed", value=9)
    limits = {"max_trials": None, "budget_seconds": None, "output": None}
    return SearchState(target=None, space=SPACE, metric="log_loss", history=[first], **limits)


def test_proposals_home_in_on_the_one_setting_that_matters_and_are_the_same_after_a_restart():
    state = new_state()
    for number in range(1, 30):
        settings = next(proposals(state, seed=0))
        loss = abs(np.log10(settings["lr"]) + 3)
        state.history.append(SearchTrial(number=number, settings=settings, state="completed", value=loss))
    tried = [trial.settings for trial in state.history[1:]]
    assert np.median([trial.value for trial in state.history[-10:]]) < 0.5  # at random it would be 1
    assert {settings["width"] for settings in tried} == {16, 32, 48, 64}
    assert {settings["backbone"] for settings in tried[:15]} == {"own"} != {settings["backbone"] for settings in tried}
    assert next(iter(importance(state))) == "lr"
    assert next(proposals(SearchState.parse(state.as_bytes(), "stored"), seed=0)) == next(proposals(state, seed=0))
    assert importance(state.model_copy(update={"history": state.history[:5]})) == {}


def test_a_trial_is_pruned_only_when_it_is_behind_enough_others_for_long_enough():
    state = new_state()
    state.history[0].curve = [1, 2, 3, 4, 5, 6]
    assert falls_behind_at(state, [0] * 6) is None
    state.history += [state.history[0].model_copy(update={"curve": curve}) for curve in ([2, 3, 5], [1] * 6)]
    assert falls_behind_at(state, [0] * 3) is None
    assert falls_behind_at(state, [0] * 6) == 4
    assert falls_behind_at(state, [4.5] * 6) == 5
    assert falls_behind_at(state, [0, 0, 0, 4, 5, 5]) is None


def simulated_verdict(random, true_gain, trials=30, entities=200, seeds=3):
    """Each trial suits some entities by chance, whatever its seed. Trial 1 alone is truly ahead."""
    by_entity = random.normal(size=(trials, entities))
    by_entity[1] += true_gain
    weights = np.vstack([np.ones(entities), random.poisson(size=(100, entities))])

    def figures(trial):
        return weights @ by_entity[trial] / weights.sum(axis=1) + random.normal(scale=0.03)

    searched = [figures(trial) for trial in range(trials)]
    leader = max(range(1, trials), key=lambda trial: searched[trial][0])
    repeated = [figures(leader) - figures(0) for _ in range(seeds)]
    return judge(leader, searched[leader] - searched[0], repeated, trials - 1).outcome


def test_the_best_of_many_equal_trials_is_a_tie_and_a_real_gain_is_found():
    random = np.random.default_rng(0)
    assert [simulated_verdict(random, 0) for _ in range(200)].count("tie") >= 195
    assert [simulated_verdict(random, 0.6) for _ in range(40)].count("better") >= 36


def test_a_gain_needs_fresh_seeds_that_agree():
    gain = 1 + np.random.default_rng(0).normal(scale=0.01, size=101)
    assert judge(1, gain, [gain, gain], 5).outcome == "better"
    assert judge(1, gain, [gain], 5).outcome == "unknown"
    assert judge(1, gain, [gain, gain - 0.9, gain + 0.9], 5).outcome == "tie"
    assert judge(1, gain, [-gain, -gain], 5).outcome == "worse"
    assert judge(1, 0 * gain, [0 * gain] * 3, 5).outcome == "tie"
    assert judge(1, gain[:1], [gain[:1]] * 3, 5).outcome == "unknown"
