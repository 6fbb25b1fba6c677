"""A study's report: its verdict, and the label-budget curve."""

import numpy as np
from matplotlib.ticker import FixedLocator

from txnflow.training.report.page import COLOURS, Chart, drawing, logarithmic, render
from txnflow.training.report.wording import (
    SHORT,
    Answer,
    Verdict,
    count,
    difference,
    metric_row,
    number,
    stamp,
    tone_of,
)
from txnflow.training.store.files import write_text
from txnflow.training.store.graph import REPORT
from txnflow.training.study.state import RESULTS, Budget, Study, StudyResults, TargetStudy

Lines = dict[str, dict[float, tuple[float | None, float | None, float | None]]]
"""For each arm and label share: a point, and the two ends of its bar."""


def write_results(study: Study, results: StudyResults) -> None:
    left_out = count(len(results.left_out), "trial")
    lead = next(iter(results.questions().values()))
    html = render(
        "study.html",
        verdict=study_verdict(results),
        answers=[
            _answer("Is the network alone better than LightGBM?", lead, "gbdt"),
            _answer("Did pretraining help?", lead, "scratch"),
            _answer("Does fine-tuning the backbone help?", lead, "frozen"),
        ],
        warnings=results.warnings + [f"{left_out} gave no result; see the end."] * bool(results.left_out),
        results=results,
        charts={name: [_curve(name, own), _gains(name, own)] for name, own in results.questions().items()},
        runs=study.ledger().trials,
        config=study.config,
        sources=study.ledger().sources,
    )
    results.write(study.folder / RESULTS)
    write_text(study.folder / REPORT, stamp(html, study.config.name, study.id))


def study_verdict(results: StudyResults) -> Verdict:
    name, lead = next(iter(results.questions().items()))
    budget = lead.budgets[-1]
    gain = budget.gain("shipped", "gbdt")
    if gain is None or gain.value is None:
        return Verdict(
            "unknown",
            "The study cannot say which model is better.",
            "No test could be measured." if name else "No test period has a fraud.",
        )
    headline = {
        "better": "The shipped arm beats the LightGBM baseline.",
        "worse": "The shipped arm is worse than the LightGBM baseline.",
        "level": "The shipped arm is no better than the LightGBM baseline.",
        "unknown": f"There are too few {'examples' if name else 'frauds'} to say which model is better.",
    }[tone_of(gain)]
    shipped, baseline = (number(budget.arms[arm][lead.metric].mean) for arm in ("shipped", "gbdt"))
    reasons = (
        f"{f'For {name}, with' if name else 'With'} {_labels(budget)}, its mean {_words(lead)} is {shipped} "
        f"against the baseline's {baseline}: a gain of {difference(gain)}"
        f"{', which is within the noise' if tone_of(gain) == 'level' else ''}. "
        f"It is ahead in {gain.wins} of {count(gain.pairs, 'run')}."
    )
    return Verdict(tone_of(gain), headline, reasons)


def _words(results: TargetStudy) -> str:
    title = metric_row(results.metric)[0]
    return title if title.isupper() else title.lower()


def _labels(budget: Budget) -> str:
    return "all the labels" if budget.label_share == 1 else f"{100 * budget.label_share:g}% of the labels"


def _answer(question: str, results: TargetStudy, over: str) -> Answer:
    gains = [
        (budget, gain)
        for budget in results.budgets
        if (gain := budget.gain("finetuned", over)) and gain.value is not None
    ]
    if not gains:
        return Answer(question, "Not measured", f"No run gave a figure for {over} to compare with.")
    richest, gain = gains[-1]
    helped = [budget for budget, found in gains if tone_of(found) == "better"]
    short = f"With {_labels(helped[-1])}, yes" if helped and helped[-1] is not richest else SHORT[tone_of(gain)]
    told = [(budget, found) for budget, found in gains if budget in (gains[0][0], richest, *helped[-1:])]
    text = "; ".join(f"with {_labels(budget)}, {difference(found)}" for budget, found in reversed(told))
    return Answer(question, short, f"In {_words(results)}: {text}.")


def _curve(name: str, results: TargetStudy) -> Chart:
    title = metric_row(results.metric)[0]
    chart = Chart(
        f"{title} by label budget{name and f' for {name}'}", "Means over folds and seeds. Bars span the runs."
    )
    arms = [arm for arm in results.budgets[-1].arms if arm != "shipped" and arm in COLOURS]
    lines: Lines = {}
    for arm in arms:
        spreads = {
            budget.label_share: budget.arms[arm][results.metric] for budget in results.budgets if arm in budget.arms
        }
        lines[arm] = {share: (found.mean, found.lowest, found.highest) for share, found in spreads.items()}
    return _draw(chart, title, lines, zero=False)


def _gains(name: str, results: TargetStudy) -> Chart:
    chart = Chart(
        f"What the pretrained network gains{name and f' for {name}'}", "Over each other model, with 95% intervals."
    )
    lines: Lines = {}
    for budget in results.budgets:
        for gain in budget.gains:
            if gain.arm == "finetuned":
                lines.setdefault(gain.over, {})[budget.label_share] = gain.value, gain.low, gain.high
    return _draw(chart, f"Gain in {_words(results)}", lines, zero=True)


def _draw(chart: Chart, y_label: str, lines: Lines, zero: bool) -> Chart:
    shares = sorted({share for line in lines.values() for share in line})
    width = max(np.log(shares[-1] / shares[0]), 1)
    with drawing(chart, "Entities that keep their labels", y_label) as axes:
        for place, (arm, line) in enumerate(lines.items()):
            # Side by side, so that the bars do not hide each other.
            at = np.array(list(line)) * np.exp(0.018 * width * (place - (len(lines) - 1) / 2))
            middle, low, high = np.array(list(line.values()), float).T
            axes.plot(at, middle, "o-", color=COLOURS[arm], label=arm)
            axes.vlines(at, low, high, color=COLOURS[arm], linewidth=1)
        if zero:
            axes.axhline(0, color="#1b2230", linewidth=0.8)
        logarithmic(axes, percent=True)
        axes.xaxis.set_major_locator(FixedLocator(shares))
        axes.set_xlim(shares[0] / np.exp(0.08 * width), shares[-1] * np.exp(0.08 * width))
    return chart
