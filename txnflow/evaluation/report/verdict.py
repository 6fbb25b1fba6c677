"""What a report says first: how good each model is and whether it can be used, and then how it compares."""

from txnflow.evaluation.report.task import Benchmark, TaskReport
from txnflow.evaluation.report.wording import (
    MODEL_NAMES,
    SHORT_ANSWERS,
    Answer,
    Tone,
    Verdict,
    capitalised,
    comparison,
    count,
    listed,
    metric_name,
    number,
    pace,
    percent,
    tone_of,
)
from txnflow.evaluation.results import AUTOMATIC_PRECISION, BASELINE, FEW_ENTITIES, FEW_EXAMPLES, LEAKAGE, Counts

_USE = "Can I use it?"
_MEANINGS = {
    "average_precision": "Average precision is the share of alerts that are right, averaged over thresholds.",
    "roc_auc": "ROC AUC is how often a positive scores above a negative; 0.5 is chance and 1 is best.",
    "log_loss": "Log loss is the penalty for giving the true outcome a low probability; lower is better.",
    "accuracy": "Accuracy is how often the likeliest class is the true one.",
    "mae": "Mean absolute error is the average size of an error, in the label's unit.",
    "tweedie_deviance": "Tweedie deviance is the error of expected amounts that are skewed; lower is better.",
    "rmse": "Root mean squared error is the size of an error in the label's unit, with large ones counting most.",
    "r2": "R² is the share of the labels' variance that the model explains; 1 is best.",
}
_SELECTION_RULES = {
    "default": "by default: on validation neither LightGBM nor the network had nearly all of its weight, or beat it "
    "beyond the 95% interval",
    "weight": "because on validation it had nearly all of the blend's weight",
    "significance": "because on validation it beat the blend beyond the 95% interval",
    "best": "because it had the best figure on validation (evaluate.choice: best)",
    None: "on the validation period",
}
_BESIDE_LIGHTGBM = {
    "better": "is measurably better than",
    "worse": "is measurably worse than",
    "level": "does not differ measurably from",
    "unknown": "the test cannot compare with",
}
_NETWORKS = ("fused", "finetuned")
_NOTABLE_SHARE = 0.1


def verdict(task: TaskReport) -> Verdict:
    tone, headline, _ = _usability(task)
    return Verdict(tone, headline, _quality(task))


def answers(task: TaskReport) -> list[Answer]:
    cards = [_usability(task)[2]]
    if "precision" in task.metrics.test[task.metrics.shipped]:
        cards.append(_alerts(task))
    if "automatic_share" in task.metrics.test[task.metrics.shipped]:
        cards.append(automation(task))
    if task.metrics.totals:
        cards.append(totals(task))
    if task.incumbent:
        cards.append(_against_incumbent(task, task.incumbent))
    return [*cards, _against_lightgbm(task)]


def run_verdict(tasks: list[TaskReport]) -> tuple[Verdict, list[Answer]]:
    """With several tasks the page opens with a card for each, and their own verdicts are in their sections."""
    if len(tasks) == 1:
        return verdict(tasks[0]), answers(tasks[0])
    tones = []
    cards = []
    for task in tasks:
        tone, headline, usable = _usability(task)
        tones.append(tone)
        cards.append(Answer(f"Can I use the {task.name} model?", usable.short, headline))
    doubtful = [task.name for task, tone in zip(tasks, tones, strict=True) if tone != "better"]
    every_model = "Both models" if len(tasks) == 2 else f"All {len(tasks)} models"
    beaten = [task.name for task in tasks if task.metrics.better_controls]
    if beaten:
        subject = f"The {listed(beaten)} {'model is' if len(beaten) == 1 else 'models are'}"
        headline = f"{subject} worse than a simple rule."
    elif not doubtful:
        headline = f"{every_model} beat their simple baselines."
    elif len(doubtful) == len(tasks):
        headline = f"{every_model} need a closer look before you use them."
    elif len(doubtful) == 1:
        headline = f"The {doubtful[0]} model needs a closer look before you use it."
    else:
        headline = f"{len(doubtful)} of the {len(tasks)} models need a closer look before you use them."
    worst = next(tone for tone in ("worse", "unknown", "level", "better") if tone in tones)
    return Verdict(worst, headline, _selected_models(tasks)), cards


def _selected_models(tasks: list[TaskReport]) -> str:
    names_by_sentence: dict[str, list[str]] = {}
    for task in tasks:
        selected = task.metrics.shipped
        sentence = f"the selected model is {MODEL_NAMES[selected]}"
        if selected != BASELINE:
            sentence += f", which {_BESIDE_LIGHTGBM[tone_of(task.gain(selected, BASELINE))]} LightGBM"
        names_by_sentence.setdefault(sentence, []).append(task.name)
    return " ".join(f"For {listed(names)}, {sentence}." for sentence, names in names_by_sentence.items())


