"""Which trials a study is made of, and taking it through them. A trial is the study's config with some overrides."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from itertools import product
from typing import Any

from txnflow.config import Config
from txnflow.config.loading import parse_config
from txnflow.config.values import format_duration
from txnflow.data.sources.local_copies import copying_into
from txnflow.data.sources.source import sources_read
from txnflow.errors import ConfigError, DamagedError, DataError, DivergedError
from txnflow.evaluation.results import DETAILS, Details, Metrics
from txnflow.features import prepared
from txnflow.features.periods import Periods, microseconds, show_time, time_of
from txnflow.features.prepared import PreparedSummary
from txnflow.pipeline.study.state import Study
from txnflow.store.graph import METRICS, Node, final_result_folders, node_of
from txnflow.store.runs import Run

MAIN = "main"
CONTROLS = {
    "scratch": ["pretrain.from=null", "pretrain.steps=0"],
    "frozen": ['finetune.freeze=["^backbone", "^embedding"]'],
}
"""The overrides that make each control's network."""
_MOST_CANDIDATES = 1000

GridPoint = dict[str, Any]
"""One candidate of the grid: a value for each of its keys."""


@dataclass(frozen=True)
class Fold:
    number: int
    periods: Periods
    overrides: tuple[str, ...]


@dataclass(frozen=True)
class Trial:
    fold: Fold
    seed: int
    label_share: float
    variant: str
    """`main`, or the name of a control."""
    settings: GridPoint

    @property
    def overrides(self) -> list[str]:
        sample = [f"seed={self.seed}", f"split.label_share={self.label_share}"]
        return [*self.fold.overrides, *sample, *as_overrides(self.settings), *CONTROLS.get(self.variant, [])]

    @property
    def title(self) -> str:
        parts = [f"fold {self.fold.number}", f"seed {self.seed}", f"{100 * self.label_share:g}% of labels"]
        return ", ".join([*parts, *as_overrides(self.settings), *([] if self.variant == MAIN else [self.variant])])


def as_overrides(settings: GridPoint) -> list[str]:
    def written(value: Any) -> str:
        is_plain = isinstance(value, str) and value.replace(".", "").replace("-", "").isalnum() and value != "null"
        return value if is_plain else json.dumps(value, ensure_ascii=False)

    return [f"{key}={written(value)}" for key, value in settings.items()]


def with_overrides(config: Config, overrides: list[str]) -> Config:
    return parse_config(config.model_dump(mode="json"), overrides, origin="study")


def check_study(config: Config) -> None:
    """Refuse, before any work, a study that would fail on the way."""
    if not config.tasks:
        raise ConfigError("A study compares models, which need labels. Set data.label, data.label_file or targets.")
    fixed = [name for name, target in config.targets.items() if not target.is_split_by_time]
    if config.study.folds > 1 and fixed:
        raise ConfigError(
            f"The target {fixed[0]} is not split by time, so every fold would have the same test. "
            f"Set study.folds: 1, or leave it out with --set targets.{fixed[0]}=null."
        )
    for settings in grid_points(config):
        with_overrides(config, [f"seed={seeds(config)[-1]}", *as_overrides(settings)])


def grid_points(config: Config) -> list[GridPoint]:
    combinations: list[GridPoint] = [{}]
    for key, values in config.study.grid.items():
        combinations = [settings | {key: value} for settings in combinations for value in values]
        if len(combinations) > _MOST_CANDIDATES:
            raise ConfigError(f"study.grid has more than {_MOST_CANDIDATES} combinations. Vary fewer settings.")
    return combinations


def seeds(config: Config) -> range:
    return range(config.seed, config.seed + config.study.seeds)


def label_shares(config: Config) -> list[float]:
    return sorted(set(config.study.label_shares))


def variants(config: Config, settings: GridPoint) -> list[str]:
    """Without pretraining, the controls have nothing to test."""
    pretrain = with_overrides(config, as_overrides(settings)).pretrain
    return [MAIN, *dict.fromkeys(config.study.controls)] if pretrain.steps != 0 or pretrain.pinned else [MAIN]


