"""The retraining flow: train again if anything changed, and promote the new model if it is better."""

from typing import Any, cast

from prefect.states import Completed

from txnflow.config import Config
from txnflow.flows.decorator import home_flow
from txnflow.flows.lifecycle import name_flow_run, supervised
from txnflow.flows.training import working_on
from txnflow.ops.deployed_configs import load_flow_config
from txnflow.ops.promotion import Decision
from txnflow.ops.retraining import Retraining, check_rolling_split, run_inputs_digest, shaping_settings
from txnflow.ops.tracking.client import has_mlflow, require_mlflow
from txnflow.ops.tracking.run_summary import outline
from txnflow.store.home import Home
from txnflow.store.runs import Run, reopen_with
from txnflow.tasks import production
from txnflow.tasks.stages import run_all_stages


@home_flow("txnflow-retrain")
def retrain(config: str, overrides: list[str] | None = None, home: str | None = None) -> dict[str, Any]:
    """Train a new model if the data or the settings have changed, and compare it with the champion.

    Args:
        config: The path of a YAML config whose split is given as lengths, or the address of a deployed one.
        overrides: Settings as KEY=VALUE. Prefect stores them, so put no secret here.
        home: A folder or a bucket's prefix. By default TXNFLOW_HOME, else ./.txnflow.
    """
    settings = load_flow_config(Home.find(home), config, overrides or [])
    check_rolling_split(settings)
    retraining = Retraining(Home.find(home), settings.name, settings.runtime.lease)
    if settings.promotion.enabled:
        require_mlflow(retraining.home, settings.tracking)
    name_flow_run(f"{settings.name} retraining")
    with supervised(retraining.home, retraining.lease):  # first, so that an earlier attempt is not taken for a rival
        lock = retraining.tick_lock
        if not lock.acquire():
            return _finish("busy", "Another retraining of this name is in progress.")
        try:
            return _retrain_if_changed(retraining, settings)
        finally:
            lock.release()


def _retrain_if_changed(retraining: Retraining, config: Config) -> dict[str, Any]:
    run = retraining.interrupted()
    decision = None
    if run and run.lock.is_held():
        return _finish("busy", f"Run {run.id} is being resumed by another process.")
    if run and shaping_settings(run.config) == shaping_settings(config):
        run = reopen_with(run, config)
        decision = _train_and_promote(retraining, run)
    else:
        run = None

    if production.hash_inputs(retraining.home, config) != retraining.last().inputs:
        run = Run.create(retraining.home, config)
        decision = _train_and_promote(retraining, run)

    if run is None:
        return _finish("unchanged", f"Data and settings are the same as in run {retraining.last().run}.")
    if decision is None and config.tasks:
        return _finish("trained", "It was not compared with a champion, which needs MLFLOW_TRACKING_URI.", run)
    if decision is None:
        return _finish("trained", "There are no labels, so only a backbone was trained.", run)
    outcome = "promoted" if decision.promoted else "trained"
    return _finish(outcome, f"{decision.headline}. {decision.reason}", run, decision)


def _train_and_promote(retraining: Retraining, run: Run) -> Decision | None:
    with retraining.editing() as last:
        last.run = run.id
        last.inputs = None
        last.pinned = run.config.pretrain.pinned
    with working_on(run):
        run_all_stages(run)
        can_be_judged = run.config.tasks and has_mlflow(run.home, run.config.tracking)
        decision = production.decide_promotion(run) if can_be_judged else None
        inputs = run_inputs_digest(run)
    with retraining.editing() as last:
        last.inputs = inputs
    return decision


def _finish(outcome: str, message: str, run: Run | None = None, decision: Decision | None = None) -> dict[str, Any]:
    """The flow's caller gets the data, and Prefect shows the outcome as the name of the state."""
    promotion = decision.model_dump(mode="json") if decision else None
    run_fields = outline(run) if run else {"run": None}
    result = {"outcome": outcome, "message": message, "promotion": promotion, **run_fields}
    return cast(dict[str, Any], Completed(name=outcome.capitalize(), message=message, data=result))
