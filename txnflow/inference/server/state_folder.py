"""A server's folder: it has one owner, other users cannot read it, and a first start that fails leaves nothing."""

import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from txnflow.errors import ConfigError, argument
from txnflow.inference.server.state import FILE, SCRATCH, ServerState
from txnflow.store.files import Lock


@contextmanager
def owned_state(folder: Path) -> Iterator[ServerState]:
    is_new_folder = not folder.exists()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    lock = Lock(folder / ".lock")
    if not lock.acquire():
        raise ConfigError(
            f"Another server keeps its state in {folder}. Stop it, or give this one a {argument('state')}."
        )
    has_served = True
    try:
        shutil.rmtree(folder / SCRATCH, ignore_errors=True)
        with closing(ServerState(folder, create=True)) as state:
            try:
                yield state
            finally:
                has_served = state.setting("data") is not None
    finally:
        if not has_served:
            shutil.rmtree(folder / SCRATCH, ignore_errors=True)
            (folder / FILE).unlink()
            lock.path.unlink()
        if is_new_folder and not has_served:
            with suppress(OSError):
                folder.rmdir()
        lock.release()
