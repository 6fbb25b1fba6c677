"""`txnflow serve` as a process, on 127.0.0.1."""

import json
import signal
import socket
import sqlite3
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import txnflow
from support.commands import ask, started
from txnflow.inference.server.messages import HEADER_SECONDS, MAX_BODY_BYTES, MAX_EVENTS, MAX_HEADER_BYTES

pytestmark = pytest.mark.filterwarnings("ignore::txnflow.ScoringWarning")


@contextmanager
def serving(folder, model, history=None, **environment):
    """The command, and a function that makes a request of it."""
    options = ["--model", model, "--home", folder / "home", "--port", 0, "--json"]
    if history:
        pq.write_table(pa.Table.from_pylist(history), folder / "history.parquet")
    with started(
        folder, "serve", *options, *["--history", "history.parquet"] * bool(history), **environment
    ) as command:
        host, port = command.wait_for_answer()["url"].removeprefix("http://").split(":")
        assert host == "127.0.0.1"

        def call(path, body=None, **headers):
            with closing(HTTPConnection(host, int(port), timeout=100)) as connection:
                data = (
                    body
                    if body is None or isinstance(body, bytes) or hasattr(body, "__next__")
                    else json.dumps(body).encode()
                )
                connection.request("GET" if body is None else "POST", path, data, headers)
                response = connection.getresponse()
                content = response.read()
                return response.status, json.loads(content) if content[:1] == b"{" else content.decode()

        yield command, call


@pytest.fixture(scope="module")
def server(model, table, tmp_path_factory):
    with serving(tmp_path_factory.mktemp("server"), model, table[0]) as found:
        yield found


