name: small
seed: 0
data:
  path: /srv/fraud/payments.parquet
  id: transaction_id
  entity:
  - customer
  time:
  - time
  time_format: null
  timezone: null
  amount: amount
  numeric: []
  categorical:
  - category
  - channel
  - country
  counterparties:
  - merchant
  label: is_fraud
  label_values: null
  label_file: null
  label_delay: 7d
  as_of: null
  on_bad_rows: error
  decimal: null
  delimiter: null
  encoding: null
  sheet: null
split:
  labels_from: null
  validation_start: null
  test_start: null
  test_end: null
  validation: 20d
  test: 20d
  label_share: 1.0
features:
  bins: 4
  max_categories: 1000
  min_count: 10
  hash_buckets: 2
  context_windows:
  - 1d
  - 7d
  - 30d
model:
  size: tiny
  width: 8
  blocks:
  - conv
  - attention
  heads: 2
  kv_heads: 1
  mlp_width: 8
  window: 16
  lookback: 60d
pretrain:
  steps: 20
  epochs: null
  batch_size: 8
  optimizer: adamw
  lr: 0.003
  muon_lr: 0.01
  betas:
  - 0.9
  - 0.95
  weight_decay: 0.1
  warmup_ratio: 0.05
  warmup_steps: null
  schedule: cosine
  min_lr_ratio: 0.1
  warmdown_ratio: 0.2
  clip_norm: 1.0
  dropout: 0.0
  weight_averaging: 0.0
  freeze: []
  precision: auto
  loss_scale: dynamic
  fp32_modules: []
  eval_every: 10
  eval_batches: 20
  train_eval_batches: 8
  plateau:
    action: stop
    patience: 4
    min_delta: 0.0
    factor: 2
    max_actions: 3
  from: null
  max_classes: 128
finetune:
  steps: 60
  epochs: null
  batch_size: 8
  optimizer: adamw
  lr: 0.01
  muon_lr: 0.01
  betas:
  - 0.9
  - 0.95
  weight_decay: 0.1
  warmup_ratio: 0.05
  warmup_steps: null
  schedule: cosine
  min_lr_ratio: 0.1
  warmdown_ratio: 0.2
  clip_norm: 1.0
  dropout: 0.0
  weight_averaging: 0.98
  freeze: []
  precision: auto
  loss_scale: dynamic
  fp32_modules: []
  eval_every: 30
  eval_batches: 150
  train_eval_batches: 8
  plateau:
    action: stop
    patience: 4
    min_delta: 0.0
    factor: 2
    max_actions: 3
  backbone_lr_ratio: 1.0
  head_dropout: 0.2
  fraud_share: 0.25
  head_width: 4
evaluate:
  gbdt:
    max_rows: 400000
    max_trees: 12
  alert_rate: null
  false_positive_rates:
  - 0.001
  - 0.01
  alerts_per_day: 100
  exclude_compromised: null
  resamples: 500
promotion:
  enabled: false
  margin: 0.0
  confidence: 0.95
  min_frauds: 10
study:
  folds: 1
  fold_step: null
  seeds: 3
  label_shares:
  - 0.1
  - 1.0
  controls:
  - scratch
  - frozen
  grid: {}
  choose_by: shipped
runtime:
  device: cpu
  workers: 1
  threads: 1
  memory_limit: 4GB
  micro_batch: auto
  accumulation: null
  deterministic: strict
  compile: auto
  checkpoint_every: 10
  checkpoints_per_epoch: null
  keep_checkpoints: 3
  log_every: 30
  diagnostics_every: 0
  retries: 2
tracking:
  uri: null
  experiment: null
  run_name: null
  wandb_project: txnflow
