# A bank's loans, each with its account's events until it was granted.
name: berka
data:
  path: ../data/berka/trans.parquet
  id: trans_id
  entity: account_id
  time: date
  amount: amount
  numeric: balance
  categorical: [type, operation, k_symbol]
targets:
  default:
    labels: {path: ../data/berka/loans.parquet, label: status, cutoff: date, part: part}
    label_values: {positive: [B, D], negative: [A, C]}
    numeric: [amount, duration, payments]
split: {validation_start: 1996-07-01, test_start: 1997-01-01}
study: {label_shares: 1, controls: [scratch]}    # a tenth of its labels would hold three bad loans
