"""How a command follows the flow that it started, and how a task learns that it should stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from uuid import UUID

from txnflow.errors import Stopped
from txnflow.store.job import LiveStatus
from txnflow.store.runs import Run, StageRecord


class Observer:
    """Receives a flow's progress. This base class ignores it, for flows that a worker or a user's code starts."""

    stop_signal: int | None = None

    def began(self, run: Run) -> None: ...

    def update(self, stage: str, live: LiveStatus) -> None: ...

    def ended(self, stage: str, record: StageRecord) -> None: ...

    def forget(self, stage: str) -> None: ...

    def warn(self, *messages: str) -> None: ...

    def note(self, line: str) -> None: ...


@dataclass
class FlowRunStatus:
    """What is known about the flow run in progress."""

    parent: "FlowRunStatus | None"
    cancelled: threading.Event = field(default_factory=threading.Event)
    handing_over: threading.Event = field(default_factory=threading.Event)
    """Set when this attempt must save and end, so that another worker can go on with the flow run."""
    server_is_reachable: bool = True
    has_reached_home: bool = False
    last_task_id: UUID | None = None
    run: Run | None = None
    """The run that it is working on."""

    def is_cancelled(self) -> bool:
        return self.cancelled.is_set() or bool(self.parent and self.parent.is_cancelled())

    def is_handing_over(self) -> bool:
        return self.handing_over.is_set() or bool(self.parent and self.parent.is_handing_over())


_observer: ContextVar[Observer | None] = ContextVar("observer", default=None)
flow_run_status: ContextVar[FlowRunStatus | None] = ContextVar("flow_run_status", default=None)
_other_stop_signal: ContextVar[Callable[[], int | None]] = ContextVar("other_stop_signal", default=lambda: None)


@contextmanager
def observing(new_observer: Observer) -> Iterator[None]:
    token = _observer.set(new_observer)
    try:
        yield
    finally:
        _observer.reset(token)


@contextmanager
def also_stopping_on(other_signal: Callable[[], int | None]) -> Iterator[None]:
    earlier_signal = _other_stop_signal.get()
    token = _other_stop_signal.set(lambda: other_signal() or earlier_signal())
    try:
        yield
    finally:
        _other_stop_signal.reset(token)


def observer() -> Observer:
    return _observer.get() or Observer()


def stop_signal() -> int | None:
    """The signal that the command received. A cancellation in Prefect, or a handover, counts as SIGTERM."""
    status = flow_run_status.get()
    cancellation = signal.SIGTERM if status and (status.is_cancelled() or status.is_handing_over()) else None
    return observer().stop_signal or cancellation or _other_stop_signal.get()()


def raise_if_stopping() -> None:
    if signal_number := stop_signal():
        raise Stopped(signal_number)
