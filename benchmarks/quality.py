"""Every model and baseline on every public table: on validation, to choose defaults by, or with --test for the docs.

Each config's `study` says which folds, seeds and label shares. Stages run in this process, and are kept in the home.
"""

import argparse
import sys
import time
from pathlib import Path

import numpy as np

import txnflow
from txnflow.config import Config
from txnflow.errors import DataError
from txnflow.evaluation.results import DETAILS, Details, Metrics
from txnflow.features.periods import Periods
from txnflow.features.prepared import PERIODS_FILE
from txnflow.pipeline.plan import execute, plan_stage
from txnflow.pipeline.study.summary import budget_results
from txnflow.pipeline.study.trials import MAIN, TaskEvaluation, Trial, evaluation_trials, rolling_folds, with_overrides
from txnflow.store.graph import METRICS, STAGE_DEFINITIONS, graph
from txnflow.store.home import Home


def run(home: Home, config: Config, stages: list[str]) -> dict[str, Path]:
    folders: dict[str, Path] = {}
    for node in (node for node in graph(config) if node.stage.name in stages and not node.skipped):
        started = time.monotonic()
        result = execute(plan_stage(home, config, node.name, folders))
        assert result
        folders[node.name] = result.path
        if result.status != "reused":
            print(f"  {node.name} took {time.monotonic() - started:.0f} s", file=sys.stderr)
    return folders


def measure(home: Home, config: Config, trial: Trial) -> dict[str, TaskEvaluation]:
    print(f"{config.name}: {trial.title}", file=sys.stderr)
    try:
        folders = run(
            home, with_overrides(config, trial.overrides), [name for name in STAGE_DEFINITIONS if name != "report"]
        )
    except DataError as error:
        print(f"  left out: {error}", file=sys.stderr)
        return {}
    evaluations = {}
    for name, folder in folders.items():
        stage, _, target = name.partition(".")
        if stage == "evaluate":
            resampled = Details.read(folder / DETAILS).resampled
            evaluations[target or "fraud"] = TaskEvaluation(trial, "", Metrics.read(folder / METRICS), resampled)
    return evaluations


def on_validation(evaluations: list[TaskEvaluation]) -> dict[float, str]:
    """A line for each share of the labels."""
    figures: dict[float, dict[str, list[float | None]]] = {}
    for evaluation in evaluations:
        metrics = evaluation.metrics
        trial = evaluation.trial
        models = {"selected": metrics.shipped} | {model: model for model in metrics.validation}
        for title, model in (models if trial.variant == MAIN else {trial.variant: "finetuned"}).items():
            value = metrics.validation[model][metrics.metric]
            figures.setdefault(trial.label_share, {}).setdefault(title, []).append(value)
    return {
        share: "  ".join(f"{title} {np.mean(np.array(values, float)):.4f}" for title, values in by_model.items())
        for share, by_model in figures.items()
    }


def on_test(evaluations: list[TaskEvaluation]) -> dict[float, str]:
    metric = evaluations[0].metrics.metric
    lines = {}
    for budget in budget_results(evaluations):
        figures = {model: by_metric[metric] for model, by_metric in budget.arms.items()}
        means = (f"{model} {figure.mean:.4f}" for model, figure in figures.items() if figure.runs)
        gains = (
            f"{gain.arm}-{gain.over} {gain.value:+.4f} ({gain.low:+.4f} {gain.high:+.4f})"
            for gain in budget.gains
            if gain.interval
        )
        lines[budget.label_share] = "  ".join(means) + "\n    " + "  ".join(gains)
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="*", default=sorted((Path(__file__).parent / "configs").glob("*.yaml")))
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--home")
    parser.add_argument("--test", action="store_true", help="never to choose by")
    arguments = parser.parse_args()
    home = Home.find(arguments.home)
    for path in arguments.configs:
        config = txnflow.load_config(path, arguments.set)
        periods = Periods.read(run(home, config, ["ingest", "prepare"])["prepare"] / PERIODS_FILE)
        trials = [
            measure(home, config, trial) for trial in evaluation_trials(config, rolling_folds(config, periods), {})
        ]
        for task in dict.fromkeys(name for by_task in trials for name in by_task):
            evaluations = [by_task[task] for by_task in trials if task in by_task]
            metric = evaluations[0].metrics.metric
            for share, line in (on_test if arguments.test else on_validation)(evaluations).items():
                print(f"{config.name} {task} ({metric}, {share:.0%} of labels): {line}", flush=True)


if __name__ == "__main__":
    main()
