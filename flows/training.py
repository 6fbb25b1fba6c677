"""The training flow."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

from prefect import get_run_logger
from prefect.runtime import flow_run

from txnflow.config import load_config
from txnflow.errors import ConfigError, TxnflowError
from txnflow.flows.decorator import home_flow
from txnflow.flows.lifecycle import name_flow_run, supervised
from txnflow.ops.tracking.launcher import mirroring, run_assignments
from txnflow.ops.tracking.run_summary import outline, record_summary
from txnflow.store.graph import graph
from txnflow.store.home import Home
from txnflow.store.runs import Run
from txnflow.tasks.attempts import warner
from txnflow.tasks.observer import observer, stop_signal
from txnflow.tasks.stages import run_stage


@home_flow("txnflow-train")
def train(
    config: str | None = None,
    overrides: list[str] | None = None,
    until: Literal["ingest", "prepare", "label", "pretrain", "finetune", "evaluate"] | None = None,
    run: str | None = None,
    home: str | None = None,
    register_model: bool = True,
) -> dict[str, Any]:
    """Take a table of transactions to an evaluated model and its report.

    Args:
        config: The path of a YAML config, for a new run.
        overrides: Settings as KEY=VALUE. Prefect stores them, so put no secret here.
        until: The last stage to run, if not all of them.
        run: Instead of a config: the id of a run to continue.
        home: Where state lives. By default TXNFLOW_HOME, else ./.txnflow.
        register_model: Whether the model becomes a version in MLflow's registry.
    """
    this = _find_or_create(Home.find(home), config, overrides or [], until, run)
    with supervised(this.home), working_on(this, register_model):
        run_all_stages(this)
    return outline(this)


def run_all_stages(run: Run) -> None:
    """ingest, prepare, pretrain, finetune, evaluate and report: a task each, and each target's own."""
    for node in graph(run.config):
        run_stage(run, node)


@contextmanager
def working_on(run: Run, register: bool = True) -> Iterator[None]:
    """Own the run, tie it to this flow run, and keep its records up to date however the work ends."""
    if run.lock.is_held():  # before a second tracker would queue behind that process's
        raise TxnflowError(f"Run {run.id} is running in another process. Wait for it, or stop that one.")
    with mirroring(run_assignments(run, register), warner(), stop_signal):
        try:
            with run.working():
                with run.editing() as record:
                    record.flow_runs += [] if flow_run.id in record.flow_runs else [flow_run.id]
                name_flow_run(f"{run.config.name} {run.id}")
                get_run_logger().info("Run %s is in %s", run.id, run.folder)
                observer().began(run)
                yield
        finally:
            record_summary(run)


def _find_or_create(home: Home, config: str | None, overrides: list[str], until: str | None, run: str | None) -> Run:
    if (config is None) == (run is None) or (run and (overrides or until)):
        raise ConfigError("Give either `config`, with any `overrides` and `until`, or `run` alone.")
    if run:
        return Run.open(home, run)
    if flow_run.run_count > 1:  # retried from Prefect: the same run goes on
        for earlier in reversed(Run.all(home)):
            if flow_run.id in earlier.record().flow_runs:
                return earlier
    return Run.create(home, load_config(str(config), overrides), until)
