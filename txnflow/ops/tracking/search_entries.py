"""What the tracking sinks receive of a search: one run, with a nested run for each trial."""

from txnflow import __version__
from txnflow.config import Config
from txnflow.masking import without_secrets
from txnflow.ops.tracking.entries import (
    FOLDER_TAG,
    RUN_TAG,
    SINK_STATUS,
    Entry,
    SinkStatus,
    config_parameters,
    modification_times,
)
from txnflow.pipeline.study.state import RESULTS
from txnflow.pipeline.study.trials import format_value
from txnflow.pipeline.tuning.state import BEST_CONFIG, Search, SearchState, SearchTrial
from txnflow.store.graph import REPORT, node_name
from txnflow.store.home import Home
from txnflow.store.runs import RECORD, Run

_TRIAL_STATUS: dict[str, SinkStatus] = {
    "completed": "FINISHED",
    "failed": "FAILED",
    "pruned": "KILLED",
    "stopped": "KILLED",
}


def entries_of_search(home: Home, search_id: str, config: Config, flow_run_url: str | None) -> list[Entry]:
    search = Search(home, search_id)
    state = search.state()
    status = SINK_STATUS[search.record().state]
    results = search.results() if status != "RUNNING" else None
    tags = {
        "txnflow.search": search.id,
        "txnflow.version": __version__,
        FOLDER_TAG: search.home.address(search.folder),
        "txnflow.flow_run": without_secrets(flow_run_url or ""),
        "txnflow.target": state.target,
        "txnflow.verdict": results and results.verdict.outcome,
        "txnflow.best_trial": results and str(results.best),
    }
    parent = Entry(
        identity=search.id,
        name=config.tracking.run_name or search.id,
        kind="search",
        status=status,
        parameters=config_parameters(config),
        tags={name: value for name, value in tags.items() if value},
        results=_figure(state, state.history[results.best]) if results else {},
        files=modification_times(search.folder, (BEST_CONFIG, RESULTS, REPORT)) if results else {},
    )
    begun = [trial for trial in state.history if trial.title in state.trials]
    return [parent, *(_entry_of_trial(search, state, trial, status) for trial in begun)]


def _entry_of_trial(search: Search, state: SearchState, trial: SearchTrial, search_status: SinkStatus) -> Entry:
    run = Run(search.home, state.trials[trial.title])
    unfinished: SinkStatus = "RUNNING" if search_status == "RUNNING" else "KILLED"
    has_record = (run.folder / RECORD).exists()
    return Entry(
        identity=run.id,
        name=trial.title,
        kind="trial",
        status=_TRIAL_STATUS.get(trial.state, unfinished),
        parameters={key: without_secrets(format_value(value)) for key, value in trial.settings.items()},
        tags={RUN_TAG: run.id, FOLDER_TAG: run.home.address(run.folder), "txnflow.state": trial.state},
        parent=search.id,
        folder=run.stage_folder(node_name("finetune", state.target)) if has_record else None,
        results=_figure(state, trial),
    )


def _figure(state: SearchState, trial: SearchTrial) -> dict[str, float]:
    """`validation/<metric>` is taken by the network's curve."""
    return {} if trial.value is None else {f"validation/selected/{state.metric}": trial.value}
