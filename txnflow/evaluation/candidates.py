"""A task's candidate models as they are stored: LightGBM's trees, each candidate's blend, and the selection."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Self

from txnflow.config.added_fields import Added
from txnflow.config.stages import Costs
from txnflow.errors import DamagedError
from txnflow.evaluation.controls import Control
from txnflow.evaluation.gbdt import BoostedTrees
from txnflow.evaluation.policy import Policy
from txnflow.features.short_list import ShortList
from txnflow.prediction.calibration import Blend
from txnflow.store.files import Document, write_text

SELECTION_FILE = "arms.json"
GBDT_FILE = "gbdt.txt"


class ModelSelection(Document):
    """What was chosen on validation."""

    shipped: str
    """The selected model."""
    blends: dict[str, Blend]
    thresholds: dict[str, float]
    costs: Annotated[Costs | None, Added(was=None)] = None
    controls: Annotated[dict[str, Control], Added(was={})] = {}
    """Those that a blend may weigh, beside the network and LightGBM."""
    short_list: Annotated[ShortList | None, Added(was=None)] = None
    """If LightGBM scores candidate classes."""

    def policy(self, model: str) -> Policy:
        return Policy(self.thresholds[model], self.costs)

    def of_candidates(self) -> Self:
        """Without the thresholds of the baselines, which no model keeps."""
        thresholds = {name: threshold for name, threshold in self.thresholds.items() if name in self.blends}
        return self.model_copy(update={"thresholds": thresholds})


@dataclass(frozen=True)
class CandidateModels:
    gbdt: BoostedTrees
    choices: ModelSelection

    @property
    def shipped(self) -> str:
        return self.choices.shipped

    @property
    def threshold(self) -> float:
        """An example is an alert when the selected model's score is at least this."""
        return self.choices.thresholds[self.shipped]

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        write_text(folder / GBDT_FILE, self.gbdt.text)
        self.choices.write(folder / SELECTION_FILE)

    @classmethod
    def load(cls, folder: Path, threads: int | None = None) -> "CandidateModels":
        choices = ModelSelection.read(folder / SELECTION_FILE)
        try:
            text = (folder / GBDT_FILE).read_text(encoding="utf-8")
        except FileNotFoundError:
            raise DamagedError(f"{folder / GBDT_FILE} is missing.") from None
        except UnicodeDecodeError:
            text = ""
        # LightGBM may end the process on a file that is cut off, instead of raising.
        if "end of parameters" not in text:
            raise DamagedError(f"{folder / GBDT_FILE} is damaged.")
        return cls(BoostedTrees(text, threads, choices.short_list), choices)
