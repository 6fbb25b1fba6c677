"""Prepare and evaluate 2 and 20 million simulated events: here, as the first release did, and on Ray; then add a day.

One entity and one merchant each hold a tenth of the rows, and there are a million merchants. Memory is the peak of
the stage's anonymous pages, which leaves mapped files aside. It needs Linux, two cores, and git's history.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
import pyarrow.dataset
import pyarrow.parquet as pq
from simulated import simulated_config

from released import FIRST, environment_of

# The cost of training goes by steps and not by rows.
SETTINGS = ["runtime.memory_limit=2GB", "pretrain.steps=100", "finetune.steps=100", "evaluate.gbdt.max_trees=100"]
MEASURED = ("prepare", "evaluate")
PARTS = ("nights", "ray", "release")
NIGHTS, BILLION, CORES = 2, 10**9, 64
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
        words = [sys.executable, "-m", "txnflow", "stage", stage, self.config, "--home", self.home]
        words += [f"--set={setting}" for setting in (*SETTINGS, *self.settings, *settings)]
        started, busy, peak, driver = time.perf_counter(), _busy_seconds(), 0, 0.0
        with _on_cores(self.cores):
            command = psutil.Popen(
                words, stdout=subprocess.DEVNULL, cwd=self.config.parent, env=os.environ | self.environment
            )
        while command.poll() is None:
            time.sleep(0.2)
            with suppress(psutil.Error):
                memory, driver = command.memory_info(), max(driver, sum(command.cpu_times()[:2]))
                peak = max(peak, memory.rss - memory.shared)
        if command.returncode:
            sys.exit(command.returncode)
        times = {"seconds": time.perf_counter() - started, "driver": driver, "all": _busy_seconds() - busy}
        return {name: round(value, 1) for name, value in (times | {"peak_gb": peak / 1e9}).items()}

    def run_all(self) -> Figures:
        found = {stage: self.run(stage) for stage in ("prepare", "pretrain", "finetune", "evaluate")}
        files = {file.stat().st_ino: file.stat().st_size for file in self.home.rglob("*") if file.is_file()}
        return {stage: found[stage] for stage in MEASURED} | {"home_gb": round(sum(files.values()) / 1e9, 1)}

    def again(self) -> Figures:
        """The measured stages from nothing. Training is reused, since they give the same bytes."""
        for stage in ("ingest", *MEASURED):  # prepare's figures include the ingest that it runs first
            shutil.rmtree(self.home / "store" / stage)
        return {stage: self.run(stage) for stage in MEASURED}


def _busy_seconds() -> float:
    times = psutil.cpu_times()
    return times.user + times.nice + times.system  # Ray's workers are nice


@contextmanager
def _on_cores(cores: set[int] | None) -> Iterator[None]:
    """Processes that are started in the block stay on them."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores or before)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def write_table(folder: Path, events: int) -> Path:
    """The config of a folder with one file. Beside it, each night's file has the next 1%."""
    night = events // 100
    config = simulated_config(folder, events + NIGHTS * night, skew=0.1, merchants=1_000_000)
    whole = pyarrow.dataset.dataset(folder / "payments.parquet").to_table()
    (folder / "payments.parquet").unlink()
    (folder / "payments.parquet").mkdir()
    pq.write_table(whole[:events], folder / "payments.parquet" / "0.parquet", row_group_size=1 << 19)
    for number in range(NIGHTS):
        pq.write_table(whole.slice(events + number * night, night), folder / f"{number + 1}.parquet")
    return config


def nights(bench: Bench) -> list[Figures]:
    [backbone], found = bench.home.glob("store/pretrain/[!.]*"), []
    for file in (files := sorted(bench.config.parent.glob("[0-9].parquet"))):
        shutil.copy(file, file.parent / "payments.parquet")
        found.append(bench.run("prepare", f"pretrain.from={backbone}"))
    for file in files:
        (file.parent / "payments.parquet" / file.name).unlink()
    return found


def on_ray(bench: Bench, nodes: int) -> Figures:
    """Each node has a core to itself. The driver and the head share the first node's."""
    os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")  # on loopback, and silent
    from ray.cluster_utils import Cluster

    cores, node = sorted(os.sched_getaffinity(0)), {"object_store_memory": 10**9, "node_ip_address": "127.0.0.1"}
    with _on_cores({cores[0]}):
        cluster = Cluster(True, head_node_args=node | {"num_cpus": 0, "include_dashboard": False})
    try:
        for core in cores[:nodes]:
            with _on_cores({core}):
                cluster.add_node(num_cpus=1, **node)
        settings = [*bench.settings, "runtime.engine=ray"]
        return Bench(bench.config, settings, {"RAY_ADDRESS": cluster.address}, {cores[0]}).again()
    finally:
        cluster.shutdown()


def as_released(bench: Bench, commit: str) -> Figures:
    shutil.rmtree(bench.home)
    return Bench(bench.config, bench.settings, environment_of(commit, bench.config.parent)).run_all()


def ratios(found: dict[int, Figures]) -> Figures:
    (few, small), (many, large) = min(found.items()), max(found.items())

    def faster(slow: Figures, fast: Figures) -> Figures:
        groups = {stage: [stage] for stage in MEASURED} | {"both": MEASURED}
        total = {name: [sum(own[s]["seconds"] for s in each) for own in (slow, fast)] for name, each in groups.items()}
        return {name: round(above / below, 2) for name, (above, below) in total.items()}

    result = {"the largest table against the smallest": faster(large["local"], small["local"])}
    if "release" in large:
        result["times as fast as the release"] = faster(large["release"], large["local"])
    if "nights" in large:
        full = large["local"]["prepare"]["seconds"]
        result["a night, as a share of a full prepare"] = [round(own["seconds"] / full, 2) for own in large["nights"]]
    if "one node" in large:
        result["two nodes, times as fast as one"] = faster(large["one node"], large["two nodes"])
        for stage in MEASURED if many > few else ():
            a, b = (own["two nodes"][stage] for own in (small, large))
            # A straight line through both sizes, so that what does not grow with the rows is counted once.
            driver, whole = (a[key] + (b[key] - a[key]) * (BILLION - few) / (many - few) for key in ("driver", "all"))
            result[f"{stage}: the driver's share"] = round(b["driver"] / b["all"], 3)
            result[f"{stage}: minutes for a billion on {CORES} cores"] = round((driver + (whole - driver) / CORES) / 60)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, nargs="+", default=[2_000_000, 20_000_000])
    parser.add_argument("--without", nargs="+", choices=PARTS, default=[])
    parser.add_argument("--release", default=FIRST, metavar="COMMIT")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments, found = parser.parse_args(), dict[int, Figures]()
    for events in sorted(arguments.events):
        with tempfile.TemporaryDirectory() as folder:
            bench, is_largest = Bench(write_table(Path(folder), events), arguments.set), events == max(arguments.events)
            steps = [
                ("local", "local", True, Bench.run_all),
                ("nights", "nights", is_largest, nights),
                ("ray", "two nodes", True, lambda own: on_ray(own, 2)),
                ("ray", "one node", is_largest, lambda own: on_ray(own, 1)),
                ("release", "release", is_largest, lambda own: as_released(own, arguments.release)),
            ]
            for part, name, is_needed, measure in steps:
                if is_needed and part not in arguments.without:
                    found.setdefault(events, {})[name] = measure(bench)
                    print(json.dumps({"events": events, name: found[events][name]}), flush=True)
    print(json.dumps(ratios(found), indent=2))


if __name__ == "__main__":
    main()
