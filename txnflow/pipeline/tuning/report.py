"""What a search leaves: the best config, results.json, and its page."""

from collections import Counter
from itertools import accumulate

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from txnflow.config.loading import dump_config
from txnflow.config.targets import ERRORS
from txnflow.errors import TxnflowError, shortened
from txnflow.evaluation.report.page import COLOURS, GREY, Chart, drawing, logarithmic, render
from txnflow.evaluation.report.wording import Answer, count, listed, metric_name, metric_title, number, stamp
from txnflow.inference.output_file import writing_output
from txnflow.masking import may_hold_a_secret
from txnflow.pipeline.study.state import RESULTS
from txnflow.pipeline.study.trials import as_overrides, format_value
from txnflow.pipeline.tuning.sampling import FEWEST_FOR_IMPORTANCE
from txnflow.pipeline.tuning.state import BEST_CONFIG, Search, SearchResults, SearchState, SearchTrial, config_of
from txnflow.pipeline.tuning.wording import describe_best_config, search_verdict, search_warnings
from txnflow.store.files import write_text
from txnflow.store.graph import REPORT

_MAX_SETTING_CHARTS = 6


def write_results(search: Search, results: SearchResults) -> None:
    state = search.state()
    best_config = _best_config(search, state, results)
    write_text(search.folder / BEST_CONFIG, best_config)
    write_text(search.folder / REPORT, stamp(_page(state, results), search.config.name, search.id))
    results.write(search.folder / RESULTS)
    for name in (BEST_CONFIG, RESULTS, REPORT):
        search.publish(name)
    if state.output:
        try:
            with writing_output(state.output) as temporary:
                temporary.write_text(best_config, "utf-8")
        except (OSError, TxnflowError) as error:
            copy = search.home.address(search.folder / BEST_CONFIG)
            raise TxnflowError(f"Cannot write {state.output} ({error}). The best config is also in {copy}") from None


def _best_config(search: Search, state: SearchState, results: SearchResults) -> str:
    """Its paths are absolute, as those of any loaded config are."""
    best = state.history[results.best]
    config = config_of(search.config, state, best)
    comments = [f"Written by {search.id}. {search_verdict(state, results).headline}"]
    comments += [describe_best_config(state, results, "This file"), *as_overrides(state.changes(best))]
    if config.tracking.uri and may_hold_a_secret(config.tracking.uri):
        config = config.without_secrets()
        comments.append("tracking.uri is left out, since it may hold a secret. Give it in MLFLOW_TRACKING_URI.")
    printable = ("".join(filter(str.isprintable, comment)) for comment in comments)
    return "".join(f"# {comment}\n" for comment in printable) + dump_config(config)


def _page(state: SearchState, results: SearchResults) -> str:
    by_importance = [*results.importance, *(key for key in state.space if key not in results.importance)]
    varied = [key for key in by_importance if any(key in state.changes(trial) for trial in state.searched)]
    return render(
        "tuning.html",
        verdict=search_verdict(state, results),
        answers=_answers(state, results),
        warnings=search_warnings(state),
        state=state,
        results=results,
        progress_charts=[_progress_chart(state), _curves_chart(state)],
        setting_charts=[_setting_chart(state, key) for key in varied[:_MAX_SETTING_CHARTS]],
        fewest_for_importance=FEWEST_FOR_IMPORTANCE,
        format_value=format_value,
    )


def _answers(state: SearchState, results: SearchResults) -> list[Answer]:
    holds = f"Trial {results.best}" if results.best else "Your config, unchanged"
    states = Counter(trial.state for trial in state.searched)
    budget = f" of a budget of {_minutes(state.budget_seconds)}" if state.budget_seconds else ""
    effort = (
        f"{listed([f'{times} {name}' for name, times in states.items()])}, in {_minutes(state.spent_seconds)}{budget}."
    )
    return [
        Answer("What does the best config hold?", holds, describe_best_config(state, results, "It")),
        Answer("How much was tried?", count(len(state.searched), "trial"), effort),
        Answer(
            "How good is it on the test?",
            "Not measured",
            "No trial looked at the test. To measure the best config there, give it to txnflow run, which reuses its "
            "trained stages.",
        ),
    ]


