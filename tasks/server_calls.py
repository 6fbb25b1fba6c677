"""Calls to the Prefect server that outlast an outage or a busy database."""

import time
from collections.abc import Callable
from typing import TypeVar

import httpx
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.settings import temporary_settings

from txnflow.errors import TxnflowError
from txnflow.tasks.observer import raise_if_stopping

T = TypeVar("T")
_PATIENCE_SECONDS = 900
_BUSY_SECONDS = 120
_RETRY_SECONDS = 2


def ask_server(request: Callable[[SyncPrefectClient], T]) -> T:
    """Repeat a request until the server answers, or the flow is asked to stop. Repeating it must do no harm."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            # The client's own retries would hold up a stop for a minute.
            with temporary_settings({"client.max_retries": 0}), get_client(sync_client=True) as client:
                return request(client)
        except httpx.HTTPError as error:
            is_refused = isinstance(error, httpx.HTTPStatusError) and error.response.status_code in range(400, 429)
            if is_refused or time.monotonic() > deadline:
                raise
        raise_if_stopping()
        time.sleep(_RETRY_SECONDS)


def start_flow(call: Callable[[], T]) -> T:
    """Call a flow, and call it again if the server was too busy to create its flow run, in which case nothing ran.

    That request reads and then writes in one transaction. SQLite does not make such a transaction wait for another
    writer but refuses it, so a server on SQLite often answers it with 503 while other flows are running.
    """
    deadline = time.monotonic() + _BUSY_SECONDS
    while True:
        try:
            return call()
        except httpx.HTTPStatusError as error:
            is_busy = error.response.status_code == httpx.codes.SERVICE_UNAVAILABLE
            if not (is_busy and error.request.url.path.endswith("/flow_runs/")):
                raise
        if time.monotonic() > deadline:  # as another type of error, or a parent flow would be called again too
            raise TxnflowError(
                f"The Prefect server's database was too busy to start a flow run for {_BUSY_SECONDS} seconds. "
                "Try again when fewer flows are running, or use a server whose database is PostgreSQL."
            )
        raise_if_stopping()
        time.sleep(_RETRY_SECONDS)
