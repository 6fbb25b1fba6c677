"""Sharing the cores with other programs.

Between two operations OpenMP's threads spin. On free cores that halves a step's time, and on busy ones it wastes four
fifths of it. The setting is read once, at the start; but GNU's runtime stops spinning while it has more threads than
cores. So while this process has to wait for a core, an idle thread holds a second team.
"""

import functools
import threading
from pathlib import Path

import torch

from txnflow.background import BackgroundThread

_POLL_SECONDS = 0.5
_CONTENDED_SHARE = 0.25
_UNCONTENDED_SHARE = 0.1
"""Both are shares of the time in which the thread could run, but had no core."""


@functools.cache
def yield_cores_when_contended() -> None:
    """This watches the calling thread, on Linux. It changes no result."""
    schedstat = Path(f"/proc/self/task/{threading.get_native_id()}/schedstat")
    if schedstat.exists():
        BackgroundThread("cpu-contention", functools.partial(_watch, schedstat)).start()


def _watch(schedstat: Path, stopping: threading.Event) -> None:
    ran = waited = 0
    holder = None
    while schedstat.exists() and not stopping.is_set():
        ran_before, waited_before = ran, waited
        ran, waited = map(int, schedstat.read_text().split()[:2])
        waiting_share = (waited - waited_before) / max(1, ran - ran_before + waited - waited_before)
        if waiting_share > _CONTENDED_SHARE and not holder:
            holder = BackgroundThread("idle-team", _hold_a_team)
            holder.start()
        elif waiting_share < _UNCONTENDED_SHARE and holder:
            holder.stopping.set()
            holder = None
        stopping.wait(_POLL_SECONDS)
    if holder and stopping.is_set():  # It may have been started after the exit had listed the threads.
        holder.stopping.set()
        holder.join()


def _hold_a_team(stopping: threading.Event) -> None:
    torch.ones(1 << 20)  # large enough to be filled in parallel
    stopping.wait()
