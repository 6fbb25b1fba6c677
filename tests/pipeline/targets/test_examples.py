"""Who is asked about, when, and with which answer; and what is said when a target cannot be trained."""

import numpy as np
import pandas as pd
import pytest

from support.shop import CHURN, LOAN, SEGMENT, START, shop_config, shop_tables
from support.stages import run_here
from txnflow.errors import ConfigError, DataError
from txnflow.features.cutoffs import Cutoffs, TargetSpec
from txnflow.onboarding.check import check_data

VALIDATION, TEST, END = map(pd.Timestamp, ("2024-03-25", "2024-04-22", "2024-05-20"))
TABLES = shop_tables()
SALES = TABLES["sales.parquet"].merge(TABLES["products.csv"])


@pytest.fixture
def labelled(tmp_path, shared_home):
    def labelled(target, *overrides, **tables):
        changed = {f"{name}.{'parquet' if name == 'sales' else 'csv'}": table for name, table in tables.items()}
        config = shop_config(tmp_path, *overrides, tables=TABLES | changed, targets={"it": target})
        found = run_here(shared_home, config, "label")["label.it"].path
        cutoffs, rows = Cutoffs.open(found), pd.read_parquet(found / "examples.parquet")
        rows = rows.assign(cutoff=pd.to_datetime(rows["cutoff"], unit="us"), part=cutoffs.part, label=cutoffs.label)
        question = TargetSpec.read(found / "question.json")
        return (
            rows.assign(seen=cutoffs.end - cutoffs.first),
            question,
            pd.DataFrame(cutoffs.context, columns=question.context),
        )

    return labelled


@pytest.mark.parametrize(
    ("settings", "answer"),
    [
        ({"aggregate": "count", "at_most": 0}, lambda rows: len(rows) == 0),
        ({"aggregate": "sum", "column": "amount", "every": "5d"}, lambda rows: rows["amount"].sum()),
        ({"aggregate": "mean", "column": "amount", "active_within": "3d"}, lambda rows: rows["amount"].mean()),
        ({"aggregate": "max", "column": "amount", "at_least": 30}, lambda rows: rows["amount"].max() >= 30),
        ({"aggregate": "distinct", "column": "aisle"}, lambda rows: rows["aisle"].nunique()),
        (
            {"aggregate": "count", "where": {"aisle": ["tools", "toys"], "product": [3.0, 4, 8]}, "at_least": 1},
            lambda rows: rows["product"].isin([3, 4, 8]).any(),
        ),
    ],
    ids=lambda each: each["aggregate"] if isinstance(each, dict) else "",
)
def test_derived_examples_are_those_of_the_definition(labelled, settings, answer):
    found, _, _ = labelled({"horizon": "14d", **settings})
    horizon, expected = pd.Timedelta(days=14), []
    step, active = (
        pd.Timedelta(settings.get(key, "14d" if key == "every" else "28d").upper())
        for key in ("every", "active_within")
    )
    for cutoff in (TEST + step * number for number in range(-30, 30)):
        known = cutoff + horizon
        parts = [known <= VALIDATION, cutoff >= VALIDATION and known <= TEST, TEST <= cutoff < END]
        if any(parts) and known <= SALES["time"].max():
            later = SALES[SALES["time"].between(cutoff, known, "left")]
            answers = {customer: answer(rows) for customer, rows in later.groupby("customer")}
            answer_if_idle = answer(later[:0])
            for customer in SALES[SALES["time"].between(cutoff - active, cutoff, "left")]["customer"].unique():
                expected.append((customer, cutoff, parts.index(True), answers.get(customer, answer_if_idle)))
    expected = pd.DataFrame(sorted(expected), columns=["entity", "cutoff", "part", "label"]).dropna()
    assert found[["entity", "cutoff", "part"]].to_numpy().tolist() == expected.iloc[:, :3].to_numpy().tolist()
    np.testing.assert_allclose(found["label"], expected["label"].astype(float))


