"""Prepare and evaluate 2 and 20 million simulated events, locally and on Ray, and then prepare two nightly additions.

One entity and one merchant each hold a tenth of the rows, and there are a million merchants. Memory is the peak of
the stage's anonymous pages, which excludes mapped files. It needs Linux and two cores.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
import pyarrow.dataset
import pyarrow.parquet as pq
from releases import add_against_option, versions
from simulated import simulated_config

# The cost of training depends on the steps, not on the rows.
SETTINGS = ["runtime.memory_limit=2GB", "pretrain.steps=100", "finetune.steps=100", "evaluate.gbdt.max_trees=100"]
MEASURED = ("prepare", "evaluate")
NIGHTS = 2
BILLION = 10**9
CORES = 64
Figures = dict[str, Any]


@dataclass
class Bench:
    config: Path
    settings: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    cores: set[int] | None = None

    @property
    def home(self) -> Path:
        return self.config.parent / "home"

    def run(self, stage: str, *settings: str) -> Figures:
        """`driver` is the processor time of the command's own process, and `all` that of the whole machine."""
        command = [sys.executable, "-m", "txnflow", "stage", stage, self.config, "--home", self.home]
        command += [f"--set={setting}" for setting in (*SETTINGS, *self.settings, *settings)]
        started = time.perf_counter()
        busy_before = _busy_seconds()
        peak_bytes = 0
        driver_seconds = 0.0
        with _on_cores(self.cores):
            process = psutil.Popen(
                command, stdout=subprocess.DEVNULL, cwd=self.config.parent, env=os.environ | self.environment
            )
        while process.poll() is None:
            time.sleep(0.2)
            with suppress(psutil.Error):
                memory = process.memory_info()
                driver_seconds = max(driver_seconds, sum(process.cpu_times()[:2]))
                peak_bytes = max(peak_bytes, memory.rss - memory.shared)
        if process.returncode:
            sys.exit(process.returncode)
        figures = {
            "seconds": time.perf_counter() - started,
            "driver": driver_seconds,
            "all": _busy_seconds() - busy_before,
            "peak_gb": peak_bytes / 1e9,
        }
        return {name: round(value, 1) for name, value in figures.items()}

    def run_all(self) -> Figures:
        """The figures of prepare include the ingest stage, and those of evaluate the baseline stage."""
        figures = {stage: self.run(stage) for stage in ("prepare", "pretrain", "finetune", "evaluate")}
        sizes = {file.stat().st_ino: file.stat().st_size for file in self.home.rglob("*") if file.is_file()}
        return {stage: figures[stage] for stage in MEASURED} | {"home_gb": round(sum(sizes.values()) / 1e9, 1)}

    def rerun(self) -> Figures:
        """Run the measured stages from scratch. They give the same bytes, so training is reused."""
        for stage in ("ingest", "baseline", *MEASURED):
            shutil.rmtree(self.home / "store" / stage)
        return {stage: self.run(stage) for stage in MEASURED}


def _busy_seconds() -> float:
    times = psutil.cpu_times()
    return times.user + times.nice + times.system  # Ray's workers are nice


@contextmanager
def _on_cores(cores: set[int] | None) -> Iterator[None]:
    """Pin the processes that are started in the block to `cores`."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores or before)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def write_table(folder: Path, events: int) -> Path:
    """The config of a folder with one file. Beside it, each night's file has the next 1%."""
    nightly_events = events // 100
    config = simulated_config(folder, events + NIGHTS * nightly_events, skew=0.1, merchants=1_000_000)
    table = pyarrow.dataset.dataset(folder / "payments.parquet").to_table()
    (folder / "payments.parquet").unlink()
    (folder / "payments.parquet").mkdir()
    pq.write_table(table[:events], folder / "payments.parquet" / "0.parquet", row_group_size=1 << 19)
    for number in range(NIGHTS):
        addition = table.slice(events + number * nightly_events, nightly_events)
        pq.write_table(addition, folder / f"{number + 1}.parquet")
    return config


def nights(bench: Bench) -> list[Figures]:
    [backbone] = bench.home.glob("store/pretrain/[!.]*")
    files = sorted(bench.config.parent.glob("[0-9].parquet"))
    figures = []
    for file in files:
        shutil.copy(file, file.parent / "payments.parquet")
        figures.append(bench.run("prepare", f"pretrain.from={backbone}"))
    for file in files:
        (file.parent / "payments.parquet" / file.name).unlink()
    return figures