def rolling_folds(config: Config, last: Periods) -> list[Fold]:
    """Oldest first. The last keeps the config's own split, so it shares its stages with a plain run."""
    count = config.study.folds
    unit = config.data.time_unit
    step = microseconds(config.study.fold_step) if config.study.fold_step else last.test_end - last.test_start
    if last.validation_start - (count - 1) * step <= last.start:
        length = timedelta(microseconds=step)
        fitting = -((last.start - last.validation_start) // step)
        raise ConfigError(
            f"study.folds is {count}, but only {fitting} fit into the data, {format_duration(length)} apart. "
            "Lower study.folds or study.fold_step, or bring a longer history."
        )
    times = {name: getattr(last, name) for name in ("validation_start", "test_start", "test_end")}
    if config.split.labels_from is not None:
        times["labels_from"] = time_of(config.split.labels_from, unit, "split.labels_from")
    folds = []
    for number in range(1, count + 1):
        back = (count - number) * step
        moved = {name: time - back for name, time in last.model_dump(exclude={"format", "start"}).items()}
        overrides = tuple(f"split.{name}={show_time(time - back, unit)}" for name, time in times.items() if back)
        folds.append(Fold(number, last.model_copy(update=moved), overrides))
    return folds


def grid_trials(config: Config, folds: list[Fold]) -> list[Trial]:
    """Only on the first fold: a later fold's validation may be an earlier one's test."""
    choices = grid_points(config)
    share = label_shares(config)[-1]
    if len(choices) == 1:
        return []
    return [Trial(folds[0], seed, share, MAIN, settings) for settings, seed in product(choices, seeds(config))]


def evaluation_trials(config: Config, folds: list[Fold], settings: GridPoint) -> list[Trial]:
    combinations = product(folds, seeds(config), reversed(label_shares(config)), variants(config, settings))
    return [Trial(fold, seed, share, variant, settings) for fold, seed, share, variant in combinations]


@dataclass(frozen=True)
class TaskEvaluation:
    """One task's results in one trial."""

    trial: Trial
    run: str
    metrics: Metrics
    resampled: dict[str, list[float | None]]


@dataclass(frozen=True)
class CompletedTrial:
    trial: Trial
    run: str
    by_task: dict[str | None, TaskEvaluation]


@dataclass(frozen=True)
class FailedTrial:
    """A trial that can give no result, however often it is tried."""

    trial: Trial
    reason: str


TrialOutcome = CompletedTrial | FailedTrial


def plan_folds(study: Study, run_stage: Callable[[Run, Node], object]) -> list[Fold]:
    """The first time, the study prepares its own config, to find where its split lies."""
    if (periods := study.state().periods) is None:
        for stage in ("ingest", "prepare"):
            run_stage(study, node_of(study.config, stage))
        folder = study.outputs()["prepare"]
        with study.editing_state() as state:
            state.periods = periods = Periods.read(folder / prepared.PERIODS_FILE)
            state.sources = PreparedSummary.read(folder / prepared.SUMMARY).sources
            for role, source in sources_read(study.config).items():
                if role not in state.sources:  # a target's label file
                    state.sources[role] = source.identity().checksums
    return rolling_folds(study.config, periods)


def ensure_trial(study: Study, trial: Trial, carry_out: Callable[[Run], object]) -> TrialOutcome:
    """The trial's result: from its finished run, else by resuming that run or starting one."""
    run = study.runs().get(trial.title)
    if run and (completed := _completed(trial, run)):
        return completed
    _check_source(study)
    if run is None:
        name = f"tracking.run_name={study.id}: {trial.title}"
        run = Run.create(study.home, with_overrides(study.config, [*trial.overrides, name]))
        with study.editing_state() as state:
            state.trials[trial.title] = run.id
    try:
        carry_out(run)
    except (DataError, DivergedError) as error:
        # Too small a label budget, or too high a rate in the grid, is a finding and not the end of the study.
        _check_source(study)
        return FailedTrial(trial, str(error))
    return _completed(trial, run) or FailedTrial(trial, f"The results of run {run.id} were deleted.")


def _completed(trial: Trial, run: Run) -> CompletedTrial | None:
    """None if the run is unfinished, or its results are gone."""
    folders = final_result_folders(run.outputs())
    if run.record().state != "completed" or folders.keys() != set(run.config.tasks):
        return None
    by_task = {}
    for task in run.config.tasks:
        folder = folders[task]
        try:
            resampled = Details.read(folder / DETAILS).resampled
            by_task[task] = TaskEvaluation(trial, run.id, Metrics.read(folder / METRICS), resampled)
        except DamagedError:
            return None
    return CompletedTrial(trial, run.id, by_task)


def _check_source(study: Study) -> None:
    for role, source in sources_read(study.config).items():
        with copying_into(study.home.path):
            checksums = source.identity().checksums
        if checksums != study.state().sources[role]:
            raise DataError(
                f"{source.name} has changed since {study.id} began, so its runs could not be compared. "
                "Put the old data back and resume it, or start a new study."
            )