def test_context_is_what_an_engineer_would_work_out_from_the_events_before_the_cutoff(labelled):
    found, _, context = labelled(CHURN)
    limits, unit = (
        TABLES["limits.csv"].fillna({"since": pd.Timestamp(0)}),
        SALES[SALES["time"] < VALIDATION]["amount"].median(),
    )
    for example in found.iloc[::37].itertuples():
        age = (example.cutoff - SALES["time"]) / pd.Timedelta(days=1)
        seen = SALES[(SALES["customer"] == example.entity) & (age > 0)]
        age, own = age[seen.index], context.iloc[example.Index]
        assert example.seen == len(seen)
        expected = {
            "timing: days since the last event": np.log1p(age.min()),
            "timing: days since the first event": np.log1p(age.max()),
            "volume: events in 30d": np.arcsinh((age <= 30).sum()),
            "volume: active days in all": np.arcsinh(seen["time"].dt.date.nunique()),
            "volume: events a day since the first event": np.arcsinh(30 * len(seen) / (age.max() + 7)),
            "volume: events a day in 60d": np.arcsinh(30 * (age <= 60).sum() / min(age.max() + 7, 60)),
            "volume: amount in 14d": np.arcsinh(seen["amount"][age <= 14].sum() / unit),
            "aisle: share of tools": np.sqrt((seen["aisle"] == "tools").mean()),
            "aisle: distinct values in 30d": np.log1p(seen["aisle"][age <= 30].nunique()),
            "product: distinct counterparties": np.log1p(seen["product"].nunique()),
            "own past: 2 horizons back": np.arcsinh(age.between(14, 28, "right").sum()),
        }
        assert own[list(expected)].to_dict() == pytest.approx(expected, abs=1e-3)
        held = limits[(limits["holder"] == example.entity) & (limits["since"] <= seen["time"].max())]
        found.loc[example.Index, "limit"] = held["limit"].iloc[-1]
    assert found["limit"].corr(context["limit: value"].astype(float), "spearman") == pytest.approx(1)


def test_an_order_of_events_that_tells_the_label_becomes_a_feature(labelled):
    people = TABLES["people.csv"].assign(segment=lambda rows: rows.index % 2)
    orders = ([0, 3, 6, 0, 3, 6], [3, 0, 6, 3, 0, 6])  # the same products for all
    rows = [
        (person.customer, START + pd.Timedelta(days=24 * place + person.Index % 24), product, 9.5)
        for person in people.itertuples()
        for place, product in enumerate(orders[person.segment])
    ]
    sales = pd.DataFrame(rows, columns=["customer", "time", "product", "amount"]).rename_axis("sale").reset_index()
    _, question, _ = labelled(SEGMENT, people=people, sales=sales)
    assert "aisle: food then tools" in question.context


def test_a_label_file_is_split_by_its_cutoffs_and_when_its_answers_were_known(labelled):
    loans = TABLES["loans.csv"].assign(
        closed=lambda rows: (rows["granted"] + pd.Timedelta(days=20)).where(rows.index % 2 == 0)
    )
    loans.loc[0, ["customer", "granted", "closed"]] = "a stranger", TEST, TEST
    loans.loc[1, ["bad", "granted"]] = None
    found, question, _ = labelled({"labels": LOAN["labels"] | {"known_at": "closed"}}, loans=loans)
    known = loans["closed"].fillna(loans["granted"] + pd.Timedelta(days=7))
    parts = [
        known <= VALIDATION,
        loans["granted"].between(VALIDATION, TEST, "left") & (known <= TEST),
        loans["granted"].between(TEST, END, "left"),
    ]
    assert [each.examples for each in question.counts.values()] == [part.sum() for part in parts]
    assert found[found["entity"] == "a stranger"]["seen"].tolist() == [0]
    assert "1 of the 400 rows of loans.csv have no label" in question.warnings[0]
    assert '"a stranger"' in " ".join(question.warnings)


