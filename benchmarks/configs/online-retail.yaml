# A gift seller's invoice lines.
name: online-retail
data:
  path: ../data/online_retail.parquet
  entity: CustomerID
  time: InvoiceDate
  amount: Amount
  numeric: [Quantity, UnitPrice]
  categorical: [StockCode, Country]
  on_bad_rows: skip               # a quarter of the lines have no customer
targets:
  churn: {aggregate: count, at_most: 0, horizon: 28d, active_within: 84d}
  spend: {aggregate: sum, column: Amount, horizon: 28d, active_within: 84d}
split: {validation_start: 2011-09-16, test_start: 2011-10-14, test_end: 2011-11-12}
study: {label_shares: [0.1, 1], controls: [scratch]}
