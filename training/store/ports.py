"""The ports of a home's local servers. They follow from its path, so a link printed today works tomorrow."""

import socket
import zlib
from typing import Literal

from txnflow.training.store.home import Home

HOST = "127.0.0.1"
Service = Literal["prefect", "mlflow", "tensorboard"]


def usual_port(home: Home, service: Service) -> int:
    """Below the range from which the system hands out ports."""
    offset = ("prefect", "mlflow", "tensorboard").index(service)
    return 20_000 + zlib.crc32(bytes(home.path)) % 1200 * 10 + offset


def listen(preferred_port: int) -> socket.socket:
    """A listening socket on the preferred port, or on any if that one is taken."""
    try:
        return socket.create_server((HOST, preferred_port))
    except OSError:
        return socket.create_server((HOST, 0))
