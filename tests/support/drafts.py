"""Small tables of payments, and what `init` makes of them."""

import csv
import random
from datetime import datetime, timedelta

import pyarrow as pa
import pyarrow.parquet as pq

from txnflow.config import load_config
from txnflow.onboarding.check import check_data
from txnflow.onboarding.init import draft_config

FIRST = datetime(2025, 1, 6, 7, 23, 7)


def moment(index):
    return FIRST + timedelta(seconds=index * 35_317)


def payments(columns, count=120, without=()):
    """Rows with a customer and a time, and the `columns(index, draw)`."""
    draw = random.Random(0)
    rows = [{"customer": f"C{i % 7}", "timestamp": moment(i), **columns(i, draw)} for i in range(count)]
    return [{name: value for name, value in row.items() if name not in without} for row in rows]


def save(path, rows):
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    else:
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    return path


def init(path, *overrides):
    return draft_config(str(path), path.parent, ["runtime.threads=1", *overrides])


def drafted(tmp_path, rows, *overrides, name="t.csv"):
    """The draft, which must account for every column and mark each guess."""
    draft = init(save(tmp_path / name, rows), *overrides)
    assert {*draft.columns()} ^ {*draft.left_out} == {*rows[0]}
    assert draft.text().count("# GUESS: ") == len(draft.guesses)
    return draft


def checked(tmp_path, draft):
    (tmp_path / "c.yaml").write_text(draft.text())
    return check_data(load_config(tmp_path / "c.yaml", ["runtime.threads=1"]))
