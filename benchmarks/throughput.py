"""Events a second of txnflow's real training loop, beside the baselines on the same shapes.

default     pretraining as a default run of 1,000 steps does it, on the next event alone, as the baselines do
long        the same for 20,000 steps, which repays compiling
bare        the long stage's step, without data, logging or checkpoints
objectives  the long stage with the default objectives
finetune    the default fraud stage; `scoring` is its network, scoring
packed      the default stage on short histories; `padded` has one history to a window
pretraining the stage with default settings, as long as in configs/gpu.yaml, on a table with a large category
fraud       the same for fine-tuning, from a backbone

Each variant runs in a separate process, so that its peak memory can be measured. They take turns at a few steps
each, so that a drift in the machine's speed affects them alike.
"""

import argparse
import json
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn
from unittest.mock import patch

import checkout  # noqa: F401
import numpy as np
import torch
from default_stages import DEFAULT_STAGES, default_stepper, time_parts
from prepared import MANY_MERCHANTS, new_stepper, write_prepared

from txnflow.features.prepared import Examples, Sequences
from txnflow.features.windows import PADDING, positions
from txnflow.store.job import ProgressReporter
from txnflow.training.engine.devices import device_name
from txnflow.training.engine.inference import on_device, score_examples
from txnflow.training.engine.loop import train
from txnflow.training.engine.stepper import Stepper

BATCH_SIZES = {"tiny": 32, "small": 128, "base": 64}
WARM_UP = 5
STAGES = ["default", "long", "objectives", "finetune", "packed"]
BASELINES = {"plain": "transformers", "tuned": "transformers", "lifestream": "ptls"}
VARIANTS = [*STAGES, *DEFAULT_STAGES, "bare", "scoring", "padded", "matmul", "fp32_matmul", *BASELINES]


def peak_resident_bytes() -> int:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux that figure is inherited from the parent.
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


class TurnTimer(ProgressReporter):
    """Times whatever calls `tick`, a turn at a time, and sleeps while the others have child_pipe."""

    def __init__(self, pipe: Connection, device: str, steps: int) -> None:
        self.pipe = pipe
        self.device = device
        self.steps = steps
        self.steps_left = WARM_UP
        self.started = 0.0
        self.turn_events = 0.0
        self.total_events = 0
        self.describe: Callable[[], dict[str, Any]] = dict

    def tick(self, events: float) -> None:
        self.steps_left -= 1
        self.turn_events += events
        if self.steps_left:
            return
        if self.device == "cuda":
            torch.cuda.synchronize()
        seconds = time.perf_counter() - self.started
        memory = torch.cuda.max_memory_allocated() if self.device == "cuda" else peak_resident_bytes()
        if self.device == "cuda" and not self.started:
            torch.cuda.empty_cache()
        self.pipe.send((self.turn_events, seconds, self.describe() | {"peak_mb": round(memory / 1e6)}))
        self.pipe.recv()
        self.steps_left = self.steps
        self.turn_events = 0.0
        self.started = time.perf_counter()

    def repeat(self, step: Callable[[], object], events: float) -> NoReturn:
        while True:
            step()
            self.tick(events)

    def progress(self, done: float, total: float, doing: str = "", events: int | None = None) -> None:
        if doing == "training" and events:
            self.tick(events - self.total_events)
            self.total_events = events

    def warn(self, message: str) -> None:
        raise AssertionError(f"This is not the path that was to be measured: {message}")


