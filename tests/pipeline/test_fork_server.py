import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from support.commands import wait_for
from txnflow.pipeline.fork_server import fork_server, sharing_imports

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="stages are forked only on Linux")
ENTRY = """
import json, os, time

AT_IMPORT = {"importer": os.getpid(), "colour": os.environ.get("COLOUR")}

def main(argument):
    print(json.dumps(AT_IMPORT | {"pid": os.getpid(), "session": os.getsid(0), "folder": os.getcwd()}), flush=True)
    if argument.name == "sleep":
        time.sleep(60)
    if argument.name == "import":
        import broken
    return 7
"""


@pytest.fixture
def environment(tmp_path):
    (tmp_path / "entry.py").write_text(ENTRY)
    (tmp_path / "broken.py").write_text("raise OSError('a library is missing')")
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}


def fork(environment, log, modules=()):
    with log.open("wb") as output:
        return fork_server("entry", environment).fork(modules, log, output)


def seen_by_child(environment, log):
    assert fork(environment, log).wait() == 7
    return json.loads(log.read_text())


def test_children_share_one_import_until_the_environment_or_the_folder_changes(environment, tmp_path, monkeypatch):
    log = tmp_path / "log"
    with sharing_imports():
        first = seen_by_child(environment, log)
        with sharing_imports():
            second = seen_by_child(environment, log)
        coloured = seen_by_child(environment | {"COLOUR": "red"}, log)
        monkeypatch.chdir(tmp_path)
        moved = seen_by_child(environment, log)
    assert first["importer"] == second["importer"]
    assert first["session"] == first["pid"] != second["pid"]
    assert (first["colour"], coloured["colour"]) == (None, "red")
    assert moved["folder"] == str(tmp_path) != first["folder"]
    assert not any(psutil.pid_exists(seen["importer"]) for seen in (first, coloured, moved))


def test_a_signal_reaches_one_child_even_before_it_has_started(environment, tmp_path):
    with sharing_imports():
        stopped = fork(environment, tmp_path / "sleep")
        other = fork(environment, tmp_path / "log")
        stopped.send_signal(signal.SIGTERM)
        assert (stopped.wait(), other.wait()) == (-signal.SIGTERM, 7)


def test_a_module_that_cannot_be_imported_fails_only_the_child_that_needs_it(environment, tmp_path):
    with sharing_imports():
        assert fork(environment, tmp_path / "import", ["broken"]).wait() == 1
        assert "a library is missing" in (tmp_path / "import").read_text()
        assert fork(environment, tmp_path / "log").wait() == 7


def test_a_killed_server_is_replaced(environment, tmp_path):
    with sharing_imports():
        server = fork_server("entry", environment).process
        server.send_signal(signal.SIGSTOP)
        waiting = fork(environment, tmp_path / "log")
        server.kill()
        server.wait()
        assert waiting.wait() == -signal.SIGKILL
        assert seen_by_child(environment, tmp_path / "log")["importer"] != server.pid


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_server_that_dies_takes_its_child_along_and_gives_it_the_cause(environment, tmp_path):
    log = tmp_path / "sleep"
    with sharing_imports():
        child = fork(environment, log)
        wait_for(lambda: log.read_text().endswith("\n"), "the child to start")
        fork_server("entry", environment).process.terminate()
        assert child.wait() == -signal.SIGTERM
    pid = json.loads(log.read_text())["pid"]
    wait_for(lambda: has_ended(pid), "the child to end", seconds=20)


@pytest.mark.slow
def test_importing_the_stages_starts_nothing_that_a_fork_would_break():
    script = """
import importlib, threading, duckdb, torch
from txnflow.pipeline.child import _modules
from txnflow.store.graph import STAGE_DEFINITIONS
calls = []
torch.cuda.is_available = torch.cuda._lazy_init = duckdb.connect = lambda *_, **__: calls.append("started")
for stage in STAGE_DEFINITIONS.values():
    for module in _modules(stage):
        importlib.import_module(module)
print(calls, threading.active_count())
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[] 1\n"


def test_the_server_ends_when_its_parent_is_killed(environment):
    script = (
        "import os; from txnflow.pipeline.fork_server import ForkServer; "
        "server = ForkServer('entry', os.environ); print(server.process.pid, flush=True); os.kill(os.getpid(), 9)"
    )
    pid = int(subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True).stdout)
    wait_for(lambda: has_ended(pid), "the server to end", seconds=60)
