"""The study flow: the training flow over folds, seeds, label budgets, controls and a grid."""

import signal
from functools import partial
from typing import Any

from prefect.exceptions import CancelledRun

from txnflow.config import load_config
from txnflow.errors import ConfigError, Stopped
from txnflow.evaluation.report.wording import metric_name
from txnflow.flows.decorator import home_flow
from txnflow.flows.lifecycle import name_flow_run, supervised
from txnflow.flows.placement import prepare_pools
from txnflow.flows.training import train
from txnflow.pipeline.study import trials
from txnflow.pipeline.study.report import write_results
from txnflow.pipeline.study.state import Study, StudyResults, describe_study
from txnflow.pipeline.study.summary import choose_settings, summarise
from txnflow.store.home import Home
from txnflow.store.job import LiveStatus
from txnflow.store.runs import Run
from txnflow.tasks.attempts import format_score, publish_artifact, warn
from txnflow.tasks.observer import observer, raise_if_stopping, stop_signal
from txnflow.tasks.stages import run_stage


@home_flow("txnflow-study")
def study(
    config: str | None = None,
    overrides: list[str] | None = None,
    run: str | None = None,
    home: str | None = None,
) -> dict[str, Any]:
    """Evaluate a config over folds, seeds and label budgets, and compare it with its control models.

    Args:
        config: The path of a YAML config, for a new study.
        overrides: Settings as KEY=VALUE. Prefect stores them, so put no secret here.
        run: Instead of a config: the id of a study to continue.
        home: Where state lives. By default TXNFLOW_HOME, else ./.txnflow.
    """
    study = _find_or_create(Home.find(home), config, overrides or [], run)
    prepare_pools(study.home, study.config)
    with supervised(study.home, study.config.runtime.lease), study.working():
        name_flow_run(f"{study.config.name} {study.id}")
        folds = trials.plan_folds(study, run_stage)
        grid_outcomes = _run_trials(study, "grid trial", trials.grid_trials(study.config, folds))
        settings, grid = choose_settings(study.config, grid_outcomes)
        outcomes = _run_trials(study, "trial", trials.evaluation_trials(study.config, folds, settings))
        results = summarise(folds, outcomes, grid, grid_outcomes)
        write_results(study, results)
        _publish(study, results)
    return describe_study(study)


def _run_trials(study: Study, noun: str, planned: list[trials.Trial]) -> list[trials.TrialOutcome]:
    outcomes = []
    for index, trial in enumerate(planned):
        progress = LiveStatus(
            done=index, total=len(planned), doing=f"{noun} {index + 1} of {len(planned)}: {trial.title}"
        )
        outcome = trials.ensure_trial(study, trial, partial(_train, progress))
        outcomes.append(outcome)
        if isinstance(outcome, trials.FailedTrial):
            warn(f"Left out {trial.title}. {outcome.reason}")
    return outcomes


def _train(progress: LiveStatus, run: Run) -> None:
    observer().update("study", progress)
    raise_if_stopping()
    try:
        train(run=run.id, home=str(run.home), register_model=False)
    except CancelledRun:
        raise Stopped(stop_signal() or signal.SIGTERM) from None


def _publish(study: Study, results: StudyResults) -> None:
    for target, task in results.by_task().items():
        rows = [
            {"label share": budget.label_share}
            | {model: format_score(by_metric[task.metric].mean) for model, by_metric in budget.arms.items()}
            for budget in task.budgets
        ]
        description = f"Mean test {metric_name(task.metric)} in {study.id}."
        publish_artifact(study.config.name, f"study {target or ''}", description, rows)


def _find_or_create(home: Home, config: str | None, overrides: list[str], run: str | None) -> Study:
    if (config is None) == (run is None) or (run and overrides):
        raise ConfigError("Give either `config`, with any `overrides`, or `run` alone.")
    if run:
        return Study.open(home, run)
    settings = load_config(str(config), overrides)
    trials.check_study(settings)
    return Study.create(home, settings)
