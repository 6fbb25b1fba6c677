"""Planning and running a study's trials. A trial is a run of the study's config with some overrides."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import product
from math import prod
from typing import Any, Protocol, TypeVar

from txnflow.config import Config
from txnflow.config.loading import parse_config
from txnflow.config.values import format_duration
from txnflow.data.sources.local_copies import copying_into
from txnflow.data.sources.source import sources_read
from txnflow.errors import ConfigError, DamagedError, DataError, DivergedError, TxnflowError, override_argument
from txnflow.evaluation.results import DETAILS, Details, Metrics
from txnflow.features.periods import Periods, microseconds, show_time, time_of
from txnflow.pipeline.scheduler import stages_at_once
from txnflow.pipeline.study.state import Study
from txnflow.store.graph import METRICS, PINNED, Node, final_result_folders, node_of
from txnflow.store.manifest import read_manifest
from txnflow.store.runs import Run

MAIN = "main"
CONTROLS = {
    "scratch": ["pretrain.from=null", "pretrain.steps=0"],
    "frozen": ['finetune.freeze=["^backbone", "^embedding"]'],
}
"""The overrides that make each control model."""
_MAX_GRID_POINTS = 1000
_STAGES_OF_A_TRIAL = 2
"""Training and LightGBM. With room for more stages than that, a study's trials run side by side."""

GridPoint = dict[str, Any]
"""A value for each key of `study.grid`."""


Results = TypeVar("Results", covariant=True)


class AnyTrial(Protocol[Results]):
    """A study's `Trial`, or a trial of a search."""

    @property
    def title(self) -> str: ...

    @property
    def settings(self) -> dict[str, Any]: ...

    def config_in(self, study: Study) -> Config: ...

    def results_of(self, run: Run) -> Results | None:
        """For a completed run. If they are gone, it gives None or raises DamagedError."""

    def is_finding(self, error: TxnflowError, has_failed_before: bool) -> bool:
        """Whether the error ends only this trial."""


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
        control = [] if self.variant == MAIN else [self.variant]
        return ", ".join([*parts, *as_overrides(self.settings), *control])

    def config_in(self, study: Study) -> Config:
        overrides = [*self.overrides, f"tracking.run_name={study.id}: {self.title}"]
        if trials_at_once(study.config) > 1:
            overrides.append(f"runtime.parallel={_STAGES_OF_A_TRIAL}")
        return with_overrides(study.config, overrides)

    def results_of(self, run: Run) -> "CompletedTrial | None":
        folders = final_result_folders(run.outputs())
        if folders.keys() != set(run.config.tasks):
            return None
        by_task = {}
        for task in run.config.tasks:
            run.home.storage.fetch_sealed(folders[task], ())
            resampled = Details.read(folders[task] / DETAILS).resampled
            by_task[task] = TaskEvaluation(self, run.id, Metrics.read(folders[task] / METRICS), resampled)
        return CompletedTrial(self, run.id, by_task)

    def is_finding(self, error: TxnflowError, has_failed_before: bool) -> bool:
        """Such as too small a label budget, or too high a learning rate in the grid."""
        return isinstance(error, DataError | DivergedError)


