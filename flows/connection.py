"""Which Prefect server a flow reports to: the user's own if one is configured, else the home's embedded one.

Every process that uses the embedded server holds a shared lock. The server exits once it can take that lock
exclusively, so it never outlives its last user, even a killed one. Importing this module does not import Prefect.
"""

import errno
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
import tomllib
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock

from txnflow.errors import DamagedError, TxnflowError
from txnflow.flows.login import secret_file, using_secret
from txnflow.masking import without_secrets
from txnflow.store.files import Document, Lock, NoSpaceError
from txnflow.store.home import HOST, Home, default_port, listen
from txnflow.telemetry import TELEMETRY_OFF

_START_SECONDS = 300
_STOP_SECONDS = 15
_MAX_RESTARTS = 5
_MIN_FREE_BYTES = 10_000_000
# Prefect's logs still reach its UI. Set the first to INFO to see them in the terminal as well.
_QUIET_LOGS = {"PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL", "PREFECT_LOGGING_INTERNAL_LEVEL": "CRITICAL"}


class ServerRecord(Document):
    port: int
    pid: int
    host_name: str


@dataclass(frozen=True)
class EmbeddedServer:
    home: Home
    _was_ready: threading.Event = field(default_factory=threading.Event, compare=False, repr=False)

    @property
    def folder(self) -> Path:
        return self.home.path / "prefect"

    @property
    def log(self) -> Path:
        return self.folder / "server.log"

    @property
    def users(self) -> Lock:
        return Lock(self.folder / ".users.lock")

    @property
    def secret(self) -> str:
        """What a client needs as PREFECT_API_AUTH_STRING. It holds while the server is in use."""
        return secret_file(self.home).read_text()

    def record(self) -> ServerRecord | None:
        """The server that runs, or else the last one that did."""
        try:
            return ServerRecord.read(self.folder / "server.json")
        except DamagedError:
            return None

    def process(self) -> psutil.Process | None:
        """The server's process, if it is alive. The pid alone may have been reused by another program."""
        record = self.record()
        try:
            process = psutil.Process(record.pid) if record else None
            return process if process and process.cmdline()[-2:-1] == [str(self.folder)] else None
        except psutil.Error:
            return None

    @contextmanager
    def using(self) -> Iterator[str]:
        """Start or join the server and yield its URL at once. Early requests wait until it is ready."""
        users = self.users
        try:
            self.home.create()
            self.folder.mkdir(parents=True, exist_ok=True)
            with using_secret(self.home):
                with FileLock(self.folder / ".start.lock"):
                    self._join(users)
                    record = self.record() if self.process() else self._start(default_port(self.home, "prefect"))
                assert record
                with self._restarting_if_killed(record.port):
                    yield f"http://{HOST}:{record.port}"
        finally:
            users.release()
            self._wait_if_ending()

    def wait_until_ready(self, url: str) -> None:
        try:
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            direct.open(f"{url}/api/health", timeout=_START_SECONDS).close()
        except OSError as error:
            if shutil.disk_usage(self.folder).free < _MIN_FREE_BYTES:  # its log would have no room to say so
                raise NoSpaceError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self.folder)) from None
            lines = self.log.read_text(errors="replace").strip().splitlines() or [str(error)]
            raise TxnflowError(
                f"The embedded Prefect server did not start: {lines[-1]}\nIts log is {self.log}. If its "
                f"database is damaged, delete {self.folder}: only the history in Prefect's UI is lost."
            ) from None
        self._was_ready.set()

    @contextmanager
    def _restarting_if_killed(self, port: int) -> Iterator[None]:
        """Start a killed server again, before Prefect's client has given up on it."""
        done = threading.Event()

        def watch() -> None:
            restarts = 0
            while restarts < _MAX_RESTARTS and not done.wait(1):
                with suppress(OSError), FileLock(self.folder / ".start.lock"):
                    if self._was_ready.is_set() and not self.process():
                        restarts += 1
                        self._start(port)

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield
        finally:
            done.set()
            watcher.join()

    def _join(self, users: Lock) -> None:
        record = self.record()
        if record and record.host_name != socket.gethostname() and not self._is_unused():
            raise TxnflowError(
                f"The embedded Prefect server of this home is running on {record.host_name}. To share a "
                "home between machines, set PREFECT_API_URL to a server that all of them reach."
            )
        deadline = time.monotonic() + _STOP_SECONDS
        while not users.acquire(shared=True):  # a server that is ending holds it
            if time.monotonic() > deadline:
                self._kill()
            time.sleep(0.05)
        if (self.folder / ".ending").exists():
            self._kill()  # it let go of the lock by exiting, and may not have vanished yet

    def _start(self, port: int) -> ServerRecord:
        (self.folder / ".ending").unlink(missing_ok=True)
        # The user's Prefect settings, such as a database URL, are about some other server.
        environment = {
            name: value
            for name, value in os.environ.items()
            if name in TELEMETRY_OFF or not name.startswith("PREFECT_")
        }
        with listen(port) as listener, self.log.open("wb") as log:
            child = subprocess.Popen(
                [sys.executable, "-P", "-m", "txnflow.flows.server", self.folder, str(listener.fileno())],
                pass_fds=[listener.fileno()],
                cwd=self.folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C must not stop it before the run's state is recorded
            )
            record = ServerRecord(port=listener.getsockname()[1], pid=child.pid, host_name=socket.gethostname())
        record.write(self.folder / "server.json", durable=False)
        # Until it is loaded, a process has no command line. Another command would then start a second server.
        with suppress(psutil.Error):
            while child.poll() is None and not psutil.Process(child.pid).cmdline():
                time.sleep(0.005)
        return record

    def _is_unused(self) -> bool:
        probe = self.users
        try:
            return probe.acquire() or probe.is_held()
        finally:
            probe.release()

    def _wait_if_ending(self) -> None:
        process = self.process()
        deadline = time.monotonic() + _STOP_SECONDS
        while process and process == self.process() and self._is_unused():
            if time.monotonic() > deadline:
                self._kill()
            time.sleep(0.03)

    def _kill(self) -> None:
        while process := self.process():
            with suppress(psutil.NoSuchProcess):
                process.kill()
            time.sleep(0.02)


