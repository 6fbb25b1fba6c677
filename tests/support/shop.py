"""A small shop's sales, side tables and label files, in which the answers can be learnt."""

import numpy as np
import pandas as pd
import yaml

from support.tables import SMALL
from txnflow.config import load_config

START = pd.Timestamp("2024-01-01")
CHURN = {"aggregate": "count", "horizon": "14d", "at_most": 0}
SPEND = {"aggregate": "sum", "column": "amount", "horizon": "14d", "metric": "mae"}
LOAN = {"labels": {"path": "loans.csv", "label": "bad", "cutoff": "granted"}, "numeric": ["size"]}
SEGMENT = {"labels": {"path": "people.csv", "label": "segment", "static": True}}
SHOP = {name: SMALL[name] for name in ("model", "pretrain", "finetune", "runtime")} | {
    "name": "shop",
    "data": {
        "path": "sales.parquet",
        "id": "sale",
        "entity": "customer",
        "time": "time",
        "amount": "amount",
        "categorical": ["aisle"],
        "counterparties": ["product"],
        "attributes": {"numeric": ["limit"]},
        "joins": [
            {"path": "products.csv", "key": "product"},
            {"path": "limits.csv", "key": {"customer": "holder"}, "valid_from": "since"},
        ],
    },
    "split": {"validation_start": "2024-03-25", "test_start": "2024-04-22", "test_end": "2024-05-20"},
    "evaluate": {"gbdt": {"max_trees": 40}, "resamples": 30},
    "targets": {"churn": CHURN, "spend": SPEND, "loan": LOAN, "segment": SEGMENT},
}


def shop_tables(customers=200, days=150):
    """By file name. A customer's pace tells churn and loans, and their favourite aisle their segment."""
    rng = np.random.default_rng(0)
    names, pace = np.array([f"c{number:03}" for number in range(customers)]), rng.lognormal(-2.1, 0.9, customers)
    favourite, who = rng.integers(3, size=customers), np.repeat(np.arange(customers), rng.poisson(pace * days))
    product = np.where(rng.random(len(who)) < 0.7, favourite[who] * 3, 0) + rng.integers(3, size=len(who))
    hours = pd.to_timedelta(rng.integers(days * 4, size=len(who)) * 6, "h")  # so that some fall on a cutoff
    sales = pd.DataFrame({"customer": names[who], "time": START + hours, "product": product})
    sales = sales.sort_values("time", ignore_index=True).assign(amount=rng.lognormal(3, 0.5, len(who)).round(2))

    def some_day():
        return START + pd.to_timedelta(rng.integers(days - 10, size=customers), "D")

    loans = [{"customer": names, "granted": some_day(), "size": rng.integers(1, 9, customers)} for _ in range(2)]
    loans = pd.concat(map(pd.DataFrame, loans), ignore_index=True)
    limits = [{"holder": names, "since": since, "limit": rng.integers(1, 9, customers)} for since in (None, some_day())]
    return {
        "sales.parquet": sales.rename_axis("sale").reset_index(),
        "products.csv": pd.DataFrame({"product": range(9), "aisle": np.repeat(["food", "tools", "toys"], 3)}),
        "limits.csv": pd.concat([pd.DataFrame(each).astype({"since": "datetime64[s]"}) for each in limits]),
        "loans.csv": loans.assign(bad=np.where(loans["size"] + rng.normal(size=len(loans)) > 6, "yes", "no")),
        "people.csv": pd.DataFrame({"customer": names, "segment": np.array(["cook", "maker", "parent"])[favourite]}),
    }


def shop_config(folder, *overrides, tables=None, **sections):
    """Writes the tables, unless they are there, and config.yaml."""
    folder.mkdir(parents=True, exist_ok=True)
    if tables or not (folder / "sales.parquet").exists():
        for name, table in (tables or shop_tables()).items():
            (table.to_csv if name.endswith(".csv") else table.to_parquet)(folder / name, index=False)
    (folder / "config.yaml").write_text(yaml.safe_dump(SHOP | sections, sort_keys=False))
    return load_config(folder / "config.yaml", overrides)
