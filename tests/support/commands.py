"""Running txnflow's commands, and looking at the processes and servers that they start."""

import base64
import json
import os
import subprocess
import sys
import time
import urllib.error
import urllib.request
import uuid
from contextlib import contextmanager, suppress

import psutil

from txnflow.cli.main import execute

MARK = "STARTED_BY_TEST"
SERVERS = []
"""The fixtures' embedded Prefect servers, whose secrets `api` logs in with."""


def ask(capfd, *arguments):
    """The exit code and the JSON of a command, run in this process."""
    capfd.readouterr()
    code = execute([*map(str, arguments), "--json"])
    return code, json.loads(capfd.readouterr().out)


def read(capfd, *arguments):
    """The exit code and all that a person would see."""
    capfd.readouterr()
    code = execute(list(map(str, arguments)))
    captured = capfd.readouterr()
    return code, captured.err + captured.out


def wait_for(condition, what, seconds=240):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.1)
    return found


class Command:
    """A process in a session of its own, as a shell starts it. What it starts inherits a mark."""

    def __init__(self, module, arguments, folder, environment):
        self.mark = uuid.uuid4().hex
        self.out, self.err = folder / f"{self.mark}.out", folder / f"{self.mark}.err"
        with self.out.open("w") as out, self.err.open("w") as err:
            self.process = subprocess.Popen(
                [sys.executable, "-m", module, *map(str, arguments)],
                env=os.environ | {MARK: self.mark} | environment,
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )

    def finish(self):
        return self.process.wait(400)

    def answer(self):
        return json.loads(self.out.read_text())

    def wait_for(self, condition, what):
        def met():
            has_ended, found = self.process.poll() is not None, condition()
            assert found or not has_ended, f"ended before {what}:\n{self.err.read_text()}"
            return found

        return wait_for(met, what)

    def wait_for_answer(self):
        self.wait_for(lambda: self.out.read_text().endswith("\n}\n"), "its answer")
        return self.answer()

    def family(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get(MARK) == self.mark:
                    found.append(process)
        return found

    def kill_family(self):
        """All are frozen first, so that none sees another die."""
        while family := self.family():
            for act in (psutil.Process.suspend, psutil.Process.kill):
                for process in family:
                    with suppress(psutil.Error):
                        act(process)
            time.sleep(0.05)
        self.process.wait()


@contextmanager
def started(folder, *arguments, module="txnflow", **environment):
    command = Command(module, arguments, folder, environment)
    try:
        yield command
    except Exception as error:
        printed = "".join(path.read_text(errors="replace")[-3000:] for path in (command.err, command.out))
        error.add_note(f"`{module} {' '.join(map(str, arguments))}` printed:\n{printed}")
        raise
    finally:
        command.kill_family()


def login(secret):
    return {"Authorization": f"Basic {base64.b64encode(secret.encode()).decode()}"}


def api(url, path, body=None, method=None):
    """One call to a Prefect server, with no Prefect client and none of its settings."""
    data = None if body is None else json.dumps(body).encode()
    server = next(
        server for server in reversed(SERVERS) if server.record() and url.endswith(f":{server.record().port}")
    )
    headers = {"Content-Type": "application/json"} | login(server.secret)
    request = urllib.request.Request(f"{url}/api/{path}", data, headers, method=method)
    for attempts_left in reversed(range(20)):
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=240) as response:
                return json.loads(response.read() or "null")
        except urllib.error.HTTPError as error:
            if error.code != 503 or not attempts_left:  # 503 is a busy SQLite, which Prefect's clients retry too
                raise
            time.sleep(0.3)


def task_states(url, flow_run):
    found = api(url, "task_runs/filter", {"flow_runs": {"id": {"any_": [flow_run]}}})
    return {task["name"]: task["state_name"] for task in found}
