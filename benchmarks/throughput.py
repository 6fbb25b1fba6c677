"""Events a second of txnflow's real stages, beside two baselines on the same shapes.

The stages are compiled, as a long one is by default; `eager` is the same stage as a short one runs it.

Each contender has a process of its own, for its peak memory. They take turns at a few steps each, so that a
machine whose speed drifts treats them alike.
"""

import argparse
import json
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn
from unittest.mock import patch

import numpy as np
import torch
from simulated import simulated_config

from txnflow.training.config import Config, load_config
from txnflow.training.engine.devices import device_name, setup_torch
from txnflow.training.engine.forward import compute_type
from txnflow.training.engine.inference import score_examples
from txnflow.training.engine.stepper import Stepper
from txnflow.training.features.prepared import Examples, Sequences
from txnflow.training.features.windows import PADDING, positions
from txnflow.training.stages import prepare, training
from txnflow.training.store.job import Job, Watcher

BATCH_SIZES = {"tiny": 32, "small": 128, "base": 64}
WARM_UP = 5
CONTENDERS = ["stage", "eager", "bare", "plain", "tuned", "finetune", "scoring", "packed", "padded", "matmul"]
if find_spec("ptls"):
    CONTENDERS.append("lifestream")


def peak_resident_bytes() -> int:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux that figure is inherited from the parent.
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


class Turns(Watcher):
    """Times whatever calls `tick`, a turn at a time, and sleeps while the others have theirs."""

    def __init__(self, pipe: Connection, device: torch.device, steps: int) -> None:
        self.pipe, self.device, self.steps = pipe, device, steps
        self.left, self.work, self.started, self.seen = WARM_UP, 0.0, 0.0, 0

    def tick(self, work: float) -> None:
        self.left, self.work = self.left - 1, self.work + work
        if self.left:
            return
        if self.device.type == "cuda":
            torch.cuda.synchronize()
            memory = torch.cuda.max_memory_allocated()
        else:
            memory = peak_resident_bytes()
        self.pipe.send((self.work, time.perf_counter() - self.started, memory))
        self.pipe.recv()
        self.left, self.work, self.started = self.steps, 0.0, time.perf_counter()

    def repeat(self, step: Callable[[], object], work: float) -> NoReturn:
        while True:
            step()
            self.tick(work)

    def progress(self, done: float, total: float, doing: str = "", events: int | None = None) -> None:
        if doing == "training" and events:
            work, self.seen = events - self.seen, events
            self.tick(work)


def contend(name: str, config: Config, prepared: Path, pipe: Connection, steps: int) -> None:
    if name == "eager":
        config = config.model_copy(update={"runtime": config.runtime.model_copy(update={"compile": "off"})})
    device = setup_torch(config.runtime)
    turns, stage = (
        Turns(pipe, device, steps),
        training.finetune if name in ("finetune", "scoring") else training.pretrain,
    )
    (prepared.parent / name).mkdir()
    job = Job(stage.__name__, config, {"prepare": prepared}, prepared.parent / name, watcher=turns)
    if name in ("stage", "eager", "finetune", "packed"):
        stage(job)
    with patch.object(training, "train", lambda stepper, _: instead_of_the_loop(name, stepper, turns)):
        stage(job)


def instead_of_the_loop(name: str, stepper: Stepper, turns: Turns) -> NoReturn:
    prepared, sampler, device = stepper.job.inputs["prepare"], stepper.objective.sampler, stepper.device
    sequences, rows = Sequences.open(prepared), sampler.rows(0, stepper.config.batch_size)
    if name == "matmul":
        side = 8192 if device.type == "cuda" else 1024
        matrix = torch.randn(side, side, device=device, dtype=compute_type("auto", device))
        turns.repeat(lambda: matrix @ matrix, 2 * side**3 / operations_per_event(stepper))
    if name == "scoring":
        chosen, examples = np.arange(rows.size), Examples.open(prepared)
        turns.repeat(lambda: score_examples(stepper.network, sequences, examples, chosen, device), len(chosen))
    if name in ("plain", "tuned"):
        from baselines import baseline_step

        turns.repeat(baseline_step(name == "tuned", stepper.network.spec, stepper.batch(rows)), rows.size)
    if name == "lifestream":
        from baselines import lifestream_step

        turns.repeat(lifestream_step(stepper.network.spec, stepper.batch(rows)), rows.size)
    if name == "padded":  # one whole history to a window
        stream = sampler.stream
        rows = stream.windows(np.random.default_rng(0).choice(stream.offsets[:-1], len(rows)), rows.shape[1])
        rows = np.where(positions(sequences, rows) == np.arange(rows.shape[1]), rows, PADDING)
    stepper.get_ready()
    batch = stepper.batch(rows[: stepper.micro_batch], 0)
    with patch.object(stepper, "batch", lambda *_: batch), patch.object(sampler, "rows", lambda *_: rows):
        turns.repeat(stepper.step, int((rows != PADDING).sum()))


