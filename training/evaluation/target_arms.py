"""A target's arms and controls: fitting, combining and choosing among them. Only training and validation are seen."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax

from txnflow.training.config.targets import direction
from txnflow.training.evaluation.arms import FOLDS, INPUTS, Blend, Choices, choose_threshold, fit_blend
from txnflow.training.evaluation.gbdt import Sample, fit_gbdt, sample_rows
from txnflow.training.evaluation.metrics import Figures, defined, target_meter
from txnflow.training.features.cutoffs import Cutoffs, Question

Outputs = dict[str, np.ndarray]
"""By `finetuned` and `gbdt`: logits, [examples, classes] logits, or numbers."""
_SHARED = {"learning_rate": 0.03, "feature_fraction": 0.3, "bagging_fraction": 0.8, "bagging_freq": 1, "max_bin": 63}
# Many features say much the same, and most say little: small or randomised trees suit that. Validation decides.
_CANDIDATES = (
    {"num_leaves": 4, "min_data_in_leaf": 10},
    {"num_leaves": 15, "min_data_in_leaf": 30},
    {"num_leaves": 31, "min_data_in_leaf": 20, "extra_trees": True},
)
_SHARES = np.linspace(0, 1, 21)
_GROUPS = 10


def fit_baseline(
    question: Question,
    cutoffs: Cutoffs,
    limits: tuple[int, int],
    seed: int,
    threads: int | None,
    on_progress: Callable[[float], None],
) -> str:
    """`limits` are the most rows and the most trees."""
    samples = []
    for part in ("train", "validation"):
        chosen = cutoffs.of_part(part)
        chosen, weight = sample_rows(chosen, cutoffs.label[chosen] * (question.kind == "binary"), limits[0], seed)
        samples.append(Sample(cutoffs.context[chosen], cutoffs.label[chosen], weight))
    objective: dict[str, object] = {}
    if question.classes:
        objective = {"objective": "multiclass", "metric": "multi_logloss", "num_class": len(question.classes)}
    elif question.kind == "regression":
        loss = "l1" if question.metric == "mae" else "l2"
        objective = {"objective": loss, "metric": loss, "max_delta_step": 0, "lambda_l2": 1.0}
    candidates = [_SHARED | objective | candidate for candidate in _CANDIDATES]
    train, check = samples
    return fit_gbdt(
        train,
        check,
        [],
        max_trees=limits[1],
        seed=seed,
        threads=threads,
        on_progress=on_progress,
        candidates=candidates,
    )


def combine(question: Question, blend: Blend, outputs: Outputs) -> np.ndarray:
    """An arm's scores: probabilities, [examples, classes] probabilities, or numbers."""
    if question.kind == "binary":
        return blend.probabilities(outputs)
    total = np.asarray(sum(weight * outputs[name] for name, weight in blend.weights.items()))
    return softmax(total, axis=1) if question.classes else total


def _fit(question: Question, outputs: Outputs, label: np.ndarray, inputs: tuple[str, ...]) -> Blend:
    prior = Blend.unfitted(inputs)
    if question.kind == "binary":
        return fit_blend(outputs, label, inputs)
    if question.classes:
        start = np.array(list(prior.weights.values()))

        def loss(weights: np.ndarray) -> float:
            total = sum(weight * outputs[name] for name, weight in zip(inputs, weights, strict=True))
            likelihood = log_softmax(total, axis=1)[np.arange(len(label)), label.astype(int)].sum()
            return (((weights - start) ** 2).sum() - likelihood) / max(len(label), 1)

        found = minimize(loss, start, method="L-BFGS-B", bounds=[(1e-3, None)] * len(inputs)).x
        return Blend(weights=dict(zip(inputs, found.round(4).tolist(), strict=True)))
    if len(inputs) == 1 or not len(label):
        return prior
    first, second = (outputs[name] for name in inputs)
    power = 1 if question.metric == "mae" else 2
    share = float(min(_SHARES, key=lambda s: (np.abs(s * first + (1 - s) * second - label) ** power).sum()))
    return Blend(weights=dict(zip(inputs, (share, 1 - share), strict=True)))


