"""A deployment's real parts on 127.0.0.1: SeaweedFS, a Prefect server, an MLflow server and process workers."""

import json
import os
import re
import secrets
import shutil
import signal
import socket
import socketserver
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import httpx
import psutil
from pyarrow import fs

from txnflow.flows.connection import EmbeddedServer
from txnflow.store.home import HOST, Home
from txnflow.telemetry import TELEMETRY_OFF

T = TypeVar("T")
BUCKET = "cards"
_MARK = "STARTED_BY_BENCHMARK"
_WAIT_SECONDS = 600


def wait_for(condition: Callable[[], T], what: str) -> T:
    deadline = time.monotonic() + _WAIT_SECONDS
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Gave up waiting for {what}.")
        time.sleep(0.3)
    return result


class Machine:
    """A command and all that it starts, with a disk of its own."""

    def __init__(self, disk: Path, command: list[Any], environment: dict[str, str]) -> None:
        self.disk = disk
        self._mark = secrets.token_hex(8)
        disk.mkdir(parents=True, exist_ok=True)
        own_folders = dict.fromkeys(["TXNFLOW_CACHE", "TMPDIR", "PREFECT_HOME", "XDG_STATE_HOME"], str(disk))
        with disk.with_suffix(".log").open("ab") as log:
            self._process = subprocess.Popen(
                list(map(str, command)),
                cwd=disk,
                env=environment | own_folders | {_MARK: self._mark},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def processes(self, command_part: str = "") -> list[psutil.Process]:
        processes = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get(_MARK) == self._mark and command_part in " ".join(process.cmdline()):
                    processes.append(process)
        return processes

    def send(self, signal_number: int) -> None:
        for process in self.processes():
            with suppress(psutil.Error):
                process.send_signal(signal_number)

    def destroy(self) -> None:
        """All processes are frozen first, so that none sees another die."""
        while self.processes():
            self.send(signal.SIGSTOP)
            self.send(signal.SIGKILL)
        self._process.wait()
        shutil.rmtree(self.disk, ignore_errors=True)


class Network(socketserver.ThreadingTCPServer):
    """The way to the bucket. It can be cut, and can stop an upload halfway."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, bucket_port: int) -> None:
        super().__init__((HOST, 0), _Connection)
        self.bucket_port = bucket_port
        self.is_cut = False
        self.uploads: list[str] = []
        """The path of each write that has begun."""
        self.upload_to_stall: str | None = None
        self.stalled = threading.Event()


class _Connection(socketserver.BaseRequestHandler):
    server: Network

    def handle(self) -> None:
        network = self.server
        with suppress(OSError), socket.create_connection((HOST, network.bucket_port)) as bucket:
            for end in (self.request, bucket):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._pass_answers, args=(bucket,), daemon=True).start()
            while (chunk := self.request.recv(1 << 16)) and not network.is_cut:
                if upload := re.match(rb"PUT (\S+) HTTP", chunk):
                    path = upload[1].decode()
                    network.uploads.append(path)
                    if network.upload_to_stall and re.search(network.upload_to_stall, path):
                        self._stall(bucket, chunk)
                        break
                bucket.sendall(chunk)
            bucket.shutdown(socket.SHUT_RDWR)

    def _stall(self, bucket: socket.socket, chunk: bytes) -> None:
        """The bucket gets the start of the file, and then nothing until the sender is gone."""
        self.server.upload_to_stall = None
        bucket.sendall((chunk + (self.request.recv(1 << 16) if chunk.endswith(b"\r\n\r\n") else b""))[:-1])
        self.server.stalled.set()
        while self.request.recv(1 << 16):
            pass

    def _pass_answers(self, bucket: socket.socket) -> None:
        with suppress(OSError):
            while chunk := bucket.recv(1 << 16):
                self.request.sendall(chunk)
            self.request.shutdown(socket.SHUT_RDWR)


@dataclass
class Cluster:
    folder: Path
    environment: dict[str, str]
    network: Network
    bucket: fs.S3FileSystem
    """It does not go through `network`."""
    machines: list[Machine] = field(default_factory=list)

    def start_worker(self, pool: str) -> Machine:
        command = [sys.executable, "-m", "prefect", "worker", "start", "--pool", pool, "--type", "process"]
        self.machines.append(Machine(self.folder / f"{pool}-{len(self.machines)}", command, self.environment))
        return self.machines[-1]

    def txnflow(self, *arguments: object) -> Any:
        """A command's JSON, from an empty disk."""
        cache = self.folder / f"laptop-{secrets.token_hex(4)}"
        command = [sys.executable, "-m", "txnflow", *map(str, arguments), "--json"]
        environment = self.environment | {"TXNFLOW_CACHE": str(cache)}
        return json.loads(subprocess.check_output(command, cwd=self.folder, env=environment))

    def prefect(self, path: str, body: Any = None) -> Any:
        user, _, password = self.environment["PREFECT_API_AUTH_STRING"].partition(":")
        return self._request(f"{self.environment['PREFECT_API_URL']}/{path}", body, (user, password))

    def mlflow(self, path: str, body: Any = None) -> Any:
        return self._request(f"{self.environment['MLFLOW_TRACKING_URI']}/api/2.0/mlflow/{path}", body)

    def _request(self, url: str, body: Any, login: tuple[str, str] | None = None) -> Any:
        method = "GET" if body is None else "POST"
        while (response := _http.request(method, url, json=body, auth=login)).status_code == 503:
            time.sleep(0.3)  # a busy SQLite
        return response.raise_for_status().json()


_http = httpx.Client(timeout=120, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))


