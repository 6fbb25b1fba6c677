"""Running stages in the test's own process, which is much quicker than in a child."""

import signal
from contextlib import contextmanager

from txnflow.pipeline.plan import execute, plan_stage
from txnflow.store.graph import graph, stages_up_to
from txnflow.store.job import STOP_SIGNALS

STAGES = ("ingest", "prepare", "pretrain", "finetune", "baseline", "evaluate", "report")


@contextmanager
def own_signal_handlers():
    """A training stage takes over the signals of its process."""
    before = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def run_here(home, config, until="report", on_live=None):
    """Each stage's StageResult, reused from the home's store where it can be."""
    results = {}
    for node in graph(config):
        if not node.skipped and node.stage.name in stages_up_to(until):
            plan = plan_stage(home, config, node.name, {name: result.path for name, result in results.items()})
            with own_signal_handlers():
                results[node.name] = execute(plan, on_live)
    return results
