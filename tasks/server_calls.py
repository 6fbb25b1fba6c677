"""Calls to the Prefect server that outlast an outage."""

import time
from collections.abc import Callable
from typing import TypeVar

import httpx
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.settings import temporary_settings

from txnflow.tasks.observer import raise_if_stopping

T = TypeVar("T")
_PATIENCE_SECONDS = 900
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
