"""network.json: all that is needed to build a network again. Reading it takes no torch."""

from pathlib import Path
from typing import Annotated, Literal

from txnflow.config.added_fields import Added, stable_dump
from txnflow.config.stages import Architecture, ModelConfig
from txnflow.features.short_list import ShortList
from txnflow.features.tokenizer import Tokenizer
from txnflow.features.visits import VisitEncoder
from txnflow.store.files import Document
from txnflow.store.manifest import Fingerprint

NETWORK = "network.json"
WEIGHTS = "model.safetensors"
REFIT_WEIGHTS = "refit.safetensors"
"""In a finetune stage: the weights after `finetune.refit`, which have seen the validation labels."""
VALIDATION_OUTPUTS = "validation.npy"
"""In a target's finetune stage: the raw outputs, before the refit, on every validation example."""
HORIZONS = 3
"""The number of time spans, in the future and in the past, that pretraining teaches a backbone to summarise."""
_NOT_IN_FINGERPRINT = ("size", "position", "window", "lookback")


class NetworkSpec(Document):
    task: str
    """Which of `HEADS` it has."""
    model: Architecture
    field_sizes: list[int]
    numbers: int
    seen_until: int
    """No event from this time on has influenced the weights."""
    max_classes: int = 0
    context: int = 0
    head_width: int = 0
    outputs: Annotated[int, Added(was=1)] = 1
    members: Annotated[int, Added(was=0)] = 0
    state_gain: Annotated[float, Added(was=0.3)] = 0.3
    """Scales the states for an ensemble head. One nearly identifies its entity, so it is the easiest to overfit to."""
    surprise: Annotated[bool, Added(was=False)] = False
    """Whether a fraud network keeps the pretrained next-event head, to tell how unexpected each field is."""
    objectives: Annotated[list[str], Added(was=["next_event"])] = ["next_event"]
    withheld: Annotated[str, Added(was="")] = ""
    """The digest of the events before `seen_until` that were withheld from training."""
    visits: Annotated[VisitEncoder | None, Added(was=None)] = None
    """Only if its backbone was made for visits."""
    item_columns: Annotated[list[int], Added(was=[])] = []
    """The fields that the objective `next_items` predicts."""
    ngram_buckets: Annotated[int, Added(was=0)] = 0
    """It is 0 without a text field."""
    link: Annotated[Literal["identity", "sinh", "exp"], Added(was="identity")] = "identity"
    """How a target's head turns its output into the label's units."""
    short_list: Annotated[ShortList | None, Added(was=None)] = None
    """If the context ends with candidate classes."""

    @property
    def visits_to_read(self) -> VisitEncoder | None:
        """None if it reads events, as a network may whose backbone was pretrained on visits."""
        return self.visits if self.model.position == "visit" else None

    @property
    def token_counts(self) -> list[int]:
        """The size of each field of a position."""
        return self.visits.field_sizes if self.visits else self.field_sizes

    @property
    def classes(self) -> list[int]:
        """Per field, the classes of its next-event target."""
        return [min(size, self.max_classes) for size in self.token_counts]


def final_weights(finetuned: Path) -> str:
    """The file in a finetune stage whose weights are tested, and go into the model."""
    return REFIT_WEIGHTS if (finetuned / REFIT_WEIGHTS).exists() else WEIGHTS


def fingerprints(model: ModelConfig, tokenizer: Tokenizer) -> dict[str, Fingerprint]:
    """What must be the same for a backbone's weights to mean the same."""
    dimensions = {name: value for name, value in stable_dump(model).items() if name not in _NOT_IN_FINGERPRINT}
    architecture = {"backbone": "lfm2"} | {f"model.{name}": value for name, value in dimensions.items()}
    return {"tokenizer": tokenizer.fingerprint(), "architecture": Fingerprint.of(architecture)}
