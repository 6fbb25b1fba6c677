# For a laptop or a few cores, and up to a few million events. Copy it and name your own columns, or let
# `txnflow init DATA` write the data section. docs/config.md lists every setting.
name: cards

data:
  path: payments.parquet            # a file, folder or glob, relative to this file
  id: transaction_id
  entity: customer
  time: time
  amount: amount
  categorical: [category, channel, country]
  counterparties: [merchant]
  label: is_fraud
  label_delay: 7d                   # how long until a label can be trusted

split:                              # lengths roll forward with the data, so this config can be scheduled
  validation: 14d
  test: 14d

model:
  size: tiny                        # width 64, 3 blocks, windows of 64 events for fraud

runtime:
  device: cpu
  memory_limit: 4GB                 # reading and sorting spill to disk beyond this
