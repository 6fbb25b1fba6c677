"""Settings that earlier releases had: stored configs are migrated past them, and a user's config is refused."""

import copy
import json
import re
from typing import Any

_CURRENT_FEATURES = "3"
_REFUSALS = {
    "features.version": "features.version is no longer a setting: training always makes the current features",
    "finetune.members": "finetune.members can no longer be 0: the prediction head is always an ensemble",
}
_ON_RESUMING = {
    "prepare": "This run began with the features of an earlier release, which can no longer be trained. They are "
    "computed again, and so is every stage that depends on them. The run's earlier results stay in the store.",
    "finetune": "This run began in an earlier release with finetune.members: 0, which can no longer be trained. "
    "Fine-tuning starts again with the default head. The run's earlier checkpoints stay in the store.",
}


def _section(settings: Any, name: str) -> dict[str, Any]:
    section = settings.get(name) if isinstance(settings, dict) else None
    return section if isinstance(section, dict) else {}


def _is_zero(value: Any) -> bool:
    """A number from a YAML file is still text here."""
    return value in (0, "0")


def refusals(settings: dict[str, Any]) -> list[str]:
    """What is wrong with a user's settings that use a retired one, and the cure."""
    used = []
    if "version" in _section(settings, "features"):
        used.append("features.version")
    if _is_zero(_section(settings, "finetune").get("members")):
        used.append("finetune.members")
    return [f"{_REFUSALS[key]}. Remove it; models that were trained with it still score as they did." for key in used]


def migrated(stored: dict[str, Any]) -> dict[str, Any]:
    """The stored settings of a run, a study or a model, with defaults in the place of retired ones."""
    stored = copy.deepcopy(stored)
    _section(stored, "features").pop("version", None)
    finetune = _section(stored, "finetune")
    if _is_zero(finetune.get("members")):
        del finetune["members"]
    grid = _section(_section(stored, "study"), "grid")
    grid.pop("features.version", None)
    for key in grid.keys() & {"features.context_windows", "model.lookback"}:  # a trial reads these as a user's
        grid[key] = json.loads(re.sub(r'(\d)\s*m"', r'\1min"', json.dumps(grid[key])))
    if "finetune.members" in grid:
        grid["finetune.members"] = [count for count in grid["finetune.members"] if not _is_zero(count)]
        if not grid["finetune.members"]:
            del grid["finetune.members"]
    return stored


def outdated_stages(stored: Any) -> dict[str, str]:
    """The stages that a run's config.yaml asks for in a way that is gone, each with a warning for resuming it."""
    members = _section(stored, "finetune").get("members")
    # Format 1 has neither setting. Every later format writes `members`.
    version = _section(stored, "features").get("version", 1 if members is None else _CURRENT_FEATURES)
    is_outdated = {"prepare": str(version) != _CURRENT_FEATURES, "finetune": members is None or _is_zero(members)}
    return {stage: warning for stage, warning in _ON_RESUMING.items() if is_outdated[stage]}
