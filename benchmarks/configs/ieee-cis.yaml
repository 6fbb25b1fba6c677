# Real online card payments. The entity is a group of cards, and the C and D columns are the makers' own features.
name: ieee-cis
data:
  path: ../data/ieee_cis.parquet
  entity: card1
  time: TransactionDT
  time_format: s
  amount: TransactionAmt
  numeric: [C1, C2, C3, C4, C5, D1, D2, D3, D5]
  categorical: [ProductCD, card2, addr1, P_emaildomain, R_emaildomain, id_12, DeviceType, DeviceInfo]
  counterparties: [addr1, P_emaildomain, DeviceInfo]
  label: isFraud
  label_delay: 2d                 # the table covers only 22 days
  as_of: 9000000                  # every label is final
split: {validation_start: 1123200, test_start: 1555200}    # days 13 and 18
study: {label_shares: [0.1, 1], controls: [scratch]}
