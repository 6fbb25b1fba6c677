"""The signals that ask a command to end."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Signalled(BaseException):
    """Like KeyboardInterrupt, for any signal. No `except Exception` swallows it."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal = signal_number


@contextmanager
def handling_signals(handle: Callable[[int], None]) -> Iterator[None]:
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # else under nohup
        numbers.append(signal.SIGHUP)
    previous = {number: signal.signal(number, lambda received, _: handle(received)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextmanager
def raising_on_signals() -> Iterator[list[int]]:
    """Raise Signalled in the main thread. The signals are listed too: a library may wrap the exception."""
    received: list[int] = []

    def handle(number: int) -> None:
        received.append(number)
        raise Signalled(number)

    with handling_signals(handle):
        yield received
