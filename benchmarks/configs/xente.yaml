# Real mobile payments, with fewer than 200 frauds.
name: xente
data:
  path: ../data/xente.parquet
  id: TransactionId
  entity: CustomerId
  time: TransactionStartTime
  amount: Value
  numeric: Amount
  categorical: [ProviderId, ProductId, ProductCategory, ChannelId, PricingStrategy]
  counterparties: ProductId
  label: FraudResult
  label_delay: 3d
  as_of: 2019-06-01               # every label is final
split: {validation_start: 2018-12-31, test_start: 2019-01-21}
study: {label_shares: [0.1, 1], controls: [scratch]}
