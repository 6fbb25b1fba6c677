"""The retraining flow: one tick of a schedule."""

from typing import Any, Literal, cast

from prefect.states import Completed

from txnflow.config import Config, load_config
from txnflow.flows.decorator import home_flow
from txnflow.flows.lifecycle import name_flow_run, supervised
from txnflow.flows.training import run_all_stages, working_on
from txnflow.ops.promotion import Decision
from txnflow.ops.retraining import (
    Retraining,
    check_that_it_rolls,
    inputs_of,
    shaping_settings,
)
from txnflow.ops.tracking.run_summary import outline
from txnflow.store.home import Home
from txnflow.store.runs import Run, reopen_with
from txnflow.tasks import production

Outcome = Literal["trained", "promoted", "unchanged", "busy"]


@home_flow("txnflow-retrain")
def retrain(config: str, overrides: list[str] | None = None, home: str | None = None) -> dict[str, Any]:
    """Train a new model if the data or the settings have changed, and compare it with the champion.

    Args:
        config: The path of a YAML config whose split is given as lengths.
        overrides: Settings as KEY=VALUE. Prefect stores them, so put no secret here.
        home: Where state lives. By default TXNFLOW_HOME, else ./.txnflow.
    """
    place, settings = Home.find(home), load_config(config, overrides or [])
    check_that_it_rolls(settings)
    retraining = Retraining(place, settings.name)
    name_flow_run(f"{settings.name} retraining")
    lock = retraining.tick_lock
    if not lock.acquire():
        return _finish("busy", "Another retraining of this name is in progress.")
    try:
        with supervised(place):
            return _tick(retraining, settings)
    finally:
        lock.release()


def _tick(retraining: Retraining, config: Config) -> dict[str, Any]:
    run, decision = retraining.interrupted(), None
    if run and run.lock.is_held():
        return _finish("busy", f"Run {run.id} is being resumed by another process.")
    if run and shaping_settings(run.config) == shaping_settings(config):
        run = reopen_with(run, config)
        decision = _train_and_judge(retraining, run)
    else:
        run = None

    if production.read_source(retraining.home, config) != retraining.last().inputs:
        run = Run.create(retraining.home, config)
        decision = _train_and_judge(retraining, run)

    if run is None:
        return _finish("unchanged", f"Data and settings are the same as in run {retraining.last().run}.")
    if decision is None:
        return _finish("trained", "There are no labels, so only a backbone was trained.", run)
    outcome: Outcome = "promoted" if decision.promoted else "trained"
    return _finish(outcome, f"{decision.headline}. {decision.reason}", run, decision)


def _train_and_judge(retraining: Retraining, run: Run) -> Decision | None:
    with retraining.editing() as last:
        last.run, last.inputs, last.pinned = run.id, None, run.config.pretrain.pinned
    with working_on(run):
        run_all_stages(run)
        decision = production.judge(run) if run.config.tasks else None
    with retraining.editing() as last:
        last.inputs = inputs_of(run)
    return decision


def _finish(outcome: Outcome, message: str, run: Run | None = None, decision: Decision | None = None) -> dict[str, Any]:
    """A caller gets the data; Prefect shows the outcome as the name of the state."""
    answer = {"outcome": outcome, "message": message, "promotion": decision and decision.model_dump(mode="json")}
    answer |= outline(run) if run else {"run": None}
    return cast(dict[str, Any], Completed(name=outcome.capitalize(), message=message, data=answer))
