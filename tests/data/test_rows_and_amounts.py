"""`data.where`, the latest row of each id, and amounts that are products."""

import pytest

from support.reading import column, read, write
from txnflow.config.loading import parse_config
from txnflow.errors import ConfigError, DataError
from txnflow.onboarding.check import check_data


@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ({"status": "paid"}, ["1", "2"]),
        ({"status": {"not": ["failed", "x') OR true; DROP TABLE events; --"]}}, ["1", "2", "4"]),
        ({"Status": None}, ["4"]),
        ({"status": ["paid", None], "test": False, "card": {"not": "7.0"}}, ["1"]),
    ],
)
def test_a_filter_compares_values_as_text_and_a_filtered_row_is_never_bad(tmp_path, where, kept):
    rows = ["1,a,2024-01-01,Paid,FALSE", "2,7,2024-01-02, PAID ,false", "3,,never,Failed,false", "4,a,2024-01-04,,true"]
    loaded, events = read(write(tmp_path / "t.csv", "id,card,time,status,test", *rows), id="id", where=where)
    assert (column(events, "id"), loaded.filtered, loaded.skipped) == (kept, 4 - len(kept), 0)


def test_a_filter_that_leaves_nothing_is_refused(tmp_path):
    with pytest.raises(DataError, match=r"data\.where leaves none"):
        read(write(tmp_path / "t.csv", "card,time,status", "a,2024-01-01,paid"), where={"status": "payed"})


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"where": "status <> 'failed'"}, "it is not SQL"),
        ({"where": {"amount": {">": 0}}}, "it is not SQL"),
        ({"where": {"Fraud": 0}, "label": "fraud"}, "not known at the event"),
        ({"on_repeated_ids": "latest"}, "set data.id"),
        ({"quantity": "units"}, "set data.amount"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(settings, problem):
    with pytest.raises(ConfigError, match=problem):
        parse_config({"data": {"path": "t.csv", "entity": "card", "time": "time", **settings}})


@pytest.mark.parametrize("versions", [("9", "10"), ("28/01/2024", "01/02/2024")])
def test_the_latest_row_of_an_id_counts_and_a_deletion_removes_the_event(tmp_path, versions):
    old, new = versions
    header = "id,card,time,amount,changed,deleted"
    write(
        tmp_path / "d/1.csv", header, f"1,a,2024-01-01,11,{new},0", f"2,a,2024-01-02,20,{old},0", "3,a,2024-01-03,30,,0"
    )
    write(tmp_path / "d/2.csv", header, f"1,a,2024-01-01,10,{old},0", f"2,,,,{new},1", "3,a,2024-01-03,31,,0")
    settings = {"id": "id", "amount": "amount", "on_repeated_ids": "latest", "where": {"deleted": 0}}
    loaded, events = read(tmp_path / "d", updated_at="changed", **settings)
    assert (column(events, "n0"), loaded.superseded, loaded.filtered) == ([11, 31], 3, 1)
    assert column(read(tmp_path / "d", **settings)[1], "n0") == [10, 31]


def sales(tmp_path, *rates):
    rows = ["a,2024-01-01,2.5,4,EUR", "a,2024-01-03,100,2,JPY", "b,2024-01-04,100,3,JPY", "b,2024-01-05,1,,EUR"]
    path = write(tmp_path / "t.csv", "card,time,price,units,currency", *rows)
    join = {"path": str(write(tmp_path / "rates.csv", "currency,day,rate", *rates)), "key": "currency"}
    return path, join, {"amount": "price", "quantity": "units", "exchange_rate": "rate"}


def test_an_amount_is_converted_at_the_rate_that_held_at_its_event(tmp_path):
    path, join, settings = sales(tmp_path, "EUR,,1", "JPY,2024-01-02,0.5", "JPY,2024-01-04,0.25", "JPY,2024-01-05,9")
    _, events = read(path, joins=[join | {"valid_from": "day"}], **settings)
    assert column(events, "n0") == [10, 100, 75, None]
    with pytest.raises(DataError, match=r"one key and different values.* set data.joins.0.valid_from"):
        read(path, joins=[join], **settings)


def test_an_event_before_its_first_rate_is_refused_even_where_bad_rows_are_skipped(tmp_path):
    path, join, settings = sales(tmp_path, "EUR,,1", "JPY,2024-01-04,0.25")
    with pytest.raises(DataError, match=r"t.csv line 3: the event has no exchange rate"):
        read(path, joins=[join | {"valid_from": "day"}], on_bad_rows="skip", **settings)


def test_a_model_of_one_currency_refuses_another(tmp_path):
    path, *_ = sales(tmp_path)
    settings = {"amount": "price", "currency": "currency"}
    trained, _ = read(path, where={"currency": "eur"}, **settings)
    with pytest.raises(DataError, match='is in "JPY", and the model knows only amounts in "EUR"'):
        read(path, scoring=True, formats=trained.formats, **settings)


def spend_config(tmp_path, amount, where=None, **data):
    days = [f"2024-{month:02}-{day:02}" for month in range(1, 7) for day in range(1, 29)]
    rows = [f"c{i % 5},{day},{amount(i)},3,{'EUR' if i % 2 else 'USD'},{i % 4}" for i, day in enumerate(days)]
    path = write(tmp_path / "t.csv", "card,time,price,units,currency,kind", *rows)
    spend = {"aggregate": "mean", "column": "price", "horizon": "14d", "where": where}
    data = {"path": str(path), "entity": "card", "time": "time", "amount": "price", **data}
    return parse_config({"data": data, "targets": {"spend": spend}, "runtime": {"threads": 1}})


@pytest.mark.parametrize("where", [None, {"kind": 1}])
def test_a_target_aggregates_the_product_of_the_rows_that_are_kept(tmp_path, where):
    data = {"quantity": "units"}
    config = spend_config(tmp_path, lambda index: 2 if index % 2 else 50, where, **data)
    config = parse_config(config.model_dump(mode="json"), ["data.where.currency={not: USD}"])
    result = check_data(config)
    assert (result.rows, result.filtered, result.amount_sum) == (84, 84, 84 * 6)
    assert result.targets["spend"]["train"]["mean"] == 6


def test_amounts_in_several_currencies_are_never_added_up(tmp_path):
    with pytest.raises(DataError, match=r'targets.spend would add up .* \("EUR", "USD"\)'):
        check_data(spend_config(tmp_path, lambda _: 2, currency="currency"))
    with pytest.raises(DataError, match="several currencies"):
        check_data(spend_config(tmp_path, lambda index: "$€"[index % 2] + "2"))
    assert check_data(spend_config(tmp_path, lambda index: ["$2", "2 USD"][index % 2])).amount_sum == 336
    assert check_data(spend_config(tmp_path, lambda _: 2, {"currency": "EUR"}, currency="currency")).amount_sum is None


@pytest.mark.parametrize("order", [1, -1], ids=["oldest first", "newest first"])
def test_the_posted_row_of_an_id_counts_whichever_way_the_statement_runs(tmp_path, order):
    lines = [
        "1,a,2024-01-01,5,posted",
        "2,a,2024-01-02,7,pending",
        "2,a,2024-01-02,8,posted",
        "3,a,2024-01-04,9,posted",
    ]
    (tmp_path / "statement.csv").write_text("\n".join(["id,card,time,amount,status", *lines[::order]]))
    settings = {"id": "id", "amount": "amount", "on_repeated_ids": "latest", "where": {"status": {"not": "pending"}}}
    _, events = read(tmp_path / "statement.csv", **settings)
    assert sorted(event["n0"] for event in events) == [5, 8, 9]
