# Simulated card payments, in which one label follows the order of events.
name: order-patterns
data:
  path: ../data/order_patterns/transactions.parquet
  entity: client_id
  time: ts
  amount: amount
  numeric: installments
  categorical: [mcc_group, channel, is_online, is_international, declined, is_cash_advance]
targets:
  default:
    labels: &file {path: ../data/order_patterns/labels.parquet, label: y_default, cutoff: snapshot_date, part: part}
  pattern:
    labels: {<<: *file, label: y_seq}
  churn:
    labels: {<<: *file, label: y_churn}
split: {validation_start: 2025-08-01, test_start: 2025-10-01}
study: {label_shares: [0.1, 1], controls: [scratch]}
