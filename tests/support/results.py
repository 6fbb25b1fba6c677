"""Metrics that are written down instead of measured."""

from itertools import permutations

from txnflow.config.targets import METRICS
from txnflow.evaluation.results import Counts, Estimate, Metrics
from txnflow.features.periods import PartCounts


def constructed(metric="average_precision", selected="fused", width=0.01, positives=100, on_events=False, **figures):
    """Each model has its figure on validation and on the test, and every interval reaches `width` to either side."""

    def around(value):
        if value is None or width is None:
            return Estimate(value=value)
        return Estimate(value=value, low=value - width, high=value + width)

    differences = {model: {} for model in figures}
    for model, other in permutations(figures, 2):
        differences[model][other] = {metric: around(figures[model] and figures[model] - figures[other])}
    counts = PartCounts(examples=1000, entities=500, mean=positives / 1000)
    if on_events:
        counts = Counts(events=1000, frauds=positives, entities=500, entities_with_fraud=positives)
    kind = next(kind for kind, metrics in METRICS.items() if metric in metrics)
    return Metrics(
        kind=kind,
        metric=metric,
        shipped=selected,
        selected_by="default",
        threshold=0.5 if kind == "binary" else None,
        counts={"validation": counts, "test": counts},
        validation={model: {metric: figure} for model, figure in figures.items()},
        test={model: {metric: figure} for model, figure in figures.items()},
        intervals={model: {metric: around(figure).interval} for model, figure in figures.items()},
        differences=differences,
        warnings=[],
    )
