"""Whole searches on small tables."""

import signal
import time
from pathlib import Path

import pandas as pd
import pytest

from support.ledger import ledger_config
from support.searches import finish_search, train_here
from support.shop import CHURN, SPEND, shop_config
from support.stages import run_here
from support.tables import small_config
from txnflow.config import load_config
from txnflow.errors import DataError, Stopped
from txnflow.evaluation.results import Metrics
from txnflow.ops.cleaning import unneeded_items
from txnflow.pipeline.study.state import study_to_resume
from txnflow.pipeline.tuning.state import start_search
from txnflow.store.home import Home
from txnflow.store.runs import newest_unfinished

pytestmark = pytest.mark.slow
QUICK = ("runtime.parallel=1", "evaluate.gbdt.search=false", "finetune.eval_every=4")
SLOW_LEARNER = (*QUICK, "finetune.lr=0.0003", "tune.space={finetune.lr: [1e-6, 1e-5, 0.003, 0.01, 0.02, 1e30]}")


def new_search(folder, config, **options):
    output = str(folder / "elsewhere" / "best.yaml")
    return start_search(Home(folder / "home"), config, str(folder / "config.yaml"), output=output, **options)


def course(answer):
    return [(trial["settings"], trial["state"], trial["value"]) for trial in answer["trials"] + answer["repeats"]]


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("searched")
    config = small_config(folder, *SLOW_LEARNER, "name=<b>cards", "tracking.uri=https://me:hunter2@127.0.0.1:9")
    search = new_search(folder, config)
    return search, finish_search(search)


def test_every_value_is_tried_once_after_the_config_as_it_is_and_poor_ones_end_early(searched):
    search, answer = searched
    states = {trial["settings"]["finetune.lr"]: trial["state"] for trial in answer["trials"]}
    assert next(iter(states.items())) == (0.0003, "completed")
    assert len(states) == len(answer["trials"]) == 7 and answer["max_trials"] == 20
    assert states[1e30] == "failed" and "pruned" in states.values()
    assert answer["best"]["value"] == max(trial["value"] or 0 for trial in answer["trials"])
    built = [folder.parent.name for folder in search.home.stage_folders()]
    assert sorted(name for name in built if name not in ("finetune", "select")) == [
        "baseline",
        "ingest",
        "prepare",
        "pretrain",
    ]
    assert newest_unfinished(search.home) is None and study_to_resume(search.home, None) is None


def test_cleaning_frees_every_trial_but_the_best(searched):
    search, answer = searched
    doomed = {item.path.name for item in unneeded_items(search.home, 1, set())}
    assert {run.id for run in search.runs().values()} - doomed == {answer["best"]["run"]}


def test_the_best_config_reuses_its_stages_and_gets_the_figure_that_the_search_saw(searched):
    search, answer = searched
    text = Path(answer["output"]).read_text()
    best = load_config(answer["output"])
    assert best.finetune.lr == answer["best"]["settings"]["finetune.lr"] and "hunter2" not in text
    results = run_here(search.home, best, "evaluate")
    assert [name for name, result in results.items() if result.status != "reused"] == ["evaluate"]
    metrics = Metrics.read(results["evaluate"].path / "metrics.json")
    assert metrics.validation[metrics.shipped]["average_precision"] == answer["best"]["value"]
    assert not any(b"hunter2" in file.read_bytes() for file in search.home.path.rglob("*.yaml"))
    assert "<b>cards" not in Path(answer["report"]).read_text()


def test_other_test_labels_and_a_stop_on_the_way_give_the_same_search(searched, tmp_path):
    original, answer = searched
    table = pd.read_parquet(original.config.data.path)
    is_test = table["time"] >= pd.Timestamp(original.state().periods.test_start, unit="us", tz=table["time"].dt.tz)
    table.loc[is_test, "is_fraud"] = table.loc[is_test, "is_fraud"].to_numpy()[::-1]
    table.to_parquet(tmp_path / "payments.parquet")
    search = new_search(tmp_path, small_config(tmp_path, *SLOW_LEARNER))
    trained = []

    def train(title, run, stop_signal):
        trained.append(title)
        if trained.count("trial 3") == 1:
            raise Stopped(signal.SIGINT)
        train_here(title, run, stop_signal)

    with pytest.raises(Stopped):
        finish_search(search, train)
    assert study_to_resume(search.home, None).id == search.id
    assert unneeded_items(search.home, 0, set()) == []
    resumed = finish_search(search, train)

    assert course(resumed) == course(answer) and resumed["verdict"] == answer["verdict"]
    assert [title for title in set(trained) if trained.count(title) > 1] == ["trial 3"]


