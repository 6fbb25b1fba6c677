"""A process that imports the stages' code once, and forks a child for each stage.

It computes nothing itself, so no child inherits an OpenMP team or a CUDA context. It ends with the process that
started it. multiprocessing's fork server will not do: it runs the user's `__main__` again, puts their folder on the
path, and keeps the environment that it began with.
"""

import gc
import importlib
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import IO, NamedTuple, NoReturn

from txnflow.imports import speed_up_imports

_MAX_MESSAGE_BYTES = 1 << 16


class _Request(NamedTuple):
    modules: Sequence[str]
    argument: Path | None = None
    """For the child's `main`. Without it nothing is forked."""


class ForkedProcess:
    """It has what a caller needs of `subprocess.Popen`. The server sends its pid, and later its exit code."""

    def __init__(self, connection: socket.socket, server: subprocess.Popen[bytes]) -> None:
        self._connection = connection
        self._server = server
        self._pid: int | None = None
        self.returncode: int | None = None

    def wait(self, timeout: float | None = None) -> int:
        while self.returncode is None:
            try:
                self._receive(timeout)
            except TimeoutError:
                raise subprocess.TimeoutExpired("fork", timeout or 0) from None
        return self.returncode

    def send_signal(self, number: int) -> None:
        if self._pid is None and self.returncode is None:
            self._receive(None)
        if self._pid and self.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self._pid, number)

    def _receive(self, timeout: float | None) -> None:
        self._connection.settimeout(timeout)
        message = self._connection.recv(_MAX_MESSAGE_BYTES)
        if message and self._pid is None:
            self._pid = int(message)
            return
        self._connection.close()
        if message:
            self.returncode = int(message)
            return
        # The server itself has died. Its child must not go on writing while the caller tries again.
        if self._pid:
            self.send_signal(signal.SIGKILL)
        self.returncode = self._server.wait()


class ForkServer:
    """Its children exit with what the function `main` of the module `entry` returns."""

    def __init__(self, entry: str, environment: Mapping[str, str]) -> None:
        self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-m", __name__, entry],
                env=environment,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )

    def preload(self, modules: Iterable[str]) -> None:
        """Have the server import these while it has nothing to fork."""
        self._send(_Request(list(modules)), [])

    def fork(self, modules: Sequence[str], argument: Path, output: IO[bytes]) -> ForkedProcess:
        """The child has these modules, a session of its own, and `output` to print to."""
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._send(_Request(modules, argument), [theirs.fileno(), output.fileno()])
        return ForkedProcess(ours, self.process)

    def close(self) -> None:
        self._requests.close()
        self.process.kill()
        self.process.wait()

    def _send(self, request: _Request, descriptors: list[int]) -> None:
        with suppress(ConnectionError):  # the server was killed, and the child will seem to have been too
            socket.send_fds(self._requests, [pickle.dumps(request)], descriptors)


_servers: ContextVar[dict[object, ForkServer] | None] = ContextVar("fork_servers", default=None)
_starting = threading.Lock()


@contextmanager
def sharing_imports() -> Iterator[None]:
    """Within the outermost such block, stages are forked from one server, which starts when it is first needed."""
    # macOS's system libraries do not survive a fork.
    if _servers.get() is not None or sys.platform != "linux":
        yield
        return
    servers: dict[object, ForkServer] = {}
    token = _servers.set(servers)
    try:
        yield
    finally:
        _servers.reset(token)
        for server in servers.values():
            server.close()


def fork_server(entry: str, environment: Mapping[str, str]) -> ForkServer | None:
    """None outside `sharing_imports`. Libraries read variables as they load, so each environment has its own server."""
    servers = _servers.get()
    if servers is None:
        return None
    key = (entry, Path.cwd(), frozenset(environment.items()))
    with _starting:
        if key not in servers or servers[key].process.poll() is not None:
            servers[key] = ForkServer(entry, environment)
        return servers[key]


def serve(entry: str) -> None:
    """The server's process. Its standard input is the socket for requests."""
    requests = socket.socket(fileno=0)
    children: dict[int, socket.socket] = {}
    to_preload: deque[str] = deque()
    signal.signal(signal.SIGCHLD, lambda *_: _report_exits(children))
    # A signal that comes just before `select`, or goes to a library's thread, would not end the wait.
    signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wakeup)
    speed_up_imports()
    while True:
        readable, _, _ = select.select([requests.fileno(), signals], [], [], 0 if to_preload else None)
        if signals in readable:
            os.read(signals, _MAX_MESSAGE_BYTES)
        elif readable:
            message, descriptors, *_ = socket.recv_fds(requests, _MAX_MESSAGE_BYTES, 2)
            if not message:
                os._exit(0)
            request = pickle.loads(message)
            if request.argument:
                _fork(entry, request, descriptors, children)
            else:
                to_preload.extend(request.modules)
        else:
            _import(to_preload.popleft())


def _import(module: str) -> None:
    with suppress(Exception):  # the child that needs the module meets the error again, and reports it
        importlib.import_module(module)


def _fork(entry: str, request: _Request, descriptors: list[int], children: dict[int, socket.socket]) -> None:
    connection = socket.socket(fileno=descriptors[0])
    output = descriptors[1]
    for module in (entry, *request.modules):
        _import(module)
    gc.freeze()  # or the child's collections would copy every page that it shares
    pid = os.fork()
    if pid == 0:
        _run_child(entry, request, output, [connection, *children.values()])
    os.close(output)
    _report(connection, pid)
    children[pid] = connection
    _report_exits(children)  # it may have ended already


def _run_child(entry: str, request: _Request, output: int, connections: list[socket.socket]) -> NoReturn:
    try:
        os.setsid()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.set_wakeup_fd(-1)
        for connection in connections:
            connection.close()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(output, 1)
        os.dup2(output, 2)
        os._exit(importlib.import_module(entry).main(request.argument))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _report_exits(children: dict[int, socket.socket]) -> None:
    """As a signal handler, it runs even in the middle of an import."""
    for pid in list(children):
        with suppress(ChildProcessError):  # the handler was interrupted by itself, and that call has reported it
            has_ended, status = os.waitpid(pid, os.WNOHANG)
            if has_ended:
                with children.pop(pid) as connection:
                    _report(connection, os.waitstatus_to_exitcode(status))


def _report(connection: socket.socket, number: int) -> None:
    with suppress(ConnectionError):
        connection.send(str(number).encode())


if __name__ == "__main__":
    serve(sys.argv[1])
