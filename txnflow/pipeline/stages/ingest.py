"""Ingest: read the user's table, side tables and label files into typed shards. No other stage reads them."""

from txnflow.data.database import connect
from txnflow.data.distributed_query import distributed_queries
from txnflow.data.ingest import ingest
from txnflow.store.executors import executor
from txnflow.store.job import Job, Outcome


def run(job: Job) -> Outcome:
    runtime = job.config.runtime
    job.reporter.progress(0, 1, "reading")
    with (
        connect(job.output / ".scratch", runtime.memory_bytes, runtime.threads) as con,
        executor(runtime) as tasks,
        distributed_queries(con, tasks, job.output, others=job.output.parent) as runner,
    ):
        result = ingest(runner, job.config, job.output)
    return Outcome(warnings=result.warnings, sources=result.checksums)
