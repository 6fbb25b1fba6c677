"""A `txnflow run` with every stage reused, beside an empty five-task flow on Prefect's own ephemeral server."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from simulated import simulated_config

from txnflow.telemetry import turn_off_telemetry

EMPTY_FLOW = """
from prefect import flow, task

@task
def nothing(): pass

@flow
def empty():
    for _ in range(5): nothing()

empty()
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    turn_off_telemetry()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        environment = {
            key: value for key, value in os.environ.items() if not key.startswith(("PREFECT_API", "MLFLOW_TR"))
        }
        environment |= {
            "PREFECT_HOME": str(folder / "prefect"),
            "PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS": "120",
        }
        options = ["--set=pretrain.steps=10", "--set=finetune.steps=10", "--home", str(folder / "home")]
        commands = {
            "empty_flow": [sys.executable, "-c", EMPTY_FLOW],
            "reused_run": [sys.executable, "-m", "txnflow", "run", str(simulated_config(folder, 20_000)), *options],
        }
        seconds: dict[str, list[float]] = {variant: [] for variant in commands}
        for _ in range(1 + rounds):  # the first fills the store and creates both databases
            for variant, command in commands.items():
                started = time.perf_counter()
                subprocess.run(command, env=environment, check=True, capture_output=True, cwd=folder)
                seconds[variant].append(time.perf_counter() - started)
    medians = {variant: round(median(times[1:]), 1) for variant, times in seconds.items()}
    print(json.dumps({"seconds": medians, "ratio": round(medians["reused_run"] / medians["empty_flow"], 2)}, indent=2))


if __name__ == "__main__":
    main()
