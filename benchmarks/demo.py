"""The time and the test metrics of `txnflow run` on the demo, in an empty home."""

import argparse
import json
import subprocess
import sys
import tempfile
import time


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "txnflow", "run", "--json", "--home", f"{folder}/home"]
        started = time.perf_counter()
        run = json.loads(subprocess.check_output(command, cwd=folder))
        seconds = time.perf_counter() - started
    report = {
        "seconds": round(seconds, 1),
        "stages": {name: round(stage["seconds"], 1) for name, stage in run["stages"].items()},
        "average_precision": {model: round(metrics["average_precision"], 3) for model, metrics in run["test"].items()},
        "shipped": run["shipped"],
    }
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
