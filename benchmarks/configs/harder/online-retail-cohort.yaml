# The first three months' customers, however long they have been away. harder_tables.py makes the table.
name: online-retail-cohort
data:
  path: ../../derived/online_retail_cohort.parquet
  entity: CustomerID
  time: InvoiceDate
  amount: Amount
  numeric: [Quantity, UnitPrice]
  categorical: [StockCode, Country]
  on_bad_rows: skip
targets:
  churn: {aggregate: count, at_most: 0, horizon: 56d, active_within: 365d}
  spend: {aggregate: sum, column: Amount, horizon: 56d, active_within: 365d}
split: {validation_start: 2011-08-19, test_start: 2011-10-14, test_end: 2011-10-15}
study: {label_shares: 1, controls: []}
