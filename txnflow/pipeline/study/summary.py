"""Aggregating the trials' results into means, standard deviations and paired gains."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from txnflow.config import Config
from txnflow.config.targets import direction
from txnflow.errors import DataError
from txnflow.evaluation.bootstrap import estimate
from txnflow.evaluation.results import BASELINE, CANDIDATES
from txnflow.pipeline.study.state import (
    SELECTED,
    BudgetResult,
    FoldResult,
    GridResult,
    PairedGain,
    StudyResults,
    SummaryStatistics,
    TaskSummary,
    TrialResult,
)
from txnflow.pipeline.study.trials import (
    CONTROLS,
    MAIN,
    CompletedTrial,
    FailedTrial,
    Fold,
    GridPoint,
    TaskEvaluation,
    TrialOutcome,
    as_overrides,
    grid_points,
)

ModelRuns = dict[str, dict[tuple[int, int], tuple[TaskEvaluation, str]]]
"""For each model of the study, by fold and seed: the run that measured it, and its name in that run."""


def statistics_of(values: Iterable[float | None]) -> SummaryStatistics:
    defined = np.array([value for value in values if value is not None])
    if not len(defined):
        return SummaryStatistics(runs=0)
    deviation = defined.std(ddof=1) if len(defined) > 1 else None
    return SummaryStatistics(
        runs=len(defined), mean=defined.mean(), deviation=deviation, lowest=defined.min(), highest=defined.max()
    )


def choose_settings(config: Config, outcomes: Sequence[TrialOutcome]) -> tuple[GridPoint, list[GridResult]]:
    """Choose the grid point with the first task's best mean on validation. No test metric is read or reported."""
    points = grid_points(config)
    if len(points) == 1:
        return points[0], []
    runs = _runs_by_task(outcomes)[config.tasks[0]]

    def validation(settings: GridPoint, model: str = config.study.choose_by) -> SummaryStatistics:
        by_seed = (run.metrics for run in runs if run.trial.settings == settings)
        return statistics_of(
            metrics.validation[metrics.shipped if model == SELECTED else model][metrics.metric] for metrics in by_seed
        )

    def rank(settings: GridPoint) -> tuple[int, float, float]:
        # A point that failed on some seed comes last. If LightGBM is always selected, the network breaks the tie.
        scores = validation(settings)
        sign = direction(runs[0].metrics.metric)
        return scores.runs, sign * (scores.mean or 0), sign * (validation(settings, "finetuned").mean or 0)

    best = max(points, key=rank)
    grid = [
        GridResult(settings=as_overrides(point), validation=validation(point), chosen=point is best) for point in points
    ]
    return best, grid


def summarise(
    folds: list[Fold], outcomes: Sequence[TrialOutcome], grid: list[GridResult], grid_outcomes: Sequence[TrialOutcome]
) -> StudyResults:
    runs_by_task = _runs_by_task(outcomes)
    summaries = {task: _task_summary(folds, runs) for task, runs in runs_by_task.items()}
    left_out = [outcome for outcome in (*grid_outcomes, *outcomes) if isinstance(outcome, FailedTrial)]
    return StudyResults(
        **dict(summaries.get(None, TaskSummary())),
        targets={target: summary for target, summary in summaries.items() if target},
        settings=outcomes[0].trial.settings,
        grid=grid,
        left_out={outcome.trial.title: outcome.reason for outcome in left_out},
        warnings=list(dict.fromkeys(warning for runs in runs_by_task.values() for warning in _warnings(runs))),
    )


def _runs_by_task(outcomes: Sequence[TrialOutcome]) -> dict[str | None, list[TaskEvaluation]]:
    completed = [outcome for outcome in outcomes if isinstance(outcome, CompletedTrial)]
    if not any(outcome.trial.variant == MAIN for outcome in completed):
        first = next(outcome for outcome in outcomes if isinstance(outcome, FailedTrial))
        raise DataError(f"No trial of the study gave a result. In {first.trial.title}: {first.reason}")
    return {task: [outcome.by_task[task] for outcome in completed] for task in completed[0].by_task}


def _task_summary(folds: list[Fold], runs: list[TaskEvaluation]) -> TaskSummary:
    metric = runs[0].metrics.metric
    most_labels = [*_by_label_share(runs).values()][-1]
    return TaskSummary(
        metric=metric,
        budgets=budget_results(runs),
        folds=[_fold_result(fold, most_labels, metric) for fold in folds],
        trials=[_trial_result(run) for run in runs],
    )


def _by_label_share(runs: list[TaskEvaluation]) -> dict[float, ModelRuns]:
    shares = sorted({run.trial.label_share for run in runs if run.trial.variant == MAIN})
    return {share: _model_runs(run for run in runs if run.trial.label_share == share) for share in shares}


