"""Prove training on a GPU, and measure it: one command, for a machine that has little but torch.

It needs torch, numpy, pyarrow, safetensors and pydantic, and for the baselines transformers. Each check has a process
of its own, so that one failure hides no other. The JSON file is written again after each result.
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
from throughput import Contest

from txnflow.training.engine.devices import device_name

SIZES = {"cuda": ["small", "base"], "cpu": ["tiny"]}
CONTENDERS = ["default", "long", "plain", "tuned", "matmul"]


def _check(name: str, bench: Bench, pipe: Connection) -> None:
    os.setsid()  # so that what it starts can be ended with it
    bench.folder.mkdir()
    try:
        pipe.send({"result": "passed", **CHECKS[name](bench)})
    except Skipped as reason:
        pipe.send({"result": "skipped", "why": str(reason)})
    except Exception as error:
        traceback.print_exc()
        pipe.send({"result": "failed", "why": f"{type(error).__name__}: {error}"[:2000]})


def check(name: str, bench: Bench, deadline: float) -> dict[str, Any]:
    context, started = multiprocessing.get_context("spawn"), time.monotonic()
    ours, theirs = context.Pipe()
    process = context.Process(target=_check, args=(name, bench, theirs))
    process.start()
    theirs.close()
    try:
        found = ours.recv() if ours.poll(max(0, deadline - started)) else {"result": "failed", "why": "Time ran out."}
    except EOFError:
        found = {"result": "failed", "why": "Its process died."}
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
    return found | {"seconds": round(time.monotonic() - started)}


def prove(arguments: argparse.Namespace, folder: Path, note: Callable[[str, str, dict[str, Any]], None]) -> None:
    device, deadline = arguments.device, time.monotonic() + arguments.seconds
    ready_by = deadline - arguments.seconds / 4  # so that what hangs leaves time to measure the others
    prepared = write_prepared(folder / "prepared", 60_000, 400)

    def checked(name: str) -> None:
        note("checks", name, check(name, Bench(device, prepared, folder / name), ready_by))

    contests = [Contest(device, size, CONTENDERS, folder / size, arguments.steps) for size in arguments.sizes]
    try:
        for contest in contests if device == "cuda" else []:
            contest.start()  # they compile meanwhile, and are timed when the device is quiet
        with ThreadPoolExecutor(max(1, (os.cpu_count() or 1) * 3 // 4)) as pool:
            list(pool.map(checked, arguments.checks))
        for contest in contests:
            contest.wait_until_ready(ready_by)
        for contest in contests:
            note("throughput", contest.size, contest.run(arguments.turns, deadline))
    finally:
        for contest in contests:
            contest.close()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=SIZES, default="cuda")
    parser.add_argument("--output", type=Path, default=Path("gpu.json"))
    parser.add_argument("--checks", nargs="*", choices=CHECKS, default=list(CHECKS), metavar="NAME")
    parser.add_argument("--sizes", nargs="*", choices=["tiny", "small", "base"])
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--steps", type=int, default=80, help="in each turn")
    parser.add_argument("--seconds", type=int, help="after which what is left fails: by default 450 on a GPU")
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU. Install its CUDA build, or pass --device cpu.")
    arguments.sizes = SIZES[arguments.device] if arguments.sizes is None else arguments.sizes
    arguments.seconds = arguments.seconds or (450 if arguments.device == "cuda" else 3600)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # each core already has a process

    found: dict[str, Any] = {"device": device_name(torch.device(arguments.device)), "torch": torch.__version__}
    started, lock, results = time.monotonic(), threading.Lock(), []

    def note(section: str, name: str, result: dict[str, Any]) -> None:
        with lock:
            found.setdefault(section, {})[name] = result
            found["seconds"] = round(time.monotonic() - started)
            results.append(result["result"])
            arguments.output.write_text(json.dumps(found, indent=2) + "\n")
            print(f"{name}: {json.dumps(result)}", flush=True)

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        prove(arguments, Path(folder), note)
    print(", ".join(f"{results.count(result)} {result}" for result in ("passed", "failed", "skipped")))
    return int("failed" in results)


if __name__ == "__main__":
    sys.exit(main())
