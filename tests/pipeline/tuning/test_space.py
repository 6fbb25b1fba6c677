import sys

import pytest

from support.commands import ask
from support.ledger import LEDGER
from support.shop import CHURN, SHOP, SPEND
from support.tables import SMALL, small_config_file
from txnflow.config import parse_config
from txnflow.errors import ConfigError
from txnflow.pipeline.study.state import all_studies
from txnflow.pipeline.tuning.space import configured, space_of, task_to_tune
from txnflow.pipeline.tuning.state import start_search
from txnflow.store.graph import graph
from txnflow.store.home import Home

WITH_TARGETS = SMALL | {"targets": {"churn": CHURN, "spend": SPEND}}


def changed_nodes(before, after):
    old, new = ({node.name: node.stage.settings(each, node.target) for node in graph(each)} for each in (before, after))
    return {name for name in old if old[name] != new[name]}


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ("{}", "it needs settings"),
        ("{finetune.lr: []}", "finetune.lr needs a list"),
        ("{finetune.lr: 0.1}", "finetune.lr needs a list"),
        ("{finetune.lr: {low: 0.1}}", "high: field required"),
        ("{finetune.lr: {low: 0.1, high: 0.01}}", "low must be below high"),
        ("{finetune.dropout: {low: 0, high: 0.5, log: true}}", "low must be above 0"),
        ("{finetune.lrr: [1, 2]}", "Did you mean targets.churn.finetune.lr"),
        ("{finetun.lr: [1, 2]}", "Did you mean finetune"),
        ("{finetune.dropout: {low: 0, high: 1}}", "less than 1"),
        ("{finetune.steps: {low: 10.5, high: 20}}", "finetune.steps is"),
        ("{finetune.steps: {low: 10, high: 20, step: 2.5}}", "whole step"),
        ("{features.context_windows.0: [1d]}", "features.context_windows"),
        ("{model.size: [tiny, huge]}", 'model.size is "huge"'),
        ("{model.heads: [3]}", "multiple of twice"),
        ("{split.test: [7d, 14d]}", "same examples, split and metric"),
        ("{evaluate.metric: [roc_auc]}", "same examples, split and metric"),
        ("{data.label_delay: [1d]}", "same examples, split and metric"),
        ("{targets.churn.horizon: [7d]}", "same examples, split and metric"),
        ("{targets.spend.finetune.lr: [1]}", "cannot be tuned for churn"),
        ("{targets.churn.finetune.lr: [1], finetune.lr: [2]}", "the same setting"),
        ("{finetune.steps: [5], targets.churn.finetune.epochs: [2]}", "replace each other"),
        ("{finetune.muon_lr: [0.1]}", "finetune.optimizer is not muon"),
        ("{seed: [1, 2]}", "lucky seed"),
        ("{finetune.refit: [true, false]}", "only after validation"),
        ("{finetune.fraud_share: [0.1]}", "does nothing for churn"),
        ("{finetune.lr: [0.01]}", "has already"),
    ],
)
def test_a_space_that_cannot_work_is_refused_with_its_cause(space, message):
    with pytest.raises(ConfigError, match=message):
        space_of(parse_config(WITH_TARGETS, [f"tune.space={space}"]), "churn")


@pytest.mark.parametrize("without_pretraining", ["pretrain.steps=0", "pretrain.from=cards@champion"])
def test_pretraining_is_not_searched_where_there_is_none(without_pretraining):
    assert "pretrain.muon_lr" in space_of(parse_config(SMALL), None)
    config = parse_config(SMALL, [without_pretraining])
    assert not any(key.startswith("pretrain") for key in space_of(config, None))
    with pytest.raises(ConfigError, match="Remove one of the two"):
        space_of(parse_config(SMALL, [without_pretraining, "tune.space={pretrain.lr: [1, 2]}"]), None)


def test_values_get_their_settings_types_and_may_depend_on_each_other():
    space = "{finetune: {lr: [1e-3, 0.001], steps: {low: 10, high: 30}}, model.heads: [3, 4], model.width: [24]}"
    dimensions = space_of(parse_config(SMALL, [f"tune.space={space}"]), None)
    assert (dimensions["finetune.lr"].choices, dimensions["model.heads"].choices) == ([0.001], [3, 4])
    assert dimensions["finetune.steps"].is_whole


