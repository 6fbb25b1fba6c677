"""Searches whose stages run in the test's own process, without Prefect."""

from txnflow.errors import Stopped
from txnflow.pipeline.plan import execute
from txnflow.pipeline.runner import ensure_stage
from txnflow.pipeline.study.trials import prepare_data
from txnflow.pipeline.tuning.report import write_results
from txnflow.pipeline.tuning.state import describe_search
from txnflow.pipeline.tuning.tuner import Tuner
from txnflow.store.graph import graph


def _run_stage_here(run, node, stop_signal=lambda: None):
    def launch(plan, *_):
        def stop_if_asked(live):
            if number := stop_signal():
                raise Stopped(number)

        return execute(plan, stop_if_asked)

    ensure_stage(run, node, stop_signal=stop_signal, launch=launch)


def train_here(title, run, stop_signal):
    with run.working():
        for node in graph(run.config):
            _run_stage_here(run, node, stop_signal)


def finish_search(search, train=train_here):
    """Its JSON. The config needs `runtime.parallel: 1`, since torch's settings are those of the whole process."""
    with search.working():
        tuner = Tuner(search, train)
        with tuner.keeping_time():
            prepare_data(search, _run_stage_here)
            write_results(search, tuner.run())
    return describe_search(search)
