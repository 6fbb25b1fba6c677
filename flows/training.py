"""The training flow. Each stage is a Prefect task, which reuses a stored result if its inputs are unchanged.

Stages that do not depend on each other, such as those of two targets, run side by side.

1. ingest    reads the user's files into typed shards.
2. prepare   splits the events by time, and computes tokens and point-in-time features.
3. label     builds the examples of each target, such as churn. The examples for fraud are built by prepare.
4. pretrain  trains the backbone on the events, without labels.
5. finetune  trains a prediction head and the backbone for each task.
6. baseline  fits LightGBM for each task. It needs no network, so it runs beside the two stages above.
7. evaluate  selects a model on validation, and tests it beside the baselines.
8. decide    applies the alert policy, compares with today's system, and splits the metrics by group, if configured.
9. report    writes the HTML report.

`txnflow.store.graph` defines the stages, and names the function that runs each one. The top-level folders
flows/ and tasks/ are imported as `txnflow.flows` and `txnflow.tasks`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import copy_context
from typing import Any, Literal

from prefect import get_run_logger
from prefect.runtime import flow_run

from txnflow.config import load_config
from txnflow.errors import ConfigError, LeaseLostError
from txnflow.flows.decorator import home_flow
from txnflow.flows.lifecycle import name_flow_run, supervised
from txnflow.flows.placement import prepare_pools
from txnflow.ops.tracking.launcher import mirroring, publish_receipts, run_assignments
from txnflow.ops.tracking.run_summary import outline, record_summary
from txnflow.store import cache
from txnflow.store.home import Home
from txnflow.store.runs import Run
from txnflow.tasks.artifacts import publish_report
from txnflow.tasks.attempts import warn
from txnflow.tasks.observer import flow_run_status, observer, stop_signal
from txnflow.tasks.stages import run_all_stages


@home_flow("txnflow-train")
def train(
    config: str | None = None,
    overrides: list[str] | None = None,
    until: Literal["ingest", "prepare", "label", "pretrain", "finetune", "baseline", "evaluate"] | None = None,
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
        home: A folder or a bucket's prefix. By default TXNFLOW_HOME, else ./.txnflow.
        register_model: Whether the model becomes a version in MLflow's registry.
    """
    training_run = _find_or_create(Home.find(home), config, overrides or [], until, run)
    with supervised(training_run.home, training_run.config.runtime.lease), working_on(training_run, register_model):
        run_all_stages(training_run)
    return outline(training_run)


@contextmanager
def working_on(run: Run, register: bool = True) -> Iterator[None]:
    """Lock the run, link it to this flow run, and keep its records up to date however the work ends."""
    status = flow_run_status.get()
    assert status
    status.run = run
    prepare_pools(run.home, run.config)
    if run.lock.is_held():  # checked first, or our tracker would wait for that process's tracker
        raise run.busy_error()
    context = copy_context()  # the trackers warn from threads, which would not know of this flow run
    assignments = run_assignments(run, register, flow_run.ui_url)
    with cache.using(), _summarising(run):
        with mirroring(assignments, lambda text: context.copy().run(warn, text), stop_signal), run.working():
            with run.editing() as record:
                if flow_run.id not in record.flow_runs:
                    record.flow_runs.append(flow_run.id)
            name_flow_run(f"{run.config.name} {run.id}")
            get_run_logger().info("Run %s is in %s", run.id, run.home.address(run.folder))
            observer().began(run)
            yield
        if not run.config.tune.trial:  # its search publishes all trials together
            publish_report(run)
    status.run = None


@contextmanager
def _summarising(run: Run) -> Iterator[None]:
    """However the work ends, unless another worker has taken the run over."""
    is_ours = True
    try:
        yield
    except LeaseLostError:
        is_ours = False
        raise
    finally:
        if is_ours:
            publish_receipts(run)
            record_summary(run)


def _find_or_create(home: Home, config: str | None, overrides: list[str], until: str | None, run: str | None) -> Run:
    if (config is None) == (run is None) or (run and (overrides or until)):
        raise ConfigError("Give either `config`, with any `overrides` and `until`, or `run` alone.")
    if run:
        return Run.open(home, run)
    if flow_run.run_count > 1:  # a retry from Prefect continues the same run
        for earlier_run in reversed(Run.all(home)):
            if flow_run.id in earlier_run.record().flow_runs:
                return earlier_run
    return Run.create(home, load_config(str(config), overrides), until)
