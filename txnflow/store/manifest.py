"""The manifest, which makes a stage's folder or a checkpoint complete."""

import json
import os
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from txnflow import __version__
from txnflow.config.added_fields import stable_dump
from txnflow.errors import DamagedError, MismatchError
from txnflow.store.files import Document, checksum, digest, read_stored, sync

MANIFEST = "manifest.json"


class Fingerprint(BaseModel):
    """A hash, with the fields it was taken from so that a mismatch can be named."""

    digest: str
    fields: dict[str, Any]

    @classmethod
    def of(cls, fields: dict[str, Any]) -> "Fingerprint":
        return cls(digest=digest(fields)[:16], fields=fields)


class Parent(BaseModel):
    """What a stage or a checkpoint was made from."""

    stage: str
    key: str
    step: int | None = None


class Manifest(Document):
    stage: str
    key: str
    version: str = __version__
    step: int | None = None
    """The training step of the weights, if the folder holds any."""
    tags: list[str] = []
    parents: list[Parent] = []
    fingerprints: dict[str, Fingerprint] = {}
    warnings: list[str] = []
    """These concern the result, so they are repeated whenever it is reused."""
    files: dict[str, str] = {}
    """The SHA-256 of each file, by its path in the folder."""
    checksum: str = ""
    """The hash of the manifest's other fields."""


def _manifest_checksum(content: dict[str, Any]) -> str:
    """This hashes the JSON as stored, so that fields added to the model later leave old manifests valid."""
    return digest({name: value for name, value in content.items() if name not in ("checksum", "format")})


def seal(folder: Path, manifest: Manifest, files: Iterable[str], known: Mapping[str, str] | None = None) -> Manifest:
    """Sync the files and take the checksums that are not `known`, then write the manifest."""
    checksums = {}
    for name in sorted(files):
        sync(folder / name)
        checksums[name] = (known or {}).get(name) or checksum(folder / name)
    manifest = manifest.model_copy(update={"files": checksums})
    manifest.checksum = _manifest_checksum(stable_dump(manifest))
    manifest.write(folder / MANIFEST)
    return manifest


def read_manifest(folder: Path) -> Manifest:
    """The manifest, without looking at the files it lists."""
    return parse_manifest(read_stored(folder / MANIFEST), folder / MANIFEST)


def parse_manifest(content: bytes, origin: Path | str) -> Manifest:
    manifest = Manifest.parse(content, origin)
    if manifest.checksum != _manifest_checksum(json.loads(content)):
        raise DamagedError(f"{origin} fails its checksum.")
    if any(name.startswith("/") or ".." in name.split("/") for name in manifest.files):
        raise DamagedError(f"{origin} names a file outside its folder.")
    return manifest


def verify(folder: Path, only: Iterable[str] | None = None) -> Manifest:
    """Return the manifest if the folder's files (or `only` some of them) are intact, and else raise DamagedError."""
    manifest = read_manifest(folder)

    def check(name: str) -> None:
        if not (folder / name).is_file():
            raise DamagedError(f"{folder / name} is missing.")
        if checksum(folder / name) != manifest.files.get(name):
            raise DamagedError(f"{folder / name} fails its checksum.")

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(check, manifest.files if only is None else only))
    return manifest


def files_under(folder: Path) -> list[str]:
    """Every file below a folder but its own manifest and hidden files, as relative paths."""
    paths = [(Path(root) / name).relative_to(folder) for root, _, names in os.walk(folder) for name in names]
    visible = (path for path in paths if not any(part.startswith(".") for part in path.parts))
    return sorted(path.as_posix() for path in visible if path != Path(MANIFEST))


def check_fingerprints(folder: Path, stored: dict[str, Fingerprint], expected: dict[str, Fingerprint]) -> None:
    """Refuse weights that were trained for another tokenizer or architecture."""
    for name, wanted in expected.items():
        actual = stored.get(name, Fingerprint(digest="none", fields={}))
        if actual == wanted:
            continue
        differences = [
            f"{field} is {actual.fields.get(field, 'absent')} there and {wanted.fields.get(field, 'absent')} here"
            for field in wanted.fields | actual.fields
            if actual.fields.get(field) != wanted.fields.get(field)
        ] or [f"it is {actual.digest} there and {wanted.digest} here"]
        raise MismatchError(
            f"The weights in {folder} have another {name} fingerprint: {'; '.join(differences[:5])}. "
            "Use the settings and data that they were trained with, or train them again."
        )
