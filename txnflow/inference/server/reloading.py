"""When a running server replaces a model or its side tables, and when it keeps the last good ones."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import NamedTuple

from txnflow.features.periods import DAY
from txnflow.inference.server.clock import Clock
from txnflow.inference.server.model_watcher import ModelWatcher
from txnflow.inference.server.served_model import ServedModel
from txnflow.inference.server.side_tables import poll_seconds, source_versions
from txnflow.inference.server.state import ServerState
from txnflow.inference.server.state_validation import validate_side_tables, validate_state
from txnflow.inference.validation.findings import Finding, InvalidInput

_MAX_EXPIRED_SHARE = 0.25
"""A model's online features are rebuilt once this share of their events is too old to matter."""
_PAUSE_FACTOR = 4
"""The pause after a look at the side tables is this many times as long as the look, so that scoring keeps its core."""
_RETRY_SECONDS = 600
_REVALIDATE_AFTER = 7 * DAY
"""By the events' times. A history that was too short, or had a hole, heals as events arrive."""
Validate = Callable[[ServedModel, ServerState, Clock], list[Finding]]


class _Refusal(NamedTuple):
    candidate: object
    error: InvalidInput
    retry_at: float


class Reloader:
    """It follows one role. Its methods raise for as long as something is wrong, and the serving model then stays."""

    def __init__(
        self, watcher: ModelWatcher, state: ServerState, clock: Clock, swap: Callable[[ServedModel], None]
    ) -> None:
        self._watcher = watcher
        self._state = state
        self._clock = clock
        self._swap = swap
        self._refusals: dict[str, _Refusal] = {}
        self._validated_at = clock.now
        self._side_tables_due = 0.0
        self._side_table_error: Exception | None = None

    def follow_alias(self, served: ServedModel) -> None:
        folder, version = self._watcher.locate()
        if version != served.version:
            with self._remembering_refusal("model", version):
                self._replace(served, served.reopened(folder, version), validate_state)

    def follow_side_tables(self, served: ServedModel) -> None:
        started = time.monotonic()
        if started >= self._side_tables_due:
            self._side_table_error = None
            try:
                self._reload_side_tables(served)
            except Exception as error:
                self._side_table_error = error
            finished = time.monotonic()
            is_refused = isinstance(self._side_table_error, InvalidInput)  # Its correction should not have to wait.
            pause = 0 if is_refused else _PAUSE_FACTOR * (finished - started)
            self._side_tables_due = finished + max(pause, poll_seconds(served.stored_config.data.joins))
        if self._side_table_error:
            raise self._side_table_error.with_traceback(None)

    def _reload_side_tables(self, served: ServedModel) -> None:
        versions = source_versions(served.stored_config.data.joins)
        if versions == served.source_versions:
            return
        with self._remembering_refusal("side tables", versions):
            side_tables = served.read_side_tables(served.stored_config.data)
            if side_tables.tables == served.side_tables.tables:  # Another table of its database may have changed.
                served.source_versions = versions
                return
            new = served.with_side_tables(side_tables, versions)
            new.findings = [finding for finding in served.findings if finding.subject != "side table"]
            self._replace(served, new, validate_side_tables)

    def follow_clock(self, served: ServedModel) -> None:
        """Validate again after a pause, which may be a hole, and while there is an error. Free old events' memory."""
        has_error = any(finding.is_error for finding in served.findings)
        is_due = has_error and self._clock.now > self._validated_at + _REVALIDATE_AFTER
        if is_due or self._clock.resumed_at > self._validated_at:
            self._validated_at = max(self._clock.now, self._clock.resumed_at)
            served.findings = self._findings(served, validate_state)
        if served.expired_share(self._state, self._clock.watermark) > _MAX_EXPIRED_SHARE:
            new = served.with_side_tables(served.side_tables, served.source_versions)
            new.findings = served.findings
            self._swap(new)

    def _replace(self, old: ServedModel, new: ServedModel, validate: Validate) -> None:
        """An error that the old model has too, such as a hole in the history, is no reason to keep that one."""
        with ExitStack() as on_refusal:
            on_refusal.enter_context(closing(new))
            new.check_compatible(self._state)
            findings = self._findings(new, validate)
            errors = [finding for finding in findings if finding.is_error]
            shared = (
                {finding.subject for finding in self._findings(old, validate) if finding.is_error} if errors else ()
            )
            if messages := [error.message for error in errors if error.subject not in shared]:
                refused = "The changed side table" if new.version == old.version else new.version
                raise InvalidInput(f"{refused} is not used. {' '.join(messages)}")
            on_refusal.pop_all()
        new.findings += findings
        self._swap(new)

    def _findings(self, served: ServedModel, validate: Validate) -> list[Finding]:
        with self._state.snapshot():
            return validate(served, self._state, self._clock)

    @contextmanager
    def _remembering_refusal(self, subject: str, candidate: object) -> Iterator[None]:
        """Validation is slow, so what it has refused is tried again only after a while."""
        refusal = self._refusals.get(subject)
        if refusal and refusal.candidate == candidate and time.monotonic() < refusal.retry_at:
            raise refusal.error.with_traceback(None)
        try:
            yield
        except InvalidInput as error:
            self._refusals[subject] = _Refusal(candidate, error, time.monotonic() + _RETRY_SECONDS)
            raise
