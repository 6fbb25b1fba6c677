# A city council's purchase-card payments, each with a ledger category.
name: birmingham
data:
  path: ../data/birmingham_cards.parquet
  id: id
  entity: card
  time: date
  amount: amount
  counterparties: [merchant]
  text: [merchant]
  as_of: 2018-06-01
targets:
  category: {event_label: category_code, label_delay: 7d, metric: accuracy}
split: {validation_start: 2017-04-01, test_start: 2017-07-01}
study: {seeds: 1, label_shares: [1], controls: []}
