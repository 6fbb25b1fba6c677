import shutil
import warnings
from datetime import datetime, timedelta

import pandas as pd
import pytest

import txnflow
from support.cases import slow_after
from support.models import trained
from support.tables import small_config
from txnflow.features.input_profile import INPUT_PROFILE
from txnflow.inference.api import as_source
from txnflow.inference.bundle.model import StoredModel
from txnflow.inference.validation.findings import refuse_errors
from txnflow.inference.validation.history import validate_history
from txnflow.onboarding.simulator import simulate
from txnflow.store.home import Home
from txnflow.store.manifest import files_under, read_manifest, seal

CUT = datetime(2025, 5, 24)
ID, LABEL = "transaction_id", "is_fraud"


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    path = tmp_path_factory.mktemp("usual") / "payments.parquet"
    simulate(path, 12_000, days=150, customers=150, merchants=80, fraud_rate=0.03)
    table = pd.read_parquet(path)
    padded = {name: [f"{code:05d}" for code in table[name].factorize()[0]] for name in ("customer", "merchant")}
    return table.assign(time=table["time"].dt.tz_localize(None), **padded)


@pytest.fixture(scope="module")
def folder(table, tmp_path_factory):
    table.to_parquet((folder := tmp_path_factory.mktemp("usual")) / "payments.parquet")
    return trained(Home(folder / "home"), small_config(folder, "pretrain.steps=0")).folder / "model"


@pytest.fixture(scope="module")
def model(folder):
    return txnflow.load_model(folder)


