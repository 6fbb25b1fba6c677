"""One task per stage: reuse it from the store or run it. Prefect is told which tasks each one depends on."""

from functools import partial

from prefect import State, get_run_logger
from prefect.events import emit_event
from prefect.runtime import flow_run

from txnflow.pipeline.child import StopSignal, run_in_child
from txnflow.pipeline.runner import ensure_stage
from txnflow.pipeline.scheduler import run_graph
from txnflow.store.graph import Node
from txnflow.store.runs import Run, StageRecord
from txnflow.tasks.artifacts import publish_stage
from txnflow.tasks.attempts import progress_callback, run_task, warn
from txnflow.tasks.observer import also_stopping_on, observer, stop_signal
from txnflow.tasks.work_pools import run_on_pool


def run_all_stages(run: Run) -> None:
    states: dict[str, State] = {}

    def run_node(node: Node, sibling_failed: StopSignal) -> None:
        with also_stopping_on(sibling_failed):
            run_stage(run, node, states)

    run_graph(run, run_node)


def run_stage(run: Run, node: Node, states: dict[str, State] | None = None) -> StageRecord:
    """`states` has the final state of each earlier stage's task, and gets this one's."""
    states = {} if states is None else states
    pool = run.config.runtime.work_pool_of(node.name)
    launch = partial(run_on_pool, run, pool) if pool else run_in_child

    def work() -> StageRecord:
        previous = run.record().stages.get(node.name, StageRecord())
        record = ensure_stage(run, node, progress_callback(node.name), stop_signal, launch)
        warn(*record.warnings)
        observer().ended(node.name, record)
        _announce(run, node, record, was_begun=previous.status in ("failed", "stopped"))
        return record

    def state_name(record: StageRecord) -> str:
        return "Completed" if record.status == "computed" else record.status.capitalize()

    return run_task(
        node.name,
        node.stage.description,
        work,
        run.config.runtime.retries,
        state_name,
        after=[states[name] for name in node.after.values() if name in states],
        on_completion=lambda state: states.update({node.name: state}),
    )


def _announce(run: Run, node: Node, record: StageRecord, was_begun: bool) -> None:
    logger = get_run_logger()
    folder = run.outputs().get(node.name)
    if folder is None:
        logger.info("Skipped: %s", record.reason)
        return
    if was_begun and record.status == "computed":
        logger.warning("An earlier attempt left no checkpoint, so its work was lost and %s began again.", node.name)
    address = run.home.address(folder)
    logger.info("%s: %s", record.status.capitalize(), address)
    publish_stage(run, node, record, folder)
    emit_event(
        "txnflow.stage.completed",
        resource={
            "prefect.resource.id": f"txnflow.run.{run.id}",
            "prefect.resource.name": run.config.name,
            "txnflow.stage": node.name,
            "txnflow.status": record.status,
        },
        payload={"run": run.id, "stage": node.name, "key": record.key, "path": address, "flow_run": flow_run.id},
    )
