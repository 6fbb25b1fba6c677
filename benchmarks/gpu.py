"""Check training on a GPU and measure its throughput, on a machine where txnflow is not installed.

It needs torch, numpy, scipy, pyarrow, safetensors and pydantic, and for the baselines transformers. Each check runs in
a separate process, so that one failure hides no other. The JSON file is rewritten after each result.

`pretraining` and `fraud` are the stages with default settings. `loop_ms` is a step of the real loop, `step_ms` one
whose batch is ready, and `batch_ms` the time to build a batch. A loop that is slower than the step starves the GPU.
"""

import argparse
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import checkout  # noqa: F401
import torch
from checks import CHECKS, Bench, Skipped
from prepared import write_prepared
from throughput import ThroughputComparison

from txnflow.training.engine.devices import device_name

SIZES = {"cuda": ["small", "base"], "cpu": ["tiny"]}
VARIANTS = ["default", "long", "pretraining", "fraud", "plain", "tuned", "matmul"]


def variants_of(size: str) -> list[str]:
    """For `base`, `default` compiles as `long` does. It is left out, since all share the GPU's memory."""
    return [name for name in VARIANTS if (size, name) != ("base", "default")]


def _check_in_child(name: str, bench: Bench, pipe: Connection) -> None:
    os.setsid()  # so that its children can be killed with it
    bench.folder.mkdir()
    try:
        pipe.send({"result": "passed", **CHECKS[name](bench)})
    except Skipped as reason:
        pipe.send({"result": "skipped", "why": str(reason)})
    except Exception as error:
        traceback.print_exc()
        pipe.send({"result": "failed", "why": f"{type(error).__name__}: {error}"[:2000]})


def run_check(name: str, bench: Bench, deadline: float) -> dict[str, Any]:
    context = multiprocessing.get_context("spawn")
    started = time.monotonic()
    parent_pipe, child_pipe = context.Pipe()
    process = context.Process(target=_check_in_child, args=(name, bench, child_pipe))
    process.start()
    child_pipe.close()
    try:
        has_replied = parent_pipe.poll(max(0, deadline - started))
        outcome = parent_pipe.recv() if has_replied else {"result": "failed", "why": "Time ran out."}
    except EOFError:
        outcome = {"result": "failed", "why": "Its process died."}
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
    return outcome | {"seconds": round(time.monotonic() - started)}


def run_all(arguments: argparse.Namespace, folder: Path, record: Callable[[str, str, dict[str, Any]], None]) -> None:
    device = arguments.device
    deadline = time.monotonic() + arguments.seconds
    ready_by = deadline - arguments.seconds / 4  # so that a hung check leaves time to measure the others
    prepared = write_prepared(folder / "prepared", 60_000, 400)

    def check_and_record(name: str) -> None:
        record("checks", name, run_check(name, Bench(device, prepared, folder / name), ready_by))

    comparisons = [
        ThroughputComparison(device, size, variants_of(size), folder / size, arguments.steps)
        for size in arguments.sizes
    ]
    try:
        for comparison in comparisons if device == "cuda" else []:
            comparison.start()  # they compile meanwhile, and are timed when the device is idle
        with ThreadPoolExecutor(max(1, (os.cpu_count() or 1) * 3 // 4)) as pool:
            list(pool.map(check_and_record, arguments.checks))
        for comparison in comparisons:
            comparison.wait_until_ready(ready_by)
        for comparison in comparisons:
            record("throughput", comparison.size, comparison.run(arguments.turns, deadline))
            comparison.close()
    finally:
        for comparison in comparisons:
            comparison.close()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=SIZES, default="cuda")
    parser.add_argument("--output", type=Path, default=Path("gpu.json"))
    parser.add_argument("--checks", nargs="*", choices=CHECKS, default=list(CHECKS), metavar="NAME")
    parser.add_argument("--sizes", nargs="*", choices=["tiny", "small", "base"])
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--steps", type=int, default=80, help="in each turn")
    parser.add_argument("--seconds", type=int, help="after which unfinished work fails: by default 450 on a GPU")
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU. Install its CUDA build, or pass --device cpu.")
    arguments.sizes = SIZES[arguments.device] if arguments.sizes is None else arguments.sizes
    arguments.seconds = arguments.seconds or (450 if arguments.device == "cuda" else 3600)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # each core already has a process

    report: dict[str, Any] = {"device": device_name(torch.device(arguments.device)), "torch": torch.__version__}
    started = time.monotonic()
    lock = threading.Lock()
    results = []

    def record(section: str, name: str, result: dict[str, Any]) -> None:
        with lock:
            report.setdefault(section, {})[name] = result
            report["seconds"] = round(time.monotonic() - started)
            results.append(result["result"])
            arguments.output.write_text(json.dumps(report, indent=2) + "\n")
            print(f"{name}: {json.dumps(result)}", flush=True)

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        run_all(arguments, Path(folder), record)
    print(", ".join(f"{results.count(result)} {result}" for result in ("passed", "failed", "skipped")))
    return int("failed" in results)


if __name__ == "__main__":
    sys.exit(main())
