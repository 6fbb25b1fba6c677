"""The server as a process: its socket, uvicorn's thread, and the order in which they start and stop."""

import gc
import ipaddress
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import closing
from typing import NoReturn

import uvicorn

from txnflow.errors import ConfigError
from txnflow.inference.server.engine import UPKEEP_SECONDS, Engine
from txnflow.inference.server.micro_batcher import Desk
from txnflow.inference.server.routes import TOKEN, Routes

_LAST_ANSWERS_SECONDS = 20


def serve(host: str, port: int, start: Callable[[], Engine], on_ready: Callable[[str, Engine], None]) -> NoReturn:
    """Until a signal's handler raises. The requests that it has taken by then are answered."""
    routes = Routes(token := os.environ.get(TOKEN, "").strip() or None)
    listener = _listen(host, port, token is not None)
    settings = uvicorn.Config(
        routes,
        log_level="warning",
        access_log=False,
        lifespan="off",
        ws="none",
        interface="asgi3",
        proxy_headers=False,
        timeout_keep_alive=75,
        timeout_graceful_shutdown=_LAST_ANSWERS_SECONDS,
    )
    server = uvicorn.Server(settings)
    url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
    thread = threading.Thread(target=server.run, args=([listener],), name="http", daemon=True)

    def stop() -> None:
        server.should_exit = True
        thread.join()

    gc.set_threshold(100_000)  # reading the state makes millions of objects, and none is in a cycle
    thread.start()
    try:
        with closing(start()) as engine, closing(Desk(engine)) as desk:
            try:
                gc.freeze()  # else a request now and then waits while all that was imported is searched for cycles
                routes.desk = desk
                on_ready(url, engine)
                while True:
                    time.sleep(UPKEEP_SECONDS)
                    engine.upkeep()
            finally:
                stop()
    finally:
        stop()


def _listen(host: str, port: int, has_token: bool) -> socket.socket:
    try:
        is_loopback = host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        is_loopback = False
    if not is_loopback and not has_token:
        raise ConfigError(
            f'--host "{host}" would let other machines read scores and write history. Set {TOKEN} to a long secret, '
            "which callers send as a bearer token; or leave --host out."
        )
    try:
        made = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise ConfigError(f"Cannot listen on {host}:{port}: {cause}. Give another --port, or 0 for any.") from None
    made.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # its connections inherit that
    return made