def on_ray(bench: Bench, nodes: int) -> Figures:
    """Each node has a core to itself. The driver and the head share the first node's."""
    os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")  # on loopback, and silent
    from ray.cluster_utils import Cluster

    cores = sorted(os.sched_getaffinity(0))
    node = {"object_store_memory": 10**9, "node_ip_address": "127.0.0.1"}
    with _on_cores({cores[0]}):
        cluster = Cluster(True, head_node_args=node | {"num_cpus": 0, "include_dashboard": False})
    try:
        for core in cores[:nodes]:
            with _on_cores({core}):
                cluster.add_node(num_cpus=1, **node)
        settings = [*bench.settings, "runtime.engine=ray"]
        return Bench(bench.config, settings, {"RAY_ADDRESS": cluster.address}, {cores[0]}).rerun()
    finally:
        cluster.shutdown()


def time_ratios(numerator: Figures, denominator: Figures) -> Figures:
    def seconds(figures: Figures, stages: Sequence[str]) -> float:
        return sum(figures[stage]["seconds"] for stage in stages)

    groups = {stage: [stage] for stage in MEASURED} | {"both": MEASURED}
    return {name: round(seconds(numerator, group) / seconds(denominator, group), 2) for name, group in groups.items()}


def summarise(by_size: dict[int, Figures]) -> Figures:
    min_events, small = min(by_size.items())
    max_events, large = max(by_size.items())

    def seconds_at_a_billion(stage: str, key: str) -> float:
        """A straight line through both sizes, so that the fixed cost is counted once."""
        at_min, at_max = (figures["two nodes"][stage][key] for figures in (small, large))
        return at_min + (at_max - at_min) * (BILLION - min_events) / (max_events - min_events)

    summary = {"the largest table against the smallest": time_ratios(large["local"], small["local"])}
    for events, figures in by_size.items():
        if "earlier commit" in figures:
            summary[f"times as fast as the earlier commit, at {events}"] = time_ratios(
                figures["earlier commit"], figures["local"]
            )
    if "nights" in large:
        shares = [night["seconds"] / large["local"]["prepare"]["seconds"] for night in large["nights"]]
        summary["a night, as a share of a full prepare"] = [round(share, 2) for share in shares]
    if "one node" in large:
        summary["two nodes, times as fast as one"] = time_ratios(large["one node"], large["two nodes"])
    if "one node" in large and max_events > min_events:
        for stage in MEASURED:
            figures = large["two nodes"][stage]
            serial = seconds_at_a_billion(stage, "driver")
            parallel = seconds_at_a_billion(stage, "all") - serial
            summary[f"{stage}: the driver's share"] = round(figures["driver"] / figures["all"], 3)
            summary[f"{stage}: minutes for a billion on {CORES} cores"] = round((serial + parallel / CORES) / 60)
    return summary


def measure(bench: Bench, is_largest: bool, without: list[str], against: str | None) -> Iterator[tuple[str, Any]]:
    if against:
        with versions(against) as environments:
            yield "earlier commit", Bench(bench.config, bench.settings, environments[against]).run_all()
        shutil.rmtree(bench.home)
    yield "local", bench.run_all()
    if is_largest and "nights" not in without:
        yield "nights", nights(bench)
    if "ray" not in without:
        yield "two nodes", on_ray(bench, 2)
        if is_largest:
            yield "one node", on_ray(bench, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, nargs="+", default=[2_000_000, 20_000_000])
    parser.add_argument("--without", nargs="+", choices=["nights", "ray"], default=[])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    add_against_option(parser)
    arguments = parser.parse_args()
    by_size: dict[int, Figures] = {}
    for events in sorted(arguments.events):
        with tempfile.TemporaryDirectory() as folder:
            bench = Bench(write_table(Path(folder), events), arguments.set)
            is_largest = events == max(arguments.events)
            for name, figures in measure(bench, is_largest, arguments.without, arguments.against):
                by_size.setdefault(events, {})[name] = figures
                print(json.dumps({"events": events, name: figures}), flush=True)
    print(json.dumps(summarise(by_size), indent=2))


if __name__ == "__main__":
    main()
