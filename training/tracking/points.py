"""The lines of a stage's journal that a sink has not yet been sent."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from txnflow.training.store.journal import JOURNAL, read_journal


class Point(NamedTuple):
    name: str
    value: float
    step: int
    time: float


@dataclass
class Cursor:
    """A resumed stage replays the steps since its checkpoint, so the cursor counts steps and not lines."""

    last_step: dict[str, int] = field(default_factory=dict)
    """By the name that the sink uses."""
    _seen: tuple[int, int] | None = None

    def is_new(self, name: str, step: int) -> bool:
        return step > self.last_step.get(name, -1)

    def read(self, folder: Path | None) -> list[Point]:
        """The whole journal, in order of steps, if it has changed since the last call."""
        if folder is None or not (folder / JOURNAL).exists():
            return []
        found = (folder / JOURNAL).stat()
        if self._seen == (found.st_size, found.st_mtime_ns):
            return []
        self._seen = found.st_size, found.st_mtime_ns
        latest = {
            (line["step"], name): Point(name, value, line["step"], line["time"])
            for line in read_journal(folder)
            for name, value in line["metrics"].items()
            if value is not None
        }
        return sorted(latest.values(), key=lambda point: point.step)