def operations_per_event(stepper: Stepper) -> int:
    """Of the matrix products in a pretraining step, forward and backward."""
    model = stepper.network.spec.model
    weights = sum(part.weight.numel() for part in stepper.network.modules() if isinstance(part, torch.nn.Linear))
    return 6 * weights + 12 * model.blocks.count("attention") * model.window * model.width


def prepared_table(folder: Path, overrides: list[str], **options: Any) -> tuple[Config, Path]:
    config = load_config(simulated_config(folder, 300_000, **options), overrides)
    (folder / "prepared").mkdir()
    prepare.run(Job("prepare", config, {}, folder / "prepared"))
    return config, folder / "prepared"


def measure(arguments: argparse.Namespace, folder: Path) -> dict[str, Any]:
    overrides = [f"model.size={arguments.size}", "runtime.compile=on", "pretrain.objectives=next_event"]
    for stage in ("pretrain", "finetune"):
        length = (arguments.turns + 1) * arguments.steps + WARM_UP
        overrides += [f"{stage}.steps={length}", f"{stage}.eval_every={length}"]
        overrides.append(f"{stage}.batch_size={BATCH_SIZES[arguments.size]}")
    usual, short = prepared_table(folder / "usual", overrides), None
    if {"packed", "padded"} & set(arguments.only):
        short = prepared_table(folder / "short", overrides, customers=29_000)

    context, pipes, processes = multiprocessing.get_context("spawn"), {}, []
    totals = {name: np.zeros(3) for name in arguments.only}
    try:
        for name in arguments.only:
            pipes[name], theirs = context.Pipe()
            table = short if short and name in ("packed", "padded") else usual
            processes.append(context.Process(target=contend, args=(name, *table, theirs, arguments.steps)))
            processes[-1].start()
            theirs.close()
            pipes[name].recv()
        for _ in range(arguments.turns):
            for name, pipe in pipes.items():
                pipe.send(None)
                work, seconds, memory = pipe.recv()
                totals[name] = np.array([totals[name][0] + work, totals[name][1] + seconds, memory])
    finally:
        for process in processes:
            process.kill()

    rate = {name: work / seconds for name, (work, seconds, _) in totals.items()}

    def ratios(pairs: dict[str, tuple[str, str]]) -> dict[str, float]:
        return {name: round(rate[a] / rate[b], 3) for name, (a, b) in pairs.items() if a in rate and b in rate}

    result = {
        "device": f"{device_name(setup_torch(usual[0].runtime))}, {torch.get_num_threads()} threads",
        "size": arguments.size,
        "events_per_second": {name: round(value) for name, value in rate.items() if name != "matmul"},
        "peak_memory_mb": {name: round(total[2] / 1e6) for name, total in totals.items() if name != "matmul"},
        "speedup": ratios({name: ("stage", name) for name in ("plain", "tuned", "lifestream")}),
        "eager_speedup": ratios({name: ("eager", name) for name in ("plain", "tuned")}),
        "bare_speedup": ratios({name: ("bare", name) for name in ("plain", "tuned")}),
        "share_of_matmul_rate": ratios({name: (name, "matmul") for name in ("stage", "plain", "tuned")}),
        **ratios({"stage_time_over_bare": ("bare", "stage"), "packed_over_padded": ("packed", "padded")}),
    }
    if short:
        sequences = Sequences.open(short[1])
        trained = sequences.time < json.loads((short[1] / "periods.json").read_text())["validation_start"]
        result["median_short_history"] = float(np.median(np.unique(sequences.entity[trained], return_counts=True)[1]))
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=BATCH_SIZES, default="tiny")
    parser.add_argument("--turns", type=int, default=12)
    parser.add_argument("--steps", type=int, default=20, help="in each turn; a checkpoint falls due every 200")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        result = measure(arguments, Path(folder))
    if arguments.json:
        print(json.dumps(result, indent=2))
        return
    for name, value in result.items():
        shown = ", ".join(f"{key} {number:,}" for key, number in value.items()) if isinstance(value, dict) else value
        print(f"{name.replace('_', ' ')}: {shown}")


if __name__ == "__main__":
    main()
