"""A study's report: how good each task's model is over all runs, and the label-budget curves."""

import numpy as np
from matplotlib.ticker import FixedLocator

from txnflow.config.targets import direction
from txnflow.evaluation.report.page import COLOURS, Chart, drawing, logarithmic, render
from txnflow.evaluation.report.wording import (
    MODEL_NAMES,
    MODEL_TITLES,
    SHORT_ANSWERS,
    Answer,
    Verdict,
    comparison,
    count,
    listed,
    metric_name,
    metric_title,
    number,
    stamp,
    tone_of,
)
from txnflow.evaluation.results import BASELINE, INCUMBENT
from txnflow.pipeline.study.state import RESULTS, SELECTED, BudgetResult, Study, StudyResults, TaskSummary
from txnflow.store.files import write_text
from txnflow.store.graph import REPORT

Lines = dict[str, dict[float, tuple[float | None, float | None, float | None]]]
"""For each model and label share: a point, and the two ends of its bar."""
_QUESTIONS = {
    (SELECTED, INCUMBENT): "Is it better than today's system?",
    (SELECTED, BASELINE): "Is it better than LightGBM?",
    ("finetuned", "scratch"): "Did pretraining help?",
    ("finetuned", "frozen"): "Does fine-tuning the backbone help?",
}


def write_results(study: Study, results: StudyResults) -> None:
    sections = [
        {
            "name": target or "fraud",
            "task": task,
            "verdict": study_verdict(target or "fraud", task),
            "answers": study_answers(task),
            "charts": [_budget_chart(task), _gain_chart(task)],
        }
        for target, task in results.by_task().items()
    ]
    warnings = list(results.warnings)
    if results.left_out:
        warnings.append(f"{count(len(results.left_out), 'trial')} gave no result; see the end.")
    html = render(
        "study.html",
        verdict=sections[0]["verdict"],
        answers=sections[0]["answers"],
        warnings=warnings,
        results=results,
        sections=sections,
        config=study.config,
        sources=study.state().sources,
    )
    results.write(study.folder / RESULTS)
    write_text(study.folder / REPORT, stamp(html, study.config.name, study.id))
    study.publish(RESULTS)
    study.publish(REPORT)


def study_verdict(name: str, task: TaskSummary) -> Verdict:
    """Compare the selected model, at the largest label budget, with the strongest baseline and the incumbent."""
    budget = task.budgets[-1]
    scores = budget.arms[SELECTED][task.metric]
    if scores.mean is None:
        return Verdict("unknown", f"The {name} model could not be measured.", "No test period gave a figure.")
    gains = [gain for gain in budget.gains if gain.arm == SELECTED and gain.value is not None]
    means = {gain.over: budget.arms[gain.over][task.metric].mean or 0 for gain in gains}
    strongest = max(gains, key=lambda gain: direction(task.metric) * means[gain.over])
    extent = f", whose figures go from {number(scores.lowest)} to {number(scores.highest)}" if scores.runs > 1 else ""
    shown = [model for model in means if model in (BASELINE, INCUMBENT, strongest.over)]
    baselines = [f"{MODEL_NAMES[model]} gets {number(means[model])}" for model in shown]
    return Verdict(
        tone_of(strongest),
        f"The {name} model's {metric_name(task.metric)} is {number(scores.mean)} on average.",
        f"That is with {_describe_budget(budget)}, over {count(scores.runs, 'run')}{extent}. On the same tests, "
        f"{listed(baselines)}. Beside {MODEL_NAMES[strongest.over]}, the model is {comparison(strongest)}.",
    )


def study_answers(task: TaskSummary) -> list[Answer]:
    answers = (_answer(question, task, *pair) for pair, question in _QUESTIONS.items())
    return [answer for answer in answers if answer]


def _describe_budget(budget: BudgetResult) -> str:
    return "all the labels" if budget.label_share == 1 else f"{100 * budget.label_share:g}% of the labels"


def _answer(question: str, task: TaskSummary, model: str, other: str) -> Answer | None:
    """Answer for the largest label budget, the largest at which the answer is yes, and the smallest."""
    all_gains = {_describe_budget(budget): budget.gain(model, other) for budget in reversed(task.budgets)}
    gains = {labels: gain for labels, gain in all_gains.items() if gain and gain.value is not None}
    if not gains:
        return None
    budgets = list(gains)
    largest = budgets[0]
    largest_better = next((labels for labels, gain in gains.items() if tone_of(gain) == "better"), largest)
    short = SHORT_ANSWERS[tone_of(gains[largest])] if largest_better == largest else f"With {largest_better}, yes"
    text = " ".join(
        f"With {labels}, {MODEL_NAMES[model]} is {comparison(gains[labels])}."
        for labels in dict.fromkeys([largest, largest_better, budgets[-1]])
    )
    return Answer(question, short, text)


def _budget_chart(task: TaskSummary) -> Chart:
    title = metric_title(task.metric)
    lines: Lines = {}
    for budget in task.budgets:
        for model, by_metric in budget.arms.items():
            scores = by_metric[task.metric]
            if model != SELECTED and model in COLOURS:
                lines.setdefault(model, {})[budget.label_share] = scores.mean, scores.lowest, scores.highest
    chart = Chart(f"{title} by label budget", "Means over folds and seeds. Bars span the runs.")
    return _draw(chart, title, lines, zero_line=False)


def _gain_chart(task: TaskSummary) -> Chart:
    lines: Lines = {}
    for budget in task.budgets:
        for gain in budget.gains:
            if gain.arm == "finetuned":
                lines.setdefault(gain.over, {})[budget.label_share] = gain.value, gain.low, gain.high
    chart = Chart("The pretrained network against other models", "Above zero it is better. Bars are 95% intervals.")
    return _draw(chart, f"Difference in {metric_name(task.metric)}", lines, zero_line=True)


def _draw(chart: Chart, y_label: str, lines: Lines, zero_line: bool) -> Chart:
    shares = sorted({share for line in lines.values() for share in line})
    width = max(np.log(shares[-1] / shares[0]), 1)
    with drawing(chart, "Entities that keep their labels", y_label) as axes:
        for index, (model, line) in enumerate(lines.items()):
            # Side by side, so that the bars do not hide each other.
            positions = np.array(list(line)) * np.exp(0.018 * width * (index - (len(lines) - 1) / 2))
            middle, low, high = np.array(list(line.values()), float).T
            axes.plot(positions, middle, "o-", color=COLOURS[model], label=MODEL_TITLES[model])
            axes.vlines(positions, low, high, color=COLOURS[model], linewidth=1)
        if zero_line:
            axes.axhline(0, color="#1b2230", linewidth=0.8)
        logarithmic(axes, percent=True)
        axes.xaxis.set_major_locator(FixedLocator(shares))
        axes.set_xlim(shares[0] / np.exp(0.08 * width), shares[-1] * np.exp(0.08 * width))
    return chart
