"""The login of a home's servers. They listen on 127.0.0.1, which every user of the machine can reach.

It is HTTP Basic authentication. Prefect's and MLflow's clients support it, and a browser sends it only to the port
that asked for it, whereas a cookie would go to every port.
"""

import base64
import hmac
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from filelock import FileLock
from starlette.datastructures import Headers
from starlette.responses import HTMLResponse, PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from txnflow.errors import TxnflowError
from txnflow.store.files import Lock, replacing
from txnflow.store.home import Home

# A browser repeats a login unasked only below the folder of the page that asked for it. So this page is in a folder
# of its own, and another site cannot make the browser log in to Prefect's /api.
LOGIN_PATH = "/txnflow/login"
# Prefect's UI keeps its login in local storage.
_LOGIN_PAGE = """<!doctype html><title>txnflow</title><script>
localStorage.setItem("prefect-password", "{credentials}");
location.replace(location.origin + "/" + location.search);
</script>"""
_REFUSAL = "To log in, run `txnflow ui`, or give the USER:PASSWORD that is in the home's file `secret`."


def secret_file(home: Home) -> Path:
    return home.path / "secret"


@contextmanager
def using_secret(home: Home) -> Iterator[str]:
    """The home's `USER:PASSWORD`. It stays the same for as long as any process uses it, and is then replaced.

    A browser tab goes on sending it after a server has ended, when any user may listen on that port.
    """
    path = secret_file(home)
    users = Lock(path.with_name(".secret-users.lock"))
    try:
        with FileLock(path.with_name(".secret.lock")):
            if users.acquire() or not path.exists():
                with replacing(path, durable=False) as temporary:
                    temporary.touch(mode=0o600)
                    temporary.write_text(f"txnflow:{secrets.token_urlsafe(32)}")
                users.release()
            users.acquire(shared=True)
        if not os.access(path, os.R_OK):
            raise TxnflowError(
                f"Another user is running the servers of the home {home}, and their login is private. "
                "To share a home, set PREFECT_API_URL to a server that all of you use."
            )
        yield path.read_text()
    finally:
        users.release()


def login_link(url: str, secret: str) -> str:
    """A link that logs a browser in, and leads on to the front page at `url`."""
    parts = urlsplit(url)
    return parts._replace(netloc=f"{secret}@{parts.netloc}", path=LOGIN_PATH).geturl()


def requiring_login(app: ASGIApp, secret: str) -> ASGIApp:
    credentials = base64.b64encode(secret.encode()).decode()

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await app(scope, receive, send)
        headers = Headers(scope=scope)
        answer = app
        if "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host"):
            answer = PlainTextResponse("Another site's page may not use this server.", 403)
        elif not hmac.compare_digest(headers.get("authorization", "").encode(), f"Basic {credentials}".encode()):
            answer = PlainTextResponse(_REFUSAL, 401, {"WWW-Authenticate": 'Basic realm="txnflow"'})
        elif scope["path"] == LOGIN_PATH:
            answer = HTMLResponse(_LOGIN_PAGE.format(credentials=credentials), headers={"Cache-Control": "no-store"})
        await answer(scope, receive, send)

    return guarded
