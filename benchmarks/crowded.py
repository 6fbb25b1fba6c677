"""Pretraining beside four busy processes, as a share of what its CPU time would give alone."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import checkout  # noqa: F401
from prepared import new_stepper, write_prepared

from txnflow.store.job import ProgressReporter
from txnflow.training.engine.stepper import Stepper


def steps_per_cpu_second(stepper: Stepper) -> float:
    started = time.process_time()
    for _ in range(100):
        stepper.step()
    return 100 / (time.process_time() - started)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        prepared = write_prepared(Path(folder, "prepared"), 300_000, 3_000)
        stepper = new_stepper(
            "pretraining", prepared, Path(folder, "out"), {}, {}, {"device": "cpu"}, ProgressReporter()
        )
        stepper.warm_up()
        alone = steps_per_cpu_second(stepper)
        busy_processes = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(4)]
        try:
            crowded = steps_per_cpu_second(stepper)
        finally:
            for process in busy_processes:
                process.kill()
    print(json.dumps({"share": round(crowded / alone, 2)}))


if __name__ == "__main__":
    main()
