"""The table and config that the benchmarks share."""

from pathlib import Path
from typing import Any

import yaml

from txnflow.onboarding.simulator import simulate


def simulated_config(folder: Path, events: int, **options: Any) -> Path:
    """Write a simulated table, unless it is there, and a config with default settings and eight fields."""
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "payments.parquet").exists():
        simulate(folder / "payments.parquet", events, **options)
    data = {
        "path": "payments.parquet",
        "id": "transaction_id",
        "entity": "customer",
        "time": "time",
        "amount": "amount",
        "categorical": ["category", "channel", "country", "merchant"],
        "counterparties": ["merchant"],
        "label": "is_fraud",
    }
    (folder / "config.yaml").write_text(yaml.safe_dump({"name": "benchmark", "data": data}))
    return folder / "config.yaml"
