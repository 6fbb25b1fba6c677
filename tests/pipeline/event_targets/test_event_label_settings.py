"""What a config and `check` make of an `event_label`."""

import numpy as np
import pytest

from support.ledger import CATEGORY, DISPUTED, FEE, LEDGER, TEST_START, TRADES, ledger_config, ledger_table
from txnflow.errors import ConfigError, DataError
from txnflow.onboarding.check import check_data
from txnflow.store.graph import STAGE_DEFINITIONS

TABLE = ledger_table()


def test_check_tells_the_kinds_and_counts_the_labels_that_are_known_in_time(tmp_path):
    targets = {"category": CATEGORY, "disputed": DISPUTED, "fee": FEE, "fraud": {"event_label": "fraud"}}
    checked = check_data(ledger_config(tmp_path, "data.as_of=null", targets=targets)).targets
    assert [target["kind"] for target in checked.values()] == ["multiclass", "binary", "regression", "binary"]
    assert checked["category"]["classes"] == TRADES
    dates = TABLE["date"][TABLE["category"].notna()]
    known = dates + np.timedelta64(3, "D")
    expected = [dates < "2024-04-15", (dates >= "2024-04-15") & (known < TEST_START)]
    expected.append((dates >= TEST_START) & (known <= TABLE["date"].max()))
    counts = [checked["category"][part]["examples"] for part in ("train", "validation", "test")]
    assert counts == [part.sum() for part in expected]


def test_the_default_split_has_labels_in_every_period_and_follows_the_delay(tmp_path):
    def config(delay):
        return ledger_config(tmp_path, "data.as_of=null", f"targets.category.label_delay={delay}", split={})

    checked = check_data(config("40d")).targets["category"]
    assert min(checked[part]["examples"] for part in ("train", "validation", "test")) > 100
    settings = STAGE_DEFINITIONS["prepare"].settings
    assert settings(config("40d"), None) != settings(config("30d"), None)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.categorical=[Category]", "take it out of data.categorical"),
        ("data.text=[category]", "take it out of data.text"),
        ("data.counterparties=[category]", "take it out of data.counterparties"),
        ("data.where={category: [vet]}", "take it out of data.where"),
        ("targets.vet={aggregate: count, horizon: 7d, where: {category: vet}}", "take it out of targets.vet.where"),
        ("targets.category.incumbent=category", "is the label"),
        ("targets.category.label_values={positive: [vet], negative: ['']}", "an empty label is unknown"),
        ("targets.category.horizon=7d", "horizon belongs to aggregate"),
        ("targets.churn={aggregate: count, horizon: 7d, label_delay: 1d}", "label_delay belongs to event_label"),
    ],
)
def test_the_label_is_never_an_input_and_settings_of_other_targets_are_refused(tmp_path, override, message):
    with pytest.raises(ConfigError, match=message):
        ledger_config(tmp_path, override, table=TABLE[:1])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.categorical=[category_name]"], 'Column "category_name" alone gives the label of category away'),
        (["targets.category={event_label: outcome, kind: binary, metric: null}"], 'such as "disputed"'),
        (["targets.category.event_label=reference"], "more than the limit of 1,000 classes"),
    ],
)
def test_labels_that_cannot_be_learnt_honestly_are_refused(tmp_path, overrides, message):
    table = TABLE.assign(category_name=TABLE["category"].str.upper(), reference="ref " + TABLE["id"].astype(str))
    with pytest.raises(DataError, match=message):
        check_data(ledger_config(tmp_path, *overrides, table=table))


def test_labels_may_come_from_a_side_table_by_id(tmp_path):
    TABLE[["id", "category"]].dropna().to_csv(tmp_path / "ledger.csv", index=False)
    data = LEDGER["data"] | {"joins": [{"path": "ledger.csv", "key": "id"}]}
    joined = check_data(ledger_config(tmp_path, table=TABLE.drop(columns="category"), data=data))
    assert joined.targets == check_data(ledger_config(tmp_path, table=TABLE)).targets
