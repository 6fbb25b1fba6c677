"""What all of txnflow's tasks share: when they retry, how they stop, and what Prefect's UI shows of them."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from prefect import State, get_run_logger, task
from prefect.artifacts import create_markdown_artifact, create_table_artifact
from prefect.cache_policies import NO_CACHE
from prefect.context import TaskRunContext
from prefect.states import Cancelled, Completed

from txnflow.errors import Stopped
from txnflow.store.job import LiveStatus
from txnflow.tasks.observer import flow_run_status, observer, stop_signal

T = TypeVar("T")
_RETRY_DELAY_SECONDS = 1
_LOG_EVERY_SECONDS = 30


def run_task(
    name: str,
    description: str,
    work: Callable[[], T],
    retries: int,
    state_name: Callable[[T], str | None] = lambda _: None,
) -> T:
    """Run `work` as a Prefect task. Only a retryable failure is tried again; a stop reads as Cancelled."""
    outcome: list[T | Stopped] = []

    # The store decides what is reused: a cached result could name files that are gone.
    @task(
        name=name,
        task_run_name=name,
        description=description,
        cache_policy=NO_CACHE,
        persist_result=False,
        retries=retries,
        retry_delay_seconds=_RETRY_DELAY_SECONDS,
        retry_condition_fn=_is_retryable,
    )
    def attempt() -> State:
        if (watch := flow_run_status.get()) and (context := TaskRunContext.get()):
            watch.last_task = context.task_run.id
        try:
            if number := stop_signal():
                raise Stopped(number)
            result = work()
        except Stopped as stop:
            outcome.append(stop)
            return Cancelled(message=str(stop))
        outcome.append(result)
        return Completed(name=state_name(result) or "Completed")

    state = attempt(return_state=True)
    if not outcome:
        state.result()  # raises what the last attempt raised
    if isinstance(outcome[0], Stopped):
        raise outcome[0]
    return outcome[0]


def reporter(name: str) -> Callable[[LiveStatus], None]:
    """Passes progress to the command's display, and now and then to Prefect's log."""
    logger, watcher, logged_at = get_run_logger(), observer(), time.monotonic()

    def report(live: LiveStatus) -> None:
        nonlocal logged_at
        watcher.update(name, live)
        if time.monotonic() - logged_at > _LOG_EVERY_SECONDS:
            logged_at = time.monotonic()
            logger.info("%.0f%% %s", 100 * live.done / (live.total or 1), live.doing)

    return report


def warner() -> Callable[[str], None]:
    """A function that warns in the terminal and in Prefect's log, from any thread."""
    logger, watcher = get_run_logger(), observer()

    def warn(message: str) -> None:
        watcher.warn(message)
        logger.warning("%s", message)

    return warn


def _is_retryable(task: Any, task_run: Any, state: State) -> bool:
    if not getattr(state.data, "retryable", False):
        return False
    observer().warn(f"{state.data} Trying {task.name} again.")
    return True


def publish_table(name: str, subject: str, description: str, rows: list[dict[str, Any]]) -> None:
    """Cells are shown as plain text. The description is Markdown, so keep the user's words out of it."""
    with _publishing() as can_publish:
        if can_publish:
            create_table_artifact(rows, key=artifact_key(name, subject), description=description)


def publish_markdown(name: str, subject: str, description: str, markdown: str) -> None:
    with _publishing() as can_publish:
        if can_publish:
            create_markdown_artifact(markdown, key=artifact_key(name, subject), description=description)


def artifact_key(name: str, subject: str) -> str:
    """Prefect lists the artifacts of one key as versions, and allows only these characters."""
    return re.sub(r"[^a-z0-9]+", "-", f"{name}-{subject}".lower()).strip("-")


def figure(value: float | None) -> str:
    return "undefined" if value is None else f"{value:.4f}"


@contextmanager
def _publishing() -> Iterator[bool]:
    """The work is done and stored: a server that is away must not undo it."""
    watch = flow_run_status.get()
    try:
        yield watch is None or watch.server_answers
    except Exception as error:
        warner()(f"An artifact did not reach Prefect ({type(error).__name__}). The run is not affected.")
