"""A target's arms and controls: fitting, combining and choosing among them. Only training and validation are seen."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax

from txnflow.training.config import Config
from txnflow.training.config.stages import EvaluateConfig
from txnflow.training.evaluation.arms import INPUTS, Blend, Choices, best_arm, choose_threshold, fit_blend, fuse
from txnflow.training.evaluation.fusion import arm_to_ship, network_share
from txnflow.training.evaluation.gbdt import Boosted, Fitter, Recipe, Sample, approaching, sample_rows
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
_GROUPS = 10


def fit_baseline(
    question: Question, cutoffs: Cutoffs, config: Config, on_progress: Callable[[float], None]
) -> tuple[Boosted, Callable[..., Boosted]]:
    """The model that validation may judge, and a way to fit it again on the examples of some parts."""
    settings, threads = config.evaluate.gbdt, config.runtime.threads

    def sample(*parts: str) -> Sample:
        chosen = np.sort(np.concatenate([cutoffs.of_part(part) for part in parts]))
        chosen = chosen[~np.isnan(cutoffs.label[chosen])]
        rare = cutoffs.label[chosen] * (question.kind == "binary")
        chosen, weight = sample_rows(chosen, rare, settings.max_rows, config.seed)
        return Sample(cutoffs.context[chosen], cutoffs.label[chosen], weight)

    objective: dict[str, object] = {}
    if question.classes:
        objective = {"objective": "multiclass", "metric": "multi_logloss", "num_class": len(question.classes)}
    elif question.kind == "regression":
        loss = "l1" if question.metric == "mae" else "l2"
        objective = {"objective": loss, "metric": loss, "max_delta_step": 0, "lambda_l2": 1.0}
    fitter = Fitter(
        sample("train"),
        sample("validation"),
        settings.max_trees,
        config.seed,
        threads,
        approaching(on_progress),
        question.context,
    )
    best = fitter.best([Recipe("every feature", _SHARED | objective | candidate) for candidate in _CANDIDATES])
    return Boosted(best.text, threads), lambda *parts: Boosted(fitter.again(best, sample(*parts)), threads)


def combine(question: Question, blend: Blend, outputs: Outputs) -> np.ndarray:
    """An arm's scores: probabilities, [examples, classes] probabilities, or numbers."""
    if question.kind == "binary":
        return blend.probabilities(outputs)
    return softmax(blend.total(outputs), axis=1) if question.classes else blend.total(outputs)


def _losses(question: Question, total: np.ndarray, label: np.ndarray) -> np.ndarray:
    if question.classes:
        return -log_softmax(total, axis=1)[np.arange(len(label)), label.astype(int)]
    return np.abs(total - label) ** (1 if question.metric == "mae" else 2)


def _fuse(
    question: Question, outputs: Outputs, label: np.ndarray, entity_hash: np.ndarray
) -> tuple[dict[str, Blend], float]:
    if question.kind == "binary":
        return fuse(outputs, label, entity_hash)

    def temperature(name: str) -> float:
        def loss(weight: float) -> float:
            return _losses(question, weight * outputs[name], label).sum() + (weight - 1) ** 2

        return round(minimize_scalar(loss, bounds=(1e-3, 10)).x, 4)

    blends = {name: Blend(weights={name: temperature(name) if question.classes else 1}) for name in INPUTS["fused"]}

    def losses_at(share: float) -> np.ndarray:
        return _losses(question, Blend.mixing(blends, share).total(outputs), label)

    share = network_share(losses_at, entity_hash, np.ones(len(label), bool))
    return blends | {"fused": Blend.mixing(blends, share)}, share


def figures(question: Question, label: np.ndarray, score: np.ndarray) -> Figures:
    measured = target_meter(question.kind, label, score, np.zeros(len(label), np.int32))(np.ones((1, 1)))
    return {name: defined(values[0]) for name, values in measured.items()}


def choose(
    question: Question, outputs: Outputs, label: np.ndarray, entity_hash: np.ndarray, settings: EvaluateConfig
) -> tuple[Choices, dict[str, Figures]]:
    """The choices, and each arm's figures."""
    blends, share = _fuse(question, outputs, label, entity_hash)
    scores = {arm: combine(question, blend, outputs) for arm, blend in blends.items()}
    thresholds = {arm: choose_threshold(label, own, None) for arm, own in scores.items() if question.kind == "binary"}
    found = {arm: figures(question, label, own) for arm, own in scores.items()}
    if settings.choice == "cautious":
        shipped = arm_to_ship(share, question.kind, question.metric, label, scores, entity_hash)
    else:
        shipped = best_arm(found, question.metric)
    return Choices(shipped=shipped, blends=blends, thresholds=thresholds), found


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
