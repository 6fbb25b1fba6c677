# A grocer's line items: who stops coming, what they spend, who redeems a coupon, and their age group.
name: complete-journey
data:
  path: ../data/complete_journey/transactions.parquet
  entity: household_id
  time: transaction_timestamp
  amount: sales_value
  numeric: [quantity, retail_disc, coupon_disc]
  categorical: [department, product_category, brand]
  joins: [{path: ../data/complete_journey/products.parquet, key: product_id}]
targets:
  churn: {aggregate: count, at_most: 0, horizon: 28d, active_within: 84d}
  spend: {aggregate: sum, column: sales_value, horizon: 28d, active_within: 84d}
  response:
    labels: {path: ../data/complete_journey/campaigns.parquet, label: redeemed, cutoff: start_date, part: part}
    categorical: campaign_type
  age:
    labels: {path: ../data/complete_journey/demographics.parquet, label: age, static: true}
split: {validation_start: 2017-10-08, test_start: 2017-11-05, test_end: 2017-12-04}
study: {label_shares: [0.1, 1], controls: [scratch]}
