import csv
import random
from datetime import datetime, timedelta

import pytest

from support.reading import write
from txnflow.config import load_config
from txnflow.errors import DataError
from txnflow.onboarding.check import check_data
from txnflow.onboarding.init import draft_config


def drafted(tmp_path, row, *overrides, count=400):
    """The draft for a table whose rows `row(index, draw)` makes, and what `check` says of its text."""
    draw = random.Random(0)
    rows = [row(index, draw) for index in range(count)]
    (tmp_path / "configs").mkdir()
    with (tmp_path / "pay ments.csv").open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    draft = draft_config(str(tmp_path / "pay ments.csv"), tmp_path / "configs", ["runtime.threads=1", *overrides])
    (tmp_path / "configs/c.yaml").write_text(draft.text())
    return draft, check_data(load_config(tmp_path / "configs/c.yaml", ["runtime.threads=1"]))


def test_columns_get_their_roles_and_the_rest_a_reason(tmp_path):
    def row(index, draw):
        fraud = index % 10 == 3
        return {
            "index": index,
            "TransactionID": f"T{index * 7}",
            "createdAt": datetime(2024, 1, 1) + timedelta(hours=6 * index),
            "seconds_elapsed": index * 21600,
            "CUSTOMERID": draw.randrange(20),
            "email": f"{draw.randrange(20)}@example.com",
            "merchant_id": draw.randrange(9),
            "mcc": draw.choice([5411, 5812, 7995]),
            "total_amt": f"${draw.uniform(1, 99):.2f}",
            "distance": draw.random(),
            'yes: #"no"\n\'': draw.choice("ab"),
            "currency": "USD",
            "reason": draw.choice([1, 2]) if fraud else 0,
            "disputed_on": "2024-06-01" if index % 30 == 3 else "",
            "isFraud": "Yes" if fraud else "No",
        }

    draft, checked = drafted(tmp_path, row)
    assert draft.data == {
        "path": "../pay ments.csv",
        "id": "TransactionID",
        "entity": "CUSTOMERID",
        "time": "createdAt",
        "amount": "total_amt",
        "numeric": ["distance"],
        "categorical": ["merchant_id", "mcc", 'yes: #"no"\n\''],
        "counterparties": ["merchant_id"],
        "label": "isFraud",
        "label_delay": "7d",
    }
    assert {name: reason.split(":")[0] for name, reason in draft.left_out.items()} == {
        "index": "a row id",
        "seconds_elapsed": "a copy of the time",
        "email": "a personal detail",
        "currency": "constant",
        "reason": "gives the label away",
        "disputed_on": "may give the label away",
    }
    assert all(period.positives for period in checked.periods.values())


def test_split_times_follow_frauds_that_all_lie_early(tmp_path):
    def row(index, draw):
        day = datetime(2020, 1, 1) + timedelta(days=index)
        parts = {"Year": day.year, "Month": day.month, "Day": day.day, "Time": f"{draw.randrange(24)}:30"}
        return {"User": 0, "Card": index % 3, **parts, "Fraud?": int(index < 150 and index % 15 == 1)}

    draft, checked = drafted(tmp_path, row)
    assert (draft.data["entity"], draft.data["time"]) == (["User", "Card"], ["Year", "Month", "Day", "Time"])
    assert [period.positives for period in checked.periods.values()] == [6, 2, 2]


@pytest.mark.parametrize(
    ("time", "time_format"),
    [
        (lambda index: index // 2, "day"),
        (lambda index: 1_700_000_000_000 + index * 10**7, "ms"),
        (lambda index: f"{index % 12 + 1:02}/03/2024", "%d/%m/%Y"),
    ],
)
def test_a_time_format_that_cannot_be_known_is_a_marked_guess(tmp_path, time, time_format):
    draft, checked = drafted(tmp_path, lambda index, _: {"account": index % 9, "time": time(index)})
    assert draft.data["time_format"] == time_format
    assert f"# GUESS: {draft.guesses['time_format'][:20]}" in draft.text()
    assert checked.rows == 400


def test_what_the_whole_table_shows_is_mended_and_said(tmp_path):
    def row(index, _):
        day = "2024-02-30" if index == 7 else f"2024-01-{index % 28 + 1:02}"
        return {"who": index % 9, "date": day, "amount": "1,250", "state": "fraud" if index == 1 else "fine"}

    draft, checked = drafted(tmp_path, row, "data.entity=WHO")
    assert draft.data["entity"] == "who"
    assert draft.data["label_values"] == {"positive": ["fraud"], "negative": ["fine"]}
    assert set(draft.guesses) == {"decimal", "on_bad_rows", "label_values", "label_delay"}
    assert (checked.skipped, checked.amount_sum) == (1, 399 * 1250)
    assert "# No split could be found" in draft.text()


def test_a_table_without_a_time_says_how_to_name_one(tmp_path):
    with pytest.raises(DataError, match=r"when an event happened.*--set data.time=COLUMN"):
        draft_config(str(write(tmp_path / "t.csv", "card,x", "1,2")), tmp_path)
