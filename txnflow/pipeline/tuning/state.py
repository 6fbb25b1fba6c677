"""A search on disk. It is a study whose state also has its space, its limits, the time spent and every trial."""

from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from txnflow.config import Config
from txnflow.config.addresses import is_address, local_path
from txnflow.config.targets import direction
from txnflow.config.values import parse_duration
from txnflow.data.sources.snapshots import import_extra
from txnflow.errors import (
    ConfigError,
    DataError,
    DivergedError,
    LocalFaultError,
    MismatchError,
    TxnflowError,
    argument,
    shortened,
)
from txnflow.evaluation.results import Estimate, ValidationFigures
from txnflow.pipeline.study.state import RESULTS, SEARCH_PREFIX, Study, StudyState, describe_study
from txnflow.pipeline.study.trials import with_overrides
from txnflow.pipeline.tuning.space import (
    Dimension,
    Settings,
    configured,
    is_fine_tuning,
    space_of,
    task_to_tune,
    value_in,
)
from txnflow.store.files import Document
from txnflow.store.graph import SELECT, node_name
from txnflow.store.home import Home
from txnflow.store.runs import Run

BEST_CONFIG = "best.yaml"
DEFAULT_TRIALS = 20
"""With neither a number of trials nor a budget."""
TrialState = Literal["waiting", "running", "completed", "pruned", "stopped", "failed"]
"""A `pruned` trial fell behind, and a `stopped` one ran out of budget."""
Outcome = Literal["better", "tie", "worse", "unknown"]


class SearchTrial(BaseModel):
    number: int
    """Trial 0 is the config as it is."""
    settings: Settings
    seed: int | None = None
    """For a repeat of that trial with a fresh seed."""
    state: TrialState = "waiting"
    value: float | None = None
    """The selected model's figure on validation."""
    selected: str | None = None
    curve: list[float] = []
    """The network's best figure so far at each validation of fine-tuning, with a sign that makes higher better."""
    reason: str | None = None
    started: float = 0.0
    ended: float = 0.0
    """Both are in seconds of the search's spent time."""

    @property
    def title(self) -> str:
        return f"trial {self.number}" if self.seed is None else f"trial {self.number}, seed {self.seed}"

    @property
    def seconds(self) -> float:
        return round(max(0.0, self.ended - self.started), 1)

    @property
    def is_unfinished(self) -> bool:
        return self.state in ("waiting", "running")


class SearchState(StudyState):
    target: str | None
    space: dict[str, Dimension]
    max_trials: int | None
    budget_seconds: float | None
    output: str | None
    """Where the best config is written, beside its copy in the search's folder."""
    spent_seconds: float = 0.0
    metric: str | None = None
    examples: str | None = None
    """A hash of the validation examples, which must be the same in every trial."""
    history: list[SearchTrial]
    """The trials in order, and then the repeats."""

    @property
    def searched(self) -> list[SearchTrial]:
        return [trial for trial in self.history if trial.seed is None]

    @property
    def repeats(self) -> list[SearchTrial]:
        return [trial for trial in self.history if trial.seed is not None]

    @property
    def completed(self) -> list[SearchTrial]:
        return [trial for trial in self.searched if trial.state == "completed"]

    def merit(self, trial: SearchTrial) -> float:
        """A completed trial's value, with a sign that makes higher better."""
        assert self.metric and trial.value is not None
        return direction(self.metric) * trial.value

    @property
    def leader(self) -> SearchTrial | None:
        """Among equals the earliest, so that the config as it is wins a draw."""
        return max(self.completed, key=self.merit, default=None)

    def changes(self, trial: SearchTrial) -> Settings:
        defaults = self.history[0].settings
        return {key: value for key, value in trial.settings.items() if value != defaults[key]}

    @property
    def leader_shares_the_backbone(self) -> bool:
        """Whether it differs from the config only in fine-tuning."""
        assert self.leader
        return all(is_fine_tuning(key, self.target) for key in self.changes(self.leader))


class SearchVerdict(Estimate):
    """The leader's gain over the config as it is, which is positive where the leader is better."""

    outcome: Outcome
    trial: int
    seeds: int = 0
    """The fresh seeds with which both were run again. With none, the gain is the one that the search saw."""


class SearchResults(Document):
    best: int
    """The trial whose settings best.yaml has."""
    verdict: SearchVerdict
    importance: dict[str, float]


@dataclass(frozen=True)
class Search(Study):
    PREFIX = SEARCH_PREFIX
    STATE_TYPE = SearchState

    def state(self) -> SearchState:
        state = super().state()
        assert isinstance(state, SearchState)
        return state

    def results(self) -> SearchResults | None:
        return SearchResults.read(self.folder / RESULTS) if (self.folder / RESULTS).exists() else None

    def best_run(self) -> Run | None:
        """The run whose stages the best config reuses."""
        results = self.results()
        return self.run_of(self.state().history[results.best].title) if results else None


