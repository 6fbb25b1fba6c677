"""`txnflow run` of the demo in an empty home, beside that of the first release. It needs git's history."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from released import FIRST, environment_of


def measure(home: Path, environment: dict[str, str]) -> dict[str, Any]:
    words, started = [sys.executable, "-m", "txnflow", "run", "--json", "--home", str(home)], time.perf_counter()
    done = subprocess.run(words, env=os.environ | environment, check=True, stdout=subprocess.PIPE, cwd=home.parent)
    run = json.loads(done.stdout)
    return {
        "seconds": round(time.perf_counter() - started, 1),
        "stages": {name: round(stage["seconds"], 1) for name, stage in run["stages"].items()},
        "average_precision": {arm: round(own["average_precision"], 3) for arm, own in run["test"].items()},
        "shipped": run["shipped"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release", default=FIRST, metavar="COMMIT")
    commit = parser.parse_args().release
    with tempfile.TemporaryDirectory() as name:
        sides = {"release": environment_of(commit, Path(name)), "today": {}}
        found = {side: measure(Path(name) / side, environment) for side, environment in sides.items()}
    ratio = round(found["release"]["seconds"] / found["today"]["seconds"], 2)
    print(json.dumps(found | {"times as fast as the release": ratio}, indent=2))


if __name__ == "__main__":
    main()
