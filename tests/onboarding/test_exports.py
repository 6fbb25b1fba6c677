"""`init` on exports whose rows, amounts or roles are not what they seem, and on clean tables that look like them."""

from datetime import timedelta

import pytest

from support.cases import slow_after
from support.drafts import checked, drafted, moment, payments
from txnflow.onboarding import sample


def sales(columns=lambda index, draw: {}, without=()):
    return payments(lambda i, draw: {"amount": round(draw.uniform(5, 99), 2)} | columns(i, draw), without=without)


def every(step, name, rare, usual):
    return sales(lambda index, _: {name: usual if index % step else rare})


def total(rows, name="amount"):
    return pytest.approx(sum(row[name] for row in rows))


@pytest.mark.parametrize(
    ("name", "dropped", "kept"),
    slow_after(
        1,
        [
            ("estado", "Rechazado", "Aprobado"),
            ("Zahlungsstatus", "storniert", "bezahlt"),
            ("charge_state", "DECLINED", "SETTLED"),
            ("IsDeleted", 1, 0),
            ("_sdc_deleted_at", "2025-06-01 10:00:00", ""),
            ("gelöscht", "true", "false"),
            ("deleted_at", 1_750_000_000, 0),
            ("deleted_on", "2025-06-01 10:00:00", "0000-00-00 00:00:00"),
        ],
    ),
)
def test_failed_and_deleted_rows_are_filtered(tmp_path, name, dropped, kept):
    rows = every(5, name, dropped, kept)
    draft = drafted(tmp_path, rows)
    assert checked(tmp_path, draft).amount_sum == total(row for row in rows if row[name] == kept)
    assert f'"{name}" is ' in draft.guesses["where"]
    assert "in 24 of the 120 events, with " in draft.guesses["where"]


@pytest.mark.parametrize(
    ("rows", "name"),
    slow_after(
        1,
        [
            (every(5, "cvc_check", "fail", "pass"), "cvc_check"),
            (every(5, "status", "KO", "OK"), "status"),
            (every(5, "approved", 0, 1), "approved"),
            (sales(lambda i, _: {"response_code": ["51", "05", "00", "00", "00"][i % 5]}), "response_code"),
            (sales(lambda i, _: {"is_deleted": int(i % 18 == 0), "fraud": int(i % 9 == 0)}), "is_deleted"),
            (every(5, "free_cancellation", 1, 0), "free_cancellation"),
            (every(5, "card_deleted", 1, 0), "card_deleted"),
            (every(5, "pending", "true", "false"), "pending"),
            (sales(lambda i, _: {"status": "ok" if i % 5 else "declined", "fraud": int(i % 9 == 0)}), "status"),
            (sales(lambda i, _: {"status": "active" if i % 7 else "cancelled"}), "status"),
            (sales(lambda i, _: {"customer": f"C{i % 17}" if i % 2 else "ACME"}), "customer"),
        ],
    ),
)
def test_where_the_evidence_is_unclear_it_asks_and_keeps_every_row(tmp_path, rows, name):
    draft = drafted(tmp_path, rows)
    [question] = [warning for warning in draft.warnings if "data.where" in warning]
    assert question.startswith(f'Column "{name}" is ')
    assert "% of the amount" in question
    assert "where" not in draft.data


