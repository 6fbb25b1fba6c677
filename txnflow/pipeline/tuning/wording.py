"""A search's outcome in words, for its page, the terminal and the best config."""

from txnflow.evaluation.report.wording import Verdict, comparison, count, metric_name, number, tone_of
from txnflow.pipeline.tuning.state import SearchResults, SearchState


def search_verdict(state: SearchState, results: SearchResults) -> Verdict:
    verdict = results.verdict
    defaults = state.history[0]
    leader = state.history[verdict.trial]
    name = f"trial {leader.number}"
    subject = f"On validation, the {state.target or 'fraud'} model's {metric_name(str(state.metric))}"
    if leader is defaults:
        figure = f"{subject} is {number(defaults.value, 4)} with your config"
        if verdict.outcome == "tie":
            return Verdict("level", "A tie: no trial is ahead of your config.", f"{figure}, and no trial did better.")
        return Verdict("unknown", "No other trial gave a figure to compare with.", f"{figure}.")
    figure = f"{subject} is {number(leader.value, 4)} with {name}"
    if defaults.value is None:
        return Verdict("unknown", f"Your config diverged, and {name} is the best that did not.", f"{figure}.")
    figures = f"{figure}, and {number(defaults.value, 4)} with your config."
    if verdict.value is None:
        reasons = f"{figures} But with a fresh seed, {name} failed where your config did not."
        return Verdict("worse", f"The leader, {name}, does not train reliably.", reasons)

    allowance = f"The interval allows for picking the best of {count(len(state.searched), 'trial')}."
    if verdict.seeds:
        evidence = f"Run again with {verdict.seeds} fresh seeds each, it is {comparison(verdict)}. {allowance}"
    else:
        evidence = f"It is {comparison(verdict)}. {allowance} There was no time to run both with fresh seeds."
    is_unconfirmed = tone_of(verdict) == "better"
    headlines = {
        "better": f"Tuning helped: {name} is ahead of your config by more than the noise.",
        "tie": f"A tie: the leader, {name}, is within the noise of your config.",
        "worse": f"Tuning did not help: with fresh seeds, {name} is behind your config.",
        "unknown": f"Cannot tell: {name} is ahead, but that may be {'a lucky seed' if is_unconfirmed else 'chance'}.",
    }
    tone = "level" if verdict.outcome == "tie" else verdict.outcome
    return Verdict(tone, headlines[verdict.outcome], f"{figures} {evidence}")


def describe_best_config(state: SearchState, results: SearchResults, subject: str) -> str:
    if not results.best:
        return f"{subject} has your config's own settings."
    text = f"{subject} has the settings of trial {results.best}."
    if results.verdict.outcome == "tie":
        text += " They are not measurably better, so you may as well keep your config."
    return text


def search_warnings(state: SearchState) -> list[str]:
    warnings = []
    if state.budget_seconds and state.history[0].ended > state.budget_seconds:
        warnings.append(
            "The first trial, which is never stopped, took longer than the whole budget. Give a larger one."
        )
    if len(state.completed) > 1 and all(trial.selected == "gbdt" for trial in state.completed):
        warnings.append("Every trial selected LightGBM alone, so the network's settings made no difference.")
    elif len(state.completed) > 2 and len({trial.value for trial in state.completed}) == 1:
        cause = ", as when a target's linear probe beats its head" if state.target else ""
        warnings.append(f"Every trial has the same figure, so its settings did not reach the selected model{cause}.")
    return warnings
