"""Files in S3, Google Cloud Storage and Azure, through Arrow's file systems and each store's usual credentials."""

import glob
import os
import re
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from fnmatch import fnmatchcase
from itertools import takewhile
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from pyarrow import fs

from txnflow.config.addresses import scheme_of
from txnflow.data.file_listing import DELTA_LOG, LAKE_TABLES, lake_table, source_files
from txnflow.data.sources.snapshots import LocalCopy, Snapshot, expanded
from txnflow.errors import DataError, TransientError
from txnflow.store.files import no_space_errno

_DOWNLOADS_AT_ONCE = 8
_REFUSED = re.compile("ACCESS_DENIED|NO_SUCH_BUCKET|RESOURCE_NOT_FOUND|PERMISSION_DENIED|SIGNATURE|INVALID_ACCESS")


def parts_of(uri: str) -> tuple[str, str, str]:
    """What stands before an `@`, the bucket or host, and the path. A path is taken as it is written."""
    authority, _, path = uri.partition("://")[2].partition("/")
    user, _, host = authority.rpartition("@")
    return user, host, path.strip("/")


def _file_system(uri: str) -> tuple[fs.FileSystem, str]:
    user, host, path = parts_of(uri)
    if scheme_of(uri) == "gs":
        return fs.GcsFileSystem(retry_time_limit=timedelta(seconds=60)), f"{host}/{path}".rstrip("/")
    if scheme_of(uri) == "s3":
        key, _, secret = map(unquote, user.partition(":"))
        region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        store = fs.S3FileSystem(
            access_key=key or None,
            secret_key=secret or None,
            region=region or ("us-east-1" if endpoint else fs.resolve_s3_region(host)),
            endpoint_override=endpoint,
            connect_timeout=10,
            request_timeout=60,
        )
        return store, f"{host}/{path}".rstrip("/")
    account = host.partition(".")[0] if user else os.environ.get("AZURE_STORAGE_ACCOUNT_NAME")
    if not account:
        raise DataError(f"{uri} names no account. Set AZURE_STORAGE_ACCOUNT_NAME, or write CONTAINER@ACCOUNT.dfs....")
    token = os.environ.get("AZURE_STORAGE_SAS_TOKEN")
    options = {"sas_token": token} if token else {}
    store = fs.AzureFileSystem(account, account_key=os.environ.get("AZURE_STORAGE_ACCOUNT_KEY"), **options)
    return store, f"{user or host}/{path}".rstrip("/")


@contextmanager
def _translating_errors(uri: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        if no_space_errno(error):
            raise
        reason = str(error).splitlines()[0].rstrip(".")
        message = f"Cannot use {uri}: {reason}."
        if isinstance(error, ValueError | PermissionError) or _REFUSED.search(reason):
            raise DataError(f"{message} Check the address, the credentials and their rights.") from None
        raise TransientError(f"{message} Check the store and the network, then try again.") from None


def is_delta(uri: str) -> bool:
    """A part of such a table, or of another with a log, is refused: its folders also hold replaced and deleted rows."""
    with _translating_errors(uri):
        store, path = _file_system(uri)
        table = PurePosixPath(path)
        for folder in (folder for folder in (table, *table.parents[:-1]) if not glob.has_magic(str(folder))):
            ignored = () if folder == table else (OSError,)  # the right to read may begin further down
            for pattern, kind in LAKE_TABLES.items():
                with suppress(*ignored):
                    if not _has(store, f"{folder}/{pattern}"):
                        continue
                    if folder == table and pattern == DELTA_LOG:
                        return True
                    raise lake_table(f"{scheme_of(uri)}://{folder}", kind, pattern)
    return False


def _has(store: fs.FileSystem, pattern: str) -> bool:
    folder = pattern.rpartition("/")[0] if glob.has_magic(pattern) else pattern
    if store.get_file_info(folder).type != fs.FileType.Directory:
        return False
    return folder == pattern or any(
        fnmatchcase(entry.path, pattern) for entry in store.get_file_info(fs.FileSelector(folder))
    )


def snapshot_of(uri: str) -> Snapshot:
    with _translating_errors(uri):
        store, path = _file_system(uri)
        marks = _marks(store, path)
    if not marks:
        raise DataError(f"{uri} does not exist, or holds no file. Check the address.")

    def write(folder: Path, last: LocalCopy | None) -> LocalCopy:
        # Empty files stand in for the objects, so that those that count are chosen as in a local folder.
        for name in marks:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
        for name in marks:
            (folder / name).touch()
        copy = LocalCopy(path=path)
        try:
            chosen = [file.relative_to(folder).as_posix() for file in source_files(copy.within(folder))]
        except DataError as error:
            shown = error.args[0].replace(glob.escape(f"{folder}/"), f"{folder}/")
            raise DataError(shown.replace(f"{folder}/", f"{scheme_of(uri)}://")) from None

        def fetch(name: str) -> None:
            (folder / name).unlink()
            if last and last.marks.get(name) == marks[name]:
                with suppress(OSError):
                    os.link(last.folder / name, folder / name)
                    return
            with store.open_input_file(name) as source, (folder / name).open("wb") as target:
                shutil.copyfileobj(source, target, 16 << 20)
                if target.tell() != source.size():
                    raise OSError(f"{name} ended after {target.tell():,} of {source.size():,} bytes")

        with _translating_errors(uri), ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
            list(pool.map(fetch, chosen))
            now = _marks(store, path)
        if changed := sorted(name for name in now | marks if now.get(name) != marks.get(name)):
            raise TransientError(f"{changed[0]} changed while {uri} was read. Wait until the export has finished.")
        return copy.model_copy(update={"marks": {name: marks[name] for name in chosen}})

    return Snapshot(marks, write)


def _marks(store: fs.FileSystem, path: str) -> dict[str, str]:
    """For each object that the path may name, its size, time and tag."""
    entries = [store.get_file_info(path)]
    if not entries[0].is_file:
        fixed = "/".join(takewhile(lambda part: not glob.has_magic(part), path.split("/")))
        entries = store.get_file_info(fs.FileSelector(fixed, allow_not_found=True, recursive=True))
        # These match more than the glob does, which then chooses among them.
        patterns = [path.replace("**/", "*") + below for below in ("", "/*")]
        entries = [entry for entry in entries if any(fnmatchcase(entry.path, pattern) for pattern in patterns)]
    files = [entry for entry in entries if entry.is_file]
    if illegal := [entry.path for entry in files if {"", ".", ".."} & set(entry.path.split("/"))]:
        raise DataError(f"The object {illegal[0]} has a name that no file can have. Rename it.")

    def mark(file: fs.FileInfo) -> str:
        with store.open_input_file(file.path) as opened:  # a listing's times are in whole seconds
            metadata = opened.metadata()
        return f"{file.size} {file.mtime_ns} {metadata.get('ETag') or metadata.get('etag')!r}"

    with ThreadPoolExecutor(4 * _DOWNLOADS_AT_ONCE) as pool:
        return dict(zip((file.path for file in files), pool.map(mark, files), strict=True))


def upload(file: Path, address: str) -> None:
    with expanded(address, address) as uri, _translating_errors(uri):
        store, path = _file_system(uri)
        fs.copy_files(str(file), path, source_filesystem=fs.LocalFileSystem(), destination_filesystem=store)