@dataclass(frozen=True)
class PlannedTrial:
    """A search's trial, in the form in which a study runs one."""

    record: SearchTrial
    target: str | None
    config: Config

    @property
    def title(self) -> str:
        return self.record.title

    @property
    def settings(self) -> Settings:
        return self.record.settings

    def config_in(self, study: Study) -> Config:
        target = f'"{self.target}"' if self.target else "null"
        return with_overrides(self.config, [f"tune.trial.search={study.id}", f"tune.trial.target={target}"])

    def results_of(self, run: Run) -> ValidationFigures | None:
        folder = run.outputs().get(node_name(SELECT, self.target))
        if folder is None:
            return None
        run.home.storage.fetch_sealed(folder, ())
        return ValidationFigures.read(folder / ValidationFigures.FILE)

    def is_finding(self, error: TxnflowError, has_failed_before: bool) -> bool:
        """A trial that is killed again after a resume needs more memory than there is, and must not block the rest."""
        is_killed_again = has_failed_before and isinstance(error, LocalFaultError)
        return is_killed_again or isinstance(error, ConfigError | DataError | DivergedError | MismatchError)


def config_of(config: Config, state: SearchState, trial: SearchTrial) -> Config:
    """What `txnflow run` would take to get this trial's model."""
    return configured(config, state.target, trial.settings) if trial.number else config


def start_search(
    home: Home,
    config: Config,
    config_path: str,
    target: str | None = None,
    trials: int | None = None,
    budget: str | None = None,
    output: str | None = None,
) -> Search:
    """Refuse, before any work, a search that would fail on the way. Otherwise store it."""
    if config.tune.trial:
        raise ConfigError("This is the config of a trial. To search from it, remove tune.trial.")
    if trials is not None and trials < 1:
        raise ConfigError(f"{argument('trials', str(trials))}: it must be at least 1.")
    task = task_to_tune(config, target)
    space = space_of(config, task)
    state = SearchState(
        target=task,
        space=space,
        max_trials=DEFAULT_TRIALS if trials is None and budget is None else trials,
        budget_seconds=None if budget is None else _parse_budget(budget).total_seconds(),
        output=None if output is None else _checked_output(output, config_path),
        history=[SearchTrial(number=0, settings={key: value_in(config, task, key) for key in space})],
    )
    import_optuna()
    return Search.create(home, config, state=state)


def import_optuna() -> None:
    import_extra("optuna", "'txnflow[tune]'", "Tuning")


def _parse_budget(budget: str) -> timedelta:
    try:
        duration = parse_duration(budget, m_is_minutes=True)
    except ValueError:
        duration = timedelta(0)
    if not duration:
        raise ConfigError(f"{argument('budget', shortened(budget))}: write a time above 0, such as 90s, 30min or 2h.")
    return duration


def _checked_output(output: str, config_path: str) -> str:
    from txnflow.inference.output_file import check_output  # it loads Arrow, which `status` does not need

    location = check_output(output, suffixes=(".yaml", ".yml"))
    if not is_address(location) and Path(location).exists() and local_path(config_path).samefile(location):
        raise ConfigError(f"{argument('output', location)} is the config itself, which would be lost. Write elsewhere.")
    return location


def describe_search(search: Search) -> dict[str, Any]:
    """A search as plain data: what `--json` prints and what the flow returns."""
    state = search.state()
    results = search.results()

    def describe(trial: SearchTrial) -> dict[str, Any]:
        fields = trial.model_dump(include={"number", "settings", "state", "value", "selected", "reason"})
        return fields | {"run": state.trials.get(trial.title), "seconds": trial.seconds}

    best = state.history[results.best] if results else state.leader
    return describe_study(search) | {
        "target": state.target,
        "metric": state.metric,
        "space": {key: each.range.model_dump() if each.range else each.choices for key, each in state.space.items()},
        "max_trials": state.max_trials,
        "budget_seconds": state.budget_seconds,
        "spent_seconds": round(state.spent_seconds, 1),
        "trials": [describe(trial) for trial in state.searched],
        "repeats": [describe(trial) | {"seed": trial.seed} for trial in state.repeats],
        "best": describe(best) if best else None,
        "verdict": results.verdict.model_dump() if results else None,
        "importance": results.importance if results else {},
        "best_config": search.home.address(search.folder / BEST_CONFIG) if results else None,
        "output": state.output,
    }
