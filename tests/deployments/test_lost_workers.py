"""A deployed run on two pools, with a home in a bucket and real Prefect and MLflow servers."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from support.stores import program

KILLS = Path(__file__).parents[2] / "benchmarks" / "kills.py"


@pytest.mark.networked
def test_a_run_whose_workers_are_destroyed_ends_by_itself_as_an_undisturbed_one():
    program("weed")
    done = subprocess.run([sys.executable, KILLS, "--deployed", "short"], capture_output=True, text=True)

    assert done.returncode == 0, done.stdout + done.stderr
    result = json.loads(done.stdout)
    assert result["disturbances"]["destroyed"] == 2
    assert (result["first tick"], result["second tick"], result["different"]) == ("Promoted", "Unchanged", [])
