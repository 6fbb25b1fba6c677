"""Correctness checks of training on a device. Each check asserts the path that ran, and returns what it measured."""

import csv
import math
import multiprocessing
import os
import shutil
import signal
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from prepared import MANY_MERCHANTS, new_stepper, write_prepared
from safetensors.torch import load_file

from txnflow.config.stages import PretrainConfig
from txnflow.errors import DivergedError
from txnflow.features.cutoffs import Cutoffs
from txnflow.features.prepared import Examples, Sequences
from txnflow.store.job import RENDEZVOUS_VARIABLE, ProgressReporter
from txnflow.training.engine import forward
from txnflow.training.engine.cuda_graphs import Graph
from txnflow.training.engine.devices import World, free_memory, process_group
from txnflow.training.engine.inference import embed_rows, score_examples, target_outputs
from txnflow.training.engine.loop import train
from txnflow.training.engine.stepper import Stepper
from txnflow.training.model.networks import EventEmbedding

# On a GPU a window has several of attention's blocks, and so do some histories.
MODELS = {
    "cuda": {"width": 128, "blocks": ["conv", "attention"], "heads": 2, "kv_heads": 1, "window": 384},
    "cpu": {"width": 16, "blocks": ["conv", "attention"], "heads": 2, "kv_heads": 1, "mlp_width": 32, "window": 16},
}
STEPS = 40
Measurements = dict[str, Any]


class Skipped(Exception):
    """This machine cannot run the check."""


@dataclass
class RecordingReporter(ProgressReporter):
    """Collects warnings, and kills its process at the step `die_at`."""

    die_at: int | None = None
    warnings: list[str] = field(default_factory=list)

    def progress(self, done: float, total: float, doing: str = "", events: int | None = None) -> None:
        if done == self.die_at:
            os.kill(os.getpid(), signal.SIGKILL)

    def warn(self, message: str) -> None:
        self.warnings.append(message)


@dataclass(frozen=True)
class Bench:
    device: str
    prepared: Path
    folder: Path

    def stepper(self, name: str, objective: str = "pretraining", die_at: int | None = None, **settings: Any) -> Stepper:
        runtime = {"device": self.device, "compile": "auto", "threads": 1} | settings.pop("runtime", {})
        training = {"steps": STEPS, "batch_size": 8, "eval_every": 20, "eval_batches": 2, "train_eval_batches": 2}
        if objective == "pretraining":
            training["objectives"] = ["next_event"]
        output = self.folder / name
        return new_stepper(
            objective,
            self.prepared,
            output,
            MODELS[self.device],
            training | settings,
            runtime,
            RecordingReporter(die_at),
        )

    def train(self, name: str, **settings: Any) -> Stepper:
        stepper = self.stepper(name, **settings)
        train(stepper, {})
        return stepper

    def losses(self, name: str) -> list[float]:
        with (self.folder / name / "steps.csv").open() as file:
            return [float(row["loss"]) for row in csv.DictReader(file)]

    def final_file(self, name: str, file: str = "model.safetensors") -> Path:
        return self.folder / name / "checkpoints" / f"step-{STEPS}" / file

    def mode(self, compiled: bool) -> str:
        if self.device == "cpu":
            return "compiled" if compiled else "eager"
        return "compiled and graphed" if compiled else "graphed"


def assert_ran(stepper: Stepper, mode: str) -> None:
    warnings = stepper.job.reporter.warnings
    assert (stepper.mode, warnings) == (mode, []), f"It ran {stepper.mode}, not {mode}: {warnings}"
    assert not stepper.compiled or torch._dynamo.utils.counters["stats"]["unique_graphs"], "Nothing was compiled."


def assert_close(what: str, actual: Any, expected: Any, tolerance: float) -> float:
    """The largest difference, as a share of the largest value."""
    difference = float(np.abs(np.subtract(actual, expected)).max() / np.abs(expected).max())
    assert difference <= tolerance, f"{what} differ by {difference:.2g}, more than {tolerance:g}."
    return difference


