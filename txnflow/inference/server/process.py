"""The server as a process: its socket, uvicorn's thread, and the order in which they start and stop."""

import gc
import ipaddress
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import NoReturn

import uvicorn

from txnflow.errors import ConfigError
from txnflow.inference.server.connections import LimitedConnection
from txnflow.inference.server.engine import UPKEEP_SECONDS, Engine
from txnflow.inference.server.micro_batcher import MicroBatcher
from txnflow.inference.server.routes import TOKEN_ENV, Application

_SHUTDOWN_SECONDS = 20


def serve(host: str, port: int, start: Callable[[], Engine], on_ready: Callable[[str, Engine], None]) -> NoReturn:
    """Serve until a signal handler raises. The requests that were accepted by then are answered."""
    token = os.environ.get(TOKEN_ENV, "").strip() or None
    application = Application(token)
    listener = _listen(host, port, token is not None)
    settings = uvicorn.Config(
        application,
        log_level="warning",
        access_log=False,
        lifespan="off",
        http=LimitedConnection,
        ws="none",
        interface="asgi3",
        proxy_headers=False,
        timeout_keep_alive=75,
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
    )
    server = uvicorn.Server(settings)
    url_host = f"[{host}]" if ":" in host else host
    url = f"http://{url_host}:{listener.getsockname()[1]}"
    thread = threading.Thread(target=server.run, args=([listener],), name="http", daemon=True)

    def stop() -> None:
        server.should_exit = True
        thread.join()

    gc.set_threshold(100_000)  # The warm-up creates millions of objects, and none is in a cycle.
    thread.start()
    with ExitStack() as stack:
        stack.callback(stop)
        engine = stack.enter_context(closing(start()))
        batcher = stack.enter_context(closing(MicroBatcher(engine)))
        stack.callback(stop)  # The last requests are answered before the engine closes.
        gc.freeze()  # Otherwise a request sometimes waits while every imported object is searched for cycles.
        application.batcher = batcher
        on_ready(url, engine)
        while True:
            time.sleep(UPKEEP_SECONDS)
            engine.upkeep()


def _listen(host: str, port: int, has_token: bool) -> socket.socket:
    try:
        is_loopback = host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        is_loopback = False
    if not is_loopback and not has_token:
        raise ConfigError(
            f'--host "{host}" would let other machines read scores and write history. Set {TOKEN_ENV} to a long '
            "secret, which callers send as a bearer token; or leave --host out."
        )
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise ConfigError(f"Cannot listen on {host}:{port}: {cause}. Give another --port, or 0 for any.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Its connections inherit this.
    return listener