@pytest.mark.parametrize(
    "columns",
    slow_after(
        1,
        [
            lambda i, draw: {"customer": i % 9, "state": "NY" if i % 9 > 6 else "CA"},
            lambda i, draw: {"amount": 2.5, "line": draw.choice("ABC")},
            lambda i, draw: {"country": draw.choice(["DEU", "FRA"]), "size": draw.choice(["TOP", "MID"])},
            lambda i, draw: {
                "order_id": i // 2,
                "customer": i // 2 % 7,
                "timestamp": moment(i // 2),
                "updated": moment(i),
            },
            lambda i, draw: {"quantity": (count := draw.randint(1, 6)), "amount": count * draw.choice([2.5, 4.2, 3.1])},
        ],
    ),
)
def test_a_clean_table_is_taken_as_it_is(tmp_path, columns):
    draft = drafted(tmp_path, sales(columns))
    assert not {"where", "on_repeated_ids", "quantity", "currency"} & set(draft.data)
    assert not [warning for warning in draft.warnings if not warning.startswith("No label")]


@pytest.mark.slow
def test_failed_rows_are_filtered_even_if_they_are_most_rows(tmp_path):
    draft = drafted(tmp_path, every(3, "status", "succeeded", "failed"))
    assert (draft.data["where"], draft.warnings) == ({"status": {"not": ["failed"]}}, [])


@pytest.mark.slow
def test_the_clicks_of_a_session_are_not_taken_for_copies(tmp_path):
    rows = payments(lambda index, _: {"customer": index * 2 // 3 % 7, "session": f"S{index * 2 // 3}"})
    assert checked(tmp_path, drafted(tmp_path, rows)).rows == 120


@pytest.mark.parametrize("guest", slow_after(1, ["-1", "GUEST", "C0000"]))
def test_a_placeholder_for_no_customer_is_filtered(tmp_path, guest):
    draft = drafted(tmp_path, sales(lambda index, _: {"customer": 1 + index % 17 if index % 3 else guest}))
    assert (draft.data["where"], checked(tmp_path, draft).rows) == ({"customer": {"not": [guest]}}, 80)


@pytest.mark.parametrize(("word", "is_filtered"), slow_after(1, [("vorgemerkt", True), ("blokace", False)]))
def test_pending_twins_are_found_by_their_values(tmp_path, word, is_filtered):
    posted = sales(lambda *_: {"status": "gebucht"})
    pending = [row | {"status": word, "timestamp": row["timestamp"] - timedelta(days=2)} for row in posted[::4]]
    draft = drafted(tmp_path, posted + pending)
    assert ("where" in draft.data) == is_filtered
    assert "count twice" in (draft.guesses["where"] if is_filtered else draft.warnings[0])


@pytest.mark.parametrize("name", slow_after(1, ["Belegnummer", "charge"]))
def test_rows_of_overlapping_exports_count_once(tmp_path, name):
    rows = sales(lambda index, _: {name: f"B{index * 7}"})
    draft = drafted(tmp_path, rows[:70] + rows[50:])
    assert (draft.data["id"], checked(tmp_path, draft).amount_sum) == (name, total(rows))


@pytest.mark.slow
def test_duplicates_without_an_id_are_asked_about(tmp_path):
    assert "are duplicates of another" in drafted(tmp_path, sales()[:70] + sales()[50:]).warnings[0]


def test_a_change_log_gives_the_latest_row_of_each_id(tmp_path):
    first = sales(lambda index, _: {"txn_id": f"T{index}", "modified_at": moment(index), "is_deleted": False})
    later = [row | {"amount": row["amount"] + 1, "modified_at": moment(500)} for row in first[:60]]
    later[:10] = [row | {"is_deleted": True} for row in later[:10]]
    draft = drafted(tmp_path, later + first)
    assert checked(tmp_path, draft).amount_sum == total(later[10:] + first[60:])


@pytest.mark.slow
def test_a_field_that_a_later_row_changes_is_left_out(tmp_path):
    first = sales(lambda i, draw: {"txn_id": f"T{i}", "version": 1, "queue": draw.choice("ab"), "channel": "xy"[i % 2]})
    later = [row | {"version": 2, "queue": "b"} for row in first[::4]]
    draft = drafted(tmp_path, first + later)
    assert draft.data["categorical"] == ["channel"]
    assert draft.left_out["queue"].startswith("changes after the event")


def order(_, draw):
    return round(draw.uniform(20, 200), 2), round(draw.uniform(0.5, 4), 2)


@pytest.mark.parametrize(
    ("columns", "amount"),
    slow_after(
        1,
        [
            (lambda paid, small: {"insurance_amount": small, "total_charged": paid}, "total_charged"),
            (lambda paid, small: {"Rabattbetrag": small, "Gesamtbetrag": paid}, "Gesamtbetrag"),
            (lambda paid, small: {"vat_amount": round(paid / 6, 2), "charged": paid}, "charged"),
            (lambda paid, small: {"purchase_amount_net": small, "saldo": paid}, "purchase_amount_net"),
            (lambda paid, small: {"price": small, "n": int(paid) // 20, "line": int(paid) // 20 * small}, "line"),
        ],
    ),
)
def test_the_whole_sum_is_the_amount_and_not_a_part_of_it(tmp_path, columns, amount):
    rows = payments(lambda index, draw: columns(*(round(value, 2) for value in order(index, draw))))
    rows = [{name: round(value, 2) if type(value) is float else value for name, value in row.items()} for row in rows]
    assert drafted(tmp_path, rows).data["amount"] == amount


@pytest.mark.parametrize(
    ("price", "count", "is_clear"),
    slow_after(1, [("Einzelpreis", "Menge", True), ("precio", "cantidad", True), ("price", "ks", False)]),
)
def test_a_price_per_unit_is_multiplied_or_asked_about(tmp_path, price, count, is_clear):
    rows = payments(lambda _, draw: {price: draw.choice([1.5, 2.25, 9.9]), count: draw.randint(1, 8)})
    draft = drafted(tmp_path, rows)
    assert f'does not grow with "{count}"' in (draft.guesses["quantity"] if is_clear else draft.warnings[0])
    amounts = [row[price] * (row[count] if is_clear else 1) for row in rows]
    assert checked(tmp_path, draft).amount_sum == pytest.approx(sum(amounts))


@pytest.mark.parametrize(
    ("face", "converted", "rate", "amount"),
    slow_after(
        2,
        [
            ("importe", None, 160, "importe"),
            ("amount", "settled_value", 160, "settled_value"),
            ("amount", "billing_amount", 1.1, "billing_amount"),
            ("original_amount", "amount", 1.1, "amount"),
            ("amount_charged", "amount", 160, "amount"),
        ],
    ),
)
def test_amounts_in_several_currencies_are_converted_or_not_added_up(tmp_path, face, converted, rate, amount):
    def columns(index, draw):
        euros = round(draw.uniform(5, 99), 2)
        foreign = index % 4 == 0
        both = {face: round(euros * rate, 2) if foreign else euros, converted: euros}
        return {name: value for name, value in both.items() if name} | {"divisa": "JPY" if foreign else "EUR"}

    draft = drafted(tmp_path, payments(columns))
    assert (draft.data["amount"], draft.data.get("currency")) == (amount, None if converted else "divisa")
    assert ("spend" in draft.targets) == bool(converted)


@pytest.mark.parametrize("sample_rows", slow_after(1, [120, 15]))
def test_a_few_foreign_rows_are_left_out_even_if_the_sample_has_none(tmp_path, monkeypatch, sample_rows):
    monkeypatch.setattr(sample, "_ROWS", sample_rows)
    rows = sales(lambda index, _: {"cur": "Ft" if index == 51 else "€"})
    draft = drafted(tmp_path, rows)
    assert "spend" in draft.targets
    assert checked(tmp_path, draft).amount_sum == total(row for row in rows if row["cur"] == "€")


@pytest.mark.slow
@pytest.mark.parametrize(("fx", "is_converted"), [(0.0025, True), (400.5, False)])
def test_a_column_of_rates_is_used_if_it_makes_the_amounts_alike(tmp_path, fx, is_converted):
    euros = sales(lambda *_: {"ccy": "EUR", "fx": 1})
    rows = euros[::2] + [row | {"ccy": "HUF", "fx": fx, "amount": round(row["amount"] * 400)} for row in euros[1::2]]
    draft = drafted(tmp_path, rows)
    assert checked(tmp_path, draft).amount_sum == (total(euros) if is_converted else None)
    assert is_converted or 'times "fx"' in draft.guesses["currency"]


@pytest.mark.parametrize(
    ("name", "values", "overrides"),
    slow_after(
        1,
        [
            ("Class", (1, 0, -1), ()),
            ("label", ("fraud", "legit", "unknown"), ()),
            ("uitkomst", (1, 0, 9), ("data.label=uitkomst",)),
        ],
    ),
)
def test_a_third_code_in_the_label_means_unknown(tmp_path, name, values, overrides):
    positive, negative, unknown = values
    rows = sales(lambda index, _: {name: unknown if index % 2 else negative if index % 10 else positive})
    result = checked(tmp_path, drafted(tmp_path, rows, *overrides))
    assert (result.rows, result.positives, result.unlabelled) == (120, 12, 60)


def test_codes_and_ids_are_known_by_their_values(tmp_path):
    def columns(index, draw):
        codes = {"irsz": 10_115 + index % 20 * 3_001, "wage": 20_000 + index % 20 * 1_500, "born": 1950 + index % 20}
        return {"client_ga_id": f"{index % 9 + 1}12345.1699754831", "Target": 8000 + index % 15} | codes

    draft = drafted(tmp_path, sales(columns, without=["customer"]))
    assert (draft.data["entity"], draft.data["counterparties"]) == ("client_ga_id", ["Target"])
    assert (draft.data["categorical"], draft.data["numeric"]) == (["Target", "irsz"], ["wage", "born"])
    assert draft.targets
    assert not draft.warnings
