"""What a search gains on the test: it tunes one task, and then tests the config as it is and the best config.

After a kill, the same command continues the same search.
"""

import argparse
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

from txnflow.config import Config, load_config
from txnflow.config.targets import ERRORS
from txnflow.evaluation.dataset import Dataset, ScoredExamples
from txnflow.evaluation.measurement import open_dataset, read_predictions
from txnflow.evaluation.results import Metrics
from txnflow.ops.comparison import judge
from txnflow.pipeline.plan import execute, plan_stage
from txnflow.pipeline.study.state import all_studies
from txnflow.pipeline.study.trials import with_overrides
from txnflow.pipeline.tuning.state import BEST_CONFIG, Search, start_search
from txnflow.pipeline.tuning.wording import search_verdict
from txnflow.store.files import digest
from txnflow.store.graph import METRICS, PREDICTIONS, ancestors, node_name
from txnflow.store.home import Home


def finished_search(home: Home, arguments: argparse.Namespace) -> Search:
    label = f"benchmark {digest([arguments.config.read_text(), arguments.target, arguments.budget, arguments.set])[:8]}"
    config = load_config(arguments.config, [*arguments.set, f"tracking.run_name={label}"])
    begun = [Search(home, study.id) for study in all_studies(home) if study.config.tracking.run_name == label]
    search = (
        begun[-1] if begun else start_search(home, config, arguments.config, arguments.target, budget=arguments.budget)
    )
    subprocess.run([sys.executable, "-P", "-m", "txnflow", "resume", search.id, "--home", str(home)], check=True)
    search.fetch()
    return search


def on_test(home: Home, config: Config, task: str | None) -> tuple[Dataset, ScoredExamples, str]:
    """The test's examples with their scores, and the selected model. Only this task's stages run."""
    evaluate = node_name("evaluate", task)
    folders: dict[str, Path] = {}
    for name in [*ancestors(config, evaluate), evaluate]:
        plan = plan_stage(home, config, name, folders)
        execute(plan)
        folders[name] = plan.folder
    dataset = open_dataset(config, task, plan.inputs)
    test = read_predictions(plan.folder / PREDICTIONS, dataset, "test")
    return dataset, test.only(dataset.measurable(test)[0]), Metrics.read(plan.folder / METRICS).shipped


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("--target")
    parser.add_argument("--budget", default="30min")
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--home")
    arguments = parser.parse_args()
    home = Home.find(arguments.home)
    search = finished_search(home, arguments)
    state = search.state()
    results = search.results()
    assert results

    scores = {}
    for role, config in {"champion": search.config, "challenger": load_config(search.folder / BEST_CONFIG)}.items():
        dataset, test, selected = on_test(home, config, state.target)
        scores[role] = test.scores[selected]
    two_sided = with_overrides(search.config, ["promotion.confidence=0.975"])
    comparison = judge(two_sided, dataset.task.output, replace(test, scores=scores))

    print(f"\n{search.config.name} {dataset.task.name}, {state.spent_seconds:.0f} s of {arguments.budget}")
    print(f"Trials: {dict(Counter(trial.state for trial in state.searched))}")
    print(f"Validation: {search_verdict(state, results).headline}")
    if comparison.at_least is None:
        sys.exit(comparison.reason)
    unit = " as a share of the defaults'" if comparison.metric in ERRORS else ""
    print(f"Test {comparison.metric}: defaults {comparison.champion:.4f}, best.yaml {comparison.challenger:.4f}")
    print(f"Gain{unit}: {comparison.gain:+.4f} (95% interval {comparison.at_least:+.4f} to {comparison.at_most:+.4f})")


if __name__ == "__main__":
    main()
