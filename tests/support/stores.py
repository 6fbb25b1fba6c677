"""A real PostgreSQL and a real S3 server on 127.0.0.1, where their programs are installed."""

import json
import os
import shutil
import socket
import subprocess
import tempfile
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest
from pyarrow import fs

from support.commands import wait_for
from txnflow.store.home import Home

PASSWORD = "s3cr@t/word"
KEYS = {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": "very-secret-key", "AWS_REGION": "us-east-1"}
# Else a cloud's client would ask the cloud's metadata address for what it lacks.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


def program(name):
    debian = os.pathsep.join(map(str, Path("/usr/lib/postgresql").glob("*/bin")))
    if not (found := shutil.which(name) or shutil.which(name, path=debian)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return found


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def running(command, **options):
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options
    ) as own:
        try:
            yield own
        finally:
            own.send_signal(3)
            own.wait(60)


@pytest.fixture(scope="session")
def postgresql():
    """Its URI, without the password."""
    from adbc_driver_postgresql import dbapi

    initdb, [port] = program("initdb"), free_ports(1)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "password").write_text(PASSWORD)
        owner = {"cwd": folder} | ({"user": "nobody"} if os.getuid() == 0 else {})  # it refuses to be root
        shutil.chown(folder, owner.get("user", os.getuid()))
        options = [
            "-D",
            "data",
            "-U",
            "reader",
            "-A",
            "scram-sha-256",
            "--pwfile",
            "password",
            "-E",
            "UTF8",
            "--no-sync",
        ]
        subprocess.run([initdb, *options], check=True, capture_output=True, **owner)
        server = [program("postgres"), "-D", "data", "-h", "127.0.0.1", "-p", port, "-k", "", "-c", "fsync=off"]
        uri = f"postgresql://reader@127.0.0.1:{port}/postgres"

        def answers():
            with suppress(dbapi.Error), dbapi.connect(f"{uri}?password={PASSWORD.replace('@', '%40')}"):
                return True

        with running(server, **owner):
            wait_for(answers, "PostgreSQL", 60)
            yield uri


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    weed, folder = program("weed"), tmp_path_factory.mktemp("s3")
    keys = {"accessKey": KEYS["AWS_ACCESS_KEY_ID"], "secretKey": KEYS["AWS_SECRET_ACCESS_KEY"]}
    identity = {"name": "tester", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"-{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    options = ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3", "-s3.config=s3.json", "-dir=."]
    options += ["-s3.port.iceberg=0", "-master.volumeSizeLimitMB=64", "-volume.max=50", "-volume.minFreeSpace=0"]
    endpoint = f"http://127.0.0.1:{ports['-s3.port']}"
    settings = {"access_key": keys["accessKey"], "secret_key": keys["secretKey"], "region": "us-east-1"}
    store = fs.S3FileSystem(**settings, endpoint_override=endpoint, allow_bucket_creation=True)

    def answers():
        with suppress(OSError):
            store.create_dir("cards")
            with store.open_output_stream("cards/ready") as file:
                return file.write(b"yes")

    with running([weed, "server", *options, *(f"{name}={port}" for name, port in ports.items())], cwd=folder):
        wait_for(answers, "the S3 server", 120)
        yield endpoint, store


@pytest.fixture
def s3(s3_server, monkeypatch):
    """A file system with the bucket `cards`, which txnflow reaches through the environment."""
    for name, value in (KEYS | {"AWS_ENDPOINT_URL": s3_server[0]}).items():
        monkeypatch.setenv(name, value)
    return s3_server[1]


@pytest.fixture
def worker(s3, tmp_path, monkeypatch):
    """Each call moves this process to an empty disk, and gives the test's home in the bucket as seen from there."""
    uri = f"s3://cards/homes/{uuid.uuid4().hex}"

    def worker():
        monkeypatch.setenv("TXNFLOW_CACHE", tempfile.mkdtemp(prefix="cache-", dir=tmp_path))
        return Home.find(uri)

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return worker


def objects_of(s3, home):
    """Each object's content, by its path in the home."""
    root = home.uri.removeprefix("s3://")
    files = [entry.path for entry in s3.get_file_info(fs.FileSelector(root, recursive=True)) if entry.is_file]
    return {path.removeprefix(f"{root}/"): s3.open_input_stream(path).read() for path in files}
