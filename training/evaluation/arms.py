"""The three arms as fitted: all that scoring needs beside the network."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import lightgbm as lgb
import numpy as np

from txnflow.training.errors import DamagedError
from txnflow.training.evaluation.calibration import Blend
from txnflow.training.store.files import Document, write_text

ARMS_FILE = "arms.json"
GBDT_FILE = "gbdt.txt"
INPUTS = {"finetuned": ("finetuned",), "gbdt": ("gbdt",), "fused": ("finetuned", "gbdt")}
"""The logits that each arm is made from."""


class Choices(Document):
    """What was chosen on validation."""

    shipped: str
    blends: dict[str, Blend]
    thresholds: dict[str, float]


@dataclass(frozen=True)
class Boosted:
    text: str
    threads: int | None = None

    @cached_property
    def booster(self) -> lgb.Booster:
        return lgb.Booster(model_str=self.text)

    def logits(self, features: np.ndarray) -> np.ndarray:
        if not len(features):
            return np.empty(0)
        return np.asarray(self.booster.predict(features, raw_score=True, num_threads=self.threads or 0))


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
        return self.blend(network_logits, self.gbdt.logits(features))

    def blend(self, network_logits: np.ndarray, gbdt_logits: np.ndarray) -> dict[str, np.ndarray]:
        logits = {"finetuned": np.asarray(network_logits, np.float64), "gbdt": gbdt_logits}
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
