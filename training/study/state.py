"""A study on disk: a run's id, config, record and lock, and results.json. Each of its trials is an ordinary run."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel

from txnflow.training.config import Config
from txnflow.training.config.added import Added
from txnflow.training.errors import DamagedError, FormatError
from txnflow.training.evaluation.results import Counts, Estimate
from txnflow.training.features.periods import Periods
from txnflow.training.store.files import Document
from txnflow.training.store.graph import REPORT
from txnflow.training.store.home import Home
from txnflow.training.store.runs import Run, RunRecord, newest_unfinished, reopen

LEDGER = "study.json"
RESULTS = "results.json"


class Ledger(Document):
    periods: Periods | None = None
    """The config's own split, and the checksums of the source that it was placed on."""
    sources: dict[str, list[str]] = {}
    trials: dict[str, str] = {}
    """The run of each trial that was begun, by the trial's title."""


@dataclass(frozen=True)
class Study(Run):
    PREFIX = "study-"

    @classmethod
    def create(cls, home: Home, config: Config, until: str | None = None) -> Self:
        study = super().create(home, config, until)
        Ledger().write(study.folder / LEDGER)
        return study

    @property
    def folder(self) -> Path:
        return self.home.path / "studies" / self.id

    def ledger(self) -> Ledger:
        return Ledger.read(self.folder / LEDGER)

    @contextmanager
    def editing_ledger(self) -> Iterator[Ledger]:
        ledger = self.ledger()
        yield ledger
        ledger.write(self.folder / LEDGER)

    def runs(self) -> dict[str, Run]:
        """The runs of its trials, by title, but for those that have been deleted."""
        found = {title: Run(self.home, run) for title, run in self.ledger().trials.items()}
        return {title: run for title, run in found.items() if (run.folder / "run.json").exists()}

    def reopen(self, overrides: list[str]) -> "Study":
        """Ready to go on, with the `runtime` and `tracking` overrides in its unfinished trials too."""
        reopen(self, overrides)
        for run in self.runs().values():
            if run.record().state != "completed":
                reopen(run, overrides)
        return Study(self.home, self.id)


def is_study(run_id: str) -> bool:
    return run_id.startswith(Study.PREFIX)


def all_studies(home: Home) -> list[Study]:
    """Those that can be read, oldest first."""
    created = {}
    for path in (home.path / "studies").glob("*/run.json"):
        try:
            created[path.parent.name] = RunRecord.read(path).created
            Ledger.read(path.with_name(LEDGER))
        except (DamagedError, FormatError):
            created.pop(path.parent.name, None)
    return [Study(home, name) for name in sorted(created, key=created.__getitem__)]


def study_to_resume(home: Home, run_id: str | None) -> Study | None:
    """The study that `txnflow resume [RUN]` means, or None if it means a run."""
    if run_id:
        return Study.open(home, run_id) if is_study(run_id) else None
    unfinished = [s for s in all_studies(home) if s.record().state != "completed" and not s.lock.is_held()]
    if not unfinished:
        return None
    study, run = unfinished[-1], newest_unfinished(home)
    is_newer = run and run not in study.runs().values() and run.record().created > study.record().created
    return None if is_newer else study


def study_outline(study: Study) -> dict[str, Any]:
    """A study as plain data: what `--json` prints and what the study flow returns."""
    record, is_done = study.record(), (study.folder / REPORT).exists()
    return {
        "run": study.id,
        "run_dir": str(study.folder),
        "name": record.name,
        "created": record.created.isoformat(),
        "state": record.state,
        "reason": record.error,
        "trials": {title: {"run": run.id, "state": run.record().state} for title, run in study.runs().items()},
        "results": str(study.folder / RESULTS) if is_done else None,
        "report": str(study.folder / REPORT) if is_done else None,
    }


class Spread(BaseModel):
    """Over the runs in which the figure is defined."""

    runs: int
    mean: float | None = None
    deviation: float | None = None
    lowest: float | None = None
    highest: float | None = None


class Gain(Estimate):
    """The mean gain in the question's metric of one arm over another, with the same fold, seed and labels."""

    arm: str
    over: str
    wins: int
    pairs: int


class Budget(BaseModel):
    label_share: float
    arms: dict[str, dict[str, Spread]]
    """Each test metric of `shipped`, the three arms, and the controls' networks."""
    gains: list[Gain]

    def gain(self, arm: str, over: str) -> Gain | None:
        return next((gain for gain in self.gains if (gain.arm, gain.over) == (arm, over)), None)


class FoldResult(BaseModel):
    periods: Periods
    counts: Counts | None
    average_precision: dict[str, Spread]
    """At the largest label budget."""


class Candidate(BaseModel):
    settings: list[str]
    validation: Spread
    chosen: bool


class TrialResult(BaseModel):
    fold: int
    seed: int
    label_share: float
    variant: str
    run: str
    shipped: str
    average_precision: dict[str, float | None]


class TargetStudy(BaseModel):
    metric: str
    """Its gains are in this, and above zero where the first arm is better."""
    budgets: list[Budget]


class StudyResults(Document):
    settings: dict[str, Any]
    """What was chosen from the grid."""
    grid: list[Candidate]
    budgets: list[Budget]
    """Fraud's, from the fewest labels to the most. With `folds` and `trials`, it is empty without fraud labels."""
    folds: list[FoldResult]
    trials: list[TrialResult]
    left_out: dict[str, str]
    """Why each of these trials gave no result."""
    warnings: list[str]
    targets: Annotated[dict[str, TargetStudy], Added(was={})] = {}

    def questions(self) -> dict[str, TargetStudy]:
        """Fraud first, under the empty name."""
        return (
            {"": TargetStudy(metric="average_precision", budgets=self.budgets)} if self.budgets else {}
        ) | self.targets
