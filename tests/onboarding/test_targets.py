import pytest

from support.drafts import checked, drafted, payments
from support.shop import shop_tables


def sales(days, **changes):
    table = shop_tables(days=days)["sales.parquet"]
    return table.assign(**changes).to_dict("records")


@pytest.mark.parametrize(("days", "horizon"), [(200, "28d"), (100, "14d"), (50, "7d")])
def test_a_table_without_labels_is_asked_about_churn_and_spend(tmp_path, days, horizon):
    draft = drafted(tmp_path, sales(days))
    assert draft.targets == {
        "churn": {"aggregate": "count", "horizon": horizon, "at_most": 0},
        "spend": {"aggregate": "sum", "column": "amount", "horizon": horizon},
    }
    found = checked(tmp_path, draft).model_dump()
    assert not [warning for warning in found["warnings"] if "has no" in warning or "one class" in warning]
    for part in ("train", "validation", "test"):
        assert 0 < found["targets"]["churn"][part]["mean"] < 1 < found["targets"]["spend"][part]["mean"]


def test_churn_is_not_proposed_where_nobody_leaves(tmp_path):
    draft = drafted(tmp_path, payments(lambda i, draw: {"amount": round(draw.uniform(1, 99), 2)}, 600))
    assert list(draft.targets) == ["spend"]
    assert "No churn target is proposed" in draft.text()
    assert "only one class" in draft.target_notes[0]


@pytest.mark.slow
def test_validation_is_lengthened_to_reach_past_a_hole(tmp_path):
    rows = sales(400)
    end = max(row["time"] for row in rows)
    draft = drafted(tmp_path, [row for row in rows if not 30 <= (end - row["time"]).days < 60])
    assert (list(draft.targets), draft.split["validation"]) == (["churn", "spend"], "112d")


def test_a_table_with_labels_gets_no_target(tmp_path):
    assert not drafted(tmp_path, sales(200, is_fraud=lambda table: (table.index % 9 == 0).astype(int))).targets
