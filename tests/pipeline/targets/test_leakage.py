"""Data that would teach a target the wrong thing is left out or refused, by `check` as by a run."""

import numpy as np
import pandas as pd
import pytest

from support.shop import CHURN, SHOP, shop_config, shop_tables
from support.stages import run_here
from txnflow.errors import DataError
from txnflow.features.cutoffs import TARGET_SPEC, Cutoffs, TargetSpec
from txnflow.onboarding.check import check_data

TABLES = shop_tables()
SALES = TABLES["sales.parquet"]
LOANS = (
    TABLES["loans.csv"].drop_duplicates(["customer", "granted"]).rename(columns={"granted": "cutoff", "bad": "label"})
)
LOANS = LOANS[["customer", "cutoff", "label"]]
FILE = {"path": "it.csv"}
RANDOM = np.random.default_rng(0)


@pytest.fixture
def configured(tmp_path):
    """The shop's sales, without its side tables."""

    def configured(target, rows=LOANS, sales=SALES, **data):
        plain = {key: SHOP["data"][key] for key in ("path", "id", "entity", "time", "amount")}
        tables = {"sales.parquet": sales, "it.csv": rows}
        return shop_config(tmp_path, tables=tables, data=plain | data, targets={"it": target})

    return configured


def test_cutoffs_whose_horizon_falls_into_a_hole_are_left_out_and_named(configured, shared_home):
    config = configured(CHURN, sales=SALES[~SALES["time"].between("2024-02-19", "2024-03-11", "left")])
    stages = run_here(shared_home, config, "label")
    cutoffs = Cutoffs.open(stages["label.it"].path)
    training = cutoffs.of_part("train")
    days = pd.to_datetime(np.unique(cutoffs.time[training]), unit="us").strftime("%m-%d").tolist()
    assert days == ["01-15", "01-29", "03-11"]
    assert cutoffs.label[training].mean() < 0.25

    warnings = check_data(config).warnings
    assert "a hole: no events in the 21 days from 2024-02-19 to 2024-03-10" in warnings[0]
    assert warnings[0] in stages["prepare"].warnings
    [left_out] = TargetSpec.read(stages["label.it"].path / TARGET_SPEC).warnings
    assert "leaves out 2 cutoffs" in left_out
    assert left_out in warnings


def test_the_time_after_the_table_s_end_is_not_churn(configured):
    result = check_data(configured(CHURN, sales=SALES[SALES["time"] < "2024-05-07"], as_of="2024-07-01"))
    assert result.targets["it"]["test"]["mean"] < 0.25
    assert "ends long after the events do" in result.warnings[0]


def test_columns_named_cutoff_and_known_at_are_read_without_being_named(configured):
    rows = LOANS.assign(known_at=LOANS["cutoff"] + pd.Timedelta(days=20))
    named = check_data(configured({"labels": FILE | {"cutoff": "cutoff", "known_at": "known_at"}}, rows))
    rows = rows.rename(columns={"cutoff": "Cut-off", "known_at": "KnownAt"}).assign(part="train")
    unnamed = check_data(configured({"labels": FILE}, rows))
    assert unnamed.targets == named.targets
    is_known_in_training = rows["KnownAt"] <= "2024-03-25"
    assert unnamed.targets["it"]["train"]["examples"] == is_known_in_training.sum()
    assert 'Column "part" of it.csv is not read' in "\n".join(unnamed.warnings)


