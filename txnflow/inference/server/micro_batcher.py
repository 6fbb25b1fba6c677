"""Where requests wait for the engine. Those that arrive while it works are scored together, in one write."""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from txnflow.errors import TransientError
from txnflow.inference.server.engine import SHADOW, Answer, Asked, Engine
from txnflow.inference.server.messages import MOST_EVENTS

MOST_WAITING = 5_000
"""Events. A label counts as a tenth of one."""
MOST_TARGET_REQUESTS = 8
_TOGETHER = 256
_TURNS = 4
_BRIEF = 64
"""So many events are scored on the event loop itself, since handing them to a thread takes as long as scoring one."""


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
        self._working: asyncio.Task[None] | None = None
        self._aside, self._targets = ThreadPoolExecutor(1, "targets"), 0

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
        self._aside.shutdown()

    async def _wait(self, work: Asked | Callable[[], Answer], size: int) -> Answer:
        if self.waiting + size > MOST_WAITING:
            raise Overloaded("events")
        self._queue.append(own := _Waiting(work, size, asyncio.get_running_loop().create_future()))
        self.waiting += size
        if not self._working or self._working.done():
            self._working = asyncio.create_task(self._work())
        try:
            return await own.answer
        finally:
            self.waiting -= size

    async def _work(self) -> None:
        while self._queue:
            taken = [self._queue.popleft()]
            size, may_merge = taken[0].size, not callable(taken[0].work)
            while may_merge and self._queue and not callable(self._queue[0].work) and size < _TOGETHER:
                taken.append(self._queue.popleft())
                size += taken[-1].size
            answers = self._answers(taken) if size <= _BRIEF else await asyncio.to_thread(self._answers, taken)
            for own, answer in zip(taken, answers, strict=True):
                if not own.answer.done():
                    own.answer.set_exception(answer) if isinstance(answer, Exception) else own.answer.set_result(answer)
            # In these turns of the loop the answers leave, and the requests that came meanwhile reach the queue.
            for _ in range(_TURNS):
                await asyncio.sleep(0)
            if SHADOW in self.engine.served:
                await asyncio.to_thread(self.engine.shadow)

    def _answers(self, taken: list[_Waiting]) -> list[Answer | Exception]:
        try:
            if callable(first := taken[0].work):
                return [first()]
            return [*self.engine.score([own.work for own in taken if not callable(own.work)])]
        except Exception as error:  # nothing was changed, so one request need not take the others down
            return [error] if len(taken) == 1 else [self._answers([own])[0] for own in taken]
