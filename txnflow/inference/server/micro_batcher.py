"""The queue before the engine. Requests that arrive while the engine is busy are scored together, in one write."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from txnflow.errors import TransientError
from txnflow.inference.server.engine import SHADOW, Answer, Engine, EventsToScore
from txnflow.inference.server.messages import MAX_EVENTS

MAX_QUEUED_EVENTS = 5_000
"""A label counts as a tenth of an event."""
MAX_TARGET_REQUESTS = 8
_BATCH_EVENTS = 256
_LOOP_TURNS = 4
_INLINE_EVENTS = 64
"""Up to this many events are scored on the event loop, since handing them to a thread takes as long as scoring one."""


class OverloadedError(TransientError):
    kind = "overloaded"

    def __init__(self, what: str) -> None:
        super().__init__(f"Too many {what} are waiting, and this request changed nothing. Send it again in a second.")


class _QueuedRequest(NamedTuple):
    work: EventsToScore | Callable[[], Answer]
    """A function is called on its own, never in a batch."""
    size: int
    future: "asyncio.Future[Answer]"


class MicroBatcher:
    """Its coroutines all run on one event loop."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.queued_events = 0
        self._queue: deque[_QueuedRequest] = deque()
        self._worker: asyncio.Task[None] | None = None
        self._target_thread = ThreadPoolExecutor(1, "targets")
        self._target_requests = 0

    async def score(self, events: list[dict[str, Any]], reason_count: int, targets: Sequence[str] = ()) -> Answer:
        return await self._submit(EventsToScore(events, reason_count, targets), max(1, len(events)))

    async def label(self, labels: list[dict[str, Any]], target: str | None = None) -> Answer:
        return await self._submit(lambda: self.engine.label(labels, target), min(MAX_EVENTS, 1 + len(labels) // 10))

    async def target(self, name: str, entities: list[Any], at: str | float | None, force: bool) -> Answer:
        if self._target_requests >= MAX_TARGET_REQUESTS:
            raise OverloadedError("requests for targets")
        self._target_requests += 1
        try:
            return await asyncio.wrap_future(self._target_thread.submit(self.engine.target, name, entities, at, force))
        finally:
            self._target_requests -= 1

    def close(self) -> None:
        self._target_thread.shutdown()

    async def _submit(self, work: EventsToScore | Callable[[], Answer], size: int) -> Answer:
        if self.queued_events + size > MAX_QUEUED_EVENTS:
            raise OverloadedError("events")
        future = asyncio.get_running_loop().create_future()
        self._queue.append(_QueuedRequest(work, size, future))
        self.queued_events += size
        if not self._worker or self._worker.done():
            self._worker = asyncio.create_task(self._drain_queue())
        try:
            return await future
        finally:
            self.queued_events -= size

    async def _drain_queue(self) -> None:
        while self._queue:
            batch = [self._queue.popleft()]
            size = batch[0].size
            can_batch = not callable(batch[0].work)
            while can_batch and self._queue and not callable(self._queue[0].work) and size < _BATCH_EVENTS:
                batch.append(self._queue.popleft())
                size += batch[-1].size
            answers = self._answers(batch) if size <= _INLINE_EVENTS else await asyncio.to_thread(self._answers, batch)
            for request, answer in zip(batch, answers, strict=True):
                if request.future.done():
                    continue
                if isinstance(answer, Exception):
                    request.future.set_exception(answer)
                else:
                    request.future.set_result(answer)
            # In these turns of the loop the answers leave, and the requests that came meanwhile reach the queue.
            for _ in range(_LOOP_TURNS):
                await asyncio.sleep(0)
            if SHADOW in self.engine.models:
                await asyncio.to_thread(self.engine.catch_up)
            else:
                self.engine.catch_up()

    def _answers(self, batch: list[_QueuedRequest]) -> list[Answer | Exception]:
        try:
            if callable(batch[0].work):
                return [batch[0].work()]
            return [*self.engine.score([request.work for request in batch if not callable(request.work)])]
        except Exception as error:  # Nothing was changed, so the requests are retried one by one.
            return [error] if len(batch) == 1 else [self._answers([request])[0] for request in batch]
