"""The fields of the config and of each stored document that reach a hash."""

from typing import get_args

from pydantic import BaseModel

from txnflow.config import Config
from txnflow.evaluation.candidates import ModelSelection
from txnflow.evaluation.results import Details, Metrics
from txnflow.features.periods import Periods
from txnflow.features.prepared import PreparedSummary
from txnflow.features.tokenizer import Tokenizer
from txnflow.inference.bundle.model_info import ModelInfo
from txnflow.inference.bundle.reference_profile import FieldProfile
from txnflow.store.manifest import Manifest
from txnflow.store.progress import Progress, TrainingSummary
from txnflow.training.model.spec import NetworkSpec

_HASHED = {
    "config": Config,
    "tokenizer": Tokenizer,
    "periods": Periods,
    "prepared": PreparedSummary,
    "network": NetworkSpec,
    "progress": Progress,
    "trained": TrainingSummary,
    "arms": ModelSelection,
    "metrics": Metrics,
    "details": Details,
    "card": ModelInfo,
    "profile": FieldProfile,
    "manifest": Manifest,
}
IN_NO_HASH = ("config.runtime.", "config.tracking.", "config.study.", "config.tune")


def fields_of(kind, path):
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        for name, field in kind.model_fields.items():
            yield (own := f"{path}.{field.alias or name}"), field
            yield from fields_of(field.annotation, own)
    for argument in get_args(kind):
        yield from fields_of(argument, path)


def stored_fields():
    """Each one's path, such as `config.model.width`, and its pydantic description."""
    return dict(found for name, kind in _HASHED.items() for found in fields_of(kind, name))