@contextmanager
def running_cluster(folder: Path) -> Iterator[Cluster]:
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("AWS_", "MLFLOW_", "PREFECT_", "TXNFLOW_", "WANDB_"))
    }
    environment = inherited | TELEMETRY_OFF | {"OMP_NUM_THREADS": "1", "no_proxy": HOST}
    with ExitStack() as stack:
        prefect = EmbeddedServer(Home(folder / "prefect-server"))
        prefect_url = stack.enter_context(prefect.using())
        mlflow_url = _start_mlflow(stack, folder / "mlflow-server", environment)
        keys = {"accessKey": "benchmark", "secretKey": secrets.token_hex(16)}
        bucket_port, bucket = _start_seaweedfs(stack, folder / "bucket-server", environment, keys)
        network = stack.enter_context(Network(bucket_port))
        threading.Thread(target=network.serve_forever, daemon=True).start()
        stack.callback(network.shutdown)
        prefect.wait_until_ready(prefect_url)
        wait_for(lambda: _answers(f"{mlflow_url}/health"), "MLflow")
        environment |= {
            "PREFECT_API_URL": f"{prefect_url}/api",
            "PREFECT_API_AUTH_STRING": prefect.secret,
            "PREFECT_WORKER_QUERY_SECONDS": "2",
            "MLFLOW_TRACKING_URI": mlflow_url,
            "AWS_ENDPOINT_URL": f"http://{HOST}:{network.server_address[1]}",
            "AWS_ACCESS_KEY_ID": keys["accessKey"],
            "AWS_SECRET_ACCESS_KEY": keys["secretKey"],
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        cluster = Cluster(folder, environment, network, bucket)
        try:
            yield cluster
        finally:
            for machine in cluster.machines:
                machine.destroy()


def _start_mlflow(stack: ExitStack, disk: Path, environment: dict[str, str]) -> str:
    [port] = _free_ports(1)
    command = [sys.executable, "-m", "mlflow", "server", "--host", HOST, "--port", port, "--workers", 1]
    command += ["--backend-store-uri", "sqlite:///mlflow.db"]
    stack.callback(Machine(disk, command, environment | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}).destroy)
    return f"http://{HOST}:{port}"


def _start_seaweedfs(
    stack: ExitStack, disk: Path, environment: dict[str, str], keys: dict[str, str]
) -> tuple[int, fs.S3FileSystem]:
    weed = shutil.which("weed") or sys.exit("This needs SeaweedFS's `weed` on the PATH. conda-forge has it.")
    disk.mkdir()
    identity = {"name": "benchmark", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
    (disk / "s3.json").write_text(json.dumps({"identities": [identity]}))
    port_options = [f"-{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = _free_ports(len(port_options))
    options = [f"-ip={HOST}", f"-ip.bind={HOST}", "-master.telemetry=false", "-s3", "-s3.config=s3.json", "-dir=."]
    options += ["-s3.port.iceberg=0", "-master.volumeSizeLimitMB=64", "-volume.max=50", "-volume.minFreeSpace=0"]
    options += [f"{option}={port}" for option, port in zip(port_options, ports, strict=True)]
    stack.callback(Machine(disk, [weed, "server", *options], environment).destroy)
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    bucket = fs.S3FileSystem(
        access_key=keys["accessKey"],
        secret_key=keys["secretKey"],
        region="us-east-1",
        endpoint_override=f"http://{HOST}:{ports[0]}",
        allow_bucket_creation=True,
    )

    def takes_a_file() -> bool:
        with suppress(OSError):
            bucket.create_dir(BUCKET)
            with bucket.open_output_stream(f"{BUCKET}/ready") as file:
                file.write(b"yes")
            return True
        return False

    wait_for(takes_a_file, "SeaweedFS")
    return ports[0], bucket


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


def _answers(url: str) -> bool:
    with suppress(httpx.HTTPError):
        return _http.get(url).is_success
    return False
