"""The three arms: calibrating them, and choosing thresholds and the one that ships. Only validation is seen."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import BaseModel
from scipy.optimize import minimize
from scipy.special import expit

from txnflow.training.cluster.executors import IN_TURN, Executor
from txnflow.training.config.added import Added
from txnflow.training.config.stages import Costs, EvaluateConfig
from txnflow.training.config.targets import direction
from txnflow.training.errors import DamagedError
from txnflow.training.evaluation.fusion import arm_to_ship, network_share
from txnflow.training.evaluation.gbdt import Boosted
from txnflow.training.evaluation.metrics import Figures, headline
from txnflow.training.evaluation.policy import Policy
from txnflow.training.store.files import Document, write_text

_SMALLEST_WEIGHT = 1e-3
_LINEAR_UP_TO = 20.0
ARMS_FILE = "arms.json"
GBDT_FILE = "gbdt.txt"
INPUTS = {"finetuned": ("finetuned",), "gbdt": ("gbdt",), "fused": ("finetuned", "gbdt")}
"""The logits that each arm is made from."""
FOLDS = 5


class Blend(BaseModel):
    """A weighted sum of logits. Weights are positive, so a single arm keeps its ranking."""

    weights: dict[str, float]
    bias: float = 0.0

    @classmethod
    def unfitted(cls, inputs: tuple[str, ...]) -> "Blend":
        return cls(weights=dict.fromkeys(inputs, 1 / len(inputs)))

    @classmethod
    def mixing(cls, single: dict[str, "Blend"], network_share: float) -> "Blend":
        """Without a bias."""
        shares = {"finetuned": network_share, "gbdt": 1 - network_share}
        return cls(weights={name: share * single[name].weights[name] for name, share in shares.items()})

    def total(self, logits: dict[str, np.ndarray]) -> np.ndarray:
        return np.asarray(self.bias + sum(weight * logits[name] for name, weight in self.weights.items()))

    def probabilities(self, logits: dict[str, np.ndarray]) -> np.ndarray:
        total = self.total(logits)
        # Far out, probabilities would round to 0 or 1 and tie; a logarithm keeps them apart.
        inside = total.clip(-_LINEAR_UP_TO, _LINEAR_UP_TO)
        return expit(inside + np.sign(total) * np.log1p(np.abs(total - inside)))


def fit_blend(logits: dict[str, np.ndarray], label: np.ndarray, inputs: tuple[str, ...]) -> Blend:
    """Platt's method, with a pull toward the plain mean that matters only when frauds are few."""
    prior = Blend.unfitted(inputs)
    frauds = int(label.sum())
    if frauds in (0, len(label)):
        return prior
    # Soft targets keep the weights finite when validation is separated perfectly.
    target = np.where(label == 1, (frauds + 1) / (frauds + 2), 1 / (len(label) - frauds + 2))
    centres = [float(logits[name].mean()) for name in inputs]
    columns = [logits[name] - centre for name, centre in zip(inputs, centres, strict=True)]
    start = np.array(list(prior.weights.values()))

    def loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        # Sums, not matrix products, whose rounding would depend on the number of threads.
        total = parameters[-1] + sum(w * column for w, column in zip(parameters, columns, strict=False))
        error, pull = expit(total) - target, parameters[:-1] - start
        value = (np.logaddexp(0, total) - target * total).sum() + (pull**2).sum()
        slopes = np.array([(error * column).sum() for column in columns]) + 2 * pull
        return value / frauds, np.append(slopes, error.sum()) / frauds

    found = minimize(
        loss,
        np.append(start, np.log(frauds / (len(label) - frauds))),
        jac=True,
        method="L-BFGS-B",
        bounds=[(_SMALLEST_WEIGHT, None)] * len(inputs) + [(None, None)],
    ).x
    return Blend(
        weights=dict(zip(inputs, found[:-1].tolist(), strict=True)),
        bias=float(found[-1] - (found[:-1] * centres).sum()),
    )


class Choices(Document):
    """What was chosen on validation."""

    shipped: str
    blends: dict[str, Blend]
    thresholds: dict[str, float]
    costs: Annotated[Costs | None, Added(was=None)] = None

    def policy(self, arm: str) -> Policy:
        return Policy(self.thresholds[arm], self.costs)


