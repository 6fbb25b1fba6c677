"""One writer in a bucket, with a real S3 server. Each holder has a cache of its own, as on another machine."""

import http.server
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from support.commands import wait_for
from support.stores import KEYS, free_ports, objects_of
from txnflow.errors import ConfigError, LeaseLostError, TransientError
from txnflow.store import bucket_storage
from txnflow.store.home import Home

pytestmark = pytest.mark.networked
SHORT = timedelta(seconds=2)
HOLDER = """
import sys, time, datetime
from txnflow.errors import LeaseLostError
from txnflow.store import bucket_storage
from txnflow.store.home import Home

wall_clock = time.time
time.time = lambda: wall_clock() + float(sys.argv[2])
bucket_storage._MAX_CONDITIONAL_BYTES = 1000
home = Home.find(sys.argv[1])
lock = home.storage.lock(home.path / ".lock", datetime.timedelta(seconds=2))
print(lock.acquire(), flush=True)
sys.stdin.readline()
for name, size in (("replaced", 10), ("new", 10), ("large", 2000)):
    (home.path / name).write_bytes(b"z" * size)
    try:
        home.storage.publish([home.path / name], lock)
    except LeaseLostError:
        print("lost", flush=True)
lock.release()
"""


def lock_of(home):
    return home.storage.lock(home.path / ".lock", SHORT)


def start_holder(home, clock_offset=0):
    command = [sys.executable, "-c", HOLDER, home.uri, str(clock_offset)]
    holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    assert holder.stdout.readline() == "True\n"
    return holder


def test_of_many_workers_at_once_one_gets_the_lease_and_a_release_frees_it(worker):
    locks = [lock_of(worker()) for _ in range(8)]
    with ThreadPoolExecutor(len(locks)) as pool:
        taken = list(pool.map(lambda lock: lock.acquire(), locks))
    assert sum(taken) == 1
    other = lock_of(worker())
    assert other.may_be_held() and other.is_held()

    locks[taken.index(True)].release()
    assert not other.may_be_held() and other.acquire()
    other.release()


@pytest.mark.parametrize("clock_offset", [-86_400, 86_400])
def test_a_frozen_worker_that_wakes_publishes_nothing_whatever_its_clock_says(worker, s3, clock_offset):
    with start_holder(worker(), clock_offset) as holder:
        try:
            home = worker()
            lock = lock_of(home)
            time.sleep(2 * SHORT.total_seconds())
            assert not lock.acquire()

            holder.send_signal(signal.SIGSTOP)
            wait_for(lock.acquire, "the lease", 30)  # A renewal that was already sent is still a sign of life.
            (home.path / "replaced").write_text("the successor's")
            home.storage.publish([home.path / "replaced"], lock)
            lock.release()
            before = objects_of(s3, home)
        finally:
            holder.send_signal(signal.SIGCONT)
        assert holder.communicate("\n")[0] == "lost\n" * 3
    assert objects_of(s3, home) == before


def test_a_worker_that_is_frozen_between_its_check_and_its_write_replaces_nothing(worker, s3, monkeypatch):
    home = worker()
    lock = lock_of(home)
    assert lock.acquire()
    (home.path / "record").write_text("first")
    home.storage.publish([home.path / "record"], lock)
    objects = home.storage._objects
    write = objects.write
    successor = worker()

    def write_after_a_takeover(key, content, replaces, *timeout):
        if key == "record" and replaces:
            monkeypatch.setattr(objects, "write", write)
            with lock._writing, lock_of(successor).waiting() as taken:  # no renewal gets through meanwhile
                (successor.path / "record").write_text("the successor's")
                successor.storage.publish([successor.path / "record"], taken)
        return write(key, content, replaces, *timeout)

    monkeypatch.setattr(objects, "write", write_after_a_takeover)
    (home.path / "record").write_text("stale")
    with pytest.raises(LeaseLostError):
        home.storage.publish([home.path / "record"], lock)
    lock.release()
    assert objects_of(s3, home)["record"] == b"the successor's"


def test_after_a_kill_the_same_machine_knows_at_once_that_the_lease_is_free(worker):
    home = worker()
    with start_holder(home) as holder:
        holder.kill()
    assert not lock_of(home).may_be_held()
    assert lock_of(worker()).may_be_held()


def test_a_large_file_goes_in_parts(worker, s3, monkeypatch):
    monkeypatch.setattr(bucket_storage, "_MAX_CONDITIONAL_BYTES", 1000)
    home = worker()
    content = os.urandom(20 << 20)
    (home.path / "large").write_bytes(content)
    with lock_of(home).waiting() as lock:
        home.storage.publish([home.path / "large"], lock)
    assert objects_of(s3, home)["large"] == content


@pytest.mark.parametrize("status", [200, 501])
def test_a_store_that_ignores_or_rejects_conditions_is_refused_by_name(status, tmp_path, monkeypatch):
    class OldStore(http.server.BaseHTTPRequestHandler):
        def do_PUT(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(status if "If-None-Match" in self.headers else 200)
            self.send_header("ETag", '"1"')
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_HEAD = do_DELETE = do_POST = do_PUT

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), OldStore) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        use_store_at(server.server_port, tmp_path, monkeypatch)
        with pytest.raises(ConfigError, match=r"s3://old/home has no conditional writes"):
            lock_of(Home.find("s3://old/home")).acquire()
        server.shutdown()


def test_a_store_that_was_never_there_is_reported_and_not_waited_for(tmp_path, monkeypatch):
    use_store_at(free_ports(1)[0], tmp_path, monkeypatch)
    with pytest.raises(TransientError, match="Cannot use s3://gone/home"):
        lock_of(Home.find("s3://gone/home")).acquire()


def use_store_at(port, folder, monkeypatch):
    for name, value in (KEYS | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}", "TXNFLOW_CACHE": str(folder)}).items():
        monkeypatch.setenv(name, value)