def budget_results(runs: list[TaskEvaluation]) -> list[BudgetResult]:
    return [_budget_result(share, model_runs) for share, model_runs in _by_label_share(runs).items()]


def _model_runs(runs: Iterable[TaskEvaluation]) -> ModelRuns:
    model_runs: ModelRuns = defaultdict(dict)
    for run in runs:
        trial = run.trial
        names = {trial.variant: "finetuned"}
        if trial.variant == MAIN:
            names = {SELECTED: run.metrics.shipped} | {model: model for model in run.metrics.test}
        for model, name in names.items():
            model_runs[model][trial.fold.number, trial.seed] = run, name
    return dict(model_runs)


def _budget_result(share: float, model_runs: ModelRuns) -> BudgetResult:
    statistics = {}
    for model, runs in model_runs.items():
        by_run = [run.metrics.test[name] for run, name in runs.values()]
        metrics = dict.fromkeys(metric for scores in by_run for metric in scores)
        statistics[model] = {metric: statistics_of(scores.get(metric) for scores in by_run) for metric in metrics}
    baselines = [BASELINE, *(model for model in model_runs if model not in (SELECTED, *CANDIDATES, *CONTROLS))]
    pairs = [(SELECTED, baseline) for baseline in baselines]
    pairs += [("finetuned", other) for other in (BASELINE, *CONTROLS) if other in model_runs]
    gains = [_paired_gain(model, other, model_runs) for model, other in pairs]
    return BudgetResult(label_share=share, arms=statistics, gains=gains)


def _paired_gain(model: str, other: str, model_runs: ModelRuns) -> PairedGain:
    def signed_scores(run: TaskEvaluation, name: str) -> np.ndarray:
        metric = run.metrics.metric
        return direction(metric) * np.array([run.metrics.test[name][metric], *run.resampled[name]], float)

    by_fold = defaultdict(list)
    for fold, seed in sorted(model_runs[model].keys() & model_runs[other].keys()):
        difference = signed_scores(*model_runs[model][fold, seed]) - signed_scores(*model_runs[other][fold, seed])
        if np.isfinite(difference[0]):
            by_fold[fold].append(difference)
    gains = [difference[0] for by_seed in by_fold.values() for difference in by_seed]
    mean = estimate(mean_of_resamples(list(by_fold.values()))).model_dump() if gains else {}
    return PairedGain(arm=model, over=other, wins=sum(gain > 0 for gain in gains), pairs=len(gains), **mean)


def mean_of_resamples(folds: list[list[np.ndarray]]) -> np.ndarray:
    """The mean over folds and seeds of a metric, followed by its bootstrap resamples.

    Each seed gives the metric, then its value on resamples of the entities that all seeds of its fold share.
    The seeds are resampled too, so that the interval covers the variance of both the test set and training.
    """
    rng = np.random.default_rng(0)
    length = min(len(scores) for fold in folds for scores in fold)
    resampled = []
    for fold in folds:
        table = np.stack([scores[:length] for scores in fold])
        picks = rng.integers(len(fold), size=table.shape)
        picks[:, 0] = np.arange(len(fold))
        resampled.append(np.take_along_axis(table, picks, axis=0))
    return np.concatenate(resampled).mean(axis=0)


def _fold_result(fold: Fold, model_runs: ModelRuns, metric: str) -> FoldResult:
    in_fold = {
        model: [run for (number, _), run in runs.items() if number == fold.number] for model, runs in model_runs.items()
    }

    def statistics(metric: str) -> dict[str, SummaryStatistics]:
        return {
            model: statistics_of(run.metrics.test[name].get(metric) for run, name in runs)
            for model, runs in in_fold.items()
        }

    return FoldResult(
        periods=fold.periods,
        counts=next((run.metrics.counts["test"] for run, _ in in_fold[SELECTED]), None),
        figures=statistics(metric),
        average_precision=statistics("average_precision"),
    )


def _trial_result(run: TaskEvaluation) -> TrialResult:
    test = run.metrics.test
    return TrialResult(
        fold=run.trial.fold.number,
        seed=run.trial.seed,
        label_share=run.trial.label_share,
        variant=run.trial.variant,
        run=run.run,
        shipped=run.metrics.shipped,
        figures={model: test[model][run.metrics.metric] for model in test},
        average_precision={model: test[model].get("average_precision") for model in test},
    )


def _warnings(runs: list[TaskEvaluation]) -> list[str]:
    """The warnings at the largest label budget. A fold's seeds warn of the same things, so only its first is read."""
    most_labels = [*_by_label_share(runs).values()][-1]
    first_runs: dict[int, TaskEvaluation] = {}
    for (fold, _), (run, _) in sorted(most_labels[SELECTED].items()):
        first_runs.setdefault(fold, run)
    return [f"Fold {fold}: {warning}" for fold, run in first_runs.items() for warning in run.metrics.warnings]