PEOPLE = LOANS.drop_duplicates("customer").drop(columns="cutoff")
STATIC = FILE | {"static": True}
IS_THIRD = LOANS.index % 3 == 0
IS_BAD = LOANS["label"] == "yes"
AMOUNTS = RANDOM.lognormal(5, 1, len(LOANS)).round(2)
REFUSED = {
    "no cutoff": ({"labels": FILE}, PEOPLE, r'no column "cutoff".*targets.it.labels.static: true'),
    "no rows": ({"labels": FILE}, LOANS[:0], "it.csv has no rows"),
    "contradiction": (
        {"labels": FILE},
        pd.concat([LOANS, LOANS[IS_BAD][:1].assign(label="no")]),
        "contradicts the label of another row with the same entity and cutoff. 2 rows",
    ),
    "several parts": (
        {"labels": STATIC | {"part": "part"}},
        pd.concat([PEOPLE.assign(part="train"), PEOPLE[:1].assign(part="test")]),
        'line 2: "train" in column "part" is not the part of another row with the same entity',
    ),
    "late cutoffs": (
        {"labels": FILE},
        LOANS.assign(cutoff=LOANS["cutoff"] + pd.to_timedelta(365 * IS_THIRD, "D")),
        f"is far outside the events, which run from 2024-01-01 to 2024-05-29. {IS_THIRD.sum()} rows",
    ),
    "early cutoffs": ({"labels": FILE}, LOANS.assign(cutoff=pd.Timestamp("2014-01-01")), "is far outside the events"),
    "a number tells": (
        {"labels": FILE, "numeric": "lost"},
        LOANS.assign(lost=AMOUNTS * IS_BAD),
        '"lost" alone gives the label of it away.*targets.it.numeric',
    ),
    "a category tells": (
        {"labels": FILE, "categorical": "state"},
        LOANS.assign(state=RANDOM.integers(20, size=len(LOANS)) * 2 + IS_BAD),
        '"state" alone gives',
    ),
    "an amount tells": (
        {"labels": FILE, "numeric": "gross"},
        LOANS.assign(label=AMOUNTS, gross=AMOUNTS * 1.19),
        '"gross" alone gives',
    ),
    "a sum of codes": (
        {"aggregate": "sum", "column": "sale", "horizon": "14d"},
        LOANS,
        "which the config reads as codes",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_check_refuses_labels_that_would_mislead(configured, name):
    target, rows, message = REFUSED[name]
    with pytest.raises(DataError, match=message):
        check_data(configured(target, rows))


@pytest.mark.parametrize("name", ["contradiction", "a number tells"])
def test_a_run_refuses_them_too(configured, shared_home, name):
    target, rows, message = REFUSED[name]
    with pytest.raises(DataError, match=message):
        run_here(shared_home, configured(target, rows), "label")


def test_contradictory_rows_can_be_skipped_and_a_few_different_loans_are_kept(configured):
    rows = pd.concat([LOANS, LOANS[IS_BAD & (LOANS["cutoff"] < "2024-03-01")][:1].assign(label="no")])
    skipped = check_data(configured({"labels": FILE}, rows, on_bad_rows="skip"))
    kept = check_data(configured({"labels": FILE}, rows.assign(loan=range(len(rows)))))
    assert kept.targets["it"]["train"]["examples"] == skipped.targets["it"]["train"]["examples"] + 2
    assert "Skipped 2 bad rows of it.csv" in "\n".join(skipped.warnings)
    assert "2 rows of it.csv share their entity and cutoff" in "\n".join(kept.warnings)


def test_a_joined_attribute_may_not_be_the_label(configured):
    side = {"joins": [STATIC | {"key": "customer"}], "attributes": {"categorical": "group"}}
    with pytest.raises(DataError, match=r'"group" alone gives.*data.attributes.categorical'):
        check_data(configured({"labels": STATIC}, PEOPLE.assign(group=PEOPLE["label"]), **side))


@pytest.mark.parametrize(
    ("column", "values", "kind"),
    [
        ("label", RANDOM.choice(RANDOM.integers(10_000, 99_999, 30), 400), None),
        ("label", RANDOM.integers(1, 40, 400), None),
        ("label", [f"SKU{number % 30}" for number in range(400)], None),
        ("productCode", RANDOM.geometric(0.2, 400), None),
        ("label", RANDOM.geometric(0.2, 400), "regression"),
        ("label", RANDOM.lognormal(8, 1, 400).round(), "regression"),
        ("age", RANDOM.integers(18, 80, 400), "regression"),
    ],
)
def test_whole_numbers_are_amounts_only_if_they_look_it(configured, column, values, kind):
    config = configured({"labels": FILE | {"label": column}}, LOANS.assign(**{column: values[: len(LOANS)]}))
    if kind:
        assert check_data(config).targets["it"]["kind"] == kind
    else:
        with pytest.raises(DataError, match=r"could be codes or amounts. Say which: set targets.it.kind"):
            check_data(config)


@pytest.mark.parametrize(
    ("join", "rows", "message"),
    [
        ({"key": "customer"}, PEOPLE, "keyed by the entity.*data.joins.0.static: true"),
        ({"key": "product"}, pd.DataFrame({"product": [1], "label": "a", "Valid From": "2024-01-01"}), "does not name"),
        ({"key": "customer", "valid_from": "since"}, PEOPLE.assign(since=None), "no real date.*static: true"),
        ({"key": "customer", "valid_from": "since"}, PEOPLE.assign(since="1900-01-01"), "no real date"),
        ({"key": "customer", "static": True}, PEOPLE[:0], "it.csv has no rows"),
    ],
)
def test_a_side_table_of_today_s_values_or_of_none_is_refused(configured, join, rows, message):
    with pytest.raises(DataError, match=message):
        check_data(configured(CHURN, rows, joins=[FILE | join], attributes={"categorical": "label"}))
