"""metrics.jsonl: every metric of a training stage, from which each tracking sink is fed."""

import json
from pathlib import Path
from typing import Any

JOURNAL = "metrics.jsonl"
STEPS = "steps.csv"


def read_journal(folder: Path) -> list[dict[str, Any]]:
    """Entries of `step`, `time` and `metrics`. A line that is still being written is left for next time."""
    try:
        lines = (folder / JOURNAL).read_bytes().split(b"\n")[:-1]
    except FileNotFoundError:
        return []
    entries = []
    for line in lines:
        try:
            entries.append(json.loads(line))
        except ValueError:  # damage; the stage restores the file from its checkpoint when it next runs
            break
    return entries
