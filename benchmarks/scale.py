"""The whole flow on 2 and 20 million simulated events, with a memory limit of 2 GB.

One entity and one merchant each hold a tenth of the rows, and there are a million merchants. Memory is the peak of
any one process's anonymous pages, which leaves mapped files aside. macOS cannot tell them apart, so there they count.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from simulated import simulated_config

from txnflow.training.store.home import Home
from txnflow.training.store.runs import Run


def measure(folder: Path, events: int, overrides: list[str]) -> dict[str, Any]:
    config, home = simulated_config(folder, events, skew=0.1, merchants=1_000_000), Home(folder / "home")
    settings = [f"--set={setting}" for setting in ("runtime.memory_limit=2GB", *overrides)]
    command = psutil.Popen(
        [sys.executable, "-m", "txnflow", "run", config, "--home", home.path, *settings], stdout=subprocess.DEVNULL
    )
    peaks: dict[str, float] = {}
    cpu_seconds: dict[str, float] = {}
    while command.poll() is None:
        time.sleep(0.1)
        with suppress(psutil.Error):
            for process in (command, *command.children(recursive=True)):
                words, memory = process.cmdline(), process.memory_info()
                own = memory.rss - getattr(memory, "shared", 0)
                name = Path(words[-1]).name[1:] if "txnflow.training.pipeline.child" in words else "other processes"
                peaks[name] = max(peaks.get(name, 0), round(own / 1e9, 2))
                cpu_seconds[name] = round(sum(process.cpu_times()[:2]))
    if command.returncode:
        sys.exit(command.returncode)
    stages = Run.all(home)[-1].record().stages
    return {
        "seconds": {stage: round(record.seconds) for stage, record in stages.items()},
        "cpu_seconds": {stage: cpu_seconds.get(stage) for stage in stages},
        "peak_gb": peaks,
        "home_gb": round(sum(path.stat().st_size for path in home.path.rglob("*") if path.is_file()) / 1e9, 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, nargs=2, default=[2_000_000, 20_000_000])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    found = {}
    for events in arguments.events:
        with tempfile.TemporaryDirectory() as folder:
            found[events] = measure(Path(folder), events, arguments.set)
    small, large = found.values()
    growth = {
        clock: round(large[clock]["prepare"] / small[clock]["prepare"], 1) for clock in ("seconds", "cpu_seconds")
    }
    peak = max(*small["peak_gb"].values(), *large["peak_gb"].values())
    print(json.dumps({"events": found, "prepare_growth": growth, "peak_gb": peak}, indent=2))


if __name__ == "__main__":
    main()
