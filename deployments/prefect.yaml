# Retraining and batch scoring on a work pool of your own Prefect server. See docs/guides/retrain-every-night.md.
#
#   export TXNFLOW_PROJECT=/srv/fraud     # an absolute path on the worker, with config.yaml and the data
#   mkdir $TXNFLOW_PROJECT/.txnflow       # there too: a deployed flow refuses a home that is not there
#   prefect deploy --prefect-file deployments/prefect.yaml --all
#
# The worker needs txnflow installed: no code is uploaded. Relative paths below start at TXNFLOW_PROJECT.
# For workers whose disks do not last, use `txnflow deploy` instead.
name: txnflow

pull:
  - prefect.deployments.steps.set_working_directory:
      directory: "{{ $TXNFLOW_PROJECT }}"

deployments:
  - name: nightly
    entrypoint: txnflow.flows.retraining.retrain
    description: Trains a new model if the data has changed, and compares it with the champion.
    work_pool: {name: txnflow}
    schedules:
      - {cron: "0 2 * * *", timezone: UTC}
    # Set no concurrency_limit: Prefect ends a run that loses its lease. A tick during another ends as Busy.
    parameters:
      config: config.yaml
      home: .txnflow

  - name: daily
    entrypoint: txnflow.flows.scoring.score
    description: Scores each event once with the champion, up to the end of yesterday.
    work_pool: {name: txnflow}
    schedules:
      - {cron: "0 6 * * *", timezone: UTC}
    parameters:
      data: events                        # the folder that the config reads, with a new file every day
      since: "{yesterday}"                # where the first run begins; later runs make up for what was missed
      model: txnflow@champion             # the config's name, then an alias
      output: scores/{yesterday}.parquet
      home: .txnflow

  - name: weekly
    entrypoint: txnflow.flows.scoring.monitor
    description: Checks the last three weeks against the champion's test.
    work_pool: {name: txnflow}
    schedules:
      - {cron: "0 7 * * 1", timezone: UTC}
    parameters:
      data: events
      since: "{21 days ago}"              # longer than the label delay, so that some labels are mature
      model: txnflow@champion
      output: monitoring/{today}.html
      home: .txnflow
