# What `txnflow run` does when it is given no config. The simulated table is written into the home, with a
# copy of this file beside it to start from. docs/config.md lists every setting.
name: demo

data:
  path: payments.parquet            # relative to this file
  id: transaction_id
  entity: customer                  # whose history an event belongs to; never an input
  time: time
  amount: amount                    # a numeric field, which also weighs the money caught
  categorical: [category, channel, country]
  counterparties: [merchant]        # gets features of its recent events and known frauds
  label: is_fraud
  label_delay: 7d                   # no label is used until a week after its event

targets:                            # further questions for the same backbone
  spend: {aggregate: sum, column: amount, horizon: 14d}

split:                              # lengths, counted back from the last label that can be trusted
  validation: 18d
  test: 18d

model:
  size: tiny

pretrain:
  steps: 400
finetune:
  steps: 400

evaluate:
  alerts_per_day: 15                # how many customers the team can review in a day
