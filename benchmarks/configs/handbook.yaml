# The Fraud Detection Handbook's first fold and protocol, fitted on all earlier labels.
name: handbook
data:
  path: ../data/handbook.parquet
  id: TRANSACTION_ID
  entity: CUSTOMER_ID
  time: TX_DATETIME
  amount: TX_AMOUNT
  counterparties: TERMINAL_ID
  label: TX_FRAUD
  as_of: 2019-01-01               # every label is final
split: {validation_start: 2018-07-18, test_start: 2018-08-08, test_end: 2018-08-15}
evaluate:
  exclude_compromised: 14d        # the book leaves out cards that are already known to be compromised
study: {label_shares: 1, controls: []}
