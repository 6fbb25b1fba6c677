"""Which Prefect server a command talks to: the user's own if one is configured, else the home's."""

import os
import sys
import tomllib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from txnflow.deployments.embedded import EmbeddedServer
from txnflow.training.errors import TxnflowError
from txnflow.training.store.home import Home
from txnflow.training.store.ports import HOST
from txnflow.training.telemetry import turn_off_telemetry
from txnflow.training.tracking.location import without_secrets

# Prefect's logs still reach its UI. Set the first to INFO to see them in the terminal as well.
_QUIET = {"PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL", "PREFECT_LOGGING_INTERNAL_LEVEL": "CRITICAL"}


@dataclass(frozen=True)
class Connection:
    ui_url: str
    api_url: str


@contextmanager
def connect(home: Home) -> Iterator[Connection]:
    """Inside the block, flows of this process and of its children report to the server.

    Import Prefect only inside it: the embedded server then starts during that import.
    """
    turn_off_telemetry()
    with ExitStack() as stack:
        stack.enter_context(_environment(_QUIET | {name: os.environ[name] for name in _QUIET if name in os.environ}))
        if _may_be_configured() and (connection := _own_server()):
            stack.callback(_flush)
            yield connection
            return
        server = EmbeddedServer(home)
        url = stack.enter_context(server.using())
        settings = {
            "PREFECT_API_URL": f"{url}/api",
            "PREFECT_UI_URL": url,
            "PREFECT_HOME": str(server.folder),
        }
        no_proxy = ",".join(filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), HOST]))
        stack.enter_context(_environment(settings | {"no_proxy": no_proxy}))
        was_imported = "prefect" in sys.modules
        import prefect.settings

        if was_imported:  # it has read the environment already
            updates = {getattr(prefect.settings, name): value for name, value in settings.items()}
            stack.enter_context(prefect.settings.temporary_settings(updates))
        server.wait_until_ready(url)
        stack.callback(_flush)
        yield Connection(url, f"{url}/api")


def _flush() -> None:
    """Prefect sends logs and task states from threads, which it would only flush once the server is gone."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    for worker in (APILogWorker, EventsWorker):
        worker.drain_all(timeout=5)


def _own_server() -> Connection | None:
    from prefect import get_client
    from prefect.settings import get_current_settings

    settings = get_current_settings()
    if not settings.api.url:
        return None
    with get_client(sync_client=True, httpx_settings={"timeout": 10}) as client:
        try:
            client.read_flows(limit=1)  # unlike the health check, it needs the right credentials
        except Exception as error:
            reason = str(error).partition("\n")[0] or type(error).__name__
            raise TxnflowError(
                without_secrets(f"Cannot use the Prefect server at {settings.api.url} ({reason}). ")
                + "Start it, or unset PREFECT_API_URL (prefect config view shows where it is set) "
                "and txnflow will run a server of its own."
            ) from None
    return Connection(without_secrets(settings.ui_url or settings.api.url), without_secrets(settings.api.url))


def _may_be_configured() -> bool:
    """Whether any place that Prefect reads could name a server. Asking Prefect itself takes two seconds."""
    if os.environ.get("PREFECT_API_URL") or os.environ.get("PREFECT_PROFILES_PATH"):
        return True
    profiles = _toml(Path(os.environ.get("PREFECT_HOME") or "~/.prefect").expanduser() / "profiles.toml")
    active = os.environ.get("PREFECT_PROFILE") or profiles.get("active")
    return bool(
        "PREFECT_API_URL" in profiles.get("profiles", {}).get(active, {})
        or _toml(Path("prefect.toml"))
        or "prefect" in _toml(Path("pyproject.toml")).get("tool", {})
        or (Path(".env").is_file() and b"PREFECT_" in Path(".env").read_bytes().upper())
    )


def _toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return {}


@contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    previous = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(previous)