def run_variant(name: str, device: str, size: str, prepared: Path, pipe: Connection, steps: int) -> None:
    timer = TurnTimer(pipe, device, steps)
    length = 20_000 if name in ("long", "bare", "objectives") else 1_000
    # AdamW, as the baselines have.
    training = {"steps": length, "eval_every": length, "batch_size": BATCH_SIZES[size], "optimizer": "adamw"}
    objective = "fraud" if name in ("finetune", "scoring") else "pretraining"
    if objective == "pretraining" and name != "objectives":
        training["objectives"] = ["next_event"]
    try:
        if name in DEFAULT_STAGES:
            stepper = default_stepper(name, prepared, size, BATCH_SIZES[size], device, timer)
            timer.describe = lambda: path_of(stepper, must_compile=False) | time_parts(stepper, max(1, steps // 4))
            train(stepper, {})
            return
        output = prepared.parent / name
        stepper = new_stepper(objective, prepared, output, {"size": size}, training, {"device": device}, timer)
        if name in (*STAGES, "bare", "padded"):
            timer.describe = lambda: path_of(stepper, must_compile=length > 1_000)
        if name in STAGES:
            train(stepper, {})
        else:
            time_without_loop(name, stepper, timer)
    except Exception as error:
        pipe.send(f"{type(error).__name__}: {error}"[:2000])
        raise


def path_of(stepper: Stepper, must_compile: bool) -> dict[str, Any]:
    assert stepper.graphed == (stepper.device.type == "cuda") and stepper.compiled >= must_compile, stepper.mode
    path = f"{stepper.mode}, {stepper.precision}"
    return {"path": path, "seconds_to_get_ready": round(stepper.compile_seconds)}


def time_without_loop(name: str, stepper: Stepper, timer: TurnTimer) -> NoReturn:
    prepared = stepper.job.inputs["prepare"]
    sampler = stepper.objective.sampler
    device = stepper.device
    sequences = Sequences.open(prepared)
    rows = sampler.rows(0, stepper.objective.batch_size)
    if name in ("plain", "scoring", "matmul") and device.type == "cuda":
        timer.steps = max(1, timer.steps // 8)
    if name in ("matmul", "fp32_matmul"):
        side = 8192 if device.type == "cuda" else 1024
        matrix = torch.randn(side, side, device=device, dtype=stepper.dtype if name == "matmul" else torch.float32)
        timer.describe = lambda: {"path": str(matrix.dtype).removeprefix("torch.")}
        timer.repeat(lambda: matrix @ matrix, 2 * side**3 / operations_per_event(stepper))
    if name == "scoring":
        chosen = np.arange(min(8 * rows.size, len(sequences)))
        examples = Examples.open(prepared)
        timer.steps = max(1, timer.steps // 4)
        timer.repeat(lambda: score_examples(stepper.network, sequences, examples, chosen, device), len(chosen))
    if name in BASELINES:
        import baselines

        step, path = getattr(baselines, name)(stepper.network.spec, on_device(stepper.objective.arrays(rows), device))
        timer.describe = lambda: {"path": path}
        timer.repeat(step, rows.size)
    if name == "padded":
        stream = sampler.stream
        rows = stream.windows(np.random.default_rng(0).choice(stream.offsets[:-1], len(rows)), rows.shape[1])
        rows = np.where(positions(sequences, rows) == np.arange(rows.shape[1]), rows, PADDING)
    stepper.warm_up()
    with patch.object(sampler, "rows", lambda *_: rows):
        batch = stepper.batches.draw(0, len(rows), stepper.micro_batch)
    with patch.object(stepper.batches, "draw", lambda *_: batch):
        timer.repeat(stepper.step, int((rows != PADDING).sum()))


def operations_per_event(stepper: Stepper) -> int:
    """The FLOPs of a pretraining step's matrix products, forward and backward, with attention over a whole window."""
    model = stepper.network.spec.model
    weights = sum(part.weight.numel() for part in stepper.network.modules() if isinstance(part, torch.nn.Linear))
    return 6 * weights + 12 * model.blocks.count("attention") * model.window * model.width


class ThroughputComparison:
    def __init__(self, device: str, size: str, names: list[str], folder: Path, steps: int) -> None:
        self.device = device
        self.size = size
        self.folder = folder
        self.steps = steps
        self.missing = [name for name in names if name in BASELINES and not find_spec(BASELINES[name])]
        self.names = [name for name in names if name not in self.missing]
        self.pipes: dict[str, Connection] = {}
        self.processes: list[Any] = []
        self.failures: dict[str, str] = {}

    def start(self) -> None:
        context = multiprocessing.get_context("spawn")
        typical = write_prepared(self.folder / "typical", 300_000, 3_000)
        if {"packed", "padded"} & set(self.names):
            write_prepared(self.folder / "short", 300_000, 33_000)
        if DEFAULT_STAGES.keys() & set(self.names):
            write_prepared(self.folder / "wide", 300_000, 3_000, MANY_MERCHANTS)
        for name in self.names:
            self.pipes[name], child_pipe = context.Pipe()
            table = self.folder / "short" if name in ("packed", "padded") else typical
            table = self.folder / "wide" if name in DEFAULT_STAGES else table
            arguments = name, self.device, self.size, table, child_pipe, self.steps
            self.processes.append(context.Process(target=run_variant, args=arguments))
            self.processes[-1].start()
            child_pipe.close()
            if self.device == "cpu":  # a baseline that times its options needs the cores to itself
                self.pipes[name].poll(None)

    def wait_until_ready(self, deadline: float) -> None:
        if not self.processes:
            self.start()
        for name in list(self.pipes):
            self._receive(name, deadline)

    def _receive(self, name: str, deadline: float) -> tuple[float, float, dict[str, Any]] | None:
        pipe = self.pipes[name]
        try:
            reply = pipe.recv() if pipe.poll(deadline - time.monotonic()) else "Time ran out."
        except EOFError:
            reply = "Its process died."
        if not isinstance(reply, str):
            return reply
        self.failures[name] = reply
        del self.pipes[name]
        self.processes[self.names.index(name)].kill()
        return None

    def run(self, turns: int, deadline: float) -> dict[str, Any]:
        events = dict.fromkeys(self.pipes, 0.0)
        seconds = dict.fromkeys(self.pipes, 0.0)
        details = {}
        for _ in range(turns):
            for name in list(self.pipes):
                with suppress(BrokenPipeError):
                    self.pipes[name].send(None)
                if reply := self._receive(name, deadline):
                    turn_events, turn_seconds, details[name] = reply
                    events[name] += turn_events
                    seconds[name] += turn_seconds
        rate = {name: events[name] / seconds[name] for name in self.pipes}

        def ratios(pairs: dict[str, tuple[str, str]]) -> dict[str, float]:
            return {name: round(rate[a] / rate[b], 3) for name, (a, b) in pairs.items() if a in rate and b in rate}

        def against(name: str) -> dict[str, float]:
            pairs = {f"times_{other}": (name, other) for other in BASELINES if other != name}
            same_work = name in ("default", "long", "bare", *BASELINES)
            shares = {f"share_of_{other}_rate": (name, other) for other in ("matmul", "fp32_matmul")}
            if name in DEFAULT_STAGES:
                loop_ms = 1_000 * seconds[name] / (turns * self.steps)
                return ratios(pairs) | {"loop_ms": round(loop_ms, 2)}
            return ratios(pairs | shares) if same_work else {}

        pairs = {"long_over_bare": ("long", "bare"), "scoring_over_finetune": ("scoring", "finetune")}
        return {
            "result": "failed" if self.failures else "passed",
            **{name: {"events_per_second": round(rate[name]), **against(name), **details[name]} for name in rate},
            **ratios(pairs | {"packed_over_padded": ("packed", "padded")}),
            **({"failures": self.failures} if self.failures else {}),
            **{name: f"left out, since {BASELINES[name]} is not installed" for name in self.missing},
        }

    def close(self) -> None:
        for process in self.processes:
            process.kill()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--size", choices=BATCH_SIZES, default="tiny")
    parser.add_argument("--turns", type=int, default=12)
    parser.add_argument("--steps", type=int, default=20, help="in each turn; a checkpoint falls due every 200")
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if arguments.turns * arguments.steps + WARM_UP >= 1_000:
        parser.error("A default stage has 1,000 steps. Ask for fewer turns or steps.")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        comparison = ThroughputComparison(
            arguments.device, arguments.size, arguments.only, Path(folder), arguments.steps
        )
        try:
            deadline = time.monotonic() + 3_600
            comparison.wait_until_ready(deadline)
            result = comparison.run(arguments.turns, deadline)
        finally:
            comparison.close()
    result = {"device": device_name(torch.device(arguments.device)), "size": arguments.size} | result
    if arguments.json:
        print(json.dumps(result, indent=2))
    else:
        for name, value in result.items():
            shown = ", ".join(f"{key} {value[key]}" for key in value) if isinstance(value, dict) else value
            print(f"{name}: {shown}".replace("_", " "))
    return int(result["result"] == "failed")


if __name__ == "__main__":
    sys.exit(main())
