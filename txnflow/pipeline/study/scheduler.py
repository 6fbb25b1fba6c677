"""Running the trials of a study or a search side by side, and stopping those that are no longer wanted."""

import signal
import threading
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextvars import copy_context
from typing import Any, TypeVar

from txnflow.errors import Stopped
from txnflow.pipeline.child import StopSignal
from txnflow.pipeline.study.state import Study
from txnflow.pipeline.study.trials import AnyTrial, ensure_trial
from txnflow.store.runs import Run

T = TypeVar("T", bound=AnyTrial[Any])
Trainer = Callable[[str, Run, StopSignal], object]
"""It takes the run of the trial with this title through its stages. On the signal it saves, and raises Stopped."""
_POLL_SECONDS = 0.25


def run_trials(
    study: Study,
    train: Trainer,
    at_once: int,
    next_trial: Callable[[], T | None],
    on_end: Callable[[T, Any], None],
    should_stop: Callable[[T], bool] = lambda trial: False,
) -> None:
    """Go on until no trial is running and there is no next one. After an error the others save and stop.

    `on_end` gets what `ensure_trial` gives, or None if `should_stop` ended the trial. All three run on this thread.
    """
    running: dict[Future[Any], tuple[T, threading.Event]] = {}

    def work(trial: T, stop: threading.Event) -> Any:
        def stop_signal() -> int | None:
            return signal.SIGTERM if stop.is_set() else None

        try:
            return ensure_trial(study, trial, lambda run: train(trial.title, run, stop_signal))
        except Stopped:
            if stop.is_set():
                return None
            raise

    with ThreadPoolExecutor(at_once, "trial") as pool:
        try:
            while True:
                while len(running) < at_once and (trial := next_trial()):
                    stop = threading.Event()
                    running[pool.submit(copy_context().run, work, trial, stop)] = trial, stop
                if not running:
                    return
                for future in wait(running, _POLL_SECONDS, FIRST_COMPLETED).done:
                    ended, _ = running.pop(future)
                    on_end(ended, future.result())
                for trial, stop in running.values():
                    if not stop.is_set() and should_stop(trial):
                        stop.set()
        finally:
            for _, stop in running.values():
                stop.set()