@pytest.mark.parametrize(
    ("values", "settings", "kind", "classes"),
    [
        ([0.0, 1.0], {}, "binary", None),
        (["B", "A", "C"], {"label_values": {"positive": "b", "negative": "a"}}, "binary", None),
        ([10, 9, 2], {}, "multiclass", ["2", "9", "10"]),
        ([10, 9, 2], {"metric": "mae"}, "regression", None),
        (["$1,200.50", "$3.10"], {}, "regression", None),
        (["19-24", "65+", "25-34"], {}, "multiclass", ["19-24", "25-34", "65+"]),
    ],
)
def test_the_kind_follows_from_the_labels(tmp_path, values, settings, kind, classes):
    people = TABLES["people.csv"].assign(segment=np.resize(values, 200))
    found = check_data(
        shop_config(tmp_path, tables=TABLES | {"people.csv": people}, targets={"it": SEGMENT | settings})
    )
    assert (found.targets["it"]["kind"], found.targets["it"]["classes"]) == (kind, classes)


@pytest.mark.parametrize(
    ("target", "overrides", "said"),
    [
        (CHURN | {"horizon": "400d"}, [], "no training examples.*the data covers 149d. Shorten targets.it.horizon"),
        (CHURN | {"horizon": "30d"}, [], r"no validation examples.*split: \{validation: 30d, test: 30d\}"),
        (CHURN | {"at_most": 1000}, [], "only one class in training: all .* labels are positive. Change its"),
        (CHURN | {"where": {"aisle": "Toys"}}, [], 'No event has "Toys" in column "aisle".*"toys"'),
        (CHURN | {"every": "1s"}, [], "the limit is 5,000,000. Raise targets.it.every"),
        (LOAN, ["data.label_delay=60d"], "no validation examples. No cutoff lies in .*data.label_delay"),
    ],
)
def test_a_target_that_cannot_be_trained_says_why_and_what_to_do(labelled, target, overrides, said):
    with pytest.raises(DataError, match=said):
        labelled(target, *overrides)


def test_the_split_that_an_error_proposes_works_and_check_only_warns(labelled, tmp_path):
    target = CHURN | {"horizon": "30d"}
    assert "no validation examples" in " ".join(check_data(shop_config(tmp_path, targets={"it": target})).warnings)
    _, question, _ = labelled(target, "split={validation: 30d, test: 30d}")
    assert min(each.examples for each in question.counts.values()) > 100


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"customer": range(400)}, 'entities with no event, such as "0"; events have entities such as "c'),
        ({"granted": "soon"}, 'loans.csv line 2: "soon" in column "granted" is not a date'),
        ({"size": "large"}, 'loans.csv line 2: "large" in column "size" is not a number'),
        ({"bad": None}, "No row of loans.csv has a label"),
    ],
)
def test_a_bad_label_file_is_named(labelled, change, said):
    with pytest.raises(DataError, match=said):
        labelled(LOAN, loans=TABLES["loans.csv"].assign(**change))


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        (["targets.churn.horizn=3d"], "targets.churn.horizn is not a setting. Did you mean targets.churn.horizon?"),
        (["targets.churn.horizon=3"], 'targets.churn.horizon is "3": write a duration'),
        (["targets.churn.metric=mae"], "metric mae does not suit a binary target"),
        (["targets.spend.column=null"], "targets.spend: sum needs a column"),
        (["targets.loan.numeric=[BAD]"], "would give the label away"),
        (["targets.loan.horizon=3d"], "horizon belongs to aggregate"),
        (["targets.a/b={aggregate: count, horizon: 1d}"], '"a/b" cannot name a target'),
        (["targets.Churn={aggregate: count, horizon: 1d}"], "letter case aside"),
        (["data.label=fraud", "targets.churn.where={Fraud: 1}"], "known only some time after its event"),
        (["data.joins.2.path=x.csv"], "there is no joins.2"),
        (["data.joins.0.key=null"], "data.joins.0.key is empty"),
    ],
)
def test_a_wrong_setting_is_named(tmp_path, overrides, said):
    with pytest.raises(ConfigError) as caught:
        shop_config(tmp_path, *overrides, tables={"none.csv": pd.DataFrame()})
    assert said in str(caught.value)
