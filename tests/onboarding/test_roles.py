"""`init` accounts for every column of every file, with a reason that is true."""

import json

import pandas as pd
import pytest

from support.cases import slow_after
from support.drafts import checked, drafted, init, moment, payments, save
from support.reading import write
from txnflow.errors import DataError
from txnflow.onboarding import sample


def money(index):
    return f"{10 + index * 37 % 400}.{index % 89 + 10}"


@pytest.mark.parametrize(
    ("name", "spelling"),
    slow_after(1, [("amount", "{} DR"), ("Betrag", "{} S"), ("total", "KSh{}/="), ("Wert", "{} Soll")]),
)
def test_an_amount_that_cannot_be_read_is_quoted(tmp_path, name, spelling):
    draft = drafted(tmp_path, payments(lambda index, _: {name: spelling.format(money(index))}))
    value = f'"{spelling.format(money(0))}"'
    assert "amount" not in draft.data
    assert draft.left_out[name].startswith(f"{value} cannot be read as a number")
    assert value in draft.warnings[0]
    assert "data.amount" in draft.warnings[0]


def test_an_amount_in_any_current_currency_is_read(tmp_path):
    draft = drafted(tmp_path, payments(lambda index, _: {"amount": f"UGX {1000 + index * 101:,}"}))
    assert checked(tmp_path, draft).amount_sum == sum(1000 + index * 101 for index in range(120))


@pytest.mark.parametrize(
    ("columns", "chosen", "doubt"),
    [
        (lambda i: {"Gross": money(i), "Fee": money(i + 1)}, "Gross", ""),
        (lambda i: {"kwota": money(i), "items": i % 30}, "kwota", "looks like money"),
        (lambda i: {"total_items": i % 30}, "total_items", "may mean something else"),
        (lambda i: {"amount": f"{money(i)} CR", "price": money(i)}, "price", '"amount" could be the amount too'),
        (lambda i: {"amount_in": money(i) * (i % 2), "amount_out": money(i) * (1 - i % 2)}, "amount_in", "50% of"),
    ],
)
def test_an_amount_is_found_and_a_doubt_about_it_is_marked(tmp_path, columns, chosen, doubt):
    draft = drafted(tmp_path, payments(lambda index, _: columns(index)))
    assert draft.data["amount"] == chosen
    assert doubt in draft.guesses["amount"] if doubt else "amount" not in draft.guesses


def test_where_no_amount_is_found_the_candidates_are_named(tmp_path):
    draft = drafted(tmp_path, payments(lambda index, _: {"debit": money(index), "credit": money(index + 5)}))
    assert 'No amount was found; "debit", "credit" could be one. If so, name it in data.amount.' in draft.warnings


def test_a_card_that_occurs_once_yields_to_a_customer_who_is_sometimes_missing(tmp_path):
    draft = drafted(tmp_path, payments(lambda i, _: {"customer": f"C{i % 7}" * (i % 5 > 0), "Card ID": f"pm_{i}"}))
    assert (draft.data["entity"], draft.left_out) == ("customer", {"Card ID": "no two rows share a value"})
    assert "20% of the rows have none" in draft.guesses["entity"]


def test_an_entity_that_occurs_once_is_a_guess(tmp_path):
    draft = drafted(tmp_path, payments(lambda index, _: {"customer": f"C{index}"}))
    assert "every value occurs once" in draft.guesses["entity"]


def test_a_column_that_one_file_lacks_is_left_out_by_name(tmp_path):
    rows = payments(lambda index, _: {"channel": "ab"[index % 2], "amount": money(index)})
    save(tmp_path / "data/p0.parquet", payments(lambda index, _: {}))
    save(tmp_path / "data/p1.parquet", rows)
    draft = init(tmp_path / "data")
    assert draft.left_out == dict.fromkeys(["channel", "amount"], "is missing from p0.parquet")
    assert any(warning.startswith('Column "amount" is missing from p0.parquet') for warning in draft.warnings)
    with pytest.raises(DataError, match=r'"amount", which data.amount names, is missing from p0.parquet'):
        init(tmp_path / "data", "data.amount=amount")


def test_columns_without_a_name_of_their_own_are_accounted_for(tmp_path):
    path = write(tmp_path / "t.csv", ",customer,date,x,x", *(f"{i},a,2024-01-0{i + 1},1,2" for i in range(5)))
    assert init(path).left_out == {"column 1": "has no name", "x": "shares its name with another column"}


