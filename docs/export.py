"""Stands in for a warehouse in the tutorial: `python export.py 2025-01 2025-02` writes payments/MONTH.csv.

The payments are simulated, from January to June 2025, and the same every time.
"""

import sys
import tempfile
from pathlib import Path

import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from txnflow.onboarding.simulator import simulate

with tempfile.TemporaryDirectory() as scratch:
    simulate(Path(scratch, "payments.parquet"), 60_000, days=181)
    payments = pq.read_table(Path(scratch, "payments.parquet"))

Path("payments").mkdir(exist_ok=True)
for month in sys.argv[1:]:
    rows = payments.filter(pc.equal(pc.strftime(payments["time"], "%Y-%m"), month))
    pyarrow.csv.write_csv(rows, f"payments/{month}.csv")
    print(f"payments/{month}.csv: {len(rows):,} payments")
