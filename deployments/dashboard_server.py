"""A dashboard's own process: `python -m txnflow.deployments.dashboard_server SERVICE HOME SOCKET`.

It serves MLflow's or TensorBoard's app behind the home's login. Their own commands would serve it to every user of
the machine, and whoever can call MLflow can read the home's files and replace its models.
"""

import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.middleware.wsgi import WSGIMiddleware

from txnflow.deployments.dashboards import link_curves
from txnflow.flows.login import requiring_login, using_secret
from txnflow.ops.tracking.client import server_app
from txnflow.store.home import Home


def main(service: str, home: Home, listener: socket.socket) -> None:
    def serve(app: ASGIApp) -> None:
        with using_secret(home) as secret:
            uvicorn.Server(uvicorn.Config(requiring_login(app, secret), log_level="warning")).run([listener])

    threading.Thread(target=_end_with_parent, daemon=True).start()
    if service == "mlflow":
        serve(server_app(home))
    else:
        _serve_tensorboard(home, serve)


def _serve_tensorboard(home: Home, serve: Callable[[ASGIApp], None]) -> None:
    from tensorboard.program import TensorBoard

    def serve_wsgi(app: Any, _flags: object) -> None:
        serve(WSGIMiddleware(app))
        sys.exit()

    tensorboard = TensorBoard(server_class=serve_wsgi)
    tensorboard.configure(logdir=str(link_curves(home)), load_fast="false", reload_multifile=True)
    tensorboard.main()


def _end_with_parent() -> None:
    """Standard input closes even if the parent is killed."""
    sys.stdin.read()
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(sys.argv[1], Home.find(sys.argv[2]), socket.socket(fileno=int(sys.argv[3])))
