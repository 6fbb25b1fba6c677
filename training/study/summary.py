"""From the trials' results to means, spreads and paired gains."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from txnflow.training.config import Config
from txnflow.training.config.targets import direction
from txnflow.training.errors import DataError
from txnflow.training.evaluation.assessment import estimate
from txnflow.training.evaluation.results import Metrics
from txnflow.training.study.state import (
    Budget,
    Candidate,
    FoldResult,
    Gain,
    Spread,
    StudyResults,
    TargetStudy,
    TrialResult,
)
from txnflow.training.study.trials import MAIN, Fold, LeftOut, Measured, Outcome, Settings, as_overrides, candidates

AP = "average_precision"
_COMPARED = (
    ("shipped", "gbdt"),
    ("shipped", "raw"),
    ("shipped", "incumbent"),
    ("finetuned", "gbdt"),
    ("finetuned", "scratch"),
    ("finetuned", "frozen"),
)

Sources = dict[str, dict[tuple[int, int], tuple[Measured, str]]]
"""For each arm of the study, by fold and seed: the run that measured it, and its name in that run."""


def spread(values: Iterable[float | None]) -> Spread:
    known = np.array([value for value in values if value is not None])
    if not len(known):
        return Spread(runs=0)
    deviation = known.std(ddof=1) if len(known) > 1 else None
    return Spread(runs=len(known), mean=known.mean(), deviation=deviation, lowest=known.min(), highest=known.max())


def choose_settings(config: Config, outcomes: Sequence[Outcome]) -> tuple[Settings, list[Candidate]]:
    """The candidate with the best mean on validation. No test figure is read, or kept for the report."""
    choices = candidates(config)
    if len(choices) == 1:
        return choices[0], []
    measured = _measured(outcomes)

    def validation(settings: Settings, arm: str) -> Spread:
        own = (found.metrics for found in measured if found.trial.settings == settings)
        return spread(each.validation[each.shipped if arm == "shipped" else arm][each.metric] for each in own)

    def merit(settings: Settings) -> tuple[int, float, float]:
        # One that failed on some seed comes last. If the baseline always ships, the network breaks the tie.
        found = validation(settings, config.study.choose_by)
        sign = direction(measured[0].metrics.metric)
        return found.runs, sign * (found.mean or 0), sign * (validation(settings, "finetuned").mean or 0)

    best = max(choices, key=merit)
    return best, [
        Candidate(
            settings=as_overrides(settings),
            validation=validation(settings, config.study.choose_by),
            chosen=settings is best,
        )
        for settings in choices
    ]


def summarise(
    folds: list[Fold], outcomes: Sequence[Outcome], grid: list[Candidate], grid_outcomes: Sequence[Outcome]
) -> StudyResults:
    measured = _measured(outcomes)
    by_share, has_fraud = _by_share(measured), isinstance(measured[0].metrics, Metrics)
    richest = by_share[max(by_share)]
    return StudyResults(
        settings=measured[0].trial.settings,
        grid=grid,
        budgets=budgets(measured) if has_fraud else [],
        folds=[_fold(fold, richest) for fold in folds if has_fraud],
        trials=[
            TrialResult(
                fold=found.trial.fold.number,
                seed=found.trial.seed,
                label_share=found.trial.label_share,
                variant=found.trial.variant,
                run=found.run,
                shipped=found.metrics.shipped,
                average_precision={arm: figures[AP] for arm, figures in found.metrics.test.items()},
            )
            for found in measured
            if has_fraud
        ],
        left_out={each.trial.title: each.reason for each in (*grid_outcomes, *outcomes) if isinstance(each, LeftOut)},
        warnings=_warnings([found for found, _ in richest["shipped"].values()]),
        targets={
            name: TargetStudy(metric=own.metrics.metric, budgets=budgets([found.targets[name] for found in measured]))
            for name, own in measured[0].targets.items()
        },
    )


def _by_share(measured: list[Measured]) -> dict[float, Sources]:
    shares = sorted({found.trial.label_share for found in measured if found.trial.variant == MAIN})
    return {share: _sources(found for found in measured if found.trial.label_share == share) for share in shares}


def budgets(measured: list[Measured]) -> list[Budget]:
    return [_budget(share, sources) for share, sources in _by_share(measured).items()]


def _measured(outcomes: Sequence[Outcome]) -> list[Measured]:
    measured = [outcome for outcome in outcomes if isinstance(outcome, Measured)]
    if not any(found.trial.variant == MAIN for found in measured):
        first = next(outcome for outcome in outcomes if isinstance(outcome, LeftOut))
        raise DataError(f"No trial of the study gave a result. In {first.trial.title}: {first.reason}")
    return measured


def _sources(measured: Iterable[Measured]) -> Sources:
    sources: Sources = defaultdict(dict)
    for found in measured:
        trial = found.trial
        own = {"shipped": found.metrics.shipped} | {arm: arm for arm in found.metrics.test}
        for arm, name in (own if trial.variant == MAIN else {trial.variant: "finetuned"}).items():
            sources[arm][trial.fold.number, trial.seed] = found, name
    return dict(sources)


def _budget(share: float, sources: Sources) -> Budget:
    arms = {}
    for arm, runs in sources.items():
        figures = [found.metrics.test[name] for found, name in runs.values()]
        arms[arm] = {metric: spread(each[metric] for each in figures) for metric in figures[0]}
    gains = [_gain(arm, over, sources) for arm, over in _COMPARED if over in sources]
    return Budget(label_share=share, arms=arms, gains=gains)


def _gain(arm: str, over: str, sources: Sources) -> Gain:
    def draws(found: Measured, name: str) -> np.ndarray:
        metric = found.metrics.metric
        return direction(metric) * np.array([found.metrics.test[name][metric], *found.resampled[name]], float)

    by_fold = defaultdict(list)
    for place in sorted(sources[arm].keys() & sources[over].keys()):
        difference = draws(*sources[arm][place]) - draws(*sources[over][place])
        if np.isfinite(difference[0]):
            by_fold[place[0]].append(difference)
    gains = [difference[0] for own in by_fold.values() for difference in own]
    found = estimate(mean_of_resamples(list(by_fold.values()))).model_dump() if gains else {}
    return Gain(arm=arm, over=over, wins=sum(gain > 0 for gain in gains), pairs=len(gains), **found)


def mean_of_resamples(folds: list[list[np.ndarray]]) -> np.ndarray:
    """The mean over folds and seeds of a figure, followed by its resamples.

    Each seed gives the figure, then its value on resamples of the entities that all seeds of its fold share.
    The seeds are resampled too, so that the interval covers both the luck of the test and that of training.
    """
    rng, length = np.random.default_rng(0), min(len(draws) for fold in folds for draws in fold)
    chosen = []
    for fold in folds:
        table = np.stack([draws[:length] for draws in fold])
        picks = rng.integers(len(fold), size=table.shape)
        picks[:, 0] = np.arange(len(fold))
        chosen.append(np.take_along_axis(table, picks, axis=0))
    return np.concatenate(chosen).mean(axis=0)


def _fold(fold: Fold, sources: Sources) -> FoldResult:
    own = {arm: [run for (number, _), run in runs.items() if number == fold.number] for arm, runs in sources.items()}
    return FoldResult(
        periods=fold.periods,
        counts=next((m.metrics.counts["test"] for m, _ in own["shipped"] if isinstance(m.metrics, Metrics)), None),
        average_precision={
            arm: spread(found.metrics.test[name][AP] for found, name in runs) for arm, runs in own.items()
        },
    )


def _warnings(measured: list[Measured]) -> list[str]:
    """Seeds of a fold warn of the same things, so each fold speaks through its first."""
    first = {found.trial.fold.number: found for found in reversed(measured)}
    told = (
        f"Fold {number}: {warning}"
        for number in sorted(first)
        for found in (first[number], *first[number].targets.values())
        for warning in found.metrics.warnings
    )
    return list(dict.fromkeys(told))
