import json
import shutil

import numpy as np
import pytest

from support.models import train_trial
from support.results import constructed
from support.stages import run_here
from support.tables import small_config
from txnflow.config import load_config
from txnflow.config.loading import dump_config
from txnflow.errors import ConfigError, DataError
from txnflow.evaluation.bootstrap import estimate
from txnflow.features.periods import DAY, Periods, plan_periods
from txnflow.onboarding.simulator import simulate
from txnflow.pipeline.runner import ensure_stage
from txnflow.pipeline.study.report import write_results
from txnflow.pipeline.study.state import Study, StudyResults, study_to_resume
from txnflow.pipeline.study.summary import choose_settings, mean_of_resamples, summarise
from txnflow.pipeline.study.trials import (
    CompletedTrial,
    FailedTrial,
    TaskEvaluation,
    check_study,
    ensure_trial,
    evaluation_trials,
    grid_trials,
    plan_folds,
    rolling_folds,
    with_overrides,
)
from txnflow.store.home import Home
from txnflow.store.runs import Run

AP = "average_precision"
LAST = Periods(start=0, validation_start=50 * DAY, validation_end=60 * DAY, test_start=67 * DAY, test_end=81 * DAY)


def prepare(run, node):
    run_here(run.home, run.config, "prepare")
    ensure_stage(run, node)


def never(run):
    raise AssertionError(f"{run.id} was run again")


def new_study(folder, *overrides):
    return Study.create(Home(folder / "home"), small_config(folder, "evaluate.resamples=50", *overrides))


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    overrides = "study.folds=2", "study.seeds=1", "study.label_shares=[0.001, 1]"
    study = new_study(tmp_path_factory.mktemp("study"), *overrides)
    folds = plan_folds(study, prepare)
    return (
        study,
        folds,
        [ensure_trial(study, trial, train_trial) for trial in evaluation_trials(study.config, folds, {})],
    )


@pytest.mark.parametrize("time_format", ["null", "day"])
def test_folds_roll_back_by_a_test_period_and_take_labels_from_along(tmp_path, time_format):
    first = "1970-02-15" if time_format == "null" else "45"
    config = small_config(tmp_path, "study.folds=3", f"data.time_format={time_format}", f"split.labels_from={first}")
    folds = rolling_folds(config, LAST)
    assert [fold.periods.test_start // DAY for fold in folds] == [39, 53, 67]
    assert folds[-1].overrides == ()
    moved = with_overrides(config, list(folds[0].overrides))
    assert plan_periods(moved, 0, 100 * DAY) == folds[0].periods
    assert moved.split.labels_from == ("1970-01-18" if time_format == "null" else 17)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("study.folds=5", "only 4 fit"),
        ("study.grid={finetune.lrr: [1, 2]}", "Did you mean finetune.lr"),
        ("study.grid.finetune.lr=[0.1, fast]", 'finetune.lr is "fast"'),
        ("study.grid={finetune.lr: 0.1}", "needs a list"),
        ("study.grid={split.test: [7d, 14d]}", "cannot be chosen on validation"),
        ("data.label=null", "need labels"),
    ],
)
def test_impossible_study_is_refused_before_any_training(tmp_path, override, message):
    with pytest.raises(ConfigError, match=message):
        config = small_config(tmp_path, override)
        check_study(config)
        rolling_folds(config, LAST)


def test_grid_is_tried_on_the_first_fold_with_the_most_labels_and_survives_being_saved(tmp_path):
    grid = "study.grid={finetune: {lr: [1e-3, 0.01]}, model.blocks: [[conv], [attention, conv]]}"
    (tmp_path / "saved.yaml").write_text(dump_config(small_config(tmp_path, grid, "study.folds=2", "seed=5")))
    config = load_config(tmp_path / "saved.yaml")
    trials = grid_trials(config, rolling_folds(config, LAST))
    configs = [with_overrides(config, trial.overrides) for trial in trials]
    assert len({(each.finetune.lr, len(each.model.blocks), each.seed) for each in configs}) == len(trials) == 12
    assert {(trial.fold.number, trial.label_share) for trial in trials} == {(1, 1.0)}
    assert {each.seed for each in configs} == {5, 6, 7}


def test_grid_is_chosen_on_validation_whatever_the_test_says(done, tmp_path):
    config = small_config(tmp_path, "study.grid={finetune.lr: [1, 2, 3]}", "study.seeds=1")
    trials, metrics = grid_trials(config, done[1]), done[2][0].by_task[None].metrics
    outcomes = [FailedTrial(trials[2], "It diverged.")]
    for trial, validation in zip(trials, (0.2, 0.6), strict=False):
        own = metrics.model_copy(deep=True)
        own.validation[own.shipped][AP], own.test[own.shipped][AP] = validation, 1 - validation
        outcomes.append(CompletedTrial(trial, "run", {None: TaskEvaluation(trial, "run", own, {})}))
    settings, candidates = choose_settings(config, outcomes)
    assert settings == {"finetune.lr": "2"}
    assert [(each.validation.mean, each.chosen) for each in candidates] == [(0.2, False), (0.6, True), (None, False)]


def test_controls_differ_as_named_and_share_what_they_can(done):
    main, scratch, frozen = (Run(done[0].home, outcome.run) for outcome in done[2][:3])
    stages = [run.record().stages for run in (main, scratch, frozen)]
    assert len({own["prepare"].key for own in stages}) == 1
    assert len({own["finetune"].key for own in stages}) == 3
    assert stages[1]["pretrain"].status == "skipped"
    assert stages[2]["pretrain"].key == stages[0]["pretrain"].key
    assert frozen.config.finetune.freeze


