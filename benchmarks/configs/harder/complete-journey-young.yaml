# A table that is three months old when the test starts. harder_tables.py makes it.
name: complete-journey-young
data:
  path: ../../derived/complete_journey_young.parquet
  entity: household_id
  time: transaction_timestamp
  amount: sales_value
  numeric: [quantity, retail_disc, coupon_disc]
  categorical: [department, product_category, brand]
  joins: [{path: ../../data/complete_journey/products.parquet, key: product_id}]
targets:
  churn: {aggregate: count, at_most: 0, horizon: 28d, active_within: 84d}
  spend: {aggregate: sum, column: sales_value, horizon: 28d, active_within: 84d}
split: {validation_start: 2017-10-08, test_start: 2017-11-05, test_end: 2017-12-04}
study: {label_shares: 1, controls: []}
