import re
from datetime import timedelta

import pytest
import yaml

from txnflow.config.loading import dump_config, parse_config, parse_stored_config
from txnflow.errors import ConfigError
from txnflow.features.feature_groups import _aggregate_groups, feature_names

DATA = {"path": "t.csv", "entity": "card", "time": "time"}


@pytest.mark.parametrize(
    "setting", ["data.label_delay=3m", "features.context_windows=[3M]", "targets.it={aggregate: count, horizon: 3 m}"]
)
def test_a_duration_that_could_be_months_or_minutes_is_refused(setting):
    with pytest.raises(ConfigError, match="could be minutes or months; write 3min or 90d"):
        parse_config({"data": DATA}, [setting])


def test_stored_minutes_stay_minutes_and_are_written_so_that_a_user_can_load_them():
    stored = {"data": DATA | {"label_delay": "3m"}, "study": {"grid": {"features.context_windows": [["5m", "1d"]]}}}
    config = parse_stored_config(stored, [], origin="a run")
    assert config.data.label_delay == timedelta(minutes=3)
    assert config.study.grid == {"features.context_windows": [["5min", "1d"]]}
    assert parse_config(yaml.safe_load(dump_config(config))) == config


def test_features_over_minutes_keep_the_names_that_stored_models_know_them_by():
    config = parse_config({"data": DATA}, ["features.context_windows=[30min]"])
    names = feature_names(list(_aggregate_groups(config, None)))
    assert any(re.search(r"\b30m\b", name) for name in names)
    assert not any("30min" in name for name in names)