def test_results_are_means_and_paired_gains_of_the_runs(done):
    study, folds, outcomes = done
    results = summarise(folds, outcomes, [], [])
    network = {
        variant: np.array(
            [
                outcome.by_task[None].metrics.test["finetuned"][AP]
                for outcome in outcomes
                if isinstance(outcome, CompletedTrial) and outcome.trial.variant == variant
            ]
        )
        for variant in ("main", "scratch")
    }
    (budget,) = results.budgets
    spread, gain = budget.arms["finetuned"][AP], budget.gain("finetuned", "scratch")
    assert (spread.runs, spread.mean, spread.deviation) == pytest.approx(
        (2, network["main"].mean(), network["main"].std(ddof=1))
    )
    assert gain.value == pytest.approx((network["main"] - network["scratch"]).mean())
    assert gain.low < gain.value < gain.high
    assert [fold.average_precision["scratch"].mean for fold in results.folds] == list(network["scratch"])
    assert all(fold.figures == fold.average_precision for fold in results.folds)
    assert len(results.left_out) == 6

    write_results(study, results)
    html = (study.folder / "report.html").read_text()
    assert all(trial.run in html for trial in results.trials)
    assert f"{spread.mean:.3f}" in html
    assert "fold 1, seed 0, 0.1% of labels" in html

    # A study from an earlier release has its figures only under `average_precision`.
    stored = json.loads((study.folder / "results.json").read_text())
    for part in stored["folds"] + stored["trials"]:
        del part["figures"]
    del stored["metric"], stored["targets"]
    assert StudyResults.model_validate(stored | {"format": 0}) == results


@pytest.mark.parametrize("metric", ["roc_auc", "mae"])
def test_a_study_follows_the_tasks_metric_and_calls_a_loss_a_loss(tmp_path, metric):
    study = new_study(tmp_path, "study.seeds=2", "study.label_shares=[1]", "study.controls=[]")
    folds = rolling_folds(study.config, LAST)
    metrics = constructed(metric, fused=0.70, gbdt=0.722, finetuned=0.6, constant=0.5)
    resampled = {model: [figures[metric]] * 9 for model, figures in metrics.test.items()}
    outcomes = [
        CompletedTrial(trial, "run", {"churn": TaskEvaluation(trial, "run", metrics, resampled)})
        for trial in evaluation_trials(study.config, folds, {})
    ]
    results = summarise(folds, outcomes, [], [])
    churn = results.targets["churn"]
    assert (results.budgets, churn.metric, len(churn.trials)) == ([], metric, 2 * len(folds))
    assert churn.folds[0].figures["shipped"].mean == pytest.approx(0.70)
    write_results(study, results)
    html = (study.folder / "report.html").read_text()
    standing = "behind" if metric == "roc_auc" else "ahead"
    assert f"the selected model is measurably {standing} by 0.022" in html
    assert "is 0.700 on average" in html and "gain of" not in html and "fraud" not in html


def test_interval_of_a_gain_covers_the_spread_between_seeds():
    assert estimate(mean_of_resamples([[np.full(500, 0.1)] * 3])).interval == pytest.approx((0.1, 0.1))
    found = estimate(mean_of_resamples([[np.full(500, gain) for gain in (-0.1, 0.0, 0.4)]]))
    assert found.value == pytest.approx(0.1)
    assert found.low < 0 < 0.2 < found.high


def test_finished_trial_is_not_run_again_and_a_deleted_one_is(done):
    study, _, outcomes = done
    assert ensure_trial(study, outcomes[0].trial, never) == outcomes[0]
    shutil.rmtree(study.home.runs / outcomes[0].run)
    again = ensure_trial(study, outcomes[0].trial, train_trial)
    assert again.by_task[None].metrics == outcomes[0].by_task[None].metrics
    assert again.run != outcomes[0].run


def test_study_refuses_a_source_that_changed_under_it(tmp_path):
    study = new_study(tmp_path)
    trial = evaluation_trials(study.config, plan_folds(study, prepare), {})[0]
    simulate(tmp_path / "payments.parquet", 3000, seed=1)
    with pytest.raises(DataError, match="has changed since"):
        ensure_trial(study, trial, never)


def test_study_refuses_a_pinned_reference_that_has_moved_to_another_backbone(tmp_path):
    home = Home(tmp_path / "home")
    first, second = (
        run_here(home, small_config(tmp_path, f"seed={seed}"), "pretrain")["pretrain"].path for seed in (1, 2)
    )
    pinned = shutil.copytree(first, tmp_path / "backbone")
    study = new_study(tmp_path, f"pretrain.from={pinned}")
    trial = evaluation_trials(study.config, plan_folds(study, prepare), {})[0]
    with pytest.raises(AssertionError, match="was run again"):
        ensure_trial(study, trial, never)
    shutil.copytree(second, pinned, dirs_exist_ok=True)
    with pytest.raises(DataError, match="has become another backbone"):
        ensure_trial(study, trial, never)


def test_resume_means_the_study_unless_another_unfinished_run_is_newer(tmp_path):
    study = new_study(tmp_path)
    with study.editing_state() as state:
        state.trials["one"] = Run.create(study.home, study.config).id
    assert study_to_resume(study.home, None) == study
    assert study.reopen(["runtime.threads=2"]).runs()["one"].config.runtime.threads == 2
    other = Run.create(study.home, study.config)
    assert study_to_resume(study.home, None) is study_to_resume(study.home, other.id) is None
    assert study_to_resume(study.home, study.id) == study
