"""Settings that earlier releases had."""

import pytest
import yaml

from txnflow.config import parse_config
from txnflow.errors import ConfigError
from txnflow.pipeline.study.state import Study
from txnflow.store.home import Home
from txnflow.store.runs import Run, StageRecord, reopen

SETTINGS = {"data": {"path": "events.csv", "entity": "card", "time": "time", "label": "fraud"}}


@pytest.mark.parametrize("override", ["features.version=3", "features.version=1", "finetune.members=0"])
def test_a_users_config_is_refused_with_the_cure(override):
    with pytest.raises(ConfigError, match=f"{override.partition('=')[0]} .* no longer .* Remove it"):
        parse_config(SETTINGS, [override])


def stopped(kind, folder, version, members, grid=None):
    """A run or a study as an earlier release left it. None is a setting that it did not write."""
    run = kind.create(Home(folder), parse_config(SETTINGS))
    stored = yaml.safe_load((run.folder / "config.yaml").read_text())
    del stored["finetune"]["members"]
    if version is not None:
        stored["features"]["version"] = version
        stored["finetune"]["members"] = members
    stored["study"]["grid"] = grid or {}
    (run.folder / "config.yaml").write_text(yaml.safe_dump(stored))
    with run.editing() as record:
        record.state = "stopped"
        for stage in ("prepare", "pretrain", "finetune"):
            record.stages[stage] = StageRecord(status="computed", key="old")
    return run


@pytest.mark.parametrize("overrides", [[], ["runtime.threads=1"]])
@pytest.mark.parametrize(
    ("version", "members", "outdated"),
    [(3, 4, []), (2, 4, ["prepare"]), (3, 0, ["finetune"]), (None, None, ["prepare", "finetune"])],
)
def test_a_run_starts_again_only_the_stages_whose_settings_are_gone(tmp_path, version, members, outdated, overrides):
    run = stopped(Run, tmp_path, version, members)
    original = (run.folder / "config.yaml").read_text()
    assert run.config.finetune.members == (members or 8)
    with reopen(run, overrides).working():
        stages = run.record().stages
    assert [name for name in ("prepare", "pretrain", "finetune") if stages[name].key is None] == outdated
    assert [name for name, stage in stages.items() if stage.warnings] == outdated
    assert not outdated or (run.folder / "config.original.yaml").read_text() == original
    assert not Run(run.home, run.id).migrate(), "a second resume keeps what the first one computed"


def test_a_study_runs_all_its_trials_again_without_the_retired_candidates(tmp_path):
    study = stopped(Study, tmp_path, 2, 8, {"features.version": [1, 2], "finetune.members": [0, 4]})
    with study.editing_state() as state:
        state.trials["fold 1"] = "20240101-000000-0000"
    assert study.config.study.grid == {"finetune.members": ["4"]}
    with study.working():
        assert study.state().trials == {}
