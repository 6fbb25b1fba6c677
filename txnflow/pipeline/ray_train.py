"""Placing a training stage's workers on a Ray cluster, with Ray Train. They meet through a file, as under torchrun."""

import os
from collections.abc import Callable
from pathlib import Path

from txnflow.config.root import RuntimeConfig
from txnflow.errors import ConfigError, TransientError
from txnflow.store.executors import ray_connection


def uses_ray_cluster(runtime: RuntimeConfig) -> bool:
    return runtime.engine == "ray" and runtime.workers > 1 and bool(os.environ.get("RAY_ADDRESS"))


def train_on_ray_cluster(runtime: RuntimeConfig, work: Callable[[], int], folder: Path) -> None:
    """`work` finds its rank in the environment, and gives an exit code. Every node must see `folder`."""
    with ray_connection(runtime) as ray:
        from ray import train
        from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

        has = ray.cluster_resources()
        needs = "GPU" if runtime.device == "cuda" or (runtime.device == "auto" and "GPU" in has) else "CPU"
        if has.get(needs, 0) < runtime.workers:
            raise ConfigError(
                f"runtime.workers is {runtime.workers}, and the Ray cluster has {has.get(needs, 0):g} {needs}s. "
                "Lower it, or add nodes."
            )

        def ranked() -> None:
            context = train.get_context()
            # Ray shows each worker its own GPU and no other.
            os.environ.update(RANK=str(context.get_world_rank()), WORLD_SIZE=str(runtime.workers), LOCAL_RANK="0")
            if code := work():
                raise RuntimeError(f"A worker ended with {code}.")

        trainer = DataParallelTrainer(
            ranked,
            scaling_config=train.ScalingConfig(num_workers=runtime.workers, use_gpu=needs == "GPU"),
            run_config=train.RunConfig(name="train", storage_path=str(folder)),
        )
        try:
            trainer.fit()
        except train.TrainingFailedError as error:
            raise TransientError(
                f"A worker on the Ray cluster was lost: {str(error).strip().splitlines()[-1]}"
            ) from None
