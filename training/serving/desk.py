"""Where requests wait for the engine. Those that arrive while it works are scored together, in one write."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from txnflow.training.errors import TransientError
from txnflow.training.serving.engine import Answer, Asked, Engine
from txnflow.training.serving.messages import MOST_EVENTS

MOST_WAITING = 5_000
"""Events. A label counts as a tenth of one."""
MOST_TARGET_REQUESTS = 8
_TOGETHER = 256


class Overloaded(TransientError):
    """More is waiting than can be answered soon."""

    kind = "overloaded"

    def __init__(self, what: str) -> None:
        super().__init__(f"Too many {what} are waiting, and this request changed nothing. Send it again in a second.")


class _Waiting(NamedTuple):
    work: Asked | Callable[[], Answer]
    size: int
    answer: "asyncio.Future[Answer]"


class Desk:
    """Its coroutines run on one event loop."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.waiting = engine, 0
        self._queue: deque[_Waiting] = deque()
        self._arrived, self._is_open = threading.Semaphore(0), True
        self._aside, self._targets = ThreadPoolExecutor(1, "targets"), 0
        self._worker = threading.Thread(target=self._work, name="engine", daemon=True)
        self._worker.start()

    async def score(self, events: list[dict[str, Any]], reasons: int) -> Answer:
        return await self._wait((events, reasons), max(1, len(events)))

    async def label(self, labels: list[dict[str, Any]]) -> Answer:
        return await self._wait(lambda: self.engine.label(labels), min(MOST_EVENTS, 1 + len(labels) // 10))

    async def target(self, name: str, entities: list[Any], at: str | float | None) -> Answer:
        if self._targets >= MOST_TARGET_REQUESTS:
            raise Overloaded("requests for targets")
        self._targets += 1
        try:
            return await asyncio.wrap_future(self._aside.submit(self.engine.target, name, entities, at))
        finally:
            self._targets -= 1

    def close(self) -> None:
        self._is_open = False
        self._arrived.release()
        self._worker.join()
        self._aside.shutdown()

    async def _wait(self, work: Asked | Callable[[], Answer], size: int) -> Answer:
        if self.waiting + size > MOST_WAITING:
            raise Overloaded("events")
        self._queue.append(own := _Waiting(work, size, asyncio.get_running_loop().create_future()))
        self.waiting += size
        self._arrived.release()
        try:
            return await own.answer
        finally:
            self.waiting -= size

    def _work(self) -> None:
        while self._arrived.acquire() and self._is_open:
            if not self._queue:  # it was taken along with an earlier one
                continue
            taken = [self._queue.popleft()]
            size, may_merge = taken[0].size, not callable(taken[0].work)
            while may_merge and self._queue and not callable(self._queue[0].work) and size < _TOGETHER:
                taken.append(self._queue.popleft())
                size += taken[-1].size
            loop, answers = taken[0].answer.get_loop(), self._answers(taken)
            if not loop.is_closed():
                loop.call_soon_threadsafe(_settle, taken, answers)
            self.engine.shadow()

    def _answers(self, taken: list[_Waiting]) -> list[Answer | Exception]:
        try:
            if callable(first := taken[0].work):
                return [first()]
            return [*self.engine.score([own.work for own in taken if not callable(own.work)])]
        except Exception as error:  # nothing was changed, so one request need not take the others down
            return [error] if len(taken) == 1 else [self._answers([own])[0] for own in taken]


def _settle(taken: list[_Waiting], answers: list[Answer | Exception]) -> None:
    for own, answer in zip(taken, answers, strict=True):
        if not own.answer.done():
            own.answer.set_exception(answer) if isinstance(answer, Exception) else own.answer.set_result(answer)
