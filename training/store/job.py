"""What a stage is given, and what it gives back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from txnflow.training.config import Config
from txnflow.training.store.manifest import Fingerprint, Parent

Obtained = Literal["computed", "resumed", "reused"]


class Watcher:
    """Hears how a stage is going and may ask it to stop. This one ignores all, for direct calls."""

    stop_signal: int | None = None

    def progress(self, done: float, total: float, doing: str = "", events: int | None = None) -> None:
        """`events` counts those that this process has handled so far, for the rate."""

    def warn(self, message: str) -> None:
        """Something that the user should see, once."""

    def defer_stops(self) -> None:
        """From now on a signal sets `stop_signal` instead of ending the process: the stage saves first."""


@dataclass(frozen=True)
class Job:
    stage: str
    config: Config
    inputs: Mapping[str, Path]
    """The folders of the earlier stages that it reads. A stage that was skipped is absent."""
    output: Path
    key: str = ""
    parents: list[Parent] = field(default_factory=list)
    watcher: Watcher = field(default_factory=Watcher)


@dataclass(frozen=True)
class Outcome:
    """What the manifest says beside the checksums of the files."""

    status: Obtained = "computed"
    step: int | None = None
    fingerprints: dict[str, Fingerprint] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    """About the result, as opposed to this attempt: shown again whenever the stage is reused."""
    sources: dict[str, list[str]] = field(default_factory=dict)
    """The checksums of the source as it was read, which must be those in the key."""
