"""Addresses are used as addresses or refused, and the bucket client says which failures would pass."""

import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from obstore.exceptions import AlreadyExistsError, PreconditionError

from support.stores import KEYS
from txnflow.config.addresses import local_path, resolve
from txnflow.data.sources import delta
from txnflow.data.sources.source import Files
from txnflow.errors import ConfigError, DataError, TransientError
from txnflow.store.buckets import open_store, translating_errors

pytestmark = pytest.mark.usefixtures("no_credentials")


@pytest.fixture
def no_credentials(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(("AWS_", "AZURE_")) and name != "AWS_EC2_METADATA_DISABLED":
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))


@contextmanager
def answering(status, objects=None):
    """A server that answers all but `objects` alike, as a bucket in Ireland. Yields its URL and the requests."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self)
            body = (objects or {}).get(self.path, b"")
            self.send_response(200 if body else status)
            self.send_header("ETag", "1")
            self.send_header("Last-Modified", "Mon, 01 Jan 2024 00:00:00 GMT")
            self.send_header("x-amz-bucket-region", "eu-west-1")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()


def list_once(address):
    with translating_errors(address):
        open_store(address, {"max_retries": 0}).list().collect()


@pytest.mark.parametrize("given", ["s3://b/x.csv", "s3:/b/x.csv", "S3://b/x.csv", Path("s3://b/x.csv")])
def test_an_address_is_one_even_after_pathlib_has_taken_a_slash(given):
    assert resolve(given) == "s3://b/x.csv"
    with pytest.raises(ConfigError, match="cannot be a URL"):
        local_path(given)


@pytest.mark.parametrize(
    "given", ["s3:", "s3://", "s3:b/x", "s3:///x", " s3://b", "s3a://b/x", Path("https://h/x"), "sqlite:///x.db#t"]
)
def test_what_looks_like_an_address_is_never_a_local_path(given):
    with pytest.raises(ConfigError, match="is no address"):
        resolve(given)


@pytest.mark.parametrize("given", ["x.csv", "./s3:/x.csv", "export 10:30.csv", "a#b.csv", "${NAME}.csv"])
def test_a_local_path_stays_as_it_is(given):
    assert resolve(given) == given


@pytest.mark.parametrize(
    ("status", "failure"),
    [
        (301, DataError),
        (400, DataError),
        (403, DataError),
        (404, DataError),
        (429, TransientError),
        (503, TransientError),
    ],
)
def test_only_a_failure_that_may_pass_is_worth_another_attempt(status, failure, monkeypatch):
    with answering(status) as (url, requests), pytest.raises(failure):
        for name, value in (KEYS | {"AWS_ENDPOINT_URL_S3": url}).items():
            monkeypatch.setenv(name, value)
        list_once("s3://cards/events")
    assert "/eu-west-1/s3/" in requests[-1].headers["Authorization"]  # the bucket's region, and not AWS_REGION


@pytest.mark.parametrize(("status", "failure"), [(403, DataError), (503, TransientError)])
def test_a_delta_table_is_asked_for_at_the_same_endpoint_and_fails_alike(status, failure, monkeypatch):
    with answering(status) as (url, requests), answering(404) as (other_service, _), pytest.raises(failure):
        for name, value in (KEYS | {"AWS_ENDPOINT_URL_S3": url, "AWS_ENDPOINT_URL": other_service}).items():
            monkeypatch.setenv(name, value)
        delta.snapshot_of("s3://cards/lake")
    assert "_delta_log" in requests[-1].path


def test_an_object_is_read_without_the_right_to_list(monkeypatch):
    with answering(403, {"/cards/day/x.csv": b"card\n1\n"}) as (url, _):
        for name, value in (KEYS | {"AWS_ENDPOINT_URL": url}).items():
            monkeypatch.setenv(name, value)
        source = Files("s3://cards/day/x.csv")
        assert source.files()[0].read_bytes() == b"card\n1\n"


def test_a_profile_gives_the_keys_and_without_any_a_request_is_anonymous(monkeypatch, tmp_path):
    with answering(403) as (url, requests):
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        with pytest.raises(DataError):
            list_once("s3://cards")
        assert "Authorization" not in requests[-1].headers
        monkeypatch.setenv("AWS_PROFILE", "work")
        with pytest.raises(DataError, match="work"):
            list_once("s3://cards")
        (tmp_path / ".aws").mkdir()
        (tmp_path / ".aws/credentials").write_text("[work]\naws_access_key_id = WORKKEY\naws_secret_access_key = x\n")
        with pytest.raises(DataError):
            list_once("s3://cards")
        assert "Credential=WORKKEY/" in requests[-1].headers["Authorization"]


@pytest.mark.parametrize("mark", ["", "?"])
def test_an_azure_signature_is_sent_and_never_shown(mark, monkeypatch):
    with answering(403) as (url, requests), pytest.raises(DataError) as failure:
        monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", url)
        monkeypatch.setenv("AZURE_STORAGE_SAS_TOKEN", f"{mark}sv=2024-11-04&sp=rl&sig=hunter2%2Bx%3D")
        list_once("abfs://cards@bank.dfs.core.windows.net/events")
    assert "&sig=hunter2%2Bx%3D" in requests[-1].path
    assert "hunter2" not in repr(failure.value)


@pytest.mark.networked
def test_a_conditional_write_has_one_winner(no_credentials, s3):
    store = open_store("s3://cards/a home/")
    first = {"e_tag": store.put("lease", b"1", mode="create")["e_tag"]}
    with pytest.raises(AlreadyExistsError):
        store.put("lease", b"2", mode="create")
    store.put("lease", b"3", mode=first)
    with pytest.raises(PreconditionError):
        store.put("lease", b"4", mode=first)
    assert s3.open_input_stream("cards/a home/lease").read() == b"3"
