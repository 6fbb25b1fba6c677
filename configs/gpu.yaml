# A starting point for one or more GPUs and tens of millions of events. These values are not tuned: compare
# some on your own data with `txnflow study`. docs/config.md lists every setting.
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
  size: small                       # width 256, 8 blocks, windows of 128 events

pretrain:
  steps: 20000
  batch_size: 128                   # global: the same result on any number of workers, within rounding
  lr: 0.003
  muon_lr: 0.005
  eval_every: 1000
finetune:
  steps: 5000                       # an upper bound: it stops when validation stops improving
  batch_size: 128
  lr: 0.003                         # the head's; the backbone gets backbone_lr_ratio of it
  eval_every: 250

runtime:
  device: cuda
  workers: 1                        # one per GPU
  memory_limit: 16GB
  checkpoint_every: 5min
