"""A table with all that a feature can depend on: ties, a busy shop, payees, a side table, gaps and late reports."""

from datetime import datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from support.tables import SMALL
from txnflow.config.loading import parse_config

START = datetime(2024, 1, 1)
LIVE = START + timedelta(days=150)


def transfers(count=4000):
    """The events in a file's order, and when each fraud was reported."""
    random = np.random.default_rng(0)
    hours = np.sort(random.integers(160 * 6, size=count) * 4 + random.choice([0, 0, 0.5], count))
    events, reports = [], {}
    for number, hour in enumerate(hours.tolist()):
        time, is_fraud = START + timedelta(hours=hour), random.random() < 0.06
        events.append(
            {
                "id": number,
                "card": f"card{min(random.zipf(1.2), random.integers(1, 40 + int(hour) // 60))}",
                "time": time.isoformat(),
                "amount": None if random.random() < 0.05 else round(random.lognormal(3 + 2 * is_fraud), 2),
                "shop": random.choice([None, "007", "big", f"s{random.integers(99)}"], p=[0.05, 0.05, 0.6, 0.3]),
                "payee": f"card{random.integers(1, 120)}" if random.random() < 0.5 else None,
                "note": f"n{random.integers(3)}",
                "fraud": int(is_fraud),
            }
        )
        if is_fraud:
            reports[number] = time + timedelta(days=int(random.choice([0, 1, 3, 20, 50, 70])))
    return pa.Table.from_pylist(events).to_pylist(), reports


def transfers_config(folder, *overrides):
    events, _ = transfers()
    pq.write_table(pa.Table.from_pylist(events), folder / "transfers.parquet")
    limits = [
        {"card": f"card{card}", "since": START + timedelta(days=day), "limit": 100.0 * card + day, "tier": f"t{day}"}
        for card in range(1, 30)
        for day in (0, 80, 155)
    ]
    pq.write_table(pa.Table.from_pylist(limits), folder / "limits.parquet")
    data = {"path": "transfers.parquet", "id": "id", "entity": "card", "time": "time", "timezone": "Europe/Berlin"}
    data |= {"amount": "amount", "categorical": ["shop", "tier"], "counterparties": ["shop", "payee"]}
    data |= {"label": "fraud", "label_delay": "3d", "attributes": {"numeric": ["limit"]}}
    data["joins"] = [{"path": "limits.parquet", "key": "card", "valid_from": "since"}]
    return parse_config(SMALL | {"name": "transfers", "data": data}, overrides, folder=folder)
