"""The study flow: the training flow over folds, seeds, label budgets, controls and a grid."""

from typing import Any

from txnflow.config import load_config
from txnflow.evaluation.report.wording import metric_name
from txnflow.flows.decorator import home_flow
from txnflow.flows.trials import find_or_create, train_trial, working_on_trials
from txnflow.pipeline.study import trials
from txnflow.pipeline.study.report import write_results
from txnflow.pipeline.study.scheduler import run_trials
from txnflow.pipeline.study.state import Study, StudyResults, describe_study
from txnflow.pipeline.study.summary import choose_settings, summarise
from txnflow.store.home import Home
from txnflow.tasks.attempts import format_score, publish_artifact, warn
from txnflow.tasks.observer import observer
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
    place = Home.find(home)

    def create() -> Study:
        settings = load_config(str(config), overrides or [])
        trials.check_study(settings)
        return Study.create(place, settings)

    study = find_or_create(Study, place, run, config, [overrides], create)
    with working_on_trials(study):
        folds = trials.plan_folds(study, run_stage)
        grid_outcomes = _run_trials(study, "grid trial", trials.grid_trials(study.config, folds))
        settings, grid = choose_settings(study.config, grid_outcomes)
        outcomes = _run_trials(study, "trial", trials.evaluation_trials(study.config, folds, settings))
        results = summarise(folds, outcomes, grid, grid_outcomes)
        write_results(study, results)
        _publish(study, results)
    return describe_study(study)


def _run_trials(study: Study, noun: str, planned: list[trials.Trial]) -> list[trials.TrialOutcome]:
    outcomes: dict[str, trials.TrialOutcome] = {}
    waiting = iter(planned)

    def record(trial: trials.Trial, outcome: trials.TrialOutcome) -> None:
        outcomes[trial.title] = outcome
        if isinstance(outcome, trials.FailedTrial):
            warn(f"Left out {trial.title}. {outcome.reason}")
        observer().note(f"Ended {noun} {len(outcomes)} of {len(planned)}: {trial.title}")

    run_trials(study, train_trial, trials.trials_at_once(study.config), lambda: next(waiting, None), record)
    return [outcomes[trial.title] for trial in planned]


def _publish(study: Study, results: StudyResults) -> None:
    for target, task in results.by_task().items():
        rows = [
            {"label share": budget.label_share}
            | {model: format_score(by_metric[task.metric].mean) for model, by_metric in budget.arms.items()}
            for budget in task.budgets
        ]
        description = f"Mean test {metric_name(task.metric)} in {study.id}."
        publish_artifact(study.config.name, f"study {target or ''}", description, rows)
