"""The log of which events a schedule has scored. It lies beside the outputs, on a disk or in a bucket.

.scored/<hash of the outputs' name>/
    2025-03-31.started        a run was scheduled for this day
    000007-<token>.keys       Parquet, with a key for each event of a batch
    000007-<token>.pending    the batch's output, until it gets its name
    000007.json               the commit of batch 7

It is a write-ahead log. A batch counts once its commit exists, and a conditional write lets only one run create that.
So there is no lock for a dead worker to hold, and any run can finish a batch that another has committed.
"""

import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import Any

from txnflow.config.addresses import is_address
from txnflow.errors import DataError
from txnflow.ops.relative_dates import RELATIVE_DATE
from txnflow.store.buckets import translating_errors
from txnflow.store.files import Document, digest, sync
from txnflow.store.objects import Objects

_DOWNLOADS_AT_ONCE = 16


class Batch(Document):
    """One output file."""

    stem: str
    """Its number and its token, with which the names of its other files begin."""
    day: date
    """For which its run was scheduled."""
    output: str
    """Its path below the log's `root`."""
    key_settings: dict[str, Any]
    """The settings that its events' keys depend on."""


class ScoringLog:
    def __init__(self, output: str, day: date, scratch: Path) -> None:
        """For the run that was scheduled for `day`. The log is copied into `scratch`.

        `output` is an absolute path or an address, which still has its relative dates.
        """
        self.root = RELATIVE_DATE.split(output)[0].rpartition("/")[0]
        """The folder that holds all of the outputs."""
        self.pattern = output.removeprefix(f"{self.root}/")
        self._folder = f".scored/{digest(RELATIVE_DATE.sub('{date}', self.pattern))[:12]}"
        self._objects = Objects(self.root)
        self._day = day
        self._scratch = scratch
        self.first_day = day
        """Of the runs that have started."""
        self.batches: dict[int, Batch] = {}

    @property
    def key_files(self) -> list[Path]:
        return [self._scratch / f"{batch.stem}.keys" for batch in self.batches.values()]

    def start(self) -> None:
        """Record that this run's day is due, so that a later run makes up for this one if it fails."""
        with translating_errors(self.root):
            self._objects.overwrite(f"{self._folder}/{self._day}.started", b"")

    def refresh(self) -> None:
        """Read the log. Give committed outputs their names, and delete the files of batches that lost their number."""
        with translating_errors(self.root), ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
            files = [Path(key) for key in self._objects.list(self._folder)]
            days = (date.fromisoformat(file.stem) for file in files if file.suffix == ".started")
            self.first_day = min([self.first_day, *days])
            numbers = sorted({int(file.stem) for file in files if file.suffix == ".json"} - self.batches.keys())
            self.batches |= zip(numbers, pool.map(self._fetch_batch, numbers), strict=True)
            for file in files:
                if file.suffix in (".keys", ".pending"):
                    self._settle(file)

    def _fetch_batch(self, number: int) -> Batch:
        name = f"{number:06}.json"
        batch = Batch.parse(self._read(name), f"{self.root}/{self._folder}/{name}")
        (self._scratch / f"{batch.stem}.keys").write_bytes(self._read(f"{batch.stem}.keys"))
        return batch

    def _read(self, name: str) -> bytes:
        stored = self._objects.read(f"{self._folder}/{name}")
        if stored is None:
            raise DataError(f"{self.root}/{self._folder}/{name} is gone. Restore it, or start with another output.")
        return stored[0]

    def _settle(self, file: Path) -> None:
        batch = self.batches.get(int(file.stem.partition("-")[0]))
        if batch is None:  # its run may be about to commit it
            return
        if batch.stem != file.stem:
            self._objects.delete(str(file))
        elif file.suffix == ".pending":
            self._objects.rename(str(file), batch.output)

    def is_taken(self, output: str) -> bool:
        """Whether a file has that name, or had it until its reader moved it away."""
        if any(batch.output == output for batch in self.batches.values()):
            return True
        with translating_errors(self.root):
            return self._objects.version(output) is not None

    def commit(self, day: date, output: str, key_settings: dict[str, Any], scores: Path, keys: Path) -> bool:
        """Add a batch, unless another run has added one since `refresh`. Returns whether it was added."""
        number = max(self.batches, default=0) + 1
        batch = Batch(stem=f"{number:06}-{secrets.token_hex(8)}", day=day, output=output, key_settings=key_settings)
        with translating_errors(self.root):
            if is_address(self.root):
                self._objects.require_conditional_writes(f"{self._folder}/")
            self._write(f"{batch.stem}.pending", scores)
            self._write(f"{batch.stem}.keys", keys)
            self._objects.write(f"{self._folder}/{number:06}.json", batch.as_bytes(), replaces=None)
            self._flush(f"{number:06}.json")
        self.refresh()
        return self.batches[number].stem == batch.stem

    def _write(self, name: str, file: Path) -> None:
        self._objects.overwrite(f"{self._folder}/{name}", file)
        self._flush(name)

    def _flush(self, name: str) -> None:
        if not is_address(self.root):  # obstore does not flush to the disk
            with suppress(FileNotFoundError):  # another run has settled it
                sync(Path(self.root, self._folder, name))
