# A table that is three months old when the test starts. harder_tables.py makes it.
name: online-retail-young
data:
  path: ../../derived/online_retail_young.parquet
  entity: CustomerID
  time: InvoiceDate
  amount: Amount
  numeric: [Quantity, UnitPrice]
  categorical: [StockCode, Country]
  on_bad_rows: skip
targets:
  churn: {aggregate: count, at_most: 0, horizon: 28d, active_within: 35d}
  spend: {aggregate: sum, column: Amount, horizon: 28d, active_within: 35d}
split: {validation_start: 2011-09-16, test_start: 2011-10-14, test_end: 2011-10-15}
study: {label_shares: 1, controls: []}
