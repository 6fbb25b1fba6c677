"""The command that checks training on a GPU, run as far as this machine allows."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
ABSENT = "babel chardet duckdb lightgbm mlflow pandas prefect psutil sklearn tensorboard transformers yaml"
pytestmark = pytest.mark.slow


def test_every_check_that_can_run_passes_on_a_bare_machine(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({ABSENT.split()}))")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    command = [sys.executable, BENCHMARKS / "gpu.py", "--device", device, "--turns", "1", "--steps", "2"]
    process = subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path)}, capture_output=True)
    assert process.returncode == 0, process.stdout + process.stderr
    report = json.loads((tmp_path / "gpu.json").read_text())
    skipped = {name for name, result in report["checks"].items() if result["result"] != "passed"}
    assert skipped <= {
        "NCCL on two GPUs",
        *["NCCL on one GPU", "invalidated capture", "visits", "scores"] * (device == "cpu"),
    }
    assert all(result["long"]["path"].startswith("compiled") for result in report["throughput"].values())
    stages = [result[name] for result in report["throughput"].values() for name in ("pretraining", "fraud")]
    assert all(stage["batch_ms"] > 0 and stage["step_ms"] > 0 and stage["loop_ms"] > 0 for stage in stages)


def test_the_baselines_run_and_say_their_path():
    options = ["--turns", "1", "--steps", "2", "--only", "default", "plain", "scoring", "padded", "--json"]
    report = json.loads(subprocess.check_output([sys.executable, BENCHMARKS / "throughput.py", *options]))
    assert report["plain"]["path"].startswith("eager")
    assert report["default"]["times_plain"] > 0
