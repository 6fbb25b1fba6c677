"""The course of a search: the config as it is, then Optuna's proposals, then fresh seeds for it and the leader."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from statistics import median

import numpy as np

from txnflow.config.targets import direction
from txnflow.errors import ConfigError, DamagedError, DataError, DivergedError, TxnflowError
from txnflow.evaluation.report.wording import MODEL_NAMES, metric_name, number
from txnflow.evaluation.results import ValidationFigures
from txnflow.pipeline.scheduler import stages_at_once
from txnflow.pipeline.study.scheduler import Trainer, run_trials
from txnflow.pipeline.study.trials import FailedTrial, as_overrides, with_overrides
from txnflow.pipeline.tuning import sampling
from txnflow.pipeline.tuning.curves import validation_curve
from txnflow.pipeline.tuning.space import Settings, configured
from txnflow.pipeline.tuning.state import (
    PlannedTrial,
    Search,
    SearchResults,
    SearchState,
    SearchTrial,
    SearchVerdict,
    config_of,
)
from txnflow.pipeline.tuning.verdict import FEWEST_SEEDS, judge
from txnflow.store.files import digest
from txnflow.store.graph import node_name
from txnflow.store.runs import Run, StageRecord

_FRESH_SEEDS = 3
_MAX_FRESH_SEEDS = 10
_MAX_SHARE_FOR_SEEDS = 0.4
"""Of the budget."""
_MARGIN_FOR_SEEDS = 1.15
_CLOSING_SECONDS = 4
"""For stopping the last trials, and writing the results."""
_SAVE_SECONDS = 3
"""A kill loses the record of at most so much spent time."""
_POLL_SECONDS = 0.4
_BUCKET_POLL_SECONDS = 3
_MAX_START_SECONDS = 120
_TRIALS_ON_A_POOL = 4


class Tuner:
    """It holds the search's state, and stores it at every change. Use it inside `search.working()`."""

    def __init__(self, search: Search, train: Trainer, note: Callable[[str], None] = lambda line: None) -> None:
        self._search = search
        self._train = train
        self._note = note
        self._state = state = search.state()
        self._finetune = node_name("finetune", state.target)
        runtime = search.config.runtime
        is_on_a_pool = runtime.parallel == "auto" and runtime.work_pool_of(self._finetune)
        self._at_once = _TRIALS_ON_A_POOL if is_on_a_pool else stages_at_once(runtime)
        self._started: set[str] = set()
        self._polled: dict[str, float] = {}
        self._has_tried_everything = False
        self._tried = {self._fingerprint(trial.settings if trial.number else {}) for trial in state.searched}
        waited = (datetime.now(UTC) - search.record().created).total_seconds()
        # A new search has spent the time in which its command started Prefect.
        spent = state.spent_seconds or (waited if 0 < waited < _MAX_START_SECONDS else 0)
        self._origin = time.monotonic() - spent

    @property
    def spent(self) -> float:
        """In seconds, over all attempts at the search. The time between two attempts does not count."""
        return time.monotonic() - self._origin

    @contextmanager
    def keeping_time(self) -> Iterator[None]:
        done = threading.Event()

        def try_saving() -> None:
            with suppress(TxnflowError, OSError):  # the next trial's record fails on it, if it lasts
                self._save()

        def save_until_done() -> None:
            while not done.wait(_SAVE_SECONDS):
                try_saving()

        saver = threading.Thread(target=save_until_done, daemon=True)
        saver.start()
        try:
            yield
        finally:
            done.set()
            saver.join()
            try_saving()

    def run(self) -> SearchResults:
        state = self._state
        if not state.repeats:
            # Alone, since it builds the stages that the others would only wait for.
            self._run_trials(lambda: self._next_unfinished(state.history[:1]))
            self._run_trials(lambda: self._next_unfinished(state.history) or self._next_proposal())
        self._run_trials(lambda: self._next_unfinished(state.repeats) or self._next_seed())
        verdict = self._verdict()
        self._save()
        best = 0 if verdict.outcome == "worse" else verdict.trial
        return SearchResults(best=best, verdict=verdict, importance=sampling.importance(state))

    def _run_trials(self, next_trial: Callable[[], PlannedTrial | None]) -> None:
        run_trials(self._search, self._train, self._at_once, next_trial, self._record_end, self._should_stop)

    def _save(self) -> None:
        with self._search.editing_state() as stored:
            assert isinstance(stored, SearchState)
            stored.spent_seconds = self._state.spent_seconds = self.spent
            stored.metric = self._state.metric
            stored.examples = self._state.examples
            stored.history = [trial.model_copy() for trial in self._state.history]

    # Starting trials

    def _next_unfinished(self, trials: list[SearchTrial]) -> PlannedTrial | None:
        for trial in trials:
            if trial.is_unfinished and trial.title not in self._started:
                self._started.add(trial.title)
                if trial.state == "waiting":
                    trial.started = self.spent
                trial.state = "running"
                planned = self._planned(trial)
                if not self._is_out_of_time(trial):
                    self._save()
                    return planned
                self._record_end(planned, None)
        return None

    def _next_proposal(self) -> PlannedTrial | None:
        """None at a limit, or when every valid combination has been tried."""
        state = self._state
        if self._has_tried_everything or len(state.searched) >= (state.max_trials or math.inf):
            return None
        quickest = min((trial.seconds for trial in state.completed if trial.number), default=0)
        if self._seconds_to_search() <= quickest:
            return None
        for settings in sampling.proposals(state, self._search.config.seed):
            with suppress(ConfigError):  # values that are valid one by one may not go together
                if (fingerprint := self._fingerprint(settings)) not in self._tried:
                    self._tried.add(fingerprint)
                    state.history.append(SearchTrial(number=len(state.history), settings=settings))
                    return self._next_unfinished(state.history)
        self._has_tried_everything = True
        return None

    def _fingerprint(self, settings: Settings) -> str:
        config = configured(self._search.config, self._state.target, settings).for_task(self._state.target)
        return digest(config.model_dump(mode="json", exclude={"targets"}))

    def _planned(self, trial: SearchTrial) -> PlannedTrial:
        state = self._state
        config = config_of(self._search.config, state, trial)
        if trial.seed is not None:
            # A backbone and a LightGBM that both share favour neither, and are not worth training again.
            seeds = {"finetune.seed": trial.seed} | ({} if state.leader_shares_the_backbone else {"seed": trial.seed})
            config = configured(config, state.target, seeds)
        if self._at_once > 1 and trial is not state.history[0]:
            config = with_overrides(config, ["runtime.parallel=1"])
        return PlannedTrial(trial, state.target, config)

    def _next_seed(self) -> PlannedTrial | None:
        """A search that its budget ended spends the rest on more seeds, which narrow the interval."""
        state = self._state
        seeds = len(state.repeats) // 2
        has_more_trials = len(state.searched) < (state.max_trials or math.inf)
        was_ended_by_budget = has_more_trials and self.spent > (state.budget_seconds or math.inf) / 2
        if not self._has_challenger() or seeds >= (_MAX_FRESH_SEEDS if was_ended_by_budget else _FRESH_SEEDS):
            return None
        if self._seconds_for(max(1, FEWEST_SEEDS - seeds)) > self._seconds_left():
            return None
        assert state.leader
        seed = (self._search.config.for_finetuning(state.target).seed + 1 + seeds) % 2**31
        pair = (state.history[0], state.leader)
        state.history += [SearchTrial(number=trial.number, settings=trial.settings, seed=seed) for trial in pair]
        return self._next_unfinished(state.repeats)

    def _has_challenger(self) -> bool:
        """Whether a trial is ahead of the config as it is."""
        defaults = self._state.history[0]
        return defaults.state == "completed" and self._state.leader is not defaults

    # The budget

    def _seconds_left(self) -> float:
        return (self._state.budget_seconds or math.inf) - _CLOSING_SECONDS - self.spent

    def _seconds_to_search(self) -> float:
        """What is left once the time for fresh seeds is set aside."""
        counts = range(FEWEST_SEEDS, _FRESH_SEEDS + 1) if self._has_challenger() else ()
        needs = [_MARGIN_FOR_SEEDS * self._seconds_for(seeds) for seeds in counts]
        most = _MAX_SHARE_FOR_SEEDS * (self._state.budget_seconds or 0)
        return self._seconds_left() - max((seconds for seconds in needs if seconds <= most), default=0)

    def _seconds_for(self, seeds: int) -> float:
        """An estimate of how long the repeats with so many seeds take."""
        state = self._state
        assert state.leader
        if measured := [trial.seconds for trial in state.repeats if trial.state == "completed"]:
            seconds = median(measured)
        elif state.leader_shares_the_backbone:  # the first trial's time includes the stages that all share
            seconds = (state.leader.seconds + median(trial.seconds for trial in state.completed if trial.number)) / 2
        else:
            seconds = max(trial.seconds for trial in state.completed)
        return seconds * math.ceil(2 * seeds / self._at_once)

    def _is_out_of_time(self, trial: SearchTrial) -> bool:
        if trial.seed is not None:
            return self._seconds_left() <= 0
        return trial.number > 0 and self._seconds_to_search() <= 0

    # Ending trials

    def _should_stop(self, planned: PlannedTrial) -> bool:
        trial = planned.record
        if self._is_out_of_time(trial):
            return True
        pause = _BUCKET_POLL_SECONDS if self._search.home.uri else _POLL_SECONDS
        if self.spent < self._polled.get(trial.title, 0) + pause:
            return False
        self._polled[trial.title] = self.spent
        return self._prune_if_behind(trial)

    def _prune_if_behind(self, trial: SearchTrial) -> bool:
        if not trial.number or trial.seed is not None:
            return False
        curve = self._curve(trial, unless="reused")
        if len(curve) <= len(trial.curve):
            return False
        length = sampling.falls_behind_at(self._state, curve, checked=len(trial.curve))
        trial.curve = curve[:length]
        if length:
            trial.reason = f"It was behind the median after {length} validations."
            trial.state = "pruned"
            trial.ended = self.spent
            self._save()
        return bool(length)

    def _curve(self, trial: SearchTrial, unless: str | None = None) -> list[float]:
        """`unless` is a status of its finetune stage."""
        home = self._search.home
        stage = StageRecord()
        if run_id := self._search.state().trials.get(trial.title):
            with suppress(DamagedError):  # its run was deleted, and is about to be replaced
                stage = Run(home, run_id).record().stages[self._finetune]
        if not stage.key or stage.status == unless or not self._state.metric:
            return []
        return validation_curve(
            home, home.stage_folder(self._finetune, stage.key), self._state.target, self._state.metric
        )

    def _record_end(self, planned: PlannedTrial, outcome: ValidationFigures | FailedTrial | None) -> None:
        trial = planned.record
        if self._at_once == 1 and trial.is_unfinished:  # so that the search does not depend on when it last looked
            self._prune_if_behind(trial)
        if trial.state != "pruned":
            self._settle(trial, outcome)
        trial.ended = self.spent
        self._save()
        self._note(self._describe(trial))

    def _settle(self, trial: SearchTrial, outcome: ValidationFigures | FailedTrial | None) -> None:
        state = self._state
        if outcome is None:
            trial.reason = "The budget ran out."
            trial.state = "stopped"
        elif problem := self._problem_with(trial, outcome):
            error = outcome.error if isinstance(outcome, FailedTrial) else None
            if trial is state.history[0] and not isinstance(error, DivergedError):  # other settings would not help
                raise error or DataError(problem)
            trial.reason = problem
            trial.state = "failed"
        elif isinstance(outcome, ValidationFigures):
            state.metric = outcome.metric
            state.examples = state.examples or outcome.examples
            trial.value = outcome.value
            trial.selected = outcome.selected
            trial.curve = self._curve(trial)
            trial.state = "completed"

    def _problem_with(self, trial: SearchTrial, outcome: ValidationFigures | FailedTrial) -> str | None:
        if isinstance(outcome, FailedTrial):
            return outcome.reason
        if outcome.value is None:
            return f"Validation has too few labels to give a {metric_name(outcome.metric)}. Lengthen split.validation."
        if trial.seed is None and self._state.examples not in (None, outcome.examples):
            return "Its settings changed the validation examples, so its figure cannot be compared."
        return None

    def _describe(self, trial: SearchTrial) -> str:
        state = self._state
        changes = " ".join(as_overrides(state.changes(trial))) or "the config as it is"
        if trial.state != "completed":
            return f"{trial.title}: {trial.state}. {trial.reason} ({changes})"
        figure = f"{metric_name(str(state.metric))} {number(trial.value, 4)} with {MODEL_NAMES[str(trial.selected)]}"
        return f"{trial.title}: {figure}{', the best so far' if trial is state.leader else ''} ({changes})"

    # The verdict

    def _verdict(self) -> SearchVerdict:
        state = self._state
        defaults = state.history[0]
        leader = state.leader
        if leader is None:
            raise DataError(f"No trial gave a result. With the config as it is: {defaults.reason}")
        challengers = sum(trial.state in ("completed", "pruned") for trial in state.searched[1:])
        if defaults.state != "completed" or not challengers:
            return SearchVerdict(outcome="unknown", trial=leader.number)
        if leader is defaults:
            return SearchVerdict(outcome="tie", trial=0, value=0)
        pairs = list(zip(state.repeats[::2], state.repeats[1::2], strict=True))
        if any((old.state, new.state) == ("completed", "failed") for old, new in pairs):
            return SearchVerdict(outcome="worse", trial=leader.number)
        repeated = [
            self._merits(new) - self._merits(old) for old, new in pairs if old.state == new.state == "completed"
        ]
        return judge(leader.number, self._merits(leader) - self._merits(defaults), repeated, challengers)

    def _merits(self, trial: SearchTrial) -> np.ndarray:
        """Its figure, and then that on each resample. If its stages have been deleted, they are built again."""
        outcomes: list[ValidationFigures | FailedTrial] = []
        waiting = iter([self._planned(trial)])
        run_trials(self._search, self._train, 1, lambda: next(waiting, None), lambda _, ended: outcomes.append(ended))
        [figures] = outcomes
        if isinstance(figures, FailedTrial):
            raise TxnflowError(f"The results of {trial.title} were deleted, and it now fails. {figures.reason}")
        return direction(figures.metric) * np.array([figures.value, *figures.resampled], float)