def _minutes(seconds: float) -> str:
    return f"{number(seconds / 60, 1)} minutes"


def _mark_unfinished(axes: Axes, positions: list[float]) -> None:
    """Along the foot of the chart, since they have no figure."""
    if positions:
        feet = [0.03] * len(positions)
        axes.plot(positions, feet, "x", color=GREY, label="No figure", transform=axes.get_xaxis_transform())


def _plot_values(axes: Axes, state: SearchState, placed: list[tuple[float, SearchTrial]]) -> None:
    completed = [(position, trial.value) for position, trial in placed if trial.state == "completed"]
    if completed:
        axes.plot(*zip(*completed, strict=True), "o", color=COLOURS["finetuned"], label="Completed")
    if (of_defaults := state.history[0].value) is not None:
        axes.axhline(of_defaults, color=COLOURS["gbdt"], linewidth=1, label="Your config")
    axes.margins(y=0.15)
    axes.ticklabel_format(axis="y", useOffset=False)
    _mark_unfinished(axes, [position for position, trial in placed if trial.state != "completed"])


def _progress_chart(state: SearchState) -> Chart:
    metric = str(state.metric)
    chart = Chart("Progress over the time spent", "Each trial at its end. The best of many figures is partly luck.")
    in_order = sorted(state.completed, key=lambda trial: trial.ended)
    best = list(accumulate((trial.value or 0 for trial in in_order), min if metric in ERRORS else max))
    with drawing(chart, "Minutes", f"{metric_title(metric)} on validation") as axes:
        minutes = [seconds / 60 for seconds in (*(trial.ended for trial in in_order), state.spent_seconds)]
        axes.step(minutes, [*best, best[-1]], where="post", color=COLOURS["fused"], label="Best so far")
        _plot_values(axes, state, [(trial.ended / 60, trial) for trial in state.searched])
        axes.set_xlim(0, 1.02 * max(state.spent_seconds, state.budget_seconds or 0) / 60)
    return chart


def _curves_chart(state: SearchState) -> Chart:
    figure = metric_name(str(state.metric)) if state.target else "calibrated loss"
    chart = Chart("Fine-tuning, trial by trial", "A trial is pruned when its network falls behind the median.")
    is_an_error = not state.target or state.metric in ERRORS
    with drawing(chart, "Validations", f"The network's best {figure}") as axes:
        for trial in sorted(state.searched, key=lambda trial: (trial is state.leader, not trial.number)):
            label, colour = ("Completed", COLOURS["finetuned"]) if trial.state == "completed" else ("Ended early", GREY)
            is_marked = trial is state.leader or not trial.number
            if is_marked:
                label, colour = ("Leader", COLOURS["fused"]) if trial.number else ("Your config", COLOURS["gbdt"])
            if trial.curve:
                values = [-value if is_an_error else value for value in trial.curve]
                style = {} if is_marked else {"linewidth": 0.8, "alpha": 0.6}
                axes.plot(range(1, len(values) + 1), values, color=colour, label=label, **style)  # type: ignore[arg-type]
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return chart


def _setting_chart(state: SearchState, key: str) -> Chart:
    dimension = state.space[key]
    span = dimension.range
    chart = Chart(key, "")
    with drawing(chart, "", f"{metric_title(str(state.metric))} on validation") as axes:
        if span:
            trials = [trial for trial in state.searched if trial.number]
            _plot_values(axes, state, [(trial.settings[key], trial) for trial in trials])
            if span.log:
                logarithmic(axes)
                middle = float(f"{(span.low * span.high) ** 0.5:.2g}")
                axes.set_xticks([span.low, middle, span.high])
        else:
            trials = [trial for trial in state.searched if trial.settings[key] in dimension.choices]
            _plot_values(axes, state, [(dimension.choices.index(trial.settings[key]), trial) for trial in trials])
            labels = [shortened(format_value(choice), 14) for choice in dimension.choices]
            axes.set_xticks(range(len(labels)), labels)
            axes.set_xlim(-0.5, len(labels) - 0.5)
    return chart