def trials_at_once(config: Config) -> int:
    return max(1, stages_at_once(config.runtime) // _STAGES_OF_A_TRIAL)


def format_value(value: Any) -> str:
    """As `--set` takes it."""
    is_plain = isinstance(value, str) and value.replace(".", "").replace("-", "").isalnum() and value != "null"
    return value if is_plain else json.dumps(value, ensure_ascii=False)


def as_overrides(settings: GridPoint) -> list[str]:
    return [f"{key}={format_value(value)}" for key, value in settings.items()]


def with_overrides(config: Config, overrides: list[str], origin: str = "study") -> Config:
    return parse_config(config.model_dump(mode="json"), overrides, origin=origin)


def check_study(config: Config) -> None:
    """Refuse, before any work, a study that would fail on the way."""
    if not config.tasks:
        raise ConfigError("A study compares models, which need labels. Set data.label, data.label_file or targets.")
    not_by_time = [name for name, target in config.targets.items() if not target.is_split_by_time]
    if config.study.folds > 1 and not_by_time:
        raise ConfigError(
            f"The target {not_by_time[0]} is not split by time, so every fold would have the same test. "
            f"Set study.folds: 1, or leave it out with {override_argument(f'targets.{not_by_time[0]}=null')}."
        )
    for settings in grid_points(config):
        with_overrides(config, [f"seed={_seeds(config)[-1]}", *as_overrides(settings)])


def grid_points(config: Config) -> list[GridPoint]:
    grid = config.study.grid
    if prod(map(len, grid.values())) > _MAX_GRID_POINTS:
        raise ConfigError(f"study.grid has more than {_MAX_GRID_POINTS} combinations. Vary fewer settings.")
    return [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]


def _seeds(config: Config) -> range:
    return range(config.seed, config.seed + config.study.seeds)


def rolling_folds(config: Config, last: Periods) -> list[Fold]:
    """Rolling-origin folds, oldest first. The last has the config's split, so it shares its stages with a plain run."""
    count = config.study.folds
    unit = config.data.time_unit
    step = microseconds(config.study.fold_step) if config.study.fold_step else last.test_end - last.test_start
    if last.validation_start - (count - 1) * step <= last.start:
        length = timedelta(microseconds=step)
        max_folds = -((last.start - last.validation_start) // step)
        raise ConfigError(
            f"study.folds is {count}, but only {max_folds} fit into the data, {format_duration(length)} apart. "
            "Lower study.folds or study.fold_step, or bring a longer history."
        )
    times = {name: getattr(last, name) for name in ("validation_start", "test_start", "test_end")}
    if config.split.labels_from is not None:
        times["labels_from"] = time_of(config.split.labels_from, unit, "split.labels_from")
    folds = []
    for number in range(1, count + 1):
        shift = (count - number) * step
        shifted = {name: time - shift for name, time in last.model_dump(exclude={"format", "start"}).items()}
        overrides = tuple(f"split.{name}={show_time(time - shift, unit)}" for name, time in times.items() if shift)
        folds.append(Fold(number, last.model_copy(update=shifted), overrides))
    return folds


def grid_trials(config: Config, folds: list[Fold]) -> list[Trial]:
    """The grid is searched only on the first fold, since a later fold's validation may be an earlier one's test."""
    points = grid_points(config)
    if len(points) == 1:
        return []
    share = max(config.study.label_shares)
    return [Trial(folds[0], seed, share, MAIN, settings) for settings, seed in product(points, _seeds(config))]


def evaluation_trials(config: Config, folds: list[Fold], settings: GridPoint) -> list[Trial]:
    variants = [MAIN]
    pretrain = with_overrides(config, as_overrides(settings)).pretrain
    if pretrain.steps != 0 or pretrain.pinned:  # without pretraining, the controls have nothing to test
        variants += dict.fromkeys(config.study.controls)
    shares = sorted(set(config.study.label_shares), reverse=True)
    return [Trial(*combination, settings) for combination in product(folds, _seeds(config), shares, variants)]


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

    trial: AnyTrial[object]
    reason: str
    error: TxnflowError | None = field(default=None, compare=False)


TrialOutcome = CompletedTrial | FailedTrial


def plan_folds(study: Study, run_stage: Callable[[Run, Node], object]) -> list[Fold]:
    return rolling_folds(study.config, prepare_data(study, run_stage))


def prepare_data(study: Study, run_stage: Callable[[Run, Node], object]) -> Periods:
    """The first time, the study prepares its own config, to find where its split lies and which data it has."""
    from txnflow.features import prepared  # it loads numpy, which `status` does not need

    periods = study.state().periods
    if periods is None:
        for stage in ("ingest", "prepare"):
            run_stage(study, node_of(study.config, stage))
        folder = study.outputs()["prepare"]
        periods = Periods.read(folder / prepared.PERIODS_FILE)
        with study.editing_state() as state:
            state.periods = periods
            state.sources = prepared.PreparedSummary.read(folder / prepared.SUMMARY).sources
            for role, source in sources_read(study.config).items():
                if role not in state.sources:  # a target's label file
                    state.sources[role] = source.identity().checksums
            if study.config.pretrain.pinned:
                state.backbone = read_manifest(folder / PINNED).files
    return periods


def ensure_trial(study: Study, trial: AnyTrial[Results], train: Callable[[Run], object]) -> Results | FailedTrial:
    """Read the trial's result from its finished run, or else resume that run or start one."""
    run = study.run_of(trial.title)
    if run and (results := _read_results(trial, run)):
        return results
    _check_inputs_are_unchanged(study)
    if run is None:
        run = Run.create(study.home, trial.config_in(study))
        with study.editing_state() as state:
            state.trials[trial.title] = run.id
    has_failed_before = run.record().state == "failed"
    try:
        train(run)
    except TxnflowError as error:
        if not trial.is_finding(error, has_failed_before):
            raise
        _check_inputs_are_unchanged(study)
        return FailedTrial(trial, str(error), error)
    return _read_results(trial, run) or FailedTrial(trial, f"The results of run {run.id} were deleted.")


def _read_results(trial: AnyTrial[Results], run: Run) -> Results | None:
    """None if the run is unfinished, or its results are gone."""
    with suppress(DamagedError):
        return trial.results_of(run) if run.record().state == "completed" else None
    return None


def _check_inputs_are_unchanged(study: Study) -> None:
    for role, source in sources_read(study.config).items():
        with copying_into(study.home.path):
            checksums = source.identity().checksums
        if checksums != study.state().sources[role]:
            raise DataError(
                f"{source.name} has changed since {study.id} began, so its runs could not be compared. "
                "Put the old data back and resume it, or start a new one."
            )
    reference = study.config.pretrain.pinned
    if reference and (backbone := study.state().backbone):
        from txnflow.ops.tracking.model_references import locate_backbone  # may import MLflow

        files = read_manifest(locate_backbone(study.home, reference, study.config.tracking)).files
        if any(files.get(name) != checksum for name, checksum in backbone.items()):
            raise DataError(
                f"pretrain.from: {reference} has become another backbone since {study.id} began, so its runs could "
                "not be compared. Point it back and resume, or start again with a run's id, which never moves."
            )
