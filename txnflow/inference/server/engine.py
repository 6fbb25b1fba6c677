"""The server without HTTP. It scores events, stores them with their answers, and replaces models while it serves."""

import json
import shutil
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from txnflow.config.added_fields import stable_dump
from txnflow.config.addresses import local_path
from txnflow.data.headers import quoted
from txnflow.data.sources.source import Source
from txnflow.errors import ConfigError, DataError, TxnflowError, argument
from txnflow.features.periods import NEVER, show_time
from txnflow.inference.request import TimeArgument
from txnflow.inference.server.clock import CLOCK_EVENTS, Clock
from txnflow.inference.server.label_revisions import AFTER_DELAY, LabelReport, LabelRevision, is_too_early, revise
from txnflow.inference.server.model_watcher import ModelWatcher
from txnflow.inference.server.served_model import ServedModel
from txnflow.inference.server.state import Event, EventBatch, ServerState
from txnflow.inference.server.targets import parse_entities, score_entities
from txnflow.inference.server.warm_up import import_fraud_reports, import_history
from txnflow.ops.tracking.model_references import Reference
from txnflow.store.files import Lock
from txnflow.store.home import Home

MAIN = "main"
SHADOW = "shadow"
UPKEEP_SECONDS = 1.0
Answer = dict[str, Any]
_RESPONSE_KEYS = ("score", "alert", "late", "reasons")
_EXPIRY_BATCH = 200
_MAX_EXPIRED_SHARE = 0.25
"""A model's online features are rebuilt once this share of their events is too old to matter."""


class EventsToScore(NamedTuple):
    events: Sequence[Any]
    reason_count: int
    """How many reasons an alert gets."""


def watchers_by_role(home: Home, model: Reference, shadow: Reference | None) -> dict[str, ModelWatcher]:
    references = {MAIN: model, SHADOW: shadow}
    return {role: ModelWatcher(home, reference) for role, reference in references.items() if reference is not None}


