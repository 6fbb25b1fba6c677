"""The time and the test metrics of `txnflow run` on the demo, in an empty home."""

import argparse
import json
import os
import secrets
import subprocess
import sys
import tempfile
import time

from releases import CURRENT, add_against_option, versions


def run_demo(version: dict[str, str], bucket: str | None = None) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        home = f"{folder}/home"
        environment = {"TXNFLOW_CACHE": f"{folder}/cache", "XDG_STATE_HOME": f"{folder}/state"}
        if bucket:
            home = f"{bucket.rstrip('/')}/demo-{secrets.token_hex(4)}"
            environment["MLFLOW_TRACKING_URI"] = f"sqlite:///{folder}/mlflow.db"  # such a home has no MLflow of its own
        command = [sys.executable, "-m", "txnflow", "run", "--json", "--home", home]
        started = time.perf_counter()
        run = json.loads(subprocess.check_output(command, cwd=folder, env=os.environ | version | environment))
        seconds = time.perf_counter() - started
    return {
        "seconds": round(seconds, 1),
        "stages": {name: round(stage["seconds"], 1) for name, stage in run["stages"].items()},
        "average_precision": {model: round(metrics["average_precision"], 3) for model, metrics in run["test"].items()},
        "shipped": run["shipped"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bucket", metavar="URI", help="also run it with a new home under this prefix, and compare")
    add_against_option(parser)
    arguments = parser.parse_args()
    with versions(arguments.against) as environments:
        report = run_demo(environments[CURRENT])
        if arguments.against:
            report[arguments.against] = run_demo(environments[arguments.against])
            report["times_as_fast"] = round(report[arguments.against]["seconds"] / report["seconds"], 2)
    if arguments.bucket:
        report["in_a_bucket"] = run_demo({}, arguments.bucket)
        report["bucket_to_local"] = round(report["in_a_bucket"]["seconds"] / report["seconds"], 3)
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
