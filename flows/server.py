"""The embedded Prefect server's own process: `python -m txnflow.flows.server FOLDER SOCKET`.

It is Prefect's full server, with its scheduler and UI, started without the work that a home has already done.
"""

import asyncio
import gc
import os
import re
import socket
import sys
import threading
import time
from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from txnflow.flows.connection import EmbeddedServer
from txnflow.flows.login import LOGIN_PATH, requiring_login, using_secret
from txnflow.store.files import write_text
from txnflow.store.home import HOST, Home


def serve(home: Home, listener: socket.socket, secret: str) -> None:
    folder = EmbeddedServer(home).folder
    version_file = folder / "migrated-by.txt"
    installed = version("prefect")
    migrated_by = version_file.read_text() if version_file.exists() else None
    if migrated_by is None:  # a first migration that was interrupted cannot be continued
        for leftover in folder.glob("prefect.db*"):
            leftover.unlink()
    os.environ.update(_settings(folder, listener.getsockname()[1], secret, migrate=migrated_by != installed))

    server = None

    def end() -> None:
        if server and (server.started or migrated_by not in (None, installed)):  # never cut an upgrade short
            server.should_exit = True
        else:
            os._exit(0)

    threading.Thread(target=_end_when_unused, args=(EmbeddedServer(home), end), daemon=True).start()
    gc.disable()  # the imports make no garbage, and looking for it is a fifth of their time
    import uvicorn

    server = uvicorn.Server(uvicorn.Config(_app(home, secret), log_level="warning", timeout_graceful_shutdown=1))
    gc.freeze()
    gc.set_threshold(100_000)
    gc.enable()

    async def run() -> None:
        serving = asyncio.create_task(server.serve([listener]))
        while not server.started and not serving.done():
            await asyncio.sleep(0.02)
        if server.started and migrated_by != installed:
            write_text(version_file, installed)
        await serving
        os._exit(0 if server.started else 1)  # everything is saved, and unloading Prefect would take another second

    asyncio.run(run())


def _settings(folder: Path, port: int, secret: str, migrate: bool) -> dict[str, str]:
    return {
        "PREFECT_HOME": str(folder),
        # Relative to the working folder, so that no character of the home's path needs escaping.
        "PREFECT_SERVER_DATABASE_CONNECTION_URL": "sqlite+aiosqlite:///prefect.db",
        "PREFECT_SERVER_DATABASE_MIGRATE_ON_START": str(migrate),
        "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
        "PREFECT_MEMOIZE_BLOCK_AUTO_REGISTRATION": "false",  # it would import every installed integration
        "PREFECT_SERVER_API_PORT": str(port),
        "PREFECT_SERVER_API_AUTH_STRING": secret,  # whoever can call the API can run code as the home's owner
        # By default any web page that the user opens may call the API.
        "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": f"http://{HOST}:{port}",
        "PREFECT_SERVER_UI_ENABLED": "false",
        "PREFECT_SERVER_UI_API_URL": "/api",
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(folder / "ui"),
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    }


def _app(home: Home, secret: str) -> Callable[..., Any]:
    """The API, which checks the secret itself, the reports, and the UI, whose files hold no data.

    The UI is set up only when someone first opens it, since that copies its files.
    """
    import prefect.server.api.server as prefect_server
    from prefect.settings import PREFECT_SERVER_UI_ENABLED, temporary_settings
    from starlette.responses import FileResponse, PlainTextResponse, RedirectResponse

    api = prefect_server.create_app()
    # Prefect's services call it again to get this app from its cache, and computing the key takes 0.2 s each time.
    prefect_server.create_app = lambda *_, **__: api

    @cache
    def ui() -> Callable[..., Any]:
        with temporary_settings({PREFECT_SERVER_UI_ENABLED: True}):
            return prefect_server.create_ui_app(ephemeral=False)

    def report(run_id: str) -> Callable[..., Any]:
        """A page cannot link to a file, so the report artifacts link here."""
        path = home.path / ("studies" if run_id.startswith(("study-", "tune-")) else "runs") / run_id / "report.html"
        if not path.is_file():
            return PlainTextResponse(f"Run {run_id} has no report any more.", 404)
        return FileResponse(path, headers={"Content-Security-Policy": "sandbox allow-scripts"})

    async def app(scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] != "http" or scope["path"].startswith("/api/"):
            await api(scope, receive, send)
        elif match := re.fullmatch(r"/reports/([\w-]+)", scope["path"]):
            await requiring_login(report(match[1]), secret)(scope, receive, send)
        elif scope["path"] == LOGIN_PATH:
            await requiring_login(api, secret)(scope, receive, send)
        elif _is_link_to_old_ui(scope["path"]):
            await RedirectResponse(f"/v2{scope['path']}")(scope, receive, send)
        else:
            await ui()(scope, receive, send)

    return app


def _is_link_to_old_ui(path: str) -> bool:
    """While Prefect has two UIs, its links to runs and deployments lead to the deprecated one."""
    return version("prefect").startswith("3.9.") and path.startswith(("/runs/flow-run/", "/deployments/deployment/"))


def _end_when_unused(embedded: EmbeddedServer, end: Callable[[], None]) -> None:
    users = embedded.users
    try:
        # The lock is kept until the process exits, so that the next user waits and then starts a new server.
        while not users.acquire():
            time.sleep(0.05)
        (embedded.folder / ".ending").touch()
    finally:
        end()


if __name__ == "__main__":
    served_home = Home(Path(sys.argv[1]).parent)
    with using_secret(served_home) as home_secret:
        serve(served_home, socket.socket(fileno=int(sys.argv[2])), home_secret)