def _usability(task: TaskReport) -> tuple[Tone, str, Answer]:
    """The tone, the headline, and whether the model can be used. The gravest doubt decides."""
    model = f"The {task.name} model"
    figure = task.metrics.selected_figure
    longer_test = "Lengthen the test period, or measure several with txnflow study."
    if any(warning.startswith(LEAKAGE) for warning in task.metrics.warnings):
        advice = "An input may give the label away. The figures hold only if every input is known when it predicts."
        headline = f"{model} may owe its figures to leakage: check the warning before you use it."
        return "worse", headline, Answer(_USE, "Check first", advice)
    if figure.value is None:
        advice = "Nothing is known about its quality. Lengthen or move the test period."
        return "unknown", f"{model} could not be measured.", Answer(_USE, "Not yet", advice)
    if figure.interval is None:
        evidence = task.positive_noun if task.has_alerts else task.example_noun
        advice = f"The {evidence}s of the test come from too few entities for an interval. {longer_test}"
        headline = f"There are too few {evidence}s to say how good the {task.name} model is."
        return "unknown", headline, Answer(_USE, "Not yet", advice)

    benchmarks = {"a simple rule" if task.target else "guessing": task.simple_rule}
    if task.incumbent and task.incumbent.figure is not None:
        benchmarks["the incumbent"] = task.incumbent
    for name, benchmark in benchmarks.items():
        achieved = task.metrics.test[task.metrics.shipped][benchmark.metric]
        scores = f"{metric_name(benchmark.metric)} {number(achieved)} against {number(benchmark.figure)}"
        advice = f"Beside {benchmark.name}, it is {comparison(benchmark.gain)}."
        if tone_of(benchmark.gain) == "worse":
            return "worse", f"{model} is worse than {name}: {scores}.", Answer(_USE, "No", advice)
        if tone_of(benchmark.gain) != "better":
            headline = f"{model} is not measurably better than {name}: {scores}."
            return "level", headline, Answer(_USE, "No proven benefit", advice)

    # It beats every benchmark, and the headline names the last.
    risks = {
        "test": f"Its figures may be far off, and even their intervals too narrow. {longer_test}",
        "validation": "The choice of model and its calibration rest on little. Lengthen the validation period.",
    }
    for period, risk in risks.items():
        if scarcity := _scarcity(task, period):
            headline = f"{model} beats {name}, but the {period} period has only {scarcity}."
            return "unknown", headline, Answer(_USE, "With caution", risk)
    advice += " Monitor it, since the test is only one sample of the data."
    return "better", f"{model} beats {name}: {scores}.", Answer(_USE, "Yes", advice)


def _scarcity(task: TaskReport, period: str) -> str | None:
    """What the period has too few of, if anything."""
    counts = task.metrics.counts[period]
    evidence = {task.example_noun: counts.examples}
    if task.has_alerts:
        positives = task.positives(period)
        evidence = {task.positive_noun: positives, "negative": counts.examples - positives}
    for noun, amount in evidence.items():
        if amount < FEW_EXAMPLES:
            return count(amount, noun)
    if isinstance(counts, Counts) and counts.entities_with_fraud < FEW_ENTITIES:
        return f"{count(counts.entities_with_fraud, 'entity', 'entities')} with a fraud"
    return None


def _quality(task: TaskReport) -> str:
    metrics = task.metrics
    figure = task.metrics.selected_figure
    parts = ["the network", "LightGBM", *(["simple rules"] if task.share_of_controls else [])]
    selected = f"a blend of {listed(parts)}" if metrics.shipped == "fused" else MODEL_NAMES[metrics.shipped]
    if figure.value is None:
        return f"The selected model is {selected}. The test has {task.sample()}, which gives no figure."
    interval = f" (95% interval {number(figure.low)} to {number(figure.high)})" if figure.interval else ""
    benchmarks = [
        f"{benchmark.name} gets {number(benchmark.figure)}"
        for benchmark in (task.simple_rule, task.incumbent)
        if benchmark and benchmark.metric == metrics.metric
    ]
    return (
        f"The selected model is {selected}. On a test of {task.sample()}, its {metric_name(metrics.metric)} is "
        f"{number(figure.value)}{interval}, where {listed(benchmarks)}. {_MEANINGS[metrics.metric]}"
    )


def _alerts(task: TaskReport) -> Answer:
    metrics = task.metrics
    question = "What does it catch?"
    figures = metrics.test[metrics.shipped]
    if figures["alert_rate"] is None:
        return Answer(question, "Not measured", f"The test has no labelled {task.example_noun}s.")
    alerts = round(figures["alert_rate"] * metrics.counts["test"].examples)
    raised = pace(alerts, task.details.days) if task.details.days else count(alerts, "alert")
    policy = "With alerts by money" if metrics.costs else f"At its threshold of {metrics.threshold:.3g}"
    text = f"{policy} it raises {raised}"
    text += f", and {percent(figures['precision'])} of them are right." if alerts else "."
    if metrics.costs:
        text += f" Reviews and missed frauds cost {number(figures['cost'], 0)} over the test."
    if figures["recall"] is None:
        return Answer(question, "Not measured", text)
    caught = round(figures["recall"] * task.positives())
    return Answer(question, f"{caught:,} of {count(task.positives(), task.positive_noun)}", text)


