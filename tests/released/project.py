"""The project that `record.py` has a release build: simulated tables, configs, runs and a server's state."""

import csv
import json
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

import txnflow

SHARED_SETTINGS = """\
model: {width: 8, blocks: [conv, attention], heads: 2, kv_heads: 1, mlp_width: 16, window: 16}
pretrain: {steps: 20, batch_size: 8, eval_every: 10, dropout: 0.1}
finetune: {steps: 40, batch_size: 8, eval_every: 20, head_width: 4, members: 2}
runtime: {device: cpu, threads: 1, checkpoint_every: 40, keep_checkpoints: 2}
"""
CARDS = """\
name: cards
data:
  path: payments.csv
  id: transaction_id
  entity: customer
  time: time
  amount: amount
  categorical: [category, channel, country, region]
  counterparties: [merchant]
  attributes: {numeric: [credit_limit]}
  joins:
    - {path: merchants.csv, key: merchant}
    - {path: limits.csv, key: {customer: holder}, valid_from: since}
  label: is_fraud
split: {validation: 20d, test: 20d}
targets:
  churn: {aggregate: count, horizon: 7d, at_most: 0}
evaluate: {resamples: 20, gbdt: {max_trees: 20}, alert_rate: 0.1, incumbent: vendor_score, slices: [country]}
promotion: {enabled: true}
study: {seeds: 1, label_shares: [1], controls: []}
"""
SHOP = """\
name: shop
data:
  path: payments.csv
  id: transaction_id
  entity: customer
  time: time
  amount: amount
  categorical: [category, channel, region]
  attributes: {numeric: [credit_limit]}
  joins:
    - {path: merchants.csv, key: merchant}
    - {path: limits.csv, key: {customer: holder}, valid_from: since}
split: {validation: 20d, test: 20d}
targets:
  spend: {aggregate: sum, column: amount, horizon: 7d, metric: mae}
  default:
    labels: {path: loans.csv, label: status, cutoff: granted}
    label_values: {positive: [bad], negative: [good]}
    numeric: [size]
    categorical: [purpose]
  segment:
    labels: {path: segments.csv, label: segment, static: true}
evaluate: {resamples: 20, gbdt: {max_trees: 20}}
"""
BAD_INPUTS = {
    "twice.csv": "transaction_id,customer,time\n1,a,2025-01-13\n1,b,2025-01-14\n",
    "dates.csv": "transaction_id,customer,time\n1,a,03/04/2025\n",
    "numbers.csv": 'transaction_id,customer,time,amount\n1,a,2025-01-13,"1,234"\n',
    "bare.yaml": "data: {path: twice.csv, id: transaction_id, entity: customer, time: time}\n",
    "damaged/manifest.json": "{",
    "newer/manifest.json": '{"format": 1000}',
}
FRAUD_ONLY = "--set targets.churn=null"
FINISHED_RUNS = {
    "champion": "retrain cards.yaml",
    # The negative margin lets it replace the first champion, after a real comparison.
    "pinned": "retrain cards.yaml --set pretrain.from=cards@champion --set finetune.lr=0.02 "
    "--set evaluate.costs.review=5 --set promotion.margin=-0.9 --set promotion.min_frauds=2",
    "label_file": "run cards.yaml --set 'data.label_file={path: frauds.csv, id: transaction_id}' "
    f"--set pretrain.steps=0 --set evaluate.fresh=true --set name=listed {FRAUD_ONLY}",
    "targets": "run shop.yaml",
    "unlabelled": "run shop.yaml --set name=backbone "
    "--set targets.spend=null --set targets.default=null --set targets.segment=null",
    "study": "study cards.yaml",
}
LONG_FINETUNE = "--set finetune.steps=200 --set finetune.eval_every=100 --set name=long"
# The stage in which each run is stopped, and its command.
STOPPED_RUNS = {
    "stopped_in_pretrain": (
        "pretrain",
        f"run cards.yaml --set pretrain.steps=200 --set pretrain.eval_every=100 --set name=long {FRAUD_ONLY}",
    ),
    "stopped_in_target": (
        "finetune.spend",
        f"run shop.yaml {LONG_FINETUNE} --set targets.default=null --set targets.segment=null",
    ),
    "stopped": ("finetune", f"run cards.yaml {LONG_FINETUNE} {FRAUD_ONLY}"),
}
SERVED_MODEL = "cards@champion"
# Of the last events, the server scores the first half before its state is stored.
LIVE_EVENTS = 40


