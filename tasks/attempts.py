"""What all of txnflow's tasks share: when they retry, how they stop, and what Prefect's UI shows of them."""

import re
import time
from collections.abc import Callable, Sequence
from itertools import chain, repeat
from typing import Any, TypeVar
from uuid import UUID

from prefect import State, get_run_logger, task
from prefect.artifacts import create_markdown_artifact, create_table_artifact
from prefect.cache_policies import NO_CACHE
from prefect.runtime import task_run
from prefect.states import Cancelled, Completed

from txnflow.errors import Stopped, TransientError
from txnflow.store.job import LiveStatus
from txnflow.tasks.observer import flow_run_status, observer, raise_if_stopping

T = TypeVar("T")
_BACK_OFF_SECONDS = (15, 75, 300)
"""The first two, which are the default number of retries, outlast a database's restart or failover."""
_LOG_EVERY_SECONDS = 30


def run_task(
    name: str,
    description: str,
    work: Callable[[], T],
    retries: int,
    state_name: Callable[[T], str] = lambda _: "Completed",
    after: Sequence[State] = (),
    on_completion: Callable[[State], None] = lambda _: None,
) -> T:
    """Run `work` as a Prefect task. Only a retryable failure is tried again, and a stop shows as Cancelled.

    `after` has the final states of the tasks that it depends on, as `on_completion` received them.
    """
    outcome: list[T | Stopped] = []
    back_offs = chain(_BACK_OFF_SECONDS, repeat(_BACK_OFF_SECONDS[-1]))
    retry_at = 0.0

    def is_retryable(task: Any, task_run: Any, state: State) -> bool:
        nonlocal retry_at
        error = state.data
        if not isinstance(error, TransientError):
            return False
        pause = next(back_offs) if error.backs_off else 0
        retry_at = time.monotonic() + pause
        observer().warn(f"{error} Trying {name} again{f' in {pause} seconds' if pause else ''}.")
        return True

    # The store decides what is reused: a cached result could name files that are gone.
    @task(
        name=name,
        task_run_name=name,
        description=description,
        cache_policy=NO_CACHE,
        persist_result=False,
        retries=retries,
        retry_delay_seconds=1,
        retry_condition_fn=is_retryable,
    )
    def attempt() -> State:
        if status := flow_run_status.get():
            status.last_task_id = UUID(task_run.id)
        try:
            raise_if_stopping()
            while time.monotonic() < retry_at:  # Prefect's own delay is fixed beforehand, and a stop cannot end it
                time.sleep(0.1)
                raise_if_stopping()
            result = work()
        except Stopped as stop:
            outcome.append(stop)
            return Cancelled(message=str(stop))
        outcome.append(result)
        return Completed(name=state_name(result))

    state = attempt(return_state=True, wait_for=list(after))
    if not outcome:
        state.result()  # raises what the last attempt raised
    if isinstance(outcome[0], Stopped):
        raise outcome[0]
    on_completion(state)
    return outcome[0]


def progress_callback(name: str) -> Callable[[LiveStatus], None]:
    """A function that passes progress to the command's display, and now and then to Prefect's log."""
    logger = get_run_logger()
    display = observer()
    logged_at = time.monotonic()

    def report(live: LiveStatus) -> None:
        nonlocal logged_at
        display.update(name, live)
        if time.monotonic() - logged_at > _LOG_EVERY_SECONDS:
            logged_at = time.monotonic()
            logger.info("%.0f%% %s", 100 * live.done / (live.total or 1), live.doing)

    return report


def warn(*messages: str) -> None:
    """Warn in the terminal and in Prefect's log."""
    for message in messages:
        observer().warn(message)
        get_run_logger().warning("%s", message)


def publish_artifact(name: str, subject: str, description: str, content: str | list[dict[str, Any]]) -> None:
    """Show Markdown, or a table of plain text, in Prefect's UI. Keep users' text out of the Markdown description."""
    status = flow_run_status.get()
    if status and not status.server_is_reachable:
        return
    # Prefect lists the artifacts of one key as versions, and allows only these characters.
    key = re.sub(r"[^a-z0-9]+", "-", f"{name}-{subject}".lower()).strip("-")
    create: Callable[..., object] = create_markdown_artifact if isinstance(content, str) else create_table_artifact
    try:
        create(content, key=key, description=description)
    except Exception as error:  # the work is done and stored, and an unreachable server must not undo it
        warn(f"An artifact did not reach Prefect ({type(error).__name__}). The run is not affected.")


def format_score(value: float | None) -> str:
    return "undefined" if value is None else f"{value:.4f}"
