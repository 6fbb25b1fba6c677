"""model.json: how a model reads a table, and what it was trained on."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from txnflow.training.config import Config
from txnflow.training.config.added import completed, stable_dump
from txnflow.training.config.loading import parse_config
from txnflow.training.errors import ConfigError
from txnflow.training.features import prepared
from txnflow.training.features.periods import Periods
from txnflow.training.model.spec import NETWORK, NetworkSpec
from txnflow.training.store.files import Document

CARD = "model.json"

# These describe the training file and not the model. They are detected again, with `formats` to settle doubts.
_OF_THE_FILE = {"path", "as_of", "delimiter", "sheet", "decimal"}
_READING = (
    *("id", "entity", "time", "label", "label_values", "label_file"),
    *("time_format", "timezone", "on_bad_rows", "decimal", "delimiter", "encoding", "sheet"),
)
_FOR_SCORING = ("seed", "data", "features", "model")
_RUNTIME = ("device", "threads", "memory_limit")


class ModelCard(Document):
    settings: dict[str, Any]
    """The part of the config that scoring needs, without any path."""
    formats: dict[str, str]
    """The order of dates and the decimal marks that the training table had."""
    context: list[str]
    """The name of each context feature."""
    integer_ids: bool
    periods: Periods
    fitted_until: int
    """No event from this time on had a say in the model."""
    prepare_key: str
    sources: dict[str, list[str]]
    """The SHA-256 of each file that it was trained on, under `data` and `labels`."""

    @classmethod
    def of(cls, config: Config, prepare: Path, backbone: Path | None) -> "ModelCard":
        summary = prepared.PreparedSummary.read(prepare / prepared.SUMMARY)
        periods = Periods.read(prepare / prepared.PERIODS_FILE)
        settings = {name: value for name, value in stable_dump(config).items() if name in _FOR_SCORING}
        settings["data"] = {key: value for key, value in settings["data"].items() if key not in _OF_THE_FILE}
        settings["split"] = {"label_share": config.split.label_share}
        del settings["model"]["size"]  # it is outside the stage's key
        if config.data.label_file:
            del settings["data"]["label_file"]["path"]
        seen_until = NetworkSpec.read(backbone / NETWORK).seen_until if backbone else periods.start
        return cls(
            settings=settings,
            formats=summary.formats,
            context=summary.context,
            integer_ids=summary.integer_ids,
            periods=periods,
            fitted_until=max(periods.validation_end, seen_until),
            prepare_key=prepare.name,
            sources=summary.sources,
        )

    def config(self, overrides: Sequence[str] = ()) -> Config:
        """The model's settings, with paths that name nothing. `overrides` may only change how files are read."""
        keys = [override.partition("=")[0].strip() for override in overrides]
        for override, key in zip(overrides, keys, strict=True):
            section, name, *_ = (*key.split("."), "")
            if name not in {"data": _READING, "runtime": _RUNTIME}.get(section, ()) or key.endswith(".path"):
                raise ConfigError(
                    f"--set {override}: a trained model can only be told how to read files and where to "
                    f"compute. Set data.{{{','.join(_READING)}}} or runtime.{{{','.join(_RUNTIME)}}}."
                )
        data = self.settings["data"] | {"path": "DATA"}
        if data["label_file"]:
            data["label_file"] = data["label_file"] | {"path": "LABELS"}
        elif any(key.startswith("data.label_file.") for key in keys):
            overrides = [*overrides, "data.label_file.path=LABELS"]
        return parse_config(completed(Config, self.settings | {"data": data}), overrides, origin="the model's settings")