def test_each_route_answers_as_its_description_says(server, model, table):
    call, event = server[1], table[1][0]
    status, answer = call("/score", {"events": [event], "reasons": 3})
    [batch] = txnflow.load_model(model).score(event, history=table[0])["score"].to_pylist()
    assert (status, answer["model_key"]) == (200, call("/ready")[1]["model_key"])
    assert answer["scores"][0]["score"] == pytest.approx(batch, abs=1e-5)
    labels = [{"id": event["id"], "label": True}, {"id": "?!", "label": 0}]
    assert call("/labels", {"labels": labels}) == (200, {"accepted": 1, "unknown": 1})
    assert call("/targets/spend", {"entities": ["card1"]})[1]["scores"][0]["entity"] == "card1"
    assert call("/score", {"events": []}) == (200, {"model_key": answer["model_key"], "scores": []})
    assert call("/health")[0] == 200
    assert "txnflow_events_total 1.0" in call("/metrics")[1]
    described = call("/openapi.json")[1]
    assert set(described["paths"]) == {"/score", "/labels", "/targets/{name}", "/health", "/ready", "/metrics"}
    assert set(described["components"]["schemas"]["EventScore"]["required"]) == set(answer["scores"][0])
    assert described["paths"]["/score"]["post"]["security"] == [{"HTTPBearer": []}]
    assert set(described["paths"]["/ready"]["get"]["responses"]) == {"200", "503"}
    status, conflict = call("/score", {"events": [event | {"card": "other"}]})
    assert (status, conflict["error"]["kind"]) == (409, "conflict")


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/score", b"{", 400, 'Send {"events"'),
        ("/score", b"[" * 100_000, 400, "The body"),
        ("/score", b'{"events": [{"id": "\\ud800"}]}', 400, "The body"),
        ("/score", b"\xff\xfe", 400, "The body"),
        ("/score", {"events": [3]}, 400, "events[0]"),
        ("/score", {"events": [{"id": 1}]}, 400, 'events[0] has no "card"'),
        ("/score", {"events": [], "reasons": 21}, 400, "reasons"),
        ("/score", {"events": [], "reason": 1}, 400, "reason: "),
        ("/score", {"events": [{}] * (MAX_EVENTS + 1)}, 413, "limit of 1,000"),
        ("/labels", {"labels": [{"id": 1, "label": 7}]}, 400, '"7" in "label" is not a label'),
        ("/targets/spent", {"entities": []}, 404, "Its targets are spend"),
        ("/targets/spend", {"entities": ["a"], "at": "soon"}, 400, "soon"),
        ("/targets/spend", {"entities": ["nobody"]}, 400, '"force"'),
        ("/targets/spend", {"entities": [""]}, 400, "entities[0]"),
        ("/targets/spend", {"entities": [{"card": [1]}]}, 400, "not a single value"),
        ("/score", None, 405, "There is no GET /score"),
        ("/docs", None, 404, "The routes are"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_request_gets_its_cause_and_cure(server, path, body, status, words):
    found, answer = server[1](path, body)
    assert (found, set(answer["error"])) == (status, {"message", "kind"})
    assert words in answer["error"]["message"]


def test_a_long_body_is_refused_before_it_is_sent_and_a_web_page_is_refused(server):
    call = server[1]
    assert call("/score", b"", **{"Content-Length": str(10**10)})[0] == 413
    assert call("/score", iter([b" " * (MAX_BODY_BYTES + 1)]))[0] == 413
    assert call("/score", {"events": []}, Origin="http://127.0.0.1:1")[0] == 403


def connect(server):
    return socket.create_connection(("127.0.0.1", int(server[0].answer()["url"].rpartition(":")[2])), timeout=100)


def test_long_headers_are_refused(server):
    assert server[1]("/health", Padding="x" * (MAX_HEADER_BYTES - 1000))[0] == 200
    with connect(server) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nPadding: ".ljust(MAX_HEADER_BYTES, b"x"))
        assert connection.recv(1000).startswith(b"HTTP/1.1 431")


@pytest.mark.slow
def test_headers_that_never_end_are_given_up_on_and_an_idle_caller_is_not(server):
    request = b"GET /metrics HTTP/1.1\r\nHost: here\r\n"
    with connect(server) as stalled, connect(server) as silent, connect(server) as idle:
        idle.sendall(request + b"\r\n")
        stalled.sendall(request)
        for connection in (stalled, silent):
            assert f"within {HEADER_SECONDS} seconds" in connection.makefile().read()
        idle.sendall(request + b"Connection: close\r\n\r\n")
        assert idle.makefile().read().count("HTTP/1.1 200") == 2


def test_another_address_needs_a_token_and_a_taken_port_is_named(model, tmp_path, capfd):
    code, answer = ask(capfd, "serve", "--model", model, "--home", tmp_path, "--host", "192.0.2.1")
    assert (code, "TXNFLOW_TOKEN" in answer["error"]["message"]) == (2, True)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        code, answer = ask(capfd, "serve", "--model", model, "--home", tmp_path, "--port", taken.getsockname()[1])
    assert (code, "another --port" in answer["error"]["message"]) == (2, True)


@pytest.mark.slow
def test_overload_gets_503_and_every_other_request_its_answer(model, table, tmp_path):
    def many(turn):
        return {"events": [table[1][0] | {"id": f"{turn}-{at}", "card": f"c{at}"} for at in range(MAX_EVENTS)]}

    with serving(tmp_path, model, table[0]) as (command, call), ThreadPoolExecutor(9) as pool:
        with closing(sqlite3.connect(f"{command.answer()['state']}/state.sqlite")) as stall:
            stall.execute("BEGIN IMMEDIATE")
            calls = [pool.submit(call, "/score", many(turn)) for turn in range(9)]
            assert next(as_completed(calls)).result()[1]["error"]["kind"] == "overloaded"
            assert call("/health")[0] == 200
        statuses = [each.result()[0] for each in calls]
        assert set(statuses) == {200, 503}
        assert f"txnflow_events_total {MAX_EVENTS * statuses.count(200)}.0" in call("/metrics")[1]


@pytest.mark.slow
def test_after_sigkill_it_goes_on_without_its_history_and_a_token_guards_it(model, table, tmp_path):
    history, live, _ = table
    batch = txnflow.load_model(model).score(live, history=history)["score"].to_pylist()
    with serving(tmp_path, model, history) as (command, call):
        first = call("/score", {"events": [event | {"fraud": None} for event in live[:90]]})[1]["scores"]
        call("/labels", {"labels": [{"id": event["id"], "label": event["fraud"]} for event in live[:90]]})
        command.process.kill()
    with serving(tmp_path, model, TXNFLOW_TOKEN="s3cret") as (command, call):
        assert [call(*asked)[0] for asked in (["/score", {"events": []}], ["/metrics"], ["/health"])] == [401, 401, 200]
        assert call("/metrics", Authorization="Bearer s3cre")[0] == 401
        assert call("/ready") == (200, {"ready": True})
        found = call("/score", {"events": live}, Authorization="Bearer s3cret")[1]["scores"]
        command.process.terminate()
        assert command.finish() == 128 + signal.SIGTERM
    assert found[:90] == first
    assert [own["score"] for own in found[90:]] == pytest.approx(batch[90:], abs=1e-5)
