"""Tasks are sized to the cores and the memory that there are."""

import os

import pytest
import torch

from txnflow.config.root import RuntimeConfig
from txnflow.errors import ConfigError
from txnflow.pipeline.ray_train import train_on_ray_cluster
from txnflow.store import executors
from txnflow.training.engine.devices import scoring_device, setup_torch


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "max 100000\n"}, 64),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
    ],
)
def test_a_containers_quota_limits_the_cores(tmp_path, monkeypatch, files, cores):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(executors, "_CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert executors.cores() == cores


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_only_the_workers_of_a_ray_cluster_need_a_gpu(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")
    runtime = RuntimeConfig(engine="ray", workers=2, device="cuda")
    assert setup_torch(runtime).type == scoring_device(runtime).type == "cpu"
    monkeypatch.setenv("RANK", "0")
    with pytest.raises(ConfigError, match="GPU"):
        setup_torch(runtime)


@pytest.mark.networked
@pytest.mark.slow
def test_tasks_on_a_local_ray_share_the_memory_limit_and_reserve_their_part():
    with executors.executor(RuntimeConfig(engine="ray", threads=2, memory_limit="3GB")) as tasks:
        ray = tasks.ray
        [reserved] = tasks.map(lambda _: ray.get_runtime_context().get_assigned_resources()["memory"], [0])
    assert tasks.memory_bytes == reserved == RuntimeConfig(memory_limit="3GB").memory_bytes / 2


@pytest.mark.networked
@pytest.mark.slow
def test_ray_workers_see_all_of_their_nodes_gpus_and_each_takes_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3")  # Ray only counts them
    import ray

    def note_gpus():
        (tmp_path / f"gpu-{os.environ['LOCAL_RANK']}").write_text(os.environ["CUDA_VISIBLE_DEVICES"])
        return 0

    options = {"object_store_memory": 100_000_000, "_node_ip_address": "127.0.0.1", "include_dashboard": False}
    with ray.init("local", num_cpus=1, num_gpus=2, **options):
        train_on_ray_cluster(RuntimeConfig(engine="ray", workers=2, device="cuda"), note_gpus, tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.glob("gpu-*")} == {"gpu-0": "3,5", "gpu-1": "3,5"}