class Engine:
    """Any thread may call it. Call `upkeep` every `UPKEEP_SECONDS`."""

    def __init__(
        self,
        watchers: dict[str, ModelWatcher],
        folder: Path | None,
        overrides: Sequence[str],
        history: str | Source | None,
        labels: str | Source | None,
        warn: Callable[[str], None],
        inform: Callable[[str], None] = lambda message: None,
    ) -> None:
        self.folder = local_path(folder or watchers[MAIN].default_state_folder(), argument("state")).absolute()
        self.counts = Counter[str]()
        self.models: dict[str, ServedModel] = {}
        self.problems: dict[str, str] = {}
        """The last error of each background activity that is failing."""
        self._watchers = watchers
        self._overrides = ["runtime.device=cpu", *overrides]
        self._warn = warn
        self._inform = inform
        self._lock = threading.RLock()
        self._upkeep_lock = threading.Lock()
        self._backlog: list[Callable[[ServedModel], object]] | None = None
        """The changes since a replacement model began to read the state."""
        self._shadow_queue: list[tuple[EventBatch, list[int]]] = []
        with ExitStack() as stack:
            stack.callback(self._close_models)
            folder_lock = Lock(self.folder / ".lock")
            if not folder_lock.acquire():
                raise ConfigError(
                    f"Another server keeps its state in {self.folder}. Stop it, or give this one a {argument('state')}."
                )
            stack.callback(folder_lock.release)
            shutil.rmtree(self.folder / "scratch", ignore_errors=True)
            self._state = stack.enter_context(closing(ServerState(self.folder, create=True)))
            self._upkeep_state = stack.enter_context(closing(ServerState(self.folder)))
            self._start(history, labels)
            self._stack = stack.pop_all()

    def _start(self, history: str | Source | None, labels: str | Source | None) -> None:
        state = self._state
        warnings = []
        with state.transaction():
            for role in self._watchers:
                self.models[role] = ServedModel(*self._locate_at_start(role), self._overrides, self.folder)
                self._record_model(role, self.models[role])
            main = self.models[MAIN]
            if history is not None:
                columns = sorted({name for served in self.models.values() for name in served.parser.known_columns})
                warnings += import_history(main, state, history, columns)
            self._clock = Clock(state.latest_times(CLOCK_EVENTS), main.config.data)
            self._apply_labels(state.pop_matched_labels())
            if labels is not None:
                reports, label_warnings = import_fraud_reports(main, state, labels)
                self._apply_labels(reports)
                warnings += label_warnings
                state.set("unlisted", 0)
            elif main.config.data.label_file and history is not None and not state.has_fraud():
                warnings.append(
                    f"No fraud is known, so all of the history counts as genuine. List them with {argument('labels')}."
                )
        self._last_number = state.last_number()
        for served in self.models.values():
            served.warm_up(state, self._clock.watermark)
            warnings += served.warnings
        if not self._last_number:
            warnings.append(
                f"No event is kept yet, so every entity looks new. Give the recent events with {argument('history')}."
            )
        for warning in warnings:
            self._warn(warning)

    def _locate_at_start(self, role: str) -> tuple[Path, str]:
        """If the registry is down, the model that served last serves again."""
        try:
            return self._watchers[role].locate()
        except TxnflowError as error:
            reference, folder, version = self._state.setting(role, ["", "", ""])
            if not error.retryable or reference != str(self._watchers[role].reference):
                raise
            self._warn(f"{error} Until then {version} serves, as it last did.")
            return Path(folder), version

    def _record_model(self, role: str, served: ServedModel) -> None:
        state = self._state
        served.check_compatible(state)
        state.set(role, [str(self._watchers[role].reference), str(served.model.folder), served.version])
        state.set("reach", max(served.look_back, state.setting("reach", 0)))  # A rollback may need the longer one.
        if role == MAIN:
            state.set("data", stable_dump(served.config.data))
            if served.config.data.label_file:
                state.set("unlisted", 0)

    @property
    def now(self) -> int | None:
        """The time of the latest events, if there are any."""
        return None if self._clock.now == -NEVER else self._clock.now

    def _close_models(self) -> None:
        for served in self.models.values():
            served.close()

    def close(self) -> None:
        with self._upkeep_lock, self._lock:
            self._stack.close()

    def score(self, requests: Sequence[EventsToScore]) -> list[Answer | TxnflowError]:
        """Score several requests in one pass and one write. Call `score_shadow` once the answers are sent."""
        parsed: list[list[tuple[Event, str | int]] | TxnflowError] = []
        distinct: dict[str, tuple[Event, int]] = {}
        with self._lock:
            self.score_shadow()
            main = self.models[MAIN]
            for request in requests:
                try:
                    events = main.parser.events(request.events)
                except DataError as error:
                    parsed.append(error)
                    continue
                parsed.append(events)
                for event, _ in events:
                    distinct.setdefault(event.id, (event, request.reason_count))
            answers = self._score_and_store(main, list(distinct.values()))

        def response(events: list[tuple[Event, str | int]]) -> Answer:
            scores = [{"id": id} | {key: answers[event.id][key] for key in _RESPONSE_KEYS} for event, id in events]
            return {"model_key": main.key, "scores": scores}

        return [events if isinstance(events, TxnflowError) else response(events) for events in parsed]

    def _score_and_store(self, main: ServedModel, requested: list[tuple[Event, int]]) -> dict[str, Answer]:
        """The answers by id. An event that was scored before gets its first answer again."""
        state = self._state
        repeated_answers = {}
        new_events: list[Event] = []
        reason_counts = []
        replaced = []
        with ExitStack() as rollback:
            with state.transaction():
                for event, reason_count in requested:
                    stored = state.find(event.id)
                    if stored and stored.answer:
                        repeated_answers[event.id] = json.loads(stored.answer)
                        self.counts["repeated_events"] += 1
                        continue
                    revision = LabelRevision(event.label)
                    if stored:
                        replaced.append(stored.number)
                        if stored.revision.known_at is not None or event.label is None:
                            revision = revise(revision, stored.revision, event.time, main.label_delay)
                    if pending := state.pop_pending_label(event.id):
                        revision = revise(revision, pending, event.time, main.label_delay)
                    number = self._last_number + 1 + len(new_events)
                    new_events.append(Event(number, event.id, event.entity, event.time, *revision, event.row))
                    reason_counts.append(reason_count)
                if not new_events:
                    return repeated_answers
                batch = EventBatch.of(new_events)
                late = [self._is_late(main, event) for event in new_events]
                rows, columns = main.add(batch, replaced)
                rollback.callback(main.features.undo_add)
                answers = main.answers(rows, columns, reason_counts)
                for answer, is_late in zip(answers, late, strict=True):
                    answer.update(late=is_late, model=main.version)
                state.add(new_events, answers)
            rollback.pop_all()
        self._last_number += len(new_events)
        alerts = sum(answer["alert"] for answer in answers)
        self.counts.update(events=len(answers), alerts=alerts, late_events=sum(late))
        self._clock.observe(batch.time)
        if SHADOW in self.models:
            self._shadow_queue.append((batch, replaced))
        if self._backlog is not None:
            self._backlog.append(lambda served: served.add(batch, replaced))
        return repeated_answers | dict(zip(batch.id, answers, strict=True))

    def _is_late(self, main: ServedModel, event: Event) -> bool:
        clock = self._clock
        return event.time < clock.late_before or main.features.has_event_between(event.entity, event.time, clock.now)

    def score_shadow(self) -> None:
        """Let the shadow model score what the main model has answered. Its errors never reach a caller."""
        with self._lock:
            while self._shadow_queue:
                batch, replaced = self._shadow_queue.pop(0)
                shadow = self.models[SHADOW]
                with self._surviving_errors("shadow scores"):
                    rows, columns = shadow.add(batch, replaced)
                    answers = shadow.answers(rows, columns, [0] * len(rows))
                    patches = ({"shadow_score": answer["score"], "shadow_model": shadow.version} for answer in answers)
                    with self._state.transaction():
                        self._state.patch_answers(zip(batch.number, patches, strict=True))

    def label(self, labels: Sequence[Any]) -> Answer:
        with self._lock:
            self.score_shadow()
            main = self.models[MAIN]
            reports = main.parser.labels(labels)
            with self._state.transaction():
                for index, (id, revision) in enumerate(reports):
                    stored = self._state.find(id)
                    if stored and is_too_early(revision.known_at, stored.time):
                        raise DataError(
                            f'labels[{index}]: "known_at" is before the event {quoted(id)}, which is at '
                            f"{show_time(stored.time, main.config.data.time_unit)}. Correct it, or leave it out."
                        )
                relabelled = self._apply_labels(reports)
            if relabelled:
                batch = EventBatch.of({event.number: event for event in relabelled}.values())
                for served in self.models.values():
                    served.features.relabel(batch)
                if self._backlog is not None:
                    self._backlog.append(lambda served: served.features.relabel(batch))
            self.counts.update(labels=len(relabelled), unknown_labels=len(reports) - len(relabelled))
        return {"accepted": len(relabelled), "unknown": len(reports) - len(relabelled)}

    def _apply_labels(self, reports: list[LabelReport]) -> list[Event]:
        """Return the events that got a label. A label whose event is unknown is stored until the event arrives."""
        state = self._state
        delay = self.models[MAIN].label_delay
        relabelled = []
        for id, reported in reports:
            if stored := state.find(id):
                revision = revise(stored.revision, reported, stored.time, delay)
                state.relabel(stored.number, revision)
                relabelled.append(Event(stored.number, id, stored.entity, stored.time, *revision, {}))
            else:
                since = NEVER if self.now is None else self.now
                if reported.known_at is not None and reported.known_at != AFTER_DELAY:
                    since = max(since, reported.known_at)
                earlier = state.pop_pending_label(id) or LabelRevision()
                state.add_pending_label(id, revise(earlier, reported, None, delay), since)
        return relabelled

    def target(self, name: str, entities: Sequence[Any], at: TimeArgument | None) -> Answer:
        """This takes a good part of a second, during which events go on being scored."""
        with self._lock:
            main = self.models[MAIN]
            now = self.now
            query = parse_entities(main, name, entities)
        if at is None and now is None:
            raise DataError('No event is kept yet, so there is no time to ask at. Give one in "at".')
        scores = score_entities(main, self.folder, query, at, now or 0) if entities else []
        return {"model_key": main.key, "scores": scores}

    def upkeep(self) -> None:
        """Expire old events, and reload a model whose alias has moved or whose side tables have changed."""
        with self._upkeep_lock:
            with self._surviving_errors("state"):
                self._expire()
                self._upkeep_state.checkpoint()
            for role, served in list(self.models.items()):
                with self._surviving_errors(role):
                    folder, version = self._watchers[role].locate()
                    is_bloated = served.expired_share(self._upkeep_state, self._clock.watermark) > _MAX_EXPIRED_SHARE
                    if version != served.version or served.side_tables_changed() or is_bloated:
                        self._replace_model(role, folder, version)

    def _expire(self) -> None:
        count = _EXPIRY_BATCH
        while count == _EXPIRY_BATCH:
            with self._lock, self._state.transaction():
                count = self._state.expire(self._clock.watermark, self._state.setting("reach"), _EXPIRY_BATCH)

    def _replace_model(self, role: str, folder: Path, version: str) -> None:
        """The new model warms up while the old one serves, and then catches up with what it missed."""
        old = self.models[role]
        new = ServedModel(folder, version, self._overrides, self.folder)
        backlog: list[Callable[[ServedModel], object]] = []
        try:
            with self._upkeep_state.transaction():
                with self._lock:
                    new.check_compatible(self._upkeep_state)  # The first read fixes what this transaction sees.
                    self._backlog = backlog
                    watermark = self._clock.watermark
                new.warm_up(self._upkeep_state, watermark)
            while len(backlog) > 10:  # Requests wait only for the last few.
                backlog.pop(0)(new)
            with self._lock:
                self.score_shadow()
                for change in backlog:
                    change(new)
                with self._state.transaction():
                    self._record_model(role, new)
                self.models[role] = new
        finally:
            with self._lock:
                self._backlog = None
            unused = old if self.models[role] is new else new
            unused.close()
        if old.version != new.version:
            self._inform(f"{new.version} has taken over from {old.version}.")
        for warning in new.warnings:
            self._warn(warning)

    @contextmanager
    def _surviving_errors(self, activity: str) -> Iterator[None]:
        """An error is reported once, and stays in `problems` until the activity succeeds."""
        try:
            yield
        except Exception as error:
            message = f"{error} Scoring goes on with {self.models[MAIN].version}."
            if self.problems.get(activity) != message:
                self._warn(message)
            self.problems[activity] = message
        else:
            self.problems.pop(activity, None)
