"""A program ends with its own exit code, whatever txnflow's background threads are doing."""

import subprocess
import sys
from pathlib import Path

import pytest

INSIDE_PYDANTIC = """
import threading, time
import pydantic
from txnflow.background import BackgroundThread

is_inside = threading.Event()

class Record(pydantic.BaseModel):
    def model_post_init(self, _):
        is_inside.set()
        time.sleep(0.001)

def parse(stopping):
    while not stopping.is_set():
        Record()
    print("stopped")

BackgroundThread("parser", parse).start()
is_inside.wait()
"""
WAITING_FOR_A_SILENT_SERVER = """
import socket
from txnflow.background import BackgroundThread

connection, server = socket.socketpair()
BackgroundThread("client", lambda _: connection.recv(1), exit_wait_seconds=0.1).start()
"""
WHILE_YIELDING_CORES = """
import threading
import torch
from txnflow.training.engine import cpu_contention

is_starting_a_team = threading.Event()
ones = torch.ones

def slow_ones(size):
    is_starting_a_team.set()
    for _ in range(200):
        ones(size)
    print("started")

torch.ones = slow_ones
cpu_contention._CONTENDED_SHARE = -1
cpu_contention.yield_cores_when_contended()
assert is_starting_a_team.wait(60)
"""


def ending(script):
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    return done.returncode, done.stdout, done.stderr


def test_a_thread_inside_an_extension_module_is_stopped_before_the_exit():
    assert ending(INSIDE_PYDANTIC) == (0, "stopped\n", "")


def test_a_silent_server_does_not_hold_up_the_exit():
    assert ending(WAITING_FOR_A_SILENT_SERVER) == (0, "", "")


@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="the kernel does not report waits for a core")
def test_a_program_may_end_just_as_its_cores_become_contended():
    assert ending(WHILE_YIELDING_CORES) == (0, "started\n", "")
