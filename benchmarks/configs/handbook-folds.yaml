# The Handbook's four weekly folds, each fitted on one week of labels as in the book. Its last two days validate.
name: handbook-folds
data:
  path: ../data/handbook.parquet
  id: TRANSACTION_ID
  entity: CUSTOMER_ID
  time: TX_DATETIME
  amount: TX_AMOUNT
  counterparties: TERMINAL_ID
  label: TX_FRAUD
  as_of: 2019-01-01               # every label is final
split: {labels_from: 2018-08-15, validation_start: 2018-08-20, test_start: 2018-08-29, test_end: 2018-09-05}
evaluate:
  exclude_compromised: 14d        # the book leaves out cards that are already known to be compromised
study: {folds: 4, label_shares: 1, controls: []}
