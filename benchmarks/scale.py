"""Prepare and evaluate on 2 and 20 million simulated events, with a memory limit of 2 GB.

One entity and one merchant each hold a tenth of the rows, and there are a million merchants. Memory is the peak of
the stage's anonymous pages, which leaves mapped files aside. macOS cannot tell them apart, so there they count.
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

# The cost of training goes by steps and not by rows.
SETTINGS = ["runtime.memory_limit=2GB", "pretrain.steps=100", "finetune.steps=100", "evaluate.gbdt.max_trees=100"]


def run_stage(stage: str, config: Path, overrides: list[str]) -> dict[str, float]:
    """`undealt` is the time before the first task of a partition could begin."""
    home, settings = config.parent / "home", [f"--set={setting}" for setting in (*SETTINGS, *overrides)]
    words = [sys.executable, "-m", "txnflow", "stage", stage, config, "--home", home, *settings]
    command, started = psutil.Popen(words, stdout=subprocess.DEVNULL), time.perf_counter()
    peak, found = 0, {}
    while command.poll() is None:
        time.sleep(0.2)
        with suppress(psutil.Error, OSError):
            memory = command.memory_info()
            peak = max(peak, memory.rss - getattr(memory, "shared", 0))
            if not found and any(home.glob(f"store/{stage}/*/.partitions/*/input.done")):
                found["undealt_seconds"] = round(time.perf_counter() - started)
    if command.returncode:
        sys.exit(command.returncode)
    return {"seconds": round(time.perf_counter() - started), **found, "peak_gb": round(peak / 1e9, 1)}


def measure(folder: Path, events: int, overrides: list[str]) -> dict[str, Any]:
    config = simulated_config(folder, events, skew=0.1, merchants=1_000_000)
    found = {stage: run_stage(stage, config, overrides) for stage in ("prepare", "pretrain", "finetune", "evaluate")}
    size = sum(path.stat().st_size for path in (folder / "home").rglob("*") if path.is_file())
    return {"prepare": found["prepare"], "evaluate": found["evaluate"], "home_gb": round(size / 1e9, 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, nargs="+", default=[2_000_000, 20_000_000])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    for events in arguments.events:
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps({events: measure(Path(folder), events, arguments.set)}), flush=True)


if __name__ == "__main__":
    main()
