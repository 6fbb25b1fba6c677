"""One stage in this very process, with no Prefect: what torchrun or Slurm starts on each node."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from txnflow.training.config import Config
from txnflow.training.errors import ConfigError
from txnflow.training.pipeline.child import run_in_child
from txnflow.training.pipeline.execution import OnLive, StageResult, execute, reuse
from txnflow.training.pipeline.failures import explain
from txnflow.training.pipeline.plan import plan_stage
from txnflow.training.store.graph import node_of
from txnflow.training.store.home import Home
from txnflow.training.store.launch import adopt_slurm_ranks, launched_workers, leads


def run_standalone(
    home: Home,
    config: Config,
    stage: str,
    on_live: OnLive | None = None,
    prepared: Path | None = None,
    around: Callable[[str], AbstractContextManager[object]] = nullcontext,
) -> StageResult | None:
    """With `prepared`, a run's prepare folder, the source is not looked at. The leading rank
    works inside `around(key)`; the others get None.
    """
    adopt_slurm_ranks()
    node = node_of(config, stage)
    if node.skipped:
        raise ConfigError(f"There is no {stage} stage with this config: {node.skipped}.")
    earlier: dict[str, Path] = {}
    for name in node.after.values():
        given = prepared if node_of(config, name).stage.reads_source else None
        earlier[name] = given or plan_stage(home, config, name, earlier).folder
        if not reuse(earlier[name]):
            raise ConfigError(f"{stage} needs a whole {name} stage in {home.path}. First: txnflow stage {name} CONFIG")
    plan = plan_stage(home, config, stage, earlier)
    try:
        with around(plan.key) if leads() else nullcontext():
            if plan.workers > 1 and launched_workers() == 1:
                log = home.path / "logs" / f"{stage}-{os.getpid()}.log"
                return run_in_child(plan, log, on_live or (lambda live: None), lambda: None)
            return execute(plan, on_live)
    except Exception as error:
        explained = explain(error, stage, plan.folder)
        if explained and explained is not error:
            raise explained from error
        raise