def test_a_space_that_changes_nothing_real_gives_a_tie_and_a_target_is_tuned_alone(tmp_path):
    space = "tune.space={finetune.lr: {low: 0.0099, high: 0.0101}}"
    config = shop_config(tmp_path, *QUICK, space, targets={"churn": CHURN, "spend": SPEND})
    search = new_search(tmp_path, config, target="spend", trials=4)
    answer = finish_search(search)
    assert answer["verdict"]["outcome"] == "tie" and "<h1>A tie" in Path(answer["report"]).read_text()
    assert answer["best"]["value"] == min(trial["value"] for trial in answer["trials"] if trial["value"])
    assert not any("churn" in folder.parent.name for folder in search.home.stage_folders())
    best = load_config(answer["output"])
    assert best.for_task("spend").finetune.lr == answer["best"]["settings"]["finetune.lr"]
    assert (best.finetune, best.targets["churn"]) == (config.finetune, config.targets["churn"])


def test_a_config_that_diverges_is_cured_by_a_trial_that_does_not(tmp_path):
    config = ledger_config(tmp_path, *QUICK, "finetune.lr=1e30", "tune.space={finetune.lr: [0.01]}", "finetune.steps=8")
    answer = finish_search(new_search(tmp_path, config))
    assert [trial["state"] for trial in answer["trials"]] == ["failed", "completed"]
    assert load_config(answer["output"]).targets["category"].finetune == {"lr": 0.01}


def test_the_budget_counts_the_time_of_every_attempt_and_stops_all_but_the_first_trial(searched, tmp_path):
    home = searched[0].home
    config = searched[0].config.without_secrets()

    def start(budget):
        return start_search(home, config, "config.yaml", budget=budget)

    answer = finish_search(start("0.001s"))
    assert [trial["state"] for trial in answer["trials"]] == ["completed"]
    assert "took longer than the whole budget" in Path(answer["report"]).read_text()

    def run_for_ever(title, run, stop_signal):
        while title != "trial 0" and not stop_signal():
            time.sleep(0.01)
        train_here(title, run, stop_signal)

    search = start("1h")
    with search.editing_state() as state:
        state.spent_seconds = 3600 - 15
    answer = finish_search(search, run_for_ever)
    assert [trial["state"] for trial in answer["trials"]] == ["completed", "stopped"]
    assert answer["verdict"]["outcome"] == "unknown" and answer["spent_seconds"] > 3600 - 5


def test_seeds_that_do_not_fit_into_the_budget_are_left_out_and_spare_time_buys_more(searched):
    search, answer = searched
    assert [trial["seed"] for trial in answer["repeats"]] == [1, 1, 2, 2, 3, 3]

    def finish_with(seconds_left):
        config = search.config.without_secrets()
        again = start_search(search.home, config, "config.yaml", budget="10h")
        with again.editing_state() as state:
            done = search.state()
            state.history = [trial.model_copy(update={"started": 0, "ended": 100}) for trial in done.searched]
            state.trials = done.trials
            state.metric = done.metric
            state.spent_seconds = 36_000 - seconds_left
        return finish_search(again)["verdict"]["seeds"]

    assert finish_with(seconds_left=300) == 0
    assert finish_with(seconds_left=3000) == 10


def test_too_few_labels_end_the_search_at_its_first_trial(tmp_path):
    with pytest.raises(DataError):
        finish_search(new_search(tmp_path, small_config(tmp_path, *QUICK, "split.label_share=0.001")))
