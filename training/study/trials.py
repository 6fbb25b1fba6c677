"""Taking a study through its trials. How a run is carried out is the caller's business."""

from collections.abc import Callable
from dataclasses import dataclass

from txnflow.training.errors import DamagedError, DataError, DivergedError
from txnflow.training.evaluation.results import DETAILS, Details, Metrics
from txnflow.training.features import prepared
from txnflow.training.features.periods import Periods
from txnflow.training.features.prepared import PreparedSummary
from txnflow.training.sources.source import sources_of
from txnflow.training.store.graph import METRICS, Node, node_of
from txnflow.training.store.runs import Run
from txnflow.training.study.design import Fold, Trial, overridden, rolling_folds
from txnflow.training.study.state import Study


@dataclass(frozen=True)
class Measured:
    trial: Trial
    run: str
    metrics: Metrics
    resampled: dict[str, list[float | None]]


@dataclass(frozen=True)
class LeftOut:
    """A trial that can give no result, however often it is tried."""

    trial: Trial
    reason: str


Outcome = Measured | LeftOut


def place_folds(study: Study, run_stage: Callable[[Run, Node], object]) -> list[Fold]:
    """The first time, the study prepares its own config, to find where its split lies."""
    if (periods := study.ledger().periods) is None:
        run_stage(study, node_of(study.config, "prepare"))
        folder = study.outputs()["prepare"]
        with study.editing_ledger() as ledger:
            ledger.periods = periods = Periods.read(folder / prepared.PERIODS_FILE)
            ledger.sources = PreparedSummary.read(folder / prepared.SUMMARY).sources
    return rolling_folds(study.config, periods)


def ensure_trial(study: Study, trial: Trial, carry_out: Callable[[Run], object]) -> Outcome:
    """The trial's result: from its finished run, else by resuming that run or starting one."""
    run = study.runs().get(trial.title)
    if run and (found := _measured(trial, run)):
        return found
    _check_source(study)
    if run is None:
        name = f"tracking.run_name={study.id}: {trial.title}"
        run = Run.create(study.home, overridden(study.config, [*trial.overrides, name]))
        with study.editing_ledger() as ledger:
            ledger.trials[trial.title] = run.id
    try:
        carry_out(run)
    except (DataError, DivergedError) as error:
        # Too small a label budget, or too high a rate in the grid, is a finding and not the end of the study.
        _check_source(study)
        return LeftOut(trial, str(error))
    return _measured(trial, run) or LeftOut(trial, f"The results of run {run.id} were deleted.")


def _measured(trial: Trial, run: Run) -> Measured | None:
    folder = run.stage_folder("evaluate")
    if folder is None or run.record().state != "completed":
        return None
    try:
        return Measured(trial, run.id, Metrics.read(folder / METRICS), Details.read(folder / DETAILS).resampled)
    except DamagedError:
        return None


def _check_source(study: Study) -> None:
    for role, source in sources_of(study.config.data).items():
        if source.identity().checksums != study.ledger().sources[role]:
            raise DataError(
                f"{source.name} has changed since {study.id} began, so its runs could not be compared. "
                "Put the old data back and resume it, or start a new study."
            )
