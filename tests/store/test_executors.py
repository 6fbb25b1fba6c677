"""Tasks are sized to the cores and the memory that there are."""

import os

import pytest
import torch

from txnflow.config.root import RuntimeConfig
from txnflow.errors import ConfigError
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
