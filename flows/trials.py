"""What the flows of a study and a search share: finding theirs again, and running a trial as a training subflow."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from prefect.exceptions import CancelledRun
from prefect.runtime import flow_run

from txnflow.errors import ConfigError, Stopped
from txnflow.flows.lifecycle import name_flow_run, supervised
from txnflow.flows.placement import prepare_pools
from txnflow.flows.training import train
from txnflow.pipeline.child import StopSignal
from txnflow.pipeline.fork_server import sharing_imports
from txnflow.pipeline.study.state import Study, all_studies
from txnflow.store.home import Home
from txnflow.store.job import LiveStatus
from txnflow.store.runs import Run, StageRecord
from txnflow.tasks.attempts import run_task
from txnflow.tasks.observer import Observer, also_stopping_on, observer, observing, stop_signal

S = TypeVar("S", bound=Study)


def find_or_create(
    kind: type[S], home: Home, run: str | None, config: str | None, options: list[object], create: Callable[[], S]
) -> S:
    """`options` are the flow's other parameters for a new one."""
    if (config is None) == (run is None) or (run and any(options)):
        raise ConfigError("Give either `config`, with any `overrides` and other options, or `run` alone.")
    if run:
        return kind.open(home, run)
    if flow_run.run_count > 1:  # a retry from Prefect continues the same one
        for earlier in all_studies(home):
            if flow_run.id in earlier.record().flow_runs:
                return kind(home, earlier.id)
    return create()


@contextmanager
def working_on_trials(study: Study) -> Iterator[None]:
    prepare_pools(study.home, study.config)
    with supervised(study.home, study.config.runtime.lease), study.working(), sharing_imports():
        with study.editing() as record:
            if flow_run.id not in record.flow_runs:
                record.flow_runs.append(flow_run.id)
        name_flow_run(f"{study.config.name} {study.id}")
        yield


def train_trial(title: str, run: Run, is_unwanted: StopSignal) -> None:
    """The subflow is inside a task, where Prefect does not identify it by the order of the calls."""

    def work() -> None:
        try:
            train(run=run.id, home=str(run.home), register_model=False)
        except CancelledRun:
            raise Stopped(stop_signal() or signal.SIGTERM) from None

    with also_stopping_on(is_unwanted), _TrialObserver(title, observer()).shown():
        run_task(title, f"Run {run.id}.", work, retries=0)


class _TrialObserver(Observer):
    """Shows only the stages that are being computed, under the trial's title, since trials run side by side."""

    def __init__(self, title: str, outer: Observer) -> None:
        self._title = title
        self._outer = outer
        self._stages: set[str] = set()

    @contextmanager
    def shown(self) -> Iterator[None]:
        try:
            with observing(self):
                yield
        finally:
            for stage in self._stages:
                self._outer.forget(f"{self._title}: {stage}")

    @property
    def stop_signal(self) -> int | None:  # type: ignore[override]
        return self._outer.stop_signal

    def update(self, stage: str, live: LiveStatus) -> None:
        self._stages.add(stage)
        self._outer.update(f"{self._title}: {stage}", live)

    def ended(self, stage: str, record: StageRecord) -> None:
        self._outer.forget(f"{self._title}: {stage}")

    def warn(self, *messages: str) -> None:
        self._outer.warn(*messages)
