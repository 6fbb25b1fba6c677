"""How the outcome of `txnflow tune` is shown."""

from txnflow.cli import output
from txnflow.config.addresses import is_address
from txnflow.evaluation.report.wording import count, metric_name, number
from txnflow.pipeline.study.trials import as_overrides
from txnflow.pipeline.tuning.state import Search, SearchState
from txnflow.pipeline.tuning.wording import describe_best_config, search_verdict, search_warnings

_MAX_LISTED = 10


def show_trials(state: SearchState) -> None:
    """The best, the config as it is, and any that are unfinished."""
    best = sorted(state.completed, key=state.merit, reverse=True)[:_MAX_LISTED]
    others = [trial for trial in state.history if trial not in best]
    if len(state.history) > _MAX_LISTED:
        others = [trial for trial in others if trial.is_unfinished or trial is state.history[0]]
    rows = [
        [
            trial.title.removeprefix("trial "),
            trial.state,
            number(trial.value, 4),
            " ".join(as_overrides(state.changes(trial))).replace(f"targets.{state.target}.", "") or "none",
        ]
        for trial in (*best, *others)
        if trial.seed is None or trial.is_unfinished
    ]
    figure = metric_name(state.metric) if state.metric else "figure"
    output.echo_table(rows, ["trial", "state", figure, "changes to your config"], right=[2])
    budget = f" of {output.duration(state.budget_seconds)}" if state.budget_seconds else ""
    output.echo(f"{count(len(state.searched), 'trial')} in {output.duration(state.spent_seconds)}{budget}.")


def show_verdict(search: Search, best_config: str) -> None:
    state = search.state()
    results = search.results()
    assert results
    verdict = search_verdict(state, results)
    output.warn(*search_warnings(state))
    output.echo(verdict.headline, "bold")
    output.echo(verdict.reasons)
    output.echo(describe_best_config(state, results, best_config))
    if not is_address(best_config):
        output.echo(f"To train it and measure it on the test: {output.command_line(search.home, 'run', best_config)}")