@pytest.mark.parametrize("name", ["t.parquet", "t.jsonl"])
def test_lists_of_events_are_refused_as_such(tmp_path, name):
    rows = [{"client_id": f"c{i}", "event_time": [str(moment(i))] * 2, "amount": [1.5, 2.5]} for i in range(9)]
    path = save(tmp_path / name, rows) if name == "t.parquet" else write(tmp_path / name, *map(json.dumps, rows))
    with pytest.raises(DataError, match=r'"event_time", "amount" holds lists.*a row per event'):
        init(path)
    with pytest.raises(DataError, match=r'"event_time".* holds lists.*a row per event'):
        init(path, "data.time=event_time")


def test_pandas_zoned_nanoseconds_serve_as_the_time_and_beside_it(tmp_path):
    frame = pd.DataFrame(payments(lambda index, _: {"loaded_at": moment(index + 2)}))
    for name in ("timestamp", "loaded_at"):
        frame[name] = frame[name].dt.tz_localize("UTC").astype("datetime64[ns, UTC]")
    frame.to_parquet(tmp_path / "t.parquet")
    draft = init(tmp_path / "t.parquet")
    assert draft.left_out == {"loaded_at": "another time, which may lie after the event"}
    assert checked(tmp_path, draft).first_time == "2025-01-06T07:23:07Z"


def test_large_sums_that_are_frauds_are_no_leak_but_a_refund_is(tmp_path):
    def columns(index, draw):
        fraud = index % 6 == 0
        value = 500_000 if fraud else draw.randrange(100, 9000)
        far = 5000.5 if index % 18 in (0, 6) else draw.uniform(0, 99)
        sums = {"Amount": value * draw.choice([1, -1]), "Value": value, "refunded": value * (index % 12 == 0)}
        return sums | {"distance": far, "fraud": int(fraud)}

    draft = drafted(tmp_path, payments(columns))
    assert (draft.data["amount"], draft.data["numeric"]) == ("Amount", ["Value", "distance"])
    assert 'take "distance" out if it is filled in later: alone it finds 70%' in draft.guesses["numeric"]
    assert draft.left_out["refunded"].startswith("gives the label away")


@pytest.mark.parametrize("name", slow_after(1, ["vendor_score", "riskLevel", "fraud_probability"]))
def test_another_models_score_is_an_input_only_on_request(tmp_path, name):
    rows = payments(lambda index, draw: {name: round(draw.random(), 2)})
    draft = drafted(tmp_path, rows)
    assert draft.left_out[name].startswith("may be another model's score")
    assert drafted(tmp_path, rows, f"data.numeric={name}").data["numeric"] == [name]


def test_a_label_that_cannot_be_read_is_named(tmp_path):
    draft = drafted(tmp_path, payments(lambda index, _: {"fraud_code": f"F{index % 9}"}))
    assert '"fraud_code" could be one, with data.label_values' in draft.warnings[0]


def test_what_only_a_sample_shows_is_said_of_the_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(sample, "_ROWS", 30)
    draft = drafted(tmp_path, payments(lambda index, _: {"currency": "EUR"}))
    assert draft.left_out["currency"].startswith("constant in a sample of ")


def test_an_id_that_the_user_named_is_not_dropped_for_repeating(tmp_path):
    with pytest.raises(DataError, match="is a duplicate of"):
        drafted(tmp_path, payments(lambda index, _: {"ref": index // 2}), "data.id=ref")


def test_free_text_is_recognised_in_any_script_and_ids_and_people_are_not(tmp_path):
    def columns(index, draw):
        return {
            "details": f"Card payment {draw.choice(['fuel', 'rent'])} ref {index * 7919}",
            "摘要": f"{draw.choice(['星巴克咖啡', '中国石油'])}{draw.randrange(999)}",
            "memo": f"AMZN*{draw.randrange(99)}",
            "payee": f"Corner Shop {draw.randrange(70)}",
            "channel": draw.choice(["point of sale", "cash machine"]),
            "session": f"{draw.getrandbits(128):x}",
            "other side": f"GB29 NWBK 6016 1331 {draw.randrange(1000, 9999)} 19",
            "holder_name": f"Ann Lee{draw.randrange(99)}",
        }

    draft = drafted(tmp_path, payments(columns))
    assert draft.data["text"] == ["details", "摘要", "memo", "payee"]
    assert (draft.data["counterparties"], draft.data["categorical"]) == (["payee"], ["channel"])
    assert {column.name for column in checked(tmp_path, draft).columns if column.role == "text"} == {
        *draft.data["text"]
    }