def write_tables():
    from txnflow.onboarding.simulator import simulate

    simulate(Path("payments.csv"), 2000, customers=150, label_file=Path("frauds.csv"))
    rng = np.random.default_rng(0)
    payments = pd.read_csv("payments.csv")
    payments["vendor_score"] = (payments["is_fraud"] + rng.normal(size=len(payments))).round(2)
    payments.to_csv("payments.csv", index=False)

    merchants = sorted(payments["merchant"].unique())
    regions = rng.choice(["north", "south", "east"], len(merchants))
    pd.DataFrame({"merchant": merchants, "region": regions}).to_csv("merchants.csv", index=False)

    customers = sorted(payments["customer"].unique())
    limits = [
        pd.DataFrame({"holder": customers, "since": since, "credit_limit": rng.integers(1, 9, len(customers)) * 500})
        for since in ("2024-01-01", "2025-03-01")
    ]
    pd.concat(limits).to_csv("limits.csv", index=False)

    loans = pd.DataFrame({"customer": customers * 3})
    loans["granted"] = pd.Timestamp("2025-01-10") + pd.to_timedelta(rng.integers(105, size=len(loans)), "D")
    loans["size"] = rng.integers(1, 9, len(loans))
    loans["purpose"] = rng.choice(["car", "home"], len(loans))
    loans["status"] = np.where(loans["size"] + rng.normal(scale=2, size=len(loans)) > 6, "bad", "good")
    loans = loans.drop_duplicates(["customer", "granted"])
    loans.to_csv("loans.csv", index=False)
    loans.drop(columns="status").tail(40).to_csv("applications.csv", index=False)

    mean_amounts = payments.groupby("customer")["amount"].mean()
    pd.qcut(mean_amounts, 3, ["saver", "regular", "spender"]).rename("segment").to_csv("segments.csv")


def start(line):
    return subprocess.Popen([sys.executable, "-m", "txnflow", *shlex.split(line), "--json"], stdout=subprocess.PIPE)


def finish(line):
    process = start(line)
    answer = json.load(process.stdout)
    assert process.wait() == 0, answer
    return answer


def stop_after_a_checkpoint(stage, line):
    def checkpoints():
        return set(Path(".txnflow/store").glob(f"{stage.partition('.')[0]}*/*/checkpoints/step-*"))

    earlier_checkpoints = checkpoints()
    process = start(line)
    while checkpoints() <= earlier_checkpoints:
        assert process.poll() is None, f"{line} ended before a checkpoint"
        time.sleep(0.01)
    process.send_signal(signal.SIGTERM)
    answer = json.load(process.stdout)
    process.wait()
    assert answer["stages"][stage]["status"] == "stopped", answer
    return answer


def payment_rows():
    with Path("payments.csv").open() as file:
        return list(csv.DictReader(file))


def live_events():
    """The last payments as a server gets them, without their labels."""
    return [{key: value for key, value in row.items() if key != "is_fraud"} for row in payment_rows()[-LIVE_EVENTS:]]


def serve():
    """Leaves a state with a history, scored events, a shadow model's scores and a reported fraud."""
    events = live_events()[: LIVE_EVENTS // 2]
    with txnflow.Scorer(SERVED_MODEL, history=payment_rows()[:-LIVE_EVENTS], shadow="cards@v1") as scorer:
        answers = scorer.score(events, reasons=2)
        scorer.label([{"id": event["transaction_id"], "label": 1, "known_at": event["time"]} for event in events[:5]])
    return answers


def build():
    """Fills the working folder, and returns what each command and the server answered."""
    write_tables()
    texts = BAD_INPUTS | {"cards.yaml": CARDS + SHARED_SETTINGS, "shop.yaml": SHOP + SHARED_SETTINGS}
    for name, text in texts.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    answers = {name: finish(line) for name, line in FINISHED_RUNS.items()}
    answers |= {name: stop_after_a_checkpoint(stage, line) for name, (stage, line) in STOPPED_RUNS.items()}
    return answers, serve()
