"""The study flow: the training flow over folds, seeds, label budgets, controls and a grid."""

import signal
from functools import partial
from typing import Any

from prefect import get_client
from prefect.exceptions import CancelledRun
from prefect.runtime import flow_run

from txnflow.config import load_config
from txnflow.errors import ConfigError, Stopped
from txnflow.evaluation.report.wording import metric_name
from txnflow.flows.decorator import home_flow
from txnflow.flows.lifecycle import supervised
from txnflow.flows.training import train
from txnflow.pipeline.study.report import write_results
from txnflow.pipeline.study.state import Study, StudyResults, describe_study
from txnflow.pipeline.study.summary import choose_settings, summarise
from txnflow.pipeline.study.trials import (
    FailedTrial,
    Trial,
    TrialOutcome,
    check_study,
    ensure_trial,
    evaluation_trials,
    grid_trials,
    plan_folds,
)
from txnflow.store.home import Home
from txnflow.store.job import LiveStatus
from txnflow.store.runs import Run
from txnflow.tasks.attempts import figure, publish_table, warner
from txnflow.tasks.observer import observer, stop_signal
from txnflow.tasks.stages import run_stage


@home_flow("txnflow-study")
def study(
    config: str | None = None,
    overrides: list[str] | None = None,
    run: str | None = None,
    home: str | None = None,
) -> dict[str, Any]:
    """Measure a config over folds, seeds and label budgets, beside its controls.

    Args:
        config: The path of a YAML config, for a new study.
        overrides: Settings as KEY=VALUE. Prefect stores them, so put no secret here.
        run: Instead of a config: the id of a study to continue.
        home: Where state lives. By default TXNFLOW_HOME, else ./.txnflow.
    """
    this = _find_or_create(Home.find(home), config, overrides or [], run)
    with supervised(this.home), this.working():
        with get_client(sync_client=True) as client:
            client.set_flow_run_name(flow_run.id, f"{this.config.name} {this.id}")
        folds = plan_folds(this, run_stage)
        tried = _run_trials(this, "grid trial", grid_trials(this.config, folds))
        settings, grid = choose_settings(this.config, tried)
        outcomes = _run_trials(this, "trial", evaluation_trials(this.config, folds, settings))
        results = summarise(folds, outcomes, grid, tried)
        write_results(this, results)
        _publish(this, results)
    return describe_study(this)


def _run_trials(this: Study, what: str, trials: list[Trial]) -> list[TrialOutcome]:
    outcomes = []
    for done, trial in enumerate(trials):
        doing = f"{what} {done + 1} of {len(trials)}: {trial.title}"
        place = LiveStatus(done=done, total=len(trials), doing=doing)
        outcome = ensure_trial(this, trial, partial(_train, place))
        outcomes.append(outcome)
        if isinstance(outcome, FailedTrial):
            warner()(f"Left out {trial.title}. {outcome.reason}")
    return outcomes


def _train(place: LiveStatus, run: Run) -> None:
    observer().update("study", place)
    try:
        if not stop_signal():
            train(run=run.id, home=str(run.home.path), register_model=False)
            return
    except CancelledRun:
        pass
    raise Stopped(stop_signal() or signal.SIGTERM)


def _publish(this: Study, results: StudyResults) -> None:
    for target, task in results.by_task().items():
        rows = [
            {"label share": budget.label_share}
            | {model: figure(spreads[task.metric].mean) for model, spreads in budget.arms.items()}
            for budget in task.budgets
        ]
        description = f"Mean test {metric_name(task.metric)} in {this.id}."
        publish_table(this.config.name, f"study {target or ''}", description, rows)


def _find_or_create(home: Home, config: str | None, overrides: list[str], run: str | None) -> Study:
    if (config is None) == (run is None) or (run and overrides):
        raise ConfigError("Give either `config`, with any `overrides`, or `run` alone.")
    if run:
        return Study.open(home, run)
    settings = load_config(str(config), overrides)
    check_study(settings)
    return Study.create(home, settings)
