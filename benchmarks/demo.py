"""The time and the test metrics of `txnflow run` on the demo, in an empty home."""

import argparse
import json
import os
import secrets
import subprocess
import sys
import tempfile
import time


def run_demo(bucket: str | None) -> dict:
    """A home in a bucket has no MLflow of its own, so both kinds get a new database to write to."""
    with tempfile.TemporaryDirectory() as folder:
        home = f"{bucket.rstrip('/')}/demo-{secrets.token_hex(4)}" if bucket else f"{folder}/home"
        environment = {"TXNFLOW_CACHE": f"{folder}/cache", "MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db"}
        environment["XDG_STATE_HOME"] = f"{folder}/state"
        command = [sys.executable, "-m", "txnflow", "run", "--json", "--home", home]
        started = time.perf_counter()
        run = json.loads(subprocess.check_output(command, cwd=folder, env=os.environ | environment))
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
    bucket = parser.parse_args().bucket
    report = run_demo(None)
    if bucket:
        report["in_a_bucket"] = run_demo(bucket)
        report["bucket_to_local"] = round(report["in_a_bucket"]["seconds"] / report["seconds"], 3)
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
