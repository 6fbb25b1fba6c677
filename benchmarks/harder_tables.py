"""Cut young tables and an ageing cohort out of the public ones, for the configs in configs/harder/."""

from pathlib import Path

import duckdb

DATA = Path(__file__).parent / "data"
DERIVED = Path(__file__).parent / "derived"
ONLINE_RETAIL = DATA / "online_retail.parquet"
COMPLETE_JOURNEY = DATA / "complete_journey" / "transactions.parquet"
TABLES = {
    "online_retail_young": (ONLINE_RETAIL, "FROM source WHERE InvoiceDate >= '2011-07-14'"),
    "complete_journey_young": (COMPLETE_JOURNEY, "FROM source WHERE transaction_timestamp >= '2017-08-05'"),
    "online_retail_cohort": (
        ONLINE_RETAIL,
        "FROM source WHERE CustomerID IN (SELECT CustomerID FROM source WHERE InvoiceDate < '2011-03-01')",
    ),
}


def main() -> None:
    DERIVED.mkdir(exist_ok=True)
    with duckdb.connect(config={"threads": 1}) as con:
        con.execute("SET TimeZone = 'UTC'")
        for name, (source, query) in TABLES.items():
            rows = con.read_parquet(str(source), file_row_number=True).query("source", query)
            path = DERIVED / f"{name}.parquet"
            rows.order("file_row_number").select("* EXCLUDE file_row_number").write_parquet(str(path))
            print(path)


if __name__ == "__main__":
    main()
