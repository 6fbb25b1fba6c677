"""A small simulated table, and a config that trains on it in seconds."""

from pathlib import Path

import yaml

from txnflow.config import load_config
from txnflow.onboarding.simulator import simulate

SMALL = {
    "name": "small",
    "data": {
        "path": "payments.parquet",
        "id": "transaction_id",
        "entity": "customer",
        "time": "time",
        "amount": "amount",
        "categorical": ["category", "channel", "country"],
        "counterparties": ["merchant"],
        "label": "is_fraud",
        "label_delay": "7d",
    },
    "split": {"validation": "20d", "test": "20d"},
    "model": {
        "width": 16,
        "blocks": ["conv", "attention"],
        "heads": 2,
        "kv_heads": 1,
        "mlp_width": 32,
        "window": 16,
    },
    "pretrain": {"steps": 20, "batch_size": 8, "eval_every": 10},
    "finetune": {
        "steps": 20,
        "batch_size": 8,
        "eval_every": 10,
        "head_width": 16,
        "backbone_lr_ratio": 1,
    },
    "evaluate": {"gbdt": {"max_trees": 20}, "resamples": 20},
    "runtime": {"device": "cpu", "threads": 1, "checkpoint_every": 10},
}


def small_config_file(folder: Path) -> Path:
    """Write payments.parquet, unless it is there, and config.yaml."""
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "payments.parquet").exists():
        simulate(folder / "payments.parquet", 3000)
    (folder / "config.yaml").write_text(yaml.safe_dump(SMALL))
    return folder / "config.yaml"


def small_config(folder: Path, *overrides: str):
    return load_config(small_config_file(folder), overrides)
