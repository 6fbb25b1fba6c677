"""A study on disk: a run's id, config, record and lock, and results.json. Each of its trials is an ordinary run."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from pydantic import AliasChoices, BaseModel, Field

from txnflow.config import Config
from txnflow.errors import DamagedError, FormatError
from txnflow.evaluation.results import Counts, Estimate
from txnflow.features.periods import PartCounts, Periods
from txnflow.store.files import Document
from txnflow.store.graph import REPORT
from txnflow.store.home import Home
from txnflow.store.runs import Run, newest_unfinished, reopen

STATE = "study.json"
RESULTS = "results.json"
SEARCH_PREFIX = "tune-"
"""A search is kept as a study, under an id that begins so."""
SELECTED = "shipped"
"""The name, among a study's models, of whichever model each run selected."""
_FIGURES = AliasChoices("figures", "average_precision")
"""An older results.json has only the second name."""
_editing = threading.Lock()
"""Trials that run side by side edit one state."""


class StudyState(Document):
    periods: Periods | None = None
    """The config's own split."""
    sources: dict[str, list[str]] = {}
    """The checksums of the data that was split."""
    backbone: dict[str, str] = {}
    """Those of a pinned backbone's files. An alias such as `champion` may move to another while the study runs."""
    trials: dict[str, str] = {}
    """The run of each trial that has started, by the trial's title."""


@dataclass(frozen=True)
class Study(Run):
    PREFIX = "study-"
    FOLDER = "studies"
    STATE_TYPE: ClassVar[type[StudyState]] = StudyState

    @classmethod
    def create(cls, home: Home, config: Config, until: str | None = None, state: StudyState | None = None) -> Self:
        study = super().create(home, config, until)
        with study.lock.waiting():
            (state or StudyState()).write(study.folder / STATE)
            study.publish(STATE)
        return study

    def state(self) -> StudyState:
        return self.STATE_TYPE.read(self.folder / STATE)

    @contextmanager
    def editing_state(self) -> Iterator[StudyState]:
        with _editing:
            state = self.state()
            yield state
            state.write(self.folder / STATE)
            self.publish(STATE)

    def runs(self) -> dict[str, Run]:
        """The runs of its trials, by title, except those that have been deleted."""
        runs = {title: Run(self.home, run) for title, run in self.state().trials.items()}
        return {title: run for title, run in runs.items() if run.exists()}

    def run_of(self, title: str) -> Run | None:
        run_id = self.state().trials.get(title)
        return Run(self.home, run_id) if run_id and Run(self.home, run_id).exists() else None

    def migrate(self) -> bool:
        """Trials that used removed settings could not be compared with the rest, so all are run again."""
        if self.record().state == "completed" or not super().migrate():
            return False
        with self.editing_state() as state:
            state.trials = {}
            state.periods = None
        return True

    def reopen(self, overrides: list[str]) -> Self:
        """Prepare to resume, applying the `runtime` and `tracking` overrides to the unfinished trials too."""
        reopen(self, overrides)
        for run in self.runs().values():
            if run.record().state != "completed":
                reopen(run, overrides)
        return type(self)(self.home, self.id)


def all_studies(home: Home) -> list[Study]:
    """The studies and searches that can be read, oldest first."""
    studies = []
    for study in Study.all(home):
        with suppress(DamagedError, FormatError):
            study.state()
            study.record()
            studies.append(study)
    return studies


def is_study(run_id: str) -> bool:
    return run_id.startswith((Study.PREFIX, SEARCH_PREFIX))


def study_to_resume(home: Home, run_id: str | None) -> Study | None:
    """The study that `txnflow resume [RUN]` means, or None if it means a run."""
    if run_id:
        return Study.open(home, run_id) if is_study(run_id) else None
    unfinished = [study for study in all_studies(home) if study.record().state != "completed"]
    unfinished = [study for study in unfinished if not study.lock.is_held()]
    if not unfinished:
        return None
    study = unfinished[-1]
    run = newest_unfinished(home)
    run_is_newer = run and run not in study.runs().values() and run.record().created > study.record().created
    return None if run_is_newer else study


def describe_study(study: Study) -> dict[str, Any]:
    """A study as plain data: what `--json` prints and what the study flow returns."""
    record = study.record()
    address = study.home.address
    is_done = study.home.storage.exists(study.folder / REPORT)
    return {
        "run": study.id,
        "run_dir": address(study.folder),
        "name": record.name,
        "created": record.created.isoformat(),
        "state": record.state,
        "reason": record.error,
        "trials": {title: {"run": run.id, "state": run.record().state} for title, run in study.runs().items()},
        "results": address(study.folder / RESULTS) if is_done else None,
        "report": address(study.folder / REPORT) if is_done else None,
    }


class SummaryStatistics(BaseModel):
    """A metric over the runs in which it is defined."""

    runs: int
    mean: float | None = None
    deviation: float | None = None
    lowest: float | None = None
    highest: float | None = None


class PairedGain(Estimate):
    """The mean gain in the task's metric of one model over another, with the same fold, seed and labels."""

    arm: str
    over: str
    wins: int
    pairs: int


class BudgetResult(BaseModel):
    label_share: float
    arms: dict[str, dict[str, SummaryStatistics]]
    """Each test metric of the selected model, the candidates, the baselines and the controls' networks."""
    gains: list[PairedGain]

    def gain(self, model: str, other: str) -> PairedGain | None:
        return next((gain for gain in self.gains if (gain.arm, gain.over) == (model, other)), None)


class FoldResult(BaseModel):
    periods: Periods
    counts: Counts | PartCounts | None
    figures: dict[str, SummaryStatistics] = Field(validation_alias=_FIGURES)
    """In the task's metric, at the largest label budget."""
    average_precision: dict[str, SummaryStatistics]


class GridResult(BaseModel):
    settings: list[str]
    validation: SummaryStatistics
    chosen: bool


class TrialResult(BaseModel):
    fold: int
    seed: int
    label_share: float
    variant: str
    run: str
    shipped: str
    figures: dict[str, float | None] = Field(validation_alias=_FIGURES)
    """In the task's metric."""
    average_precision: dict[str, float | None]


class TaskSummary(BaseModel):
    metric: str = "average_precision"
    """Gains are differences in this metric, and are positive where the first model is better."""
    budgets: list[BudgetResult] = []
    """From the fewest labels to the most."""
    folds: list[FoldResult] = []
    trials: list[TrialResult] = []


class StudyResults(Document, TaskSummary):
    """As in metrics.json, fraud's results are at the top, where they are empty without fraud labels."""

    targets: dict[str, TaskSummary] = {}
    settings: dict[str, Any]
    """What was chosen from the grid."""
    grid: list[GridResult]
    left_out: dict[str, str]
    """Why each of these trials gave no result."""
    warnings: list[str]

    def by_task(self) -> dict[str | None, TaskSummary]:
        fraud: dict[str | None, TaskSummary] = {None: self} if self.budgets else {}
        return fraud | self.targets
