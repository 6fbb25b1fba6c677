"""The server on the Handbook's table, over HTTP on loopback, with the load generator on the same cores.

MODEL is a run of benchmarks/configs/handbook.yaml. With --against, both versions must be able to load it.
"""

import argparse
import asyncio
import json
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from datetime import datetime, timedelta
from functools import partial
from http.client import HTTPConnection, HTTPException
from itertools import cycle, takewhile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from releases import CURRENT, add_against_option, versions

import txnflow

ID = "TRANSACTION_ID"
TIME = "TX_DATETIME"
ENTITY = "CUSTOMER_ID"
COUNTERPARTY = "TERMINAL_ID"
LABEL = "TX_FRAUD"
TEST_START = datetime(2018, 8, 8)
BUSY_ID = 999_999
CLIENTS = 32
TURNS = 10
EVENTS_PER_TURN = 500
Event = dict[str, Any]


class Server:
    def __init__(self, model: str, state: Path, *options: object, version: dict[str, str] | None = None) -> None:
        command = ["-m", "txnflow", "serve", "--model", model, "--state", state, "--port", 0, "--json", *options]
        started = time.perf_counter()
        self.process = subprocess.Popen(
            [sys.executable, *map(str, command)],
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | (version or {}),
        )
        reply = json.loads("".join(takewhile("}\n".__ne__, self.process.stdout)) + "}")
        self.seconds = round(time.perf_counter() - started, 1)
        self.events = reply["events"]
        self.port = int(reply["url"].rpartition(":")[2])
        self._connection = HTTPConnection("127.0.0.1", self.port)

    def post(self, route: str, **body: object) -> Any:
        self._connection.request("POST", route, json.dumps(body, default=str).encode())
        response = self._connection.getresponse()
        reply = json.loads(response.read())
        assert response.status == 200, reply
        return reply

    def timed(self, event: Event) -> float:
        started = time.perf_counter()
        self.post("/score", events=[event])
        return time.perf_counter() - started

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()


def milliseconds(seconds: list[float]) -> dict[str, float]:
    return {
        name: round(1000 * np.quantile(seconds, share), 2) for name, share in (("median_ms", 0.5), ("p99_ms", 0.99))
    }


