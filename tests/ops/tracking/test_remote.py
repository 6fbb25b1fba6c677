"""A real MLflow server, behind a gate that asks for a password and can be slow."""

import base64
import http.client
import shutil
import threading
import time
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from support.commands import started
from txnflow.ops.tracking.client import home_uri
from txnflow.store.home import Home, listen

pytestmark = pytest.mark.slow


class Gate(BaseHTTPRequestHandler):
    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers["Authorization"] != f"Basic {base64.b64encode(b'ada:hunter2').decode()}":
            return self.send_error(401)
        time.sleep(self.server.delay(self.command, self.path))
        with closing(http.client.HTTPConnection("127.0.0.1", self.server.behind)) as connection:
            connection.request(self.command, self.path, body, {"Content-Type": "application/json"})
            answer = connection.getresponse()
            content = answer.read()
        self.send_response(answer.status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = forward


@pytest.fixture
def gate(tmp_path_factory, mlflow_template):
    folder = tmp_path_factory.mktemp("remote")
    shutil.copytree(mlflow_template, folder / "mlflow")
    with listen(0) as free:
        port = free.getsockname()[1]
    arguments = ["--port", port, "--workers", 1, "--backend-store-uri", home_uri(Home(folder))]
    with (
        started(folder, "server", *arguments, module="mlflow", MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false") as mlflow,
        ThreadingHTTPServer(("127.0.0.1", 0), Gate) as gate,
    ):
        mlflow.wait_for(lambda: "startup complete" in mlflow.err.read_text() + mlflow.out.read_text(), "MLflow")
        gate.behind, gate.delay, gate.folder = port, lambda method, path: 0, folder
        gate.uri = f"http://ada:hunter2@127.0.0.1:{gate.server_port}"
        threading.Thread(target=gate.serve_forever, daemon=True).start()
        yield gate
        gate.shutdown()


def command(project, *arguments, **environment):
    with started(project.folder, *arguments, "--json", **environment) as done:
        return done.finish(), done.answer(), done.err.read_text()


def test_a_slow_server_gets_the_whole_run_and_its_model(gate, project, own_server):
    """It takes the weights more slowly than any other call may last, and waiting for it needs no processor."""
    delays = []

    def delay(method, path):
        delays.append(9 if path.endswith("model/model.safetensors") else 0.3 * (method != "PUT"))
        return delays[-1]

    gate.delay = delay
    code, answer, said = command(
        project, "run", project.config, f"--set=tracking.uri={gate.uri}", MLFLOW_HTTP_REQUEST_TIMEOUT="6"
    )
    assert (code, answer["model"]) == (0, "small@v1"), said
    assert "MLflow at" not in said and delays.count(9) == 1


def test_a_password_opens_the_server_and_is_left_nowhere(gate, project, embedded):
    code, run, said = command(project, "run", project.config, "--set=seed=1", f"--set=tracking.uri={gate.uri}")
    assert (code, run["model"]) == (0, "small@v1"), said
    code, refusal, said_too = command(project, "promote", run["run"])
    assert code == 2 and "Set MLFLOW_TRACKING_URI to the whole URI" in refusal["error"]["message"]
    assert command(project, "promote", run["run"], MLFLOW_TRACKING_URI=gate.uri)[0] == 0

    assert "hunter2" not in f"{run}{said}{refusal}{said_too}"
    files = [path for folder in (project.folder, gate.folder) for path in folder.rglob("*") if path.is_file()]
    assert [path for path in files if b"hunter2" in path.read_bytes()] == []
