"""Every arm and control on every public table: on validation, to choose defaults by, or with --test for the docs.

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
        started, result = time.monotonic(), execute(plan_stage(home, config, node.name, folders))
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
    found = {}
    for name, folder in folders.items():
        stage, _, target = name.partition(".")
        if stage == "evaluate":
            resampled = Details.read(folder / DETAILS).resampled
            found[target or "fraud"] = TaskEvaluation(trial, "", Metrics.read(folder / METRICS), resampled)
    return found


def on_validation(runs: list[TaskEvaluation]) -> dict[float, str]:
    figures: dict[float, dict[str, list[float | None]]] = {}
    for each in runs:
        own = {"shipped": each.metrics.shipped} | {arm: arm for arm in each.metrics.validation}
        for arm, name in (own if each.trial.variant == MAIN else {each.trial.variant: "finetuned"}).items():
            value = each.metrics.validation[name][each.metrics.metric]
            figures.setdefault(each.trial.label_share, {}).setdefault(arm, []).append(value)
    return {
        share: "  ".join(f"{arm} {np.mean(np.array(values, float)):.4f}" for arm, values in arms.items())
        for share, arms in figures.items()
    }


def on_test(runs: list[TaskEvaluation]) -> dict[float, str]:
    metric, lines = runs[0].metrics.metric, {}
    for budget in budget_results(runs):
        means = (f"{arm} {own[metric].mean:.4f}" for arm, own in budget.arms.items() if own[metric].runs)
        gains = (f"{g.arm}-{g.over} {g.value:+.4f} ({g.low:+.4f} {g.high:+.4f})" for g in budget.gains if g.interval)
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
        for question in dict.fromkeys(name for found in trials for name in found):
            runs = [found[question] for found in trials if question in found]
            for share, line in (on_test if arguments.test else on_validation)(runs).items():
                print(f"{config.name} {question} ({runs[0].metrics.metric}, {share:.0%} of labels): {line}", flush=True)


if __name__ == "__main__":
    main()
