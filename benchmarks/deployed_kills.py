"""`kills.py --deployed`: a deployed retraining on two work pools and a bucket home, whose workers are destroyed.

A worker is destroyed with every process that it started, and with its disk. Nothing here tells Prefect about it:
the benchmark only starts an empty worker in its place.
"""

import random
import re
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
from cluster import BUCKET, Cluster, running_cluster, wait_for
from pyarrow import fs

from txnflow.store.runs import Run

HOME = f"s3://{BUCKET}/home"
EVENTS = f"{BUCKET}/payments.parquet"
LEASE_SECONDS = 10
SETTINGS = [
    f"runtime.lease={LEASE_SECONDS}s",
    "runtime.work_pools={pretrain: gpu, finetune: gpu}",
    "promotion.enabled=true",
]
OUTAGE_SECONDS = 60
ENDED = ("COMPLETED", "FAILED", "CANCELLED")


class Campaign:
    """Each public method waits for its moment and disturbs the run. `cpu` runs the flow, and `gpu` its training."""

    def __init__(self, cluster: Cluster, deployments: dict[str, str], rng: random.Random) -> None:
        self.counts = Counter[str]()
        self._cluster = cluster
        self._rng = rng
        self._deployments = deployments
        self._workers = {pool: cluster.start_worker(pool) for pool in ("cpu", "gpu")}
        self._uploads_seen = 0
        self._start("retrain")

    def destroy_while_pending(self, pool: str) -> None:
        wait_for(lambda: self._workers[pool].processes("prefect.runner"), f"{pool} to take a flow run")
        self._replace("before its flow started", pool)

    def destroy_at_work(self, stage: str, *pools: str) -> None:
        self._wait_for_work(stage)
        time.sleep(self._rng.uniform(0, 0.5))
        self._replace(f"in {stage}", *pools)

    def destroy_during_upload(self, stage: str, pool: str) -> None:
        network = self._cluster.network
        network.stalled.clear()
        network.upload_to_stall = rf"/store/{stage}/.*\.(arrow|parquet|safetensors)$"
        self._wait_for(network.stalled.is_set, f"an upload of {stage}")
        self._replace("during an upload", pool)

    def destroy_while_registering(self) -> None:
        self._wait_for_upload(r"/runs/.*/report\.html$")
        self._replace("after the report", "cpu")

    def preempt(self, stage: str, pool: str) -> None:
        """The flow gets SIGTERM and time to save, as on a spot machine."""
        self._wait_for_work(stage)
        for flow in self._workers[pool].processes("prefect.engine"):
            flow.terminate()
        wait_for(lambda: not self._workers[pool].processes("txnflow.pipeline.child"), "the stage to save")
        time.sleep(2)
        self._replace("after SIGTERM", pool)

    def freeze(self, stage: str, pool: str) -> None:
        """The worker wakes when its successor is at work, and must give way."""
        self._wait_for_work(stage)
        frozen = self._workers[pool]
        frozen.send(signal.SIGSTOP)
        time.sleep(LEASE_SECONDS)
        self._uploads_seen = len(self._cluster.network.uploads)
        self._workers[pool] = self._cluster.start_worker(pool)
        self._wait_for_work(stage)
        states_before = self.interruptions()
        frozen.send(signal.SIGCONT)
        wait_for(lambda: not frozen.processes("prefect.engine"), "the woken flow to end")
        frozen.destroy()
        self.counts["frozen past its lease"] += 1
        self.counts["states that a woken worker set"] += self.interruptions() - states_before

    def cut_off_bucket(self, stage: str) -> None:
        self._wait_for_work(stage)
        self._cluster.network.is_cut = True
        time.sleep(OUTAGE_SECONDS)
        self._cluster.network.is_cut = False
        self.counts["minutes without the bucket"] += 1

    def final_state(self) -> dict[str, Any]:
        return wait_for(self._ended_state, "the flow run to end")

    def tick_on_empty_disks(self) -> dict[str, Any]:
        for pool, worker in self._workers.items():
            worker.destroy()
            self._workers[pool] = self._cluster.start_worker(pool)
        return self.run_undisturbed("retrain")

    def run_undisturbed(self, purpose: str, scheduled_time: str | None = None) -> dict[str, Any]:
        self._start(purpose, scheduled_time)
        return self.final_state()

    def _start(self, purpose: str, scheduled_time: str | None = None) -> None:
        deployment = self._cluster.prefect(f"deployments/name/{self._deployments[purpose]}")
        state = {"type": "SCHEDULED", "state_details": {"scheduled_time": scheduled_time}}
        flow_run = self._cluster.prefect(f"deployments/{deployment['id']}/create_flow_run", {"state": state})
        self._flow_run_id = flow_run["id"]

    def _replace(self, moment: str, *pools: str) -> None:
        for pool in pools:
            self._workers[pool].send(signal.SIGSTOP)
        for pool in pools:
            self._workers[pool].destroy()
            self.counts.update(["destroyed", f"destroyed {moment}"])
            print(f"{time.strftime('%X')} Destroyed the {pool} worker {moment}.", file=sys.stderr)
        self._uploads_seen = len(self._cluster.network.uploads)
        for pool in pools:
            self._workers[pool] = self._cluster.start_worker(pool)

    def _wait_for_work(self, stage: str) -> None:
        """Until a training stage has published another checkpoint, or any other stage has taken its lease."""
        trains = stage in ("pretrain", "finetune")
        self._wait_for_upload(rf"/store/{stage}/.*/checkpoints/.*manifest" if trains else rf"/store/{stage}/.*\.lock")

    def _wait_for_upload(self, pattern: str) -> None:
        uploads = self._cluster.network.uploads
        self._wait_for(lambda: any(re.search(pattern, path) for path in uploads[self._uploads_seen :]), pattern)
        self._uploads_seen = len(uploads)

    def _wait_for(self, condition: Callable[[], bool], what: str) -> None:
        """It looks often, since a stage of so small a model is brief."""

        def is_met_soon() -> bool:
            for _ in range(100):
                if condition():
                    return True
                time.sleep(0.03)
            if state := self._ended_state():
                raise RuntimeError(f"The flow run ended {state['name']} before {what}: {state['message']}")
            return False

        wait_for(is_met_soon, what)

    def _ended_state(self) -> dict[str, Any] | None:
        state = self._cluster.prefect(f"flow_runs/{self._flow_run_id}")["state"]
        return state if state["type"] in ENDED else None

    def interruptions(self) -> int:
        """How many states of all flow runs so far say that their work was cut short."""
        flow_runs = self._cluster.prefect("flow_runs/filter", {})
        histories = [self._cluster.prefect(f"flow_run_states/?flow_run_id={run['id']}") for run in flow_runs]
        return sum(state["type"] in ("CRASHED", "FAILED", "CANCELLED") for states in histories for state in states)


