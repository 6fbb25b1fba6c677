"""Placing a training stage's workers on a Ray cluster, with Ray Train. They rendezvous through a file."""

import os
from collections.abc import Callable
from pathlib import Path

from txnflow.config.root import RuntimeConfig
from txnflow.errors import ConfigError, TransientError
from txnflow.store.executors import ray_connection


def train_on_ray_cluster(runtime: RuntimeConfig, work: Callable[[], int], folder: Path) -> None:
    """`work` finds its rank in the environment, and returns an exit code. Every node must see `folder`."""
    with ray_connection(runtime) as ray:
        from ray import train
        from ray.train.backend import Backend, BackendConfig
        from ray.train.v2.api.config import FailureConfig
        from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

        resources = ray.cluster_resources()
        device = "GPU" if runtime.device == "cuda" or (runtime.device == "auto" and "GPU" in resources) else "CPU"
        available = resources.get(device, 0)
        if available < runtime.workers:
            raise ConfigError(
                f"runtime.workers is {runtime.workers}, and the Ray cluster has {available:g} {device}s. "
                "Lower it, or add nodes."
            )

        class SharedGpus(Backend):
            """NCCL can use the direct links only between GPUs that a worker sees."""

            share_cuda_visible_devices = True

        class SharedGpusConfig(BackendConfig):
            """Ray's own for torch would also start a process group, on a port."""

            backend_cls = SharedGpus

        def run_worker() -> None:
            from ray import get_gpu_ids

            visible_gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
            gpu_index = visible_gpus.index(str(get_gpu_ids()[0])) if device == "GPU" else 0
            rank = train.get_context().get_world_rank()
            os.environ.update(RANK=str(rank), WORLD_SIZE=str(runtime.workers), LOCAL_RANK=str(gpu_index))
            if code := work():
                raise RuntimeError(f"A worker ended with {code}.")

        # Restarted workers would find the last ones' rendezvous file. The stage's next attempt has a new one.
        no_restarts = FailureConfig(max_failures=0, max_preemption_failures=0)
        trainer = DataParallelTrainer(
            run_worker,
            backend_config=SharedGpusConfig(),
            scaling_config=train.ScalingConfig(num_workers=runtime.workers, use_gpu=device == "GPU"),
            run_config=train.RunConfig(name="train", storage_path=str(folder), failure_config=no_restarts),
        )
        try:
            trainer.fit()
        except train.TrainingFailedError as error:
            reason = str(error).strip().splitlines()[-1]
            raise TransientError(f"A worker on the Ray cluster was lost: {reason}") from None
