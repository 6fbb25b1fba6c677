"""model.json: how a model reads a table, and what it was trained on."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from txnflow.config import Config
from txnflow.config.added_fields import Added, stable_dump
from txnflow.config.loading import parse_stored_config
from txnflow.errors import ConfigError, override_argument
from txnflow.features import prepared
from txnflow.features.periods import Periods
from txnflow.store.files import Document
from txnflow.training.model.spec import NETWORK, NetworkSpec

MODEL_INFO = "model.json"

# These describe the training file and not the model. They are detected again, and `formats` settles ambiguous cases.
_FILE_SETTINGS = {"path", "as_of", "delimiter", "sheet", "decimal"}
_READING_SETTINGS = (
    *("id", "entity", "time", "label", "label_values", "label_file"),
    *("time_format", "timezone", "on_bad_rows", "on_repeated_ids", "updated_at"),
    *("decimal", "delimiter", "encoding", "sheet"),
)
_SCORING_SECTIONS = ("seed", "data", "features", "model")
_OVERRIDABLE = {
    "data": _READING_SETTINGS,
    "evaluate": ("threshold", "costs"),
    "runtime": ("device", "threads", "memory_limit", "engine", "partitions"),
}


class ModelInfo(Document):
    settings: dict[str, Any]
    """The part of the config that scoring needs, without any path but those of the side tables."""
    formats: dict[str, str]
    """The order of dates and the decimal marks that the training table had."""
    context: list[str]
    """The name of each point-in-time feature. Scoring computes exactly these."""
    formula_versions: Annotated[dict[str, int], Added(was={})] = {}
    """Those of the features whose formula is not at version 1."""
    integer_ids: bool
    periods: Periods
    fitted_until: int
    """No event from this time on influenced the model."""
    prepare_key: str
    sources: dict[str, list[str]]
    """The SHA-256 of each file that it was trained on, under `data` and `labels`."""
    pools_embeddings: Annotated[bool, Added(was=False)] = True
    """Whether an entity's embedding at a time pools its whole history. If not, it is the state of its last event."""

    @classmethod
    def of(cls, config: Config, prepare: Path, backbone: Path | None) -> Self:
        summary = prepared.PreparedSummary.read(prepare / prepared.SUMMARY)
        periods = Periods.read(prepare / prepared.PERIODS_FILE)
        settings = {name: value for name, value in stable_dump(config).items() if name in _SCORING_SECTIONS}
        settings["data"] = {key: value for key, value in settings["data"].items() if key not in _FILE_SETTINGS}
        settings["split"] = {"label_share": config.split.label_share}
        del settings["model"]["size"]  # it is outside the stage's key
        if config.data.label_file:
            del settings["data"]["label_file"]["path"]
        seen_until = NetworkSpec.read(backbone / NETWORK).seen_until if backbone else periods.start
        return cls(
            settings=settings,
            formats=summary.formats,
            context=summary.context,
            formula_versions=summary.formula_versions,
            integer_ids=summary.integer_ids,
            periods=periods,
            fitted_until=max(periods.test_end if config.refreshes else periods.validation_end, seen_until),
            prepare_key=prepare.name,
            sources=summary.sources,
        )

    def config(self, overrides: Sequence[str] = ()) -> Config:
        """The model's settings, with placeholders for the paths."""
        for override in overrides:
            _check_override(override)
        data = self.settings["data"] | {"path": "DATA"}
        if data["label_file"]:
            data["label_file"] = data["label_file"] | {"path": "LABELS"}
        elif any(_key_of(override).startswith("data.label_file.") for override in overrides):
            overrides = [*overrides, "data.label_file.path=LABELS"]
        thresholds = [override for override in overrides if _key_of(override) == "evaluate.threshold"]
        if data["label"] or data["label_file"] or not thresholds:
            return self._parse(data, overrides)
        # A config takes a threshold only beside fraud labels, but in scoring a binary target takes it too.
        config = self._parse(data, [override for override in overrides if override not in thresholds])
        evaluate = self._parse(data | {"label": "THE LABEL"}, thresholds).evaluate
        return config.model_copy(update={"evaluate": evaluate})

    def _parse(self, data: dict[str, Any], overrides: Sequence[str]) -> Config:
        return parse_stored_config(self.settings | {"data": data}, overrides, origin="the model's settings")


def _key_of(override: str) -> str:
    return override.partition("=")[0].strip()


def _check_override(override: str) -> None:
    key = _key_of(override)
    section, name, *_ = (*key.split("."), "")
    if name in _OVERRIDABLE.get(section, ()) and not key.endswith(".path"):
        return
    if not re.fullmatch(r"data\.joins\.\d+\.(path|time_format)", key):
        data, evaluate, runtime = map(",".join, _OVERRIDABLE.values())
        raise ConfigError(
            f"{override_argument(override)}: a trained model can only be told how to read files, when to alert and "
            f"where to compute. Set data.{{{data},joins.N.path}}, evaluate.{{{evaluate}}} or runtime.{{{runtime}}}."
        )
