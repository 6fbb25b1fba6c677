"""Sharing the cores with other programs.

Between two operations OpenMP's threads spin. On free cores that halves a step's time, and on busy ones it wastes four
fifths of it. The setting is read once, at the start; but GNU's runtime stops spinning while it has more threads than
cores. So while this process has to wait for a core, an idle thread holds a second team.
"""

import functools
import threading
import time
from pathlib import Path

import torch

_LOOK_EVERY = 0.5
_CROWDED, _FREE = 0.25, 0.1
"""Shares of the time in which the thread could run, but had no core."""


@functools.cache
def yield_when_crowded() -> None:
    """For the calling thread, on Linux. It changes no result."""
    times = Path(f"/proc/self/task/{threading.get_native_id()}/schedstat")
    if times.exists():
        threading.Thread(target=_watch, args=(times,), name="crowding", daemon=True).start()


def _watch(times: Path) -> None:
    ran, waited, release = 0, 0, None
    while times.exists():
        before, (ran, waited) = (ran, waited), map(int, times.read_text().split()[:2])
        share = (waited - before[1]) / max(1, ran + waited - sum(before))
        if share > _CROWDED and not release:
            threading.Thread(target=_hold_a_team, args=(release := threading.Event(),), daemon=True).start()
        elif share < _FREE and release:
            release.set()
            release = None
        time.sleep(_LOOK_EVERY)


def _hold_a_team(release: threading.Event) -> None:
    torch.ones(1 << 20)  # large enough to be filled in parallel
    release.wait()