def warnings_of(model, data, history, labels=None):
    """It raises if there is an error."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", txnflow.ScoringWarning)
        model.score(data, history=history, labels=labels)
    return [str(warning.message) for warning in caught]


def errors_of(model, data, history, labels=None):
    with pytest.raises(txnflow.TxnflowError, match="force=True") as refusal:
        model.score(data, history=history, labels=labels)
    return str(refusal.value).splitlines()[:-1]


def within(events, days):
    return events["time"] >= CUT - timedelta(days)


def one_row(events, days_ago):
    return events[~within(events, days_ago)].tail(1)


def listing_other_ids(data, history):
    frauds = history[history[LABEL] == 1]
    listed = pd.DataFrame({"id": frauds[ID].map("TX-{}".format), "known_at": frauds["time"] + timedelta(7)})
    return data.drop(columns=LABEL), history.drop(columns=LABEL), listed


def in_cents(events, days=1000):
    return events.assign(amount=events["amount"].mask(within(events, days), events["amount"] * 100))


ERRORS = {
    'in "customer" are spelt differently': lambda d, h: (d.astype({"customer": int}), h),
    'in "merchant" are spelt differently': lambda d, h: (d.head(3), h.astype({"merchant": int})),
    'ids in "customer" from 2025-05-24': lambda d, h: (d.assign(customer="C-" + d["customer"]), h),
    'ids in "merchant" from 2025-05-24': lambda d, h: (d.assign(merchant="M-" + d["merchant"]), h),
    '"amount" is missing in 100%': lambda d, h: (d.assign(amount=None), h),
    "2025-05-24 and 2025-05-30 are far larger": lambda d, h: (in_cents(d), h),
    "2025-05-14 and 2025-05-23 are far larger": lambda d, h: (d, in_cents(h, 10)),
    "are far smaller": lambda d, h: (d, h.assign(amount=h["amount"] / 100)),
    "or more in 100% of the events": lambda d, h: (in_cents(d.head(20)), h),
    "another sign": lambda d, h: (d.assign(amount=-d["amount"]), h),
    "No earlier event has a label": lambda d, h: (d.drop(columns=LABEL), h.drop(columns=LABEL)),
    "have a label, so the scores miss": lambda d, h: (d, h.drop(columns=LABEL)),
    "are frauds, where about": lambda d, h: (d, h.assign(**{LABEL: 0})),
    "are not frauds, where about": lambda d, h: (d, h.assign(**{LABEL: 1})),
    "spells ids as the events do": listing_other_ids,
    "no events in the 60 days from 2025-03-24": lambda d, h: (d, h[within(h, 1) | ~within(h, 61)]),
    "no events in the 20 days from 2025-05-04": lambda d, h: (d.head(1), h[~within(h, 20)]),
    "no event between 2025-03-25 and 2025-03-29": lambda d, h: (d, h[within(h, 55) | ~within(h, 60)]),
    "only 90 days of history": lambda d, h: (d, h[within(h, 90)]),
    "only 3 days of history": lambda d, h: (d, pd.concat([one_row(h, 110), h[within(h, 3)]])),
    "no events in the 45 days from 2025-04-09": lambda d, h: (
        pd.concat([one_row(h, 60).assign(**{ID: 10**7}), d]),
        h[~within(h, 45)],
    ),
    "There is no history before 2025-05-24": lambda d, h: (
        pd.concat([one_row(h, 1).assign(time=datetime(1970, 1, 1)), d]),
        None,
    ),
    "There is no history before 2025-05-30": lambda d, h: (d.tail(1), None),
    "There is no history before 2020": lambda d, h: (d.tail(1).assign(time=datetime(2020, 1, 1)), None),
    "exported twice": lambda d, h: (d, pd.concat([h, h[within(h, 5)].assign(**{ID: h[ID] + 10**7})]).dropna()),
    "of 1 entity,": lambda d, h: (pd.concat([h, d]).query("customer == '00003'"), None),
    "of 60 entities": lambda d, h: (d, h[h["customer"] < "00060"]),
}
WARNINGS = {
    '"merchant" is missing in 100%': lambda d, h: (d.assign(merchant=None), h),
    'have a value in "merchant"': lambda d, h: (d, h.assign(merchant=None)),
    '"category" has a rare or new value': lambda d, h: (d.assign(category=d["category"].str.upper()), h),
    '"category" is other than': lambda d, h: (d.assign(category=h["category"].mode()[0]), h),
    "the business has changed": lambda d, h: (d.assign(amount=d["amount"] * 4), h),
    "have a label, so the scores miss": lambda d, h: (d, h.assign(**{LABEL: h[LABEL].mask(within(h, 45))})),
    "no event between 2025-05-14 and 2025-05-23": lambda d, h: (d, h[~within(h, 10)]),
}


@pytest.fixture(scope="module")
def parts(table):
    """The events to score, and their history."""
    return table[within(table, 0)], table[~within(table, 0)]


@pytest.mark.parametrize("cause", ERRORS)
def test_input_that_gives_wrong_scores_is_refused_for_one_cause(model, parts, cause):
    [error] = errors_of(model, *ERRORS[cause](*parts))
    assert cause in error


@pytest.mark.parametrize("cause", WARNINGS)
def test_drift_a_holiday_or_late_labels_get_one_warning(model, parts, cause):
    [warning] = warnings_of(model, *WARNINGS[cause](*parts))
    assert cause in warning


@pytest.mark.parametrize("year", [1970, 2030])
def test_one_wrong_date_does_not_stop_the_other_events(model, parts, year):
    data, history = parts
    stray = data.tail(1).assign(**{ID: 10**7, "time": datetime(year, 1, 1)})
    with warnings.catch_warnings(action="ignore"):
        assert len(model.score(pd.concat([data, stray]), history=history)) == len(data) + 1


@pytest.mark.parametrize("rows", slow_after(2, [1, None, 10, 30]))
def test_ordinary_days_and_small_files_get_no_warning(model, table, rows):
    for day in (CUT - timedelta(20), CUT, CUT + timedelta(5)):
        today = table[table["time"].between(day, day + timedelta(1))].drop(columns=LABEL)
        assert warnings_of(model, today[:rows], table[table["time"] < day]) == []


def test_one_customers_events_with_everyones_history_get_no_warning(model, table):
    own = table[(table["customer"] == table["customer"].mode()[0]) & within(table, 20)]
    assert len(own) > 10
    assert warnings_of(model, own, table) == []


def test_a_model_without_its_input_profile_is_refused_wrong_input_too(folder, table, tmp_path):
    shutil.copytree(folder, earlier := tmp_path / "model")
    (earlier / INPUT_PROFILE).unlink()
    seal(earlier, read_manifest(earlier), files_under(earlier))
    model, later = txnflow.load_model(earlier), table["time"] >= CUT
    assert warnings_of(model, table[later], table[~later]) == []
    for cause in (
        "2025-05-14 and 2025-05-23 are far larger",
        "no events in the 60 days from 2025-03-24",
        "only 90 days of history",
        "No earlier event has a label",
        'ids in "customer" from 2025-05-24',
        "spells ids as the events do",
    ):
        assert cause in " ".join(errors_of(model, *ERRORS[cause](table[later], table[~later])))


def test_one_event_may_be_a_dict_a_series_or_in_a_list(model, table):
    events = table.tail(2)
    expected = model.score(events, history=table)
    assert model.score(events.to_dict("records"), history=table).equals(expected)
    for one in (events.iloc[0], events.iloc[0].to_dict(), events.to_dict("records")[0]):
        assert model.score(one, history=table).to_pylist()[0] == pytest.approx(expected.to_pylist()[0])


@pytest.mark.parametrize("data", [[], [1, 2], 5, None, {"customer": ["a"], "amount": [1, 2]}, {"a": [1], "b": 2}])
def test_what_is_no_table_is_refused_with_a_cure(model, data):
    with pytest.raises(txnflow.TxnflowError, match="Give "):
        model.score(data)


@pytest.mark.parametrize(
    ("since", "hour"), [("2025-05-24", 0), (CUT, 0), (CUT.date(), 0), ("2025-05-24T00:00Z", 9), ("2025-05-24 03:00", 3)]
)
def test_since_is_on_the_clocks_of_the_data_unless_it_names_a_zone(folder, table, since, hour):
    scores = txnflow.load_model(folder, overrides=["data.timezone=Asia/Tokyo"]).score(table, since=since)
    assert scores["id"].to_pylist() == table[ID][table["time"] >= CUT + timedelta(hours=hour)].tolist()


def test_a_history_on_its_own_is_refused_if_it_is_empty_short_or_without_labels(folder, table):
    stored = StoredModel(folder)

    def findings(history):
        return validate_history(stored, stored.info.config(), as_source("history", history))

    assert findings(table) == []
    for history in (table[:0], table[within(table, 5)], table.drop(columns=LABEL)):
        with pytest.raises(txnflow.TxnflowError, match="force=True"):
            refuse_errors(findings(history), force=False)
