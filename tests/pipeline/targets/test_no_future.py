"""No part of a target's model knows the future: the same run, on tables with another future."""

import numpy as np
import pandas as pd
import pytest

from support.shop import CHURN, LOAN, SPEND, shop_config, shop_tables
from support.stages import run_here
from txnflow.errors import MismatchError
from txnflow.store.home import Home

TEST, TABLES = pd.Timestamp("2024-04-22"), shop_tables()
TARGETS = {"churn": CHURN, "spend": SPEND, "loan": LOAN}


def results(folder, tables, targets=TARGETS):
    """The bytes of all that was fitted, and each target's predictions. In a home of its own, so nothing is reused."""
    done = run_here(Home(folder / "home"), shop_config(folder, tables=TABLES | tables, targets=targets), "evaluate")
    files = [done["prepare"].path / name for name in ("tokenizer.json", "attributes.json")]
    files += [done["pretrain"].path / "model.safetensors"]
    files += [
        done[f"evaluate.{t}"].path / "model" / n
        for t in targets
        for n in ("model.safetensors", "gbdt.txt", "arms.json")
    ]
    predictions = {name: pd.read_parquet(done[f"evaluate.{name}"].path / "predictions.parquet") for name in targets}
    return [file.read_bytes() for file in files], predictions


def altered(sales, later):
    changed = sales.assign(amount=sales["amount"].mask(later, 999.0), product=sales["product"].mask(later, 8))
    return changed[~later | (sales["sale"] % 3 > 0)]


def test_events_side_tables_and_labels_from_the_first_test_cutoff_on_change_nothing_until_then(tmp_path):
    sales, limits, loans = (TABLES[name] for name in ("sales.parquet", "limits.csv", "loans.csv"))
    unknown = loans["granted"] + pd.Timedelta(days=7) > TEST
    future = {
        "sales.parquet": altered(sales, sales["time"] >= TEST),
        "limits.csv": pd.concat([limits.iloc[:200].assign(since=TEST, limit=1000), limits[limits["since"] != TEST]]),
        "loans.csv": loans.assign(bad=loans["bad"].mask(unknown, loans["bad"].map({"yes": "no", "no": "yes"}))),
    }
    (fitted, before), (fitted_again, after) = results(tmp_path / "a", {}), results(tmp_path / "b", future)
    assert fitted == fitted_again
    for name in TARGETS:
        ours, theirs = (each[name][each[name]["cutoff"] == TEST.tz_localize("UTC")] for each in (before, after))
        assert len(ours) and not ours["label"].equals(theirs["label"])
        np.testing.assert_allclose(ours.filter(like="score"), theirs.filter(like="score"), rtol=1e-5)
        assert before[name]["score"].iloc[-1] != after[name]["score"].iloc[-1]


def test_nothing_is_fitted_on_what_follows_a_test_example_that_a_part_column_puts_early(tmp_path):
    sales, loans = TABLES["sales.parquet"], TABLES["loans.csv"]
    loans = loans.assign(
        part=np.resize(["train", "train", "validation", "test", "train", "train", "valid"], len(loans))
    )
    targets = {"loan": {"labels": LOAN["labels"] | {"part": "part"}}}
    first = loans[loans["part"] == "test"].groupby("customer")["granted"].min()
    later = sales["time"] >= first.reindex(sales["customer"]).to_numpy()
    assert (later & (sales["time"] < "2024-03-01")).sum() > 50
    fitted, before = results(tmp_path / "a", {"loans.csv": loans}, targets)
    changed = sales.assign(amount=sales["amount"].mask(later, 999.0), product=sales["product"].mask(later, 8))
    fitted_again, after = results(tmp_path / "b", {"loans.csv": loans, "sales.parquet": changed}, targets)
    assert fitted == fitted_again
    ours, theirs = (each["loan"].drop_duplicates("entity").filter(like="score") for each in (before, after))
    np.testing.assert_allclose(ours, theirs, rtol=1e-5)

    home = Home(tmp_path / "a/home")
    [careful] = home.store.glob("pretrain/[!.]*")
    careless = run_here(home, shop_config(tmp_path / "a", targets={}), "pretrain")["pretrain"].path
    run_here(home, shop_config(tmp_path / "a", f"pretrain.from={careful}", targets=targets), "prepare")
    with pytest.raises(MismatchError, match="a test example whose future begins"):
        run_here(home, shop_config(tmp_path / "a", f"pretrain.from={careless}", targets=targets), "prepare")
