"""Card payments with a label for each: a category that keywords and habits tell, a dispute, and a fee."""

import numpy as np
import pandas as pd
import yaml

from support.tables import SMALL
from txnflow.config import load_config

TRADES = [
    "bakery",
    "books",
    "cinema",
    "dentist",
    "florist",
    "garage",
    "hotel",
    "laundry",
    "museum",
    "pharmacy",
    "plumber",
    "railway",
    "tailor",
    "vet",
]
TEST_START = pd.Timestamp("2024-05-15")
CATEGORY = {"event_label": "category", "label_delay": "3d", "metric": "accuracy"}
DISPUTED = {"event_label": "outcome", "label_values": {"positive": ["disputed"], "negative": ["paid"]}}
FEE = {"event_label": "fee"}
LEDGER = {name: SMALL[name] for name in ("model", "pretrain", "runtime")} | {
    "name": "ledger",
    "data": {
        "path": "payments.parquet",
        "id": "id",
        "entity": "card",
        "time": "date",
        "amount": "amount",
        "counterparties": ["merchant"],
        "text": ["merchant"],
        "as_of": "2024-08-01",
    },
    "split": {"validation_start": "2024-04-15", "test_start": "2024-05-15"},
    "finetune": {"steps": 60, "batch_size": 32, "eval_every": 30, "head_width": 16},
    "evaluate": {"gbdt": {"max_trees": 30}, "resamples": 30},
    "targets": {"category": CATEGORY},
}


def ledger_table(rows=2400, cards=40):
    """A third of the payments are at a new merchant, and a third at the market, where each card has its own habit."""
    rng = np.random.default_rng(0)
    card = rng.integers(cards, size=rows)
    place = rng.integers(3, size=rows)
    trade = np.array(TRADES)[np.where(place == 0, card % len(TRADES), rng.integers(len(TRADES), size=rows))]
    branch = np.where(place == 1, rng.integers(2, size=rows), rng.integers(10**6, size=rows))
    amount = rng.lognormal(3, 0.7, rows).round(2)
    is_disputed = rng.random(rows) < np.where(card < cards // 4, 0.7, 0.05)
    table = pd.DataFrame(
        {
            "card": [f"c{number:02}" for number in card],
            "date": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(170, size=rows), "D"),
            "merchant": np.where(place == 0, "market", [f"{a} no {b}" for a, b in zip(trade, branch, strict=True)]),
            "amount": amount,
            "category": np.where(rng.random(rows) < 0.1, rng.choice(TRADES, rows), trade),
            "outcome": np.where(is_disputed, "disputed", "paid"),
            "fee": (amount * (1 + card % 4) / 20 + rng.normal(0, 0.3, rows)).round(2),
            "fraud": (rng.random(rows) < np.where(card % 10 == 0, 0.4, 0.02)).astype(int),
        }
    )
    table.loc[rng.random(rows) < 0.05, ["category", "outcome", "fee"]] = None
    return table.sort_values("date", ignore_index=True, kind="stable").rename_axis("id").reset_index()


def ledger_config(folder, *overrides, table=None, **sections):
    """Writes the table, unless it is there, and config.yaml."""
    folder.mkdir(parents=True, exist_ok=True)
    if table is not None or not (folder / "payments.parquet").exists():
        (ledger_table() if table is None else table).to_parquet(folder / "payments.parquet", index=False)
    (folder / "config.yaml").write_text(yaml.safe_dump(LEDGER | sections, sort_keys=False))
    return load_config(folder / "config.yaml", overrides)