@pytest.mark.parametrize(("settings", "task"), [(WITH_TARGETS, None), (WITH_TARGETS, "churn"), (LEDGER, "category")])
def test_each_default_dimension_changes_the_tuned_task_and_no_other(settings, task):
    config = parse_config(settings)
    others = {node.name for node in graph(config) if node.target not in (None, task)}
    others |= {"finetune", "evaluate"} if task else set()
    for key, dimension in space_of(config, task).items():
        value = dimension.range.high if dimension.range else dimension.choices[-1]
        changed = changed_nodes(config, configured(config, task, {key: value}))
        assert f"finetune.{task}".removesuffix(".None") in changed or key.startswith("pretrain")
        assert not changed & others and not changed & {"prepare", "baseline"}
        assert ("pretrain" in changed) == (key.startswith("pretrain") and dimension.is_costly)


def test_the_configs_own_size_keeps_the_dimensions_that_it_sets_and_another_brings_its_own():
    config = parse_config(SMALL, ["tune.space={model.size: [tiny, small]}"])
    assert configured(config, None, {"model.size": "tiny"}) == config
    assert configured(config, None, {"model.size": "small"}).model.width == 256


def test_a_trial_replaces_a_targets_own_settings_and_keeps_its_others():
    config = parse_config(WITH_TARGETS, ["targets.churn.finetune={lr: 0.001, steps: 7, members: 2}"])
    tuned = configured(config, "churn", {"finetune.lr": 0.02, "finetune.epochs": 3}).for_task("churn").finetune
    assert (tuned.lr, tuned.steps, tuned.epochs, tuned.members) == (0.02, None, 3, 2)


def test_the_config_is_not_overwritten_under_another_spelling_of_its_path(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "config.yaml").touch()
    with pytest.raises(ConfigError, match="is the config itself"):
        start_search(Home(tmp_path), parse_config(SMALL), "~/config.yaml", output=str(tmp_path / "config.yaml"))


def test_tuning_frauds_length_leaves_the_targets_theirs():
    config = parse_config(WITH_TARGETS)
    tuned = configured(config, None, {"finetune.epochs": 3, "finetune.plateau.patience": 9})
    assert tuned.finetune.epochs == 3 and tuned.for_task("churn").finetune == config.finetune


def test_a_trial_has_only_the_stages_of_its_task_and_none_that_reads_the_test():
    config = parse_config(WITH_TARGETS, ["tune.trial={search: tune-1, target: spend}"])
    names = {"ingest", "prepare", "pretrain", "label.spend", "finetune.spend", "baseline.spend", "select.spend"}
    assert {node.name for node in graph(config)} == names


def test_the_task_is_fraud_or_the_only_target_or_must_be_named():
    assert task_to_tune(parse_config(WITH_TARGETS), None) is None
    assert task_to_tune(parse_config(LEDGER), None) == "category"
    with pytest.raises(ConfigError, match="several targets"):
        task_to_tune(parse_config(SHOP), None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-o config.yaml", "is the config itself"),
        ("-o link.yaml", "is the config itself"),
        ("-o payments.parquet", "End it in .yaml"),
        ("-o config.yaml/best.yaml", "not a folder that you may write to"),
        ("-o best.yaml --budget 30", "such as 90s"),
        ("-o best.yaml --budget 0s", "above 0"),
        ("-o best.yaml --trials 0", "--trials"),
        ("-o best.yaml --target churn", "For fraud, leave --target out"),
        ("-o best.yaml --set data.label=null", "need labels"),
        ("-o best.yaml", "pip install 'txnflow[tune]'"),
    ],
)
def test_a_command_that_cannot_work_is_refused_before_any_work(tmp_path, monkeypatch, capfd, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "optuna", None)
    (tmp_path / "payments.parquet").touch()
    (tmp_path / "link.yaml").symlink_to(small_config_file(tmp_path))
    code, answer = ask(capfd, "tune", "config.yaml", *arguments.split())
    assert code == 2 and message in answer["error"]["message"]
    assert not all_studies(Home.find())