@dataclass(frozen=True)
class Arms:
    gbdt: Boosted
    choices: Choices

    @property
    def shipped(self) -> str:
        return self.choices.shipped

    @property
    def threshold(self) -> float:
        """An event is an alert when the shipped arm's score is at least this."""
        return self.choices.thresholds[self.shipped]

    def scores(self, network_logits: np.ndarray, features: np.ndarray) -> dict[str, np.ndarray]:
        """Each arm's probability, in float64. `features` comes from `features.gbdt_features`."""
        logits = {"finetuned": np.asarray(network_logits, np.float64), "gbdt": self.gbdt.logits(features)}
        return {arm: blend.probabilities(logits) for arm, blend in self.choices.blends.items()}

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        write_text(folder / GBDT_FILE, self.gbdt.text)
        self.choices.write(folder / ARMS_FILE)

    @classmethod
    def load(cls, folder: Path, threads: int | None = None) -> "Arms":
        choices = Choices.read(folder / ARMS_FILE)
        try:
            text = (folder / GBDT_FILE).read_text(encoding="utf-8")
        except FileNotFoundError:
            raise DamagedError(f"{folder / GBDT_FILE} is missing.") from None
        except UnicodeDecodeError:
            text = ""
        # LightGBM may end the process on a file that is cut off, instead of raising.
        if "end of parameters" not in text:
            raise DamagedError(f"{folder / GBDT_FILE} is damaged.")
        return cls(Boosted(text, threads), choices)


def choose(
    logits: dict[str, np.ndarray],
    label: np.ndarray,
    entity_hash: np.ndarray,
    settings: EvaluateConfig,
    tasks: Executor = IN_TURN,
) -> tuple[Choices, dict[str, Figures]]:
    """The choices, and each arm's figures."""
    if settings.choice == "cautious":
        blends, share = fuse(logits, label, entity_hash, tasks)
        scores = {arm: blend.probabilities(logits) for arm, blend in blends.items()}
        figures = {arm: headline(label, own) for arm, own in scores.items()}
        shipped = arm_to_ship(share, "binary", "average_precision", label, scores, entity_hash, tasks)
    else:
        blends = {arm: fit_blend(logits, label, inputs) for arm, inputs in INPUTS.items()}
        figures = {arm: headline(label, out_of_fold(logits, label, entity_hash % FOLDS, INPUTS[arm])) for arm in INPUTS}
        shipped = best_arm(figures, "average_precision")
    thresholds = {
        arm: choose_threshold(label, blend.probabilities(logits), settings.alert_rate) for arm, blend in blends.items()
    }
    return Choices(shipped=shipped, blends=blends, thresholds=thresholds), figures


def best_arm(figures: dict[str, Figures], metric: str) -> str:
    """With few frauds several arms can rank them all first; the likelihood still tells those apart."""
    return max(
        figures, key=lambda arm: (direction(metric) * (figures[arm][metric] or 0), -(figures[arm].get("log_loss") or 0))
    )


def fuse(
    logits: dict[str, np.ndarray], label: np.ndarray, entity_hash: np.ndarray, tasks: Executor = IN_TURN
) -> tuple[dict[str, Blend], float]:
    """Every arm's blend for a yes or no, and the network's share of `fused`."""
    blends = {name: fit_blend(logits, label, (name,)) for name in INPUTS["fused"]}
    network, trees = (blend.total(logits) for blend in blends.values())
    signs = np.where(label == 1, -1.0, 1.0)

    def losses_at(share: float) -> np.ndarray:
        return np.logaddexp(0, signs * (share * network + (1 - share) * trees))

    share = network_share(losses_at, entity_hash, label == (label.mean() < 0.5), tasks)
    mixed = Blend.mixing(blends, share)
    whole = fit_blend({"": mixed.total(logits)}, label, ("",))
    weights = {name: whole.weights[""] * weight for name, weight in mixed.weights.items()}
    return blends | {"fused": Blend(weights=weights, bias=whole.bias)}, share


def out_of_fold(
    logits: dict[str, np.ndarray], label: np.ndarray, fold: np.ndarray, inputs: tuple[str, ...]
) -> np.ndarray:
    """Each event's probability under a blend fitted on the other folds."""
    if min(len(np.unique(fold[label == value])) for value in (0, 1)) < 2:
        # Some fold would be fitted without frauds, and could not be ranked against the others.
        return Blend.unfitted(inputs).probabilities(logits)
    scores = np.empty(len(label))
    for number in np.unique(fold):
        held = fold == number
        blend = fit_blend({name: logits[name][~held] for name in inputs}, label[~held], inputs)
        scores[held] = blend.probabilities({name: logits[name][held] for name in inputs})
    return scores


def choose_threshold(label: np.ndarray, score: np.ndarray, alert_rate: float | None) -> float:
    """The threshold with the best F1, or the lowest that flags no more than `alert_rate` of the events."""
    values, level = np.unique(-score, return_inverse=True)
    alerts = np.cumsum(np.bincount(level))
    if alert_rate is not None:
        levels = int(np.searchsorted(alerts, alert_rate * len(score), side="right"))
    elif label.any():
        levels = 1 + int(np.argmax(np.cumsum(np.bincount(level, label)) / (alerts + label.sum())))
    else:
        levels = 0
    # Halfway to the next score, so that rounding on another machine flips no alert.
    edges = np.concatenate([[1.0], -values, [0.0]])
    return float(edges[levels] + edges[levels + 1]) / 2