@dataclass(frozen=True)
class ServerUrls:
    ui_url: str
    api_url: str
    is_embedded: bool = False


@contextmanager
def connect(
    home: Home, configured: bool = False, meanwhile: Callable[[], object] = lambda: None
) -> Iterator[ServerUrls]:
    """Inside the block, flows of this process and of its children report to the server.

    Import Prefect only inside it: the embedded server then starts during that import. A caller that has imported it
    passes whether a server is `configured`, since that can be set in code as well as in files. `meanwhile` is
    for more work that needs no server, and is called only if the embedded one is used.
    """
    with ExitStack() as stack:
        stack.enter_context(quiet_prefect_logs())
        urls = _configured_server() if configured or _may_be_configured() else None
        if urls:
            stack.callback(_flush)
            yield urls
            return
        server = EmbeddedServer(home)
        url = stack.enter_context(server.using())
        settings = {
            "PREFECT_API_URL": f"{url}/api",
            "PREFECT_API_AUTH_STRING": server.secret,
            "PREFECT_UI_URL": url,
            "PREFECT_HOME": str(server.folder),
            "PREFECT_CLIENT_SERVER_VERSION_CHECK_ENABLED": "false",  # it is the same installation
            **{name: os.environ[name] for name in TELEMETRY_OFF if name.startswith("PREFECT_") and name in os.environ},
        }
        no_proxy = ",".join(filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), HOST]))
        stack.enter_context(_with_environment(settings | {"no_proxy": no_proxy}))
        was_imported = "prefect" in sys.modules
        import prefect.settings

        if was_imported:  # it has read the environment already
            updates = {getattr(prefect.settings, name): value for name, value in settings.items()}
            stack.enter_context(prefect.settings.temporary_settings(updates))
        meanwhile()
        server.wait_until_ready(url)
        stack.callback(_flush)
        yield ServerUrls(url, f"{url}/api", is_embedded=True)


def quiet_prefect_logs() -> AbstractContextManager[None]:
    """Use this around Prefect's first import, which is when it decides what to log in the terminal."""
    return _with_environment(_QUIET_LOGS | {name: os.environ[name] for name in _QUIET_LOGS if name in os.environ})


def _flush() -> None:
    """Prefect sends logs and task states from threads, which it would only flush once the server is gone."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    with ThreadPoolExecutor() as pool:  # under an event loop, as in a notebook, `drain_all` does not wait
        for worker in (APILogWorker, EventsWorker):
            pool.submit(worker.drain_all, timeout=5)


def _configured_server() -> ServerUrls | None:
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
                + "Start it, and set PREFECT_API_AUTH_STRING or PREFECT_API_KEY if it has a login. Or unset "
                "PREFECT_API_URL (prefect config view shows where it is set), and txnflow will run a server of its own."
            ) from None
    return ServerUrls(without_secrets(settings.ui_url or settings.api.url), without_secrets(settings.api.url))


def _may_be_configured() -> bool:
    """Whether any place that Prefect reads could name a server. Asking Prefect itself takes two seconds."""
    if os.environ.get("PREFECT_API_URL") or os.environ.get("PREFECT_PROFILES_PATH"):
        return True
    profiles = _read_toml(Path(os.environ.get("PREFECT_HOME") or "~/.prefect").expanduser() / "profiles.toml")
    active = os.environ.get("PREFECT_PROFILE") or profiles.get("active")
    return bool(
        "PREFECT_API_URL" in profiles.get("profiles", {}).get(active, {})
        or _read_toml(Path("prefect.toml"))
        or "prefect" in _read_toml(Path("pyproject.toml")).get("tool", {})
        or (Path(".env").is_file() and b"PREFECT_" in Path(".env").read_bytes().upper())
    )


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return {}


@contextmanager
def _with_environment(values: dict[str, str]) -> Iterator[None]:
    previous = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(previous)