def full_plan(campaign: Campaign) -> None:
    campaign.destroy_while_pending("cpu")
    campaign.destroy_at_work("ingest", "cpu")
    campaign.destroy_during_upload("prepare", "cpu")
    campaign.destroy_while_pending("gpu")
    for stage in ("pretrain", "finetune"):
        campaign.destroy_at_work(stage, "gpu")
        campaign.destroy_during_upload(stage, "gpu")
        campaign.destroy_at_work(stage, "cpu", "gpu")
        campaign.preempt(stage, "gpu")
        campaign.destroy_at_work(stage, "gpu")
        if stage == "pretrain":
            campaign.freeze(stage, "gpu")
            campaign.cut_off_bucket(stage)
    campaign.destroy_at_work("finetune", "cpu")
    campaign.destroy_at_work("evaluate", "cpu")
    campaign.freeze("evaluate", "cpu")
    campaign.destroy_at_work("report", "cpu")
    campaign.destroy_while_registering()


def short_plan(campaign: Campaign) -> None:
    campaign.destroy_at_work("pretrain", "cpu", "gpu")


def run_campaign(
    folder: Path, config: Path, settings: list[str], undisturbed: Run, compared: list[Path], short: bool, seed: int
) -> dict[str, Any]:
    """The result lists under `faults` whatever did not end as it should."""
    with running_cluster(folder) as cluster:
        for pool in ("cpu", "gpu"):
            cluster.prefect("work_pools/", {"name": pool, "type": "process"})
        events = pq.read_table(undisturbed.config.data.path)
        fs.copy_files(undisturbed.config.data.path, EVENTS, destination_filesystem=cluster.bucket)
        options = [f"--set={setting}" for setting in [*settings, *SETTINGS, f"data.path=s3://{EVENTS}"]]
        deployed = cluster.txnflow("deploy", config, "--home", HOME, "--pool", "cpu", *options)
        started = time.monotonic()
        campaign = Campaign(cluster, deployed["deployments"], random.Random(seed))
        (short_plan if short else full_plan)(campaign)
        first_tick = campaign.final_state()
        seconds = round(time.monotonic() - started)
        second_tick = campaign.tick_on_empty_disks()
        last_day = f"{max(events['time'].to_pylist()):%Y-%m-%d}T06:00:00Z"
        scoring, monitoring = (campaign.run_undisturbed(purpose, last_day) for purpose in ("score", "monitor"))

        different = []
        for path in compared:
            with cluster.bucket.open_input_stream(f"{BUCKET}/home/{path}") as stored:
                if stored.read() != (undisturbed.home.path / path).read_bytes():
                    different.append(str(path))
        found = _what_the_servers_show(cluster) | {
            "first tick": first_tick["name"],
            "second tick": second_tick["name"],
            "scoring": scoring["type"],
            "monitoring": monitoring["type"],
            "different": different,
            "attempts cut short": campaign.interruptions(),
            "states that a woken worker set": campaign.counts.pop("states that a woken worker set", 0),
        }
    expected = {
        "first tick": "Promoted",
        "second tick": "Unchanged",
        "scoring": "COMPLETED",
        "monitoring": "COMPLETED",
        "different": [],
        "states that a woken worker set": 0,
        "runs": ["completed"],
        "flow runs of stages": 2,
        "unfinished task runs": 0,
        "MLflow runs": ["FINISHED"],
        "model versions": 1,
        "events of promotion": 1,
    }
    faults = [name for name, value in expected.items() if found[name] != value]
    return {"disturbances": campaign.counts, "seconds": seconds, **found, "faults": faults}


def _what_the_servers_show(cluster: Cluster) -> dict[str, Any]:
    unfinished = {"task_runs": {"state": {"type": {"any_": ["SCHEDULED", "PENDING", "RUNNING", "CANCELLING"]}}}}
    promoted = {"event": {"name": ["txnflow.model.promoted"]}}
    experiments = cluster.mlflow("experiments/search", {"max_results": 100})["experiments"]
    mlflow_runs = cluster.mlflow("runs/search", {"experiment_ids": [found["experiment_id"] for found in experiments]})
    return {
        "runs": [run["state"] for run in cluster.txnflow("status", "--home", HOME)["runs"]],
        "flow runs of stages": cluster.prefect("flow_runs/count", {"flows": {"name": {"any_": ["txnflow-stage"]}}}),
        "unfinished task runs": cluster.prefect("task_runs/count", unfinished),
        "MLflow runs": sorted({run["info"]["status"] for run in mlflow_runs.get("runs", [])}),
        "model versions": len(cluster.mlflow("model-versions/search").get("model_versions", [])),
        "events of promotion": cluster.prefect("events/filter", {"filter": promoted})["total"],
    }