def figures(question: Question, label: np.ndarray, score: np.ndarray) -> Figures:
    measured = target_meter(question.kind, label, score, np.zeros(len(label), np.int32))(np.ones((1, 1)))
    return {name: defined(values[0]) for name, values in measured.items()}


def choose(
    question: Question, outputs: Outputs, label: np.ndarray, entity_hash: np.ndarray
) -> tuple[Choices, dict[str, Figures]]:
    """The choices, and the figures that the arms were compared by.

    A single arm's ranking needs no fitting. The fused arm's weights are fitted out of fold.
    """
    blends = {arm: _fit(question, outputs, label, inputs) for arm, inputs in INPUTS.items()}
    scores = {arm: combine(question, blend, outputs) for arm, blend in blends.items()}
    thresholds = {arm: choose_threshold(label, own, None) for arm, own in scores.items() if question.kind == "binary"}
    for held in (entity_hash % FOLDS == fold for fold in range(FOLDS)):
        others = {name: values[~held] for name, values in outputs.items()}
        blend = _fit(question, others, label[~held], INPUTS["fused"])
        if question.kind == "binary":  # each fold's own level would blur the ranking across folds
            blend = _at_the_level_of(blends["fused"], blend, outputs)
        scores["fused"][held] = combine(question, blend, outputs)[held]
    found = {arm: figures(question, label, own) for arm, own in scores.items()}

    def merit(arm: str) -> tuple[float, float, bool]:
        own = found[arm]
        return direction(question.metric) * (own[question.metric] or 0), -(own.get("log_loss") or 0), arm == "gbdt"

    return Choices(shipped=max(found, key=merit), blends=blends, thresholds=thresholds), found


def _at_the_level_of(whole: Blend, blend: Blend, outputs: Outputs) -> Blend:
    """With `blend`'s proportions, and `whole`'s mean and sum of weights."""
    scale = sum(whole.weights.values()) / sum(blend.weights.values())
    weights = {name: weight * scale for name, weight in blend.weights.items()}
    shift = sum((whole.weights[name] - weight) * outputs[name].mean() for name, weight in weights.items())
    return Blend(weights=weights, bias=whole.bias + shift)


@dataclass(frozen=True)
class Controls:
    """What anyone would try first. Each is fitted on the training examples."""

    question: Question
    cutoffs: Cutoffs

    def scores(self, chosen: np.ndarray) -> dict[str, np.ndarray]:
        question, cutoffs = self.question, self.cutoffs
        constant = np.array([self._typical(cutoffs.label[cutoffs.of_part("train")])] * len(chosen))
        recency = np.nan_to_num(cutoffs.context[:, 0], nan=np.log1p(question.plan.reach / 864e8))
        found = {"recency": self._from(recency, chosen)}
        if question.target.aggregate and question.kind == "binary":
            found["last_period"] = self._from(np.arcsinh(np.nan_to_num(cutoffs.last_period)), chosen)
        elif question.target.aggregate:
            found["last_period"] = np.where(np.isnan(last := cutoffs.last_period[chosen]), constant, last)
        return found | {"constant": constant} | ({"zero": 0 * constant} if question.kind == "regression" else {})

    def _typical(self, label: np.ndarray) -> np.ndarray:
        if self.question.classes:
            counts = np.bincount(label.astype(int), minlength=self.question.outputs) + 0.5
            return counts / counts.sum()
        return np.median(label) if self.question.metric == "mae" else label.mean()

    def _from(self, feature: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        """For yes or no, a logistic curve, which keeps the feature's ranking. Else what is typical of its decile."""
        train = self.cutoffs.of_part("train")
        known, label = feature[train].astype(np.float64), self.cutoffs.label[train]
        if self.question.kind == "binary":
            sign = 1 if known[label == 1].mean() >= known[label == 0].mean() else -1
            return fit_blend({"": sign * known}, label, ("",)).probabilities({"": sign * feature[chosen].astype("f8")})
        edges = np.unique(np.quantile(known, np.linspace(0, 1, _GROUPS + 1)[:-1], method="inverted_cdf"))[1:]
        group = np.searchsorted(edges, known, side="right")
        typical = np.array([self._typical(label[group == number]) for number in range(len(edges) + 1)])
        return typical[np.searchsorted(edges, feature[chosen], side="right")]
