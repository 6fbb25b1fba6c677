"""The tuning flow: a search for better settings, in which each trial is a training flow that ends on validation."""

from contextvars import copy_context
from typing import Any

from prefect import get_run_logger
from prefect.runtime import flow_run

from txnflow.config import load_config
from txnflow.flows.decorator import home_flow
from txnflow.flows.trials import find_or_create, train_trial, working_on_trials
from txnflow.ops.tracking.launcher import mirroring, publish_receipts, run_assignments
from txnflow.pipeline.study.trials import as_overrides, prepare_data
from txnflow.pipeline.tuning.state import Search, SearchResults, describe_search, import_optuna, start_search
from txnflow.pipeline.tuning.wording import search_verdict
from txnflow.store.home import Home
from txnflow.tasks.attempts import format_score, publish_artifact, warn
from txnflow.tasks.observer import observer, stop_signal
from txnflow.tasks.stages import run_stage


@home_flow("txnflow-tune")
def tune(
    config: str | None = None,
    overrides: list[str] | None = None,
    target: str | None = None,
    trials: int | None = None,
    budget: str | None = None,
    output: str | None = None,
    run: str | None = None,
    home: str | None = None,
) -> dict[str, Any]:
    """Search for the settings with which a task's model does best on validation.

    Args:
        config: The path of a YAML config, for a new search.
        overrides: Settings as KEY=VALUE. Prefect stores them, so put no secret here.
        target: The target to tune. By default fraud, or else the only target.
        trials: The most trials, counting the config as it is. Without this or a budget, 20.
        budget: The most time, such as 30min.
        output: A YAML file for the best config, which is also kept in the search's folder.
        run: Instead of a config: the id of a search to continue.
        home: A folder or a bucket's prefix. By default TXNFLOW_HOME, else ./.txnflow.
    """
    place = Home.find(home)

    def create() -> Search:
        settings = load_config(str(config), overrides or [])
        return start_search(place, settings, str(config), target, trials, budget, output)

    search = find_or_create(Search, place, run, config, [overrides, target, trials, budget, output], create)
    if search.lock.is_held():  # checked first, or our tracker would wait for that process's tracker
        raise search.busy_error()
    context = copy_context()  # the trackers warn from threads, which would not know of this flow run
    # One tracker mirrors all trials, so that none has to load MLflow.
    assignments = run_assignments(search, False, flow_run.ui_url)
    try:
        with mirroring(assignments, lambda text: context.copy().run(warn, text), stop_signal):
            _search(search)
    finally:
        publish_receipts(search)
    return describe_search(search)


def _search(search: Search) -> None:
    import_optuna()
    from txnflow.pipeline.tuning.report import write_results
    from txnflow.pipeline.tuning.tuner import Tuner

    with working_on_trials(search):
        tuner = Tuner(search, train_trial, _note)
        with tuner.keeping_time():
            prepare_data(search, run_stage)
            results = tuner.run()
            write_results(search, results)
        _publish(search, results)


def _note(line: str) -> None:
    observer().note(line)
    get_run_logger().info("%s", line)


def _publish(search: Search, results: SearchResults) -> None:
    state = search.state()
    rows = [
        {
            "trial": trial.number,
            "state": trial.state,
            str(state.metric): format_score(trial.value),
            "changes": " ".join(as_overrides(state.changes(trial))),
        }
        for trial in state.searched
    ]
    description = f"The trials of {search.id}, on validation. {search_verdict(state, results).headline}"
    publish_artifact(search.config.name, f"tune {state.target or ''}", description, rows)
