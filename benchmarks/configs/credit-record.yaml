# Monthly states of credit accounts: which will be 30 days late within a year.
name: credit-record
data:
  path: ../data/credit_record.parquet
  entity: ID
  time: date
  categorical: STATUS
  as_of: 2020-01-31
targets:
  arrears:
    aggregate: count
    where: {STATUS: [1, 2, 3, 4, 5]}
    at_least: 1
    horizon: 360d
    every: 180d
    active_within: 30d
split: {validation_start: 2018-02-10, test_start: 2019-02-05, test_end: 2019-02-06}
study: {label_shares: [0.1, 1], controls: [scratch]}