async def sustained(port: int, events: list[Event]) -> dict[str, float]:
    """Each client sends its next event when the last is answered."""
    bodies = (json.dumps({"events": [event]}, default=str).encode() for event in events)
    seconds = []

    async def client(bodies: Iterator[bytes]) -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for body in bodies:
            started = time.perf_counter()
            writer.write(b"POST /score HTTP/1.1\r\nHost: here\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
            head = await reader.readuntil(b"\r\n\r\n")
            assert head.startswith(b"HTTP/1.1 200"), head
            await reader.readexactly(int(head.partition(b"content-length: ")[2].split()[0]))
            seconds.append(time.perf_counter() - started)
        writer.close()

    started = time.perf_counter()
    await asyncio.gather(*(client(bodies) for _ in range(CLIENTS)))
    return {"events_per_second": round(len(events) / (time.perf_counter() - started)), **milliseconds(seconds)}


def with_busy_groups(history: pa.Table) -> pa.Table:
    """One customer has the events of a hundred, and so has one terminal."""
    for column in (ENTITY, COUNTERPARTY):
        values = history[column].to_numpy()
        merged = np.where(np.isin(values, np.unique(values)[:100]), BUSY_ID, values)
        history = history.set_column(history.schema.get_field_index(column), column, pa.array(merged))
    return history


def one_caller(model: str, table: pa.Table, folder: Path, against: str | None) -> dict[str, Any]:
    """One event a request. The versions take turns at the same events, with the same model and history."""
    pq.write_table(table.filter(pc.field(TIME) < TEST_START), folder / "past.parquet")
    events = table.filter(pc.field(TIME) >= TEST_START).slice(0, TURNS * EVENTS_PER_TURN).to_pylist()
    with versions(against) as environments, ExitStack() as stack:
        servers = {}
        for number, (name, version) in enumerate(environments.items()):
            server = Server(model, folder / f"caller-{number}", "--history", folder / "past.parquet", version=version)
            servers[name] = stack.enter_context(server)
        os.sync()  # the disk would still be busy with the histories
        seconds: dict[str, list[float]] = {name: [] for name in servers}
        for start in range(0, len(events), EVENTS_PER_TURN):
            for name, server in servers.items():
                seconds[name] += map(server.timed, events[start : start + EVENTS_PER_TURN])
    figures = {name: milliseconds(of_version) for name, of_version in seconds.items()}
    if against:
        ratios = {key.removesuffix("_ms"): figures[against][key] / own for key, own in figures[CURRENT].items()}
        figures["times_as_fast"] = {key: round(ratio, 2) for key, ratio in ratios.items()}
    return figures


def speed(model: str, table: pa.Table, folder: Path) -> dict[str, Any]:
    history = table.filter(pc.field(TIME) < TEST_START)
    week = table.filter(pc.field(TIME) >= TEST_START)
    pq.write_table(with_busy_groups(history), folder / "history.parquet")
    events = week.slice(0, 17_000).to_pylist()
    figures = {}
    with Server(model, folder / "speed", "--history", folder / "history.parquet") as server:
        kinds = {"typical": {}, "busy_entity": {ENTITY: BUSY_ID}, "busy_merchant": {COUNTERPARTY: BUSY_ID}}
        latencies: dict[str, list[float]] = {kind: [] for kind in kinds}
        for event, kind in zip(events[:900], cycle(kinds)):
            latencies[kind].append(server.timed(event | kinds[kind]))
        typical = np.median(latencies.pop("typical"))
        figures["latency_over_usual"] = {kind: round(np.median(latencies[kind]) / typical, 2) for kind in latencies}
        figures["sustained"] = asyncio.run(sustained(server.port, events[900:]))
    loaded = txnflow.load_model(model)
    seconds = []
    for event in events[:3]:
        started = time.perf_counter()
        loaded.score(event, history=folder / "history.parquet")
        seconds.append(time.perf_counter() - started)
    return figures | {"times_faster_than_model_score": round(min(seconds) / typical)}


def starting(model: str, table: pa.Table, folder: Path) -> dict[str, Any]:
    pq.write_table(table, folder / "all.parquet")
    with Server(model, folder / "starting", "--history", folder / "all.parquet") as first:
        pass
    with Server(model, folder / "starting") as restarted:
        size = sum(file.stat().st_size for file in (folder / "starting").glob("*.sqlite*"))
        memory = int(Path(f"/proc/{restarted.process.pid}/status").read_text().partition("VmRSS:")[2].split()[0])
    seconds = {"warm_up_seconds": first.seconds, "restart_seconds": restarted.seconds}
    return {
        "events": len(table),
        "kept": restarted.events,
        **seconds,
        "state_mb": size // 10**6,
        "memory_mb": memory // 1000,
    }


def kills(model: str, table: pa.Table, folder: Path, count: int = 20) -> dict[str, Any]:
    """Replay a week while the server is killed. Labels go to /labels, and unacknowledged requests are sent again."""
    history = table.filter(pc.field(TIME) < TEST_START)
    week = table.filter((pc.field(TIME) >= TEST_START) & (pc.field(TIME) < TEST_START + timedelta(days=7)))
    # The last week's labels are held back, and all become known during the replay.
    is_held = pc.greater_equal(history[TIME], TEST_START - timedelta(days=7))
    unlabelled = history.drop_columns(LABEL).append_column(LABEL, pc.if_else(is_held, None, history[LABEL]))
    pq.write_table(unlabelled, folder / "before.parquet")
    labels = history.filter(is_held).to_pylist()
    events = week.drop_columns(LABEL).to_pylist()
    rng = random.Random(0)
    requests = []
    events_sent = 0
    labels_sent = 0
    while events_sent < len(events):
        chunk = events[events_sent : events_sent + rng.choice([1, 3, 20, 200])]
        events_sent += len(chunk)
        first_label = labels_sent
        while labels_sent < len(labels) and labels[labels_sent][TIME] + timedelta(days=7) <= chunk[-1][TIME]:
            labels_sent += 1
        new_labels = [{"id": row[ID], "label": row[LABEL]} for row in labels[first_label:labels_sent]]
        requests += [("labels", new_labels), ("events", chunk)]
    kill_points = sorted(rng.sample(range(len(requests) - 20), count))
    scores = {}
    acknowledged = 0
    while acknowledged < len(requests):
        options = [] if acknowledged else ["--history", folder / "before.parquet"]
        with Server(model, folder / "kills", *options) as server, suppress(OSError, HTTPException):
            kill_is_scheduled = False
            for name, rows in requests[acknowledged:]:
                if kill_points and kill_points[0] <= acknowledged and not kill_is_scheduled:
                    kill_is_scheduled = True
                    del kill_points[0]
                    threading.Timer(rng.uniform(0, 0.03), server.process.kill).start()
                reply = server.post("/score" if name == "events" else "/labels", **{name: rows})
                scores |= {row["id"]: row["score"] for row in reply.get("scores", [])}
                acknowledged += 1
    command = ["-m", "txnflow", "log", "--state", folder / "kills", "-o", folder / "log.parquet", "--json"]
    subprocess.run([sys.executable, *map(str, command)], check=True, capture_output=True)
    log = {
        int(row[ID]): row
        for row in pq.read_table(folder / "log.parquet", columns=[ID, LABEL, "served_score"]).to_pylist()
    }
    batch = txnflow.load_model(model).score(week, history=history).to_pylist()
    return {
        "events": len(scores),
        "kills": count - len(kill_points),
        "largest_difference": max(abs(scores[row["id"]] - row["score"]) for row in batch),
        "events_lost": sum(log.get(id, {}).get("served_score") != score for id, score in scores.items()),
        "labels_lost": sum(log[row[ID]][LABEL] != row[LABEL] for row in labels[:labels_sent]),
    }


def main() -> None:
    parts = {part.__name__: part for part in (one_caller, speed, starting, kills)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    add_against_option(parser)
    arguments = parser.parse_args()
    parts["one_caller"] = partial(one_caller, against=arguments.against)
    columns = [ID, TIME, ENTITY, COUNTERPARTY, "TX_AMOUNT", LABEL]
    table = pq.read_table(Path(__file__).parent / "data" / "handbook.parquet", columns=columns)
    table = table.sort_by([(TIME, "ascending"), (ID, "ascending")])
    warnings.simplefilter("ignore", txnflow.ScoringWarning)
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.only:
            print(json.dumps({name: parts[name](arguments.model, table, Path(folder))}, indent=2), flush=True)


if __name__ == "__main__":
    main()
