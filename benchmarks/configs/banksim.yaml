# BankSim, with all of its labels and with those of 5% of its customers.
name: banksim
data:
  path: ../data/banksim.csv.gz
  entity: customer
  time: step
  time_format: day
  amount: amount
  categorical: [category, merchant, age, gender]
  counterparties: merchant
  label: fraud
  as_of: 365                      # every label is final
split: {validation_start: 123, test_start: 144, test_end: 180}
study: {label_shares: [0.05, 1], controls: [scratch]}