def automation(task: TaskReport) -> Answer:
    """For a task that predicts a class."""
    metrics = task.metrics
    figures = metrics.test[metrics.shipped]
    question = f"What can be labelled automatically, at {AUTOMATIC_PRECISION:.0%} precision?"
    if metrics.automatic_from is None:
        text = (
            f"On validation, not even its most confident predictions were right {AUTOMATIC_PRECISION:.0%} of the time."
        )
        return Answer(question, "Nothing", text)
    text = (
        f"Validation reached that precision with the predictions of probability {metrics.automatic_from:.3f} or more."
    )
    if figures["automatic_precision"] is not None:
        text += f" On the test, {percent(figures['automatic_precision'])} of those are right."
    return Answer(question, f"{percent(figures['automatic_share'])} of the {task.example_noun}s", text)


def totals(task: TaskReport) -> Answer:
    """For a task whose metrics have totals."""
    metrics = task.metrics
    test = metrics.totals["test"]
    predicted = test.predicted[metrics.shipped]
    text = f"Over the test it predicts a total of {number(predicted)}, and the actual total is {number(test.actual)}."
    validation = metrics.totals["validation"]
    if validation.actual:
        share = validation.predicted[metrics.shipped] / validation.actual
        text += f" On validation it predicted {share:.0%} of the actual total."
    if metrics.metric == "mae":
        text += (
            " With metric: mae it predicts medians, which need not add up. For expected values, remove that setting."
        )
    short = f"{predicted / test.actual:.0%} of the actual total" if predicted * test.actual > 0 else "See the totals"
    return Answer("Do its predictions add up?", short, text)


def _against_incumbent(task: TaskReport, incumbent: Benchmark) -> Answer:
    text = f"In {metric_name(incumbent.metric)}, the selected model is {comparison(incumbent.gain)}."
    if overlap := task.metrics.overlap:
        text += (
            f" With {count(overlap.alerts, 'alert')} each, it catches {count(overlap.only_shipped, task.positive_noun)}"
            f" that the incumbent misses, and misses {overlap.only_incumbent:,} that the incumbent catches. "
            f"Both catch {overlap.both:,}."
        )
    return Answer("Is it better than today's system?", SHORT_ANSWERS[tone_of(incumbent.gain)], text)


def _against_lightgbm(task: TaskReport) -> Answer:
    """The short answer is about the selected model or, if that is LightGBM, the runner-up on validation."""
    selected = task.metrics.shipped
    gains = {model: task.gain(model, BASELINE) for model in _NETWORKS}
    tones = {model: tone_of(gain) for model, gain in gains.items()}
    tone = tones[task.best_on_validation(_NETWORKS) if selected == BASELINE else selected]
    short = "Mixed" if tone != "better" and "better" in tones.values() else SHORT_ANSWERS[tone]
    text = f"The blend is {comparison(gains['fused'])}. The network alone is {comparison(gains['finetuned'])}."
    if task.share_of_controls >= _NOTABLE_SHARE:
        text += f" Simple rules have {percent(task.share_of_controls)} of the blend's weight."
        if tones["fused"] == "better" and tones["finetuned"] != "better":  # the lead may be the rules'
            short = SHORT_ANSWERS["unknown"]
    return Answer("Does the network add to LightGBM?", short, text)


def selection(task: TaskReport) -> str:
    """Why the selected model was selected, and what speaks against it."""
    metrics = task.metrics
    selected = metrics.shipped
    sentences = [f"{capitalised(MODEL_NAMES[selected])} was selected {_SELECTION_RULES[metrics.selected_by]}."]
    leader = task.best_on_validation()
    ahead, behind = (number(metrics.validation[model][metrics.metric]) for model in (leader, selected))
    if ahead != behind:
        sentences.append(
            f"{capitalised(MODEL_NAMES[leader])} was ahead of it on validation, with {ahead} against {behind}. "
            "To select the best figure however small its lead, set evaluate.choice: best."
        )
    rivals = [model for model in (BASELINE, *_NETWORKS) if model != selected]
    if winners := [MODEL_NAMES[model] for model in rivals if tone_of(task.gain(selected, model)) == "worse"]:
        sentences.append(
            f"The test favours {listed(winners)}, but test labels never select a model. Measure more periods with "
            "txnflow study before you rely on either result."
        )
    return " ".join(sentences)
