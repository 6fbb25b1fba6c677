import pytest

from support.shop import CHURN, SHOP, SPEND, shop_config
from support.stages import run_here
from txnflow.config import dump_config, load_config, parse_config
from txnflow.errors import ConfigError
from txnflow.store.graph import graph
from txnflow.store.home import Home
from txnflow.store.progress import TrainingSummary

TWO_TARGETS = SHOP | {"targets": {"churn": CHURN, "spend": SPEND}}


def hashed_settings(*overrides):
    config = parse_config(TWO_TARGETS, overrides)
    return {node.name: node.stage.settings(config, node.target) for node in graph(config)}


def test_a_targets_own_settings_override_key_by_key_and_survive_being_saved(tmp_path):
    own = [f"targets.churn.finetune.{setting}" for setting in ("steps=5", "epochs=2", "plateau.factor=3", "lr=1e-3")]
    (tmp_path / "saved.yaml").write_text(dump_config(parse_config(TWO_TARGETS, ["finetune.plateau.patience=7", *own])))
    config = load_config(tmp_path / "saved.yaml")
    churn = config.for_task("churn").finetune
    assert (churn.lr, churn.steps, churn.epochs, churn.batch_size) == (0.001, None, 2, 8)
    assert (churn.plateau.patience, churn.plateau.factor) == (7, 3)
    assert config.for_task("spend").finetune == config.finetune != churn


def test_a_targets_own_settings_change_no_earlier_stage_and_no_other_target():
    before = hashed_settings()
    after = hashed_settings("targets.churn.finetune.lr=0.001")
    assert {name for name in before if before[name] != after[name]} == {"finetune.churn", "evaluate.churn"}
    assert after["finetune.churn"] == hashed_settings("finetune.lr=0.001")["finetune.churn"]
    assert hashed_settings("targets.churn.finetune.steps=20", "tune.space={finetune.lr: [1, 2]}") == before


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["targets.churn.finetune.lrr=1"], r"Did you mean targets.churn.finetune.lr\?"),
        (["targets.churn.finetune.lr=-1"], 'targets.churn.finetune.lr is "-1"'),
        (["targets.churn.finetune=3"], "targets.churn.finetune is a group of settings"),
        (["finetune.epochs=1", "targets.churn.finetune.epochs=null"], "targets.churn.finetune leaves it no length"),
    ],
)
def test_a_wrong_setting_of_a_target_is_named(overrides, message):
    with pytest.raises(ConfigError, match=message):
        parse_config(TWO_TARGETS, overrides)


@pytest.mark.slow
def test_a_target_trains_with_its_own_settings_and_seed_on_the_same_backbone(tmp_path):
    def finetune(*overrides):
        config = shop_config(tmp_path, "targets.churn.finetune.steps=10", *overrides, targets={"churn": CHURN})
        return run_here(Home(tmp_path / "home"), config, "finetune")

    first = finetune()
    reseeded = finetune("targets.churn.finetune.seed=1")
    folders = [results["finetune.churn"].path for results in (first, reseeded)]
    assert TrainingSummary.read(folders[0] / "summary.json").steps == 10
    assert [name for name, result in reseeded.items() if result.status != "reused"] == ["finetune.churn"]
    assert len({(folder / "model.safetensors").read_bytes() for folder in folders}) == 2
