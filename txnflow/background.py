"""Threads that nobody waits for, and that are stopped before the interpreter ends.

Python ends a daemon thread wherever it happens to be. Inside an extension module, such as torch or pydantic, that
crashes a program that had already done its work.
"""

import atexit
import threading
from collections.abc import Callable

NETWORK_EXIT_WAIT_SECONDS = 2
"""For a thread that asks a server. After this long it is most likely waiting for one, where it is safe to end."""


class BackgroundThread(threading.Thread):
    """`work` gets the event that asks it to stop. The exit waits for it, for at most `exit_wait_seconds` if given."""

    def __init__(
        self, name: str, work: Callable[[threading.Event], None], exit_wait_seconds: float | None = None
    ) -> None:
        self.stopping = threading.Event()
        self.exit_wait_seconds = exit_wait_seconds
        super().__init__(name=name, target=work, args=(self.stopping,), daemon=True)


def is_exiting() -> bool:
    """Whether only daemon threads are left. DuckDB and thread pools then refuse new work."""
    return not any(thread.is_alive() and not thread.daemon for thread in threading.enumerate())


@atexit.register
def _stop_all() -> None:
    threads = [thread for thread in threading.enumerate() if isinstance(thread, BackgroundThread)]
    for thread in threads:
        thread.stopping.set()
    for thread in threads:
        if thread.is_alive():  # one that is still being started cannot be joined
            thread.join(thread.exit_wait_seconds)