def run_steps(stepper: Stepper) -> np.ndarray:
    """[steps, parts] losses, without validation."""
    stepper.warm_up()
    return np.stack([step.norm_and_losses()[1:] for step in [stepper.step() for _ in range(STEPS // 2)]])


def paths(objective: str, bench: Bench) -> Measurements:
    """Every path follows the eager one's losses. A capture that fails leaves training compiled, with a warning."""
    settings: dict[str, Any] = {"objective": objective, "dropout": 0.1, "lr": 0.001}
    if objective == "pretraining":
        settings["objectives"] = ["next_event", "future", "past", "contrastive", "masked"]
    if objective == "a large category":  # its embedding is not dense, and the default objectives include `next_items`
        bench = replace(bench, prepared=write_prepared(bench.folder / "prepared", 60_000, 400, MANY_MERCHANTS))
        settings |= {"objective": "pretraining", "objectives": PretrainConfig().objectives}
    if objective == "frozen fraud":  # attention without a gradient is compiled in another way
        settings |= {"objective": "fraud", "freeze": "^(embedding|backbone)"}
    losses = {}
    for choice, mode in {"off": "eager", "auto": bench.mode(False), "on": bench.mode(True)}.items():
        stepper = bench.stepper(choice, runtime={"compile": choice}, **settings)
        losses[mode] = run_steps(stepper)
        assert_ran(stepper, mode)
    if bench.device == "cuda":
        stepper = bench.stepper("uncaptured", runtime={"compile": "on"}, **settings)
        add = stepper.optimizers.add
        with patch.object(stepper.optimizers, "add", lambda losses, factors: (losses.tolist(), add(losses, factors))):
            losses["compiled"] = run_steps(stepper)
        assert stepper.mode == "compiled" and "without CUDA graphs" in stepper.job.reporter.warnings[0]
        assert_close("Graphed and eager losses", losses["graphed"], losses["eager"], 0)
        assert_close("Graphed and launched losses", losses["compiled and graphed"], losses["compiled"], 0)
    eager = losses.pop("eager")
    return {mode: assert_close(f"Losses, {mode} and eager,", losses[mode], eager, 0.03) for mode in losses}


def invalidated_capture(bench: Bench) -> Measurements:
    """A capture that CUDA invalidates gives its memory back, and the next one works."""
    if bench.device == "cpu":
        raise Skipped("It needs a GPU.")
    device = torch.device("cuda", 0)
    total = torch.zeros((), device=device)

    def work(inputs: dict[str, torch.Tensor], invalidate: bool = False) -> None:
        total.copy_(torch.ones(2**26, device=device).mean() + inputs["offset"])
        if invalidate and torch.cuda.is_current_stream_capturing():
            total.item()

    with suppress(RuntimeError):
        Graph(partial(work, invalidate=True), device, {"offset": torch.zeros(())})
        raise AssertionError("The capture did not fail.")
    free_memory()
    reserved = torch.cuda.memory_reserved()
    assert reserved < 2**27, f"{reserved:,} bytes are still reserved."
    Graph(work, device, {"offset": torch.zeros(())})({"offset": torch.ones(())})
    assert total.item() == 2, "The next graph gave a wrong result."
    return {"reserved_bytes": reserved}


def precision(name: str, bench: Bench) -> Measurements:
    """It follows fp32's losses. fp16 starts with a scale that overflows, and skips those batches."""
    compiled = bench.device == "cuda"
    runtime = {"compile": "on" if compiled else "off", "micro_batch": 4}
    bench.train("exact", precision="fp32", runtime={"compile": "off"})
    assert_ran(bench.train(name, precision=name, loss_scale=256, runtime=runtime), bench.mode(compiled))
    measurements = {"difference": assert_close("The losses", bench.losses(name), bench.losses("exact"), 0.02)}
    assert bench.losses(name)[-1] < 0.95 * bench.losses(name)[0], "The loss did not fall."
    if name == "fp16":
        with patch.object(forward, "FIRST_SCALE", 2.0**30):
            progress = bench.train("overflowing", precision=name, runtime=runtime).progress
        measurements["overflows"] = progress.loss_scale.overflows
        assert measurements["overflows"] and progress.windows == 8 * (STEPS + measurements["overflows"]), progress
        state = load_file(bench.final_file("overflowing", "optimizers.safetensors"))
        assert {float(value) for key, value in state.items() if key.endswith("/step")} == {STEPS}
    return measurements


def not_finite(bench: Bench) -> Measurements:
    """A loss that is not finite stops the stage, and neither it nor a later step reaches the weights."""
    bench.train("healthy", runtime={"checkpoint_every": 13, "keep_checkpoints": 9})
    stepper = bench.stepper("diverged")
    build = stepper.batches.build

    def build_with_nan(rows: np.ndarray, cursor: int | None = None) -> dict[str, torch.Tensor]:
        batch = build(rows, cursor)
        return batch | {"values": batch["values"] * (math.nan if cursor == 13 * 8 else 1)}

    try:
        with patch.object(stepper.batches, "build", build_with_nan):
            train(stepper, {})
    except DivergedError as error:
        assert "at step 14" in str(error), error
    assert_ran(stepper, bench.mode(False))
    dumped = bench.folder / "diverged/dump/model.safetensors"
    expected = bench.folder / "healthy/checkpoints/step-13/model.safetensors"
    assert dumped.read_bytes() == expected.read_bytes(), "The weights moved."
    return {"steps_run_ahead": stepper.progress.step - 14}


def in_processes(*calls: Callable[[], object]) -> list[int | None]:
    processes = [multiprocessing.get_context("spawn").Process(target=call) for call in calls]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


def _attempt(bench: Bench, name: str, die_at: int | None = None, **runtime: str) -> None:
    """On a GPU it compiles into a separate cache, so that attempts do not share their choice of kernels."""
    compiled = bench.device == "cuda"
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(bench.folder / f"cache-{name}")
    settings = {"optimizer": "muon", "dropout": 0.1, "weight_averaging": 0.9, "die_at": die_at}
    default_runtime = {"compile": "on" if compiled else "off", "checkpoint_every": 7}
    stepper = bench.train(name, runtime=default_runtime | runtime, **settings)
    if not runtime:
        assert_ran(stepper, bench.mode(compiled))


def resume(bench: Bench) -> Measurements:
    """After SIGKILL a stage ends with the bits of an undisturbed one, and can also end on a CPU."""
    codes = in_processes(partial(_attempt, bench, "undisturbed"), partial(_attempt, bench, "killed", 25))
    assert codes == [0, -signal.SIGKILL], f"The exit codes were {codes}."
    shutil.copytree(bench.folder / "killed", bench.folder / "moved")
    on_cpu = partial(_attempt, bench, "moved", device="cpu", compile="off")
    assert in_processes(partial(_attempt, bench, "killed"), on_cpu) == [0, 0], "Resuming failed."
    assert "resumed from" in (bench.folder / "killed" / "stage.log").read_text()
    for file in ("model.safetensors", "optimizers.safetensors", "average.safetensors"):
        assert bench.final_file("killed", file).read_bytes() == bench.final_file("undisturbed", file).read_bytes(), (
            f"{file} differs."
        )
    return {"on_a_cpu": assert_close("The losses", bench.losses("moved"), bench.losses("undisturbed"), 0.02)}


def memory(bench: Bench) -> Measurements:
    """Running out of memory shrinks the micro-batch, in training and in validation, and keeps the losses."""
    windows = 512 if bench.device == "cuda" else 16
    max_events = 16_384 if bench.device == "cuda" else 64
    settings = {"steps": 4, "batch_size": windows, "eval_batches": 4, "runtime": {"micro_batch": windows}}
    unlimited = bench.train("unlimited", **settings).progress.history[-1].metrics

    def simulate_oom(module: torch.nn.Module, inputs: object, output: torch.Tensor) -> None:
        """On a GPU, training hits a real memory limit. Validation is too small for that, so it is simulated."""
        is_simulated = bench.device == "cpu" or not module.training
        if isinstance(module, EventEmbedding) and is_simulated and output[..., 0].numel() > max_events:
            torch.empty(2**50, device=bench.device)

    if bench.device == "cuda":
        free_memory()
        torch.cuda.set_per_process_memory_fraction(2**30 / torch.cuda.get_device_properties(0).total_memory)
    torch.nn.modules.module.register_module_forward_hook(simulate_oom)
    stepper = bench.train("limited", **settings)
    warnings = stepper.job.reporter.warnings
    limited = stepper.progress.history[-1].metrics
    assert warnings and all("Out of memory" in warning for warning in warnings), warnings
    assert stepper.mode == bench.mode(False), f"It ran {stepper.mode}."
    assert_close("Validation losses", limited["validation/loss"], unlimited["validation/loss"], 0.01)
    difference = assert_close("The losses", bench.losses("limited"), bench.losses("unlimited"), 0.01)
    return {"micro_batch": stepper.micro_batch, "difference": difference}


def _rank(bench: Bench, rank: int, size: int, backend: str) -> None:
    index = rank if backend == "nccl" else 0
    loopback = "lo" if Path("/sys/class/net/lo").exists() else "lo0"
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_RANK=str(index))
    os.environ.update({RENDEZVOUS_VARIABLE: str(bench.folder / "rendezvous")}, GLOO_SOCKET_IFNAME=loopback)
    os.environ.update(NCCL_SOCKET_IFNAME=loopback, NCCL_IB_DISABLE="1")
    device = torch.device("cuda", index) if backend == "nccl" else torch.device("cpu")
    if backend == "nccl":
        torch.cuda.set_device(device)
    # A single rank skips the all-reduce, so it is patched in to exercise NCCL.
    with (
        process_group(device),
        patch.object(World, "all_sum", lambda _, values: dist.all_reduce(torch.as_tensor(values))),
    ):
        assert backend in dist.get_backend_config()
        assert_ran(bench.train("distributed", precision="fp32", batch_size=7), bench.mode(False))


def workers(size: int, backend: str, bench: Bench) -> Measurements:
    """Several workers give the losses of one process. Over gloo they may share a GPU."""
    if backend == "nccl" and (bench.device == "cpu" or torch.cuda.device_count() < size):
        raise Skipped(f"It needs {size} GPU(s).")
    codes = in_processes(*(partial(_rank, bench, rank, size, backend) for rank in range(size)))
    assert codes == [0] * size, f"The exit codes were {codes}."
    bench.train("single", precision="fp32", batch_size=7)
    return {"difference": assert_close("The losses", bench.losses("distributed"), bench.losses("single"), 1e-4)}


def visits(bench: Bench) -> Measurements:
    """Batches of visits run eagerly, and follow the CPU's losses."""
    if bench.device == "cpu":
        raise Skipped("It needs a GPU.")
    losses = {}
    for device in ("cuda", "cpu"):
        model = MODELS["cuda"] | {"position": "visit"}
        training = {"steps": STEPS, "batch_size": 8, "precision": "fp32", "optimizer": "adamw", "lr": 0.001}
        output = bench.folder / device
        runtime = {"device": device, "threads": 1}
        stepper = new_stepper("pretraining", bench.prepared, output, model, training, runtime, RecordingReporter())
        losses[device] = run_steps(stepper)
        assert_ran(stepper, "eager")
    return {"difference": assert_close("The losses", losses["cuda"], losses["cpu"], 0.01)}


def scores(bench: Bench) -> Measurements:
    """Logits, embeddings and a target's predictions match the CPU's."""
    if bench.device == "cpu":
        raise Skipped("It needs a GPU.")
    sequences, examples, cutoffs = (kind.open(bench.prepared) for kind in (Sequences, Examples, Cutoffs))
    fraud = bench.stepper("fraud", "fraud")
    target = bench.stepper("target", "target")
    run_steps(fraud)
    run_steps(target)
    rows = np.arange(5_000)
    outputs = {
        "logits": lambda device: score_examples(fraud.network, sequences, examples, rows, device),
        "embeddings": lambda device: embed_rows(fraud.network, sequences, rows, device),
        "answers": lambda device: target_outputs(target.network.to(device), sequences, cutoffs, rows[:100], World()),
    }
    cpu = torch.device("cpu")
    return {name: assert_close(name, compute(fraud.device), compute(cpu), 1e-4) for name, compute in outputs.items()}


CHECKS: dict[str, Callable[[Bench], Measurements]] = {
    "resume": resume,
    **{
        f"paths of {name}": partial(paths, name)
        for name in ("pretraining", "a large category", "fraud", "frozen fraud")
    },
    **{name: partial(precision, name) for name in ("bf16", "fp16")},
    "invalidated capture": invalidated_capture,
    "not finite": not_finite,
    "out of memory": memory,
    "NCCL on one GPU": partial(workers, 1, "nccl"),
    "NCCL on two GPUs": partial(workers, 2, "nccl"),
    "two workers over gloo": partial(workers, 2, "gloo"),
    "visits": visits,
    "scores": scores,
}
