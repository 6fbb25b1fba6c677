"""The server without HTTP. It scores events, stores them with their answers, and replaces models while it serves."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from txnflow.config.added_fields import stable_dump
from txnflow.config.addresses import local_path
from txnflow.data.headers import quoted
from txnflow.errors import DataError, TxnflowError, argument
from txnflow.features.periods import NEVER, show_time
from txnflow.inference.request import TimeArgument
from txnflow.inference.server.clock import CLOCK_EVENTS, Clock
from txnflow.inference.server.history_import import import_history
from txnflow.inference.server.label_reports import import_fraud_list, store_labels, store_target_labels
from txnflow.inference.server.label_revisions import LabelRevision, is_too_early, revise
from txnflow.inference.server.model_watcher import ModelWatcher
from txnflow.inference.server.options import DEFAULT_ARCHIVE, ServerOptions
from txnflow.inference.server.reloading import Reloader
from txnflow.inference.server.repeats import refuse_conflict
from txnflow.inference.server.request_parser import ParsedEvent
from txnflow.inference.server.served_model import ServedModel
from txnflow.inference.server.state import SIDE_TABLES, Event, EventBatch, ServerState, StoredEvent
from txnflow.inference.server.state_folder import owned_state
from txnflow.inference.server.state_validation import validate_side_tables, validate_state
from txnflow.inference.server.target_labels import patched
from txnflow.inference.server.targets import parse_entities, score_entities
from txnflow.inference.validation.findings import Severity, refuse_errors
from txnflow.ops.tracking.model_references import Reference
from txnflow.store.home import Home

MAIN = "main"
SHADOW = "shadow"
UPKEEP_SECONDS = 1.0
Answer = dict[str, Any]
_RESPONSE_KEYS = ("score", "alert", "late", "reasons", "model_key")
_NO_SCORE: Answer = {"score": None, "alert": False, "late": False}
_EXPIRY_BATCH = 200
_CHANGES_PER_CHECKPOINT = 1_500
"""An event that is stored alone adds about 18 kB to the write-ahead log."""


class EventsToScore(NamedTuple):
    events: Sequence[Any]
    reason_count: int
    """How many reasons an alert gets."""
    targets: Sequence[str] = ()
    """Those with a label for each event that are wanted too."""


class _Requested(NamedTuple):
    event: Event
    stored: StoredEvent | None
    reason_count: int
    targets: set[str]


def watchers_by_role(home: Home, model: Reference, shadow: Reference | None) -> dict[str, ModelWatcher]:
    references = {MAIN: model, SHADOW: shadow}
    return {role: ModelWatcher(home, reference) for role, reference in references.items() if reference is not None}


class Engine:
    """Any thread may call it. Call `upkeep` every `UPKEEP_SECONDS`."""

    def __init__(
        self,
        watchers: dict[str, ModelWatcher],
        options: ServerOptions,
        warn: Callable[[str], None],
        inform: Callable[[str], None] = lambda message: None,
    ) -> None:
        self.folder = local_path(options.state or watchers[MAIN].default_state_folder(), argument("state")).absolute()
        self.counts = Counter[str]()
        self.models: dict[str, ServedModel] = {}
        self._problems: dict[str, str] = {}
        """The last error of each background activity that is failing."""
        self._watchers = watchers
        self._options = options
        self._warn = warn
        self._inform = inform
        self._lock = threading.RLock()
        self._upkeep_lock = threading.Lock()
        self._backlog: list[Callable[[ServedModel], object]] | None = None
        """The changes since a replacement model began to read the state."""
        self._answered: list[tuple[EventBatch, list[int]]] = []
        """What `catch_up` has yet to see: new events, and the numbers of those that they replace."""
        self._changes_at_upkeep = self._changes_at_checkpoint = 0
        with ExitStack() as stack:
            self._state = stack.enter_context(owned_state(self.folder))
            self._upkeep_state = stack.enter_context(closing(ServerState(self.folder)))
            stack.callback(self._close_models)
            self._start()
            self._reloaders = {
                role: Reloader(watcher, self._upkeep_state, self._clock, partial(self._replace_model, role))
                for role, watcher in watchers.items()
            }
            self._stack = stack.pop_all()

    def _start(self) -> None:
        """A start that fails leaves the state as it was."""
        state = self._state
        warnings: list[str] = []
        with state.transaction():
            state.upgrade()
            if self._options.archive is not None:
                state.set("archive", self._options.archive)
            has_new_model = self._open_models()
            has_new_data = self._import_tables(warnings)
            self._last_number = state.last_number()
            self._validate_at_start(has_new_model or has_new_data or not self._last_number or state.setting("forced"))
        self._save_side_tables()
        for served in self.models.values():
            served.warm_up(state, self._clock.watermark)
            warnings += served.warnings
        for warning in [*warnings, *self.messages("error"), *self.messages("warning")]:
            self._warn(warning)

    def _validate_at_start(self, is_new: bool) -> None:
        """What has served before starts again, even if an outage has left a hole in it. Its side tables may be new."""
        state = self._state
        findings = []
        for served in self.models.values():
            if is_new or state.setting("troubled"):
                served.findings = validate_state(served, state, self._clock)
            elif not served.side_tables.are_saved_in(self.folder / SIDE_TABLES):
                served.findings = validate_side_tables(served, state, self._clock)
            findings += [finding for finding in served.findings if is_new or finding.subject == "side table"]
        refuse_errors(list(dict.fromkeys(findings)), self._options.force)
        state.set("forced", any(finding.is_error for finding in findings))
        state.set("troubled", bool(self.messages("error")))

    def _open_models(self) -> bool:
        """Return whether any is not the one that last had its role."""
        overrides = ["runtime.device=cpu", *self._options.overrides]
        has_new_model = False
        for role in self._watchers:
            self.models[role] = served = ServedModel(*self._locate_at_start(role), overrides, self.folder)
            has_new_model |= served.version != self._state.setting(role, [""])[-1]
            self._record_model(role, served)
        self.models[MAIN].parser.keep(self._kept_columns())
        return has_new_model

    def _kept_columns(self) -> list[str]:
        return list(dict.fromkeys([*self._state.setting("columns"), *self._options.columns]))

    def _import_tables(self, warnings: list[str]) -> bool:
        """Return whether the history or the labels brought anything new."""
        state = self._state
        main = self.models[MAIN]
        history = self._options.history
        has_new_events = history is not None and import_history(main, state, history, self._kept_columns(), warnings)
        self._clock = Clock(state.latest_times(CLOCK_EVENTS), main.config.data)
        store_labels(state, state.pop_matched_labels(), main.label_delay, self.now)
        store_target_labels(state, state.pop_matched_patches(), self.now)
        if self._options.labels is None:
            return has_new_events
        state.set("unlisted", 0)
        return import_fraud_list(main, state, self._options.labels, self.now, warnings) or has_new_events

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
        # A rollback may need an earlier model's reach and columns.
        state.set("reach", max(served.look_back, state.setting("reach", 0)))
        state.set("columns", list(dict.fromkeys([*state.setting("columns", []), *served.parser.known_columns])))
        if role == MAIN:
            state.set("data", stable_dump(served.config.data))
            state.set("formats", served.parser.formats)
            if served.config.data.label_file:
                state.set("unlisted", 0)

    def _save_side_tables(self) -> None:
        """The log fills in joined columns from them."""
        if self.models[MAIN].side_tables.tables:
            self.models[MAIN].side_tables.save(self.folder / SIDE_TABLES)

    def messages(self, severity: Severity) -> list[str]:
        """What input validation has found for the models that serve."""
        findings = (finding for served in list(self.models.values()) for finding in served.findings)
        return list(dict.fromkeys(finding.message for finding in findings if finding.severity == severity))

    @property
    def troubles(self) -> list[str]:
        return [*self._problems.values(), *self.messages("error")]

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
        """Score several requests in one pass and one write. Call `catch_up` once the answers are sent."""
        parsed: list[list[ParsedEvent] | TxnflowError] = []
        distinct: dict[str, _Requested] = {}
        with self._lock:
            self.catch_up()
            main = self.models[MAIN]
            with ExitStack() as rollback:
                with self._state.transaction():
                    for request in requests:
                        try:
                            parsed.append(self._accept(main, request, distinct))
                        except DataError as error:
                            parsed.append(error)
                    requested = list(distinct.values())
                    answers, batch, replaced = self._score_and_store(main, requested, rollback)
                    self._answer_targets(main, requested, answers)
                rollback.pop_all()
            if batch.id:
                self._note_stored(batch, replaced, [answers[id] for id in batch.id])

        def answer_to(event: Event | None, targets: Sequence[str]) -> Answer:
            answer = answers[event.id] if event else _NO_SCORE | {"reasons": [], "model_key": main.key}
            predictions = {name: answers[event.id]["targets"][name] if event else None for name in targets}
            of_targets = {"targets": predictions} if targets else {}
            return {key: answer[key] for key in _RESPONSE_KEYS} | {"filtered": event is None} | of_targets

        def response(events: list[ParsedEvent], request: EventsToScore) -> Answer:
            scores = [{"id": id} | answer_to(event, request.targets) for event, id in events]
            keys = {score["model_key"] for score in scores}
            return {"model_key": keys.pop() if len(keys) == 1 else main.key, "scores": scores}

        pairs = zip(parsed, requests, strict=True)
        return [events if isinstance(events, TxnflowError) else response(events, request) for events, request in pairs]

    def _accept(self, main: ServedModel, request: EventsToScore, distinct: dict[str, _Requested]) -> list[ParsedEvent]:
        """Parse a request. Its events are added to `distinct`, by id, only if all of them are good."""
        targets = set(map(main.parser.event_target, request.targets))
        events = main.parser.events(request.events, main.side_tables)
        accepted: dict[str, _Requested] = {}
        for index, (event, _) in enumerate(events):
            if event is None:
                continue
            earlier = accepted.get(event.id) or distinct.get(event.id)
            stored = earlier.stored if earlier else self._state.find(event.id)
            if known := stored or (earlier and earlier.event):
                refuse_conflict(main.parser, index, event, known)
            is_unanswered = stored and stored.answer and targets.difference(stored.answer.get("targets", ()))
            if stored and is_unanswered and not main.features.holds(stored.number):
                raise DataError(f"events[{index}] is too old for a new target's prediction. Use txnflow score.")
            first = earlier or _Requested(event, stored, request.reason_count, set())
            accepted[event.id] = first._replace(targets=first.targets | targets)
        distinct |= accepted
        self.counts["filtered_events"] += sum(event is None for event, _ in events)
        return events

    def _score_and_store(
        self, main: ServedModel, requested: list[_Requested], rollback: ExitStack
    ) -> tuple[dict[str, Answer], EventBatch, list[int]]:
        """The answers by id, the new events, and the numbers of those that they replace.

        An event that was scored before gets its first answer again.
        """
        repeated_answers = {}
        new_events: list[Event] = []
        reason_counts = []
        replaced = []
        for event, stored, reason_count, _ in requested:
            if stored and stored.answer:
                # An answer of format 1 names its model only by the version.
                key = main.key if stored.answer["model"] == main.version else stored.answer["model"]
                repeated_answers[event.id] = {"model_key": key} | stored.answer
                self.counts["repeated_events"] += 1
                continue
            revision = LabelRevision(event.label)
            if stored:
                replaced.append(stored.number)
                if stored.revision.known_at is not None or event.label is None:
                    revision = revise(revision, stored.revision, event.time, main.label_delay)
            if pending := self._state.pop_pending_label(event.id):
                revision = revise(revision, pending, event.time, main.label_delay)
            number = self._last_number + 1 + len(new_events)
            row = self._labelled_row(main, event, stored)
            new_events.append(Event(number, event.id, event.entity, event.time, *revision, row))
            reason_counts.append(reason_count)
        if not new_events:
            return repeated_answers, EventBatch(), []
        batch = EventBatch.of(new_events)
        late = [self._is_late(main, event) for event in new_events]
        rows, columns = main.add(batch, replaced)
        rollback.callback(main.features.undo_add)
        answers = main.answers(rows, columns, reason_counts)
        for answer, is_late in zip(answers, late, strict=True):
            answer.update(late=is_late, model=main.version, model_key=main.key)
        self._state.add(new_events, answers)
        return repeated_answers | dict(zip(batch.id, answers, strict=True)), batch, replaced

    def _note_stored(self, batch: EventBatch, replaced: list[int], answers: list[Answer]) -> None:
        """These new events are on the disk."""
        self._last_number += len(answers)
        self.counts["events"] += len(answers)
        self.counts["alerts"] += sum(answer["alert"] for answer in answers)
        self.counts["late_events"] += sum(answer["late"] for answer in answers)
        self._answered.append((batch, replaced))
        if self._backlog is not None:
            self._backlog.append(lambda served: served.add(batch, replaced))

    def _labelled_row(self, main: ServedModel, event: Event, stored: StoredEvent | None) -> dict[str, Any]:
        """A new event's row, with the targets' labels that a history had for it, or that were reported before it."""
        row = event.row
        for parser in main.parser.target_labels.values():
            if stored and not parser.of_row(row):
                row = patched(row, parser.of_row(stored.row))
        return patched(row, self._state.pop_pending_patch(event.id)) if main.parser.target_labels else row

    def _answer_targets(self, main: ServedModel, requested: list[_Requested], answers: dict[str, Answer]) -> None:
        """Add to the stored events' answers what they lack of the targets that are wanted."""
        for name in main.model.event_targets:
            events = []
            reason_counts = []
            for event, _, reason_count, targets in requested:
                is_lacking = name in targets and name not in answers[event.id].get("targets", ())
                if is_lacking and (stored := self._state.find(event.id)):
                    events.append(Event(stored.number, event.id, stored.entity, stored.time, None, None, stored.row))
                    reason_counts.append(reason_count)
            predictions = main.target_answers(name, EventBatch.of(events), reason_counts) if events else []
            for event, prediction in zip(events, predictions, strict=True):
                answers[event.id].setdefault("targets", {})[name] = prediction
                self._state.patch_answers([(event.number, {"targets": {name: prediction}})])

    def _is_late(self, main: ServedModel, event: Event) -> bool:
        clock = self._clock
        return event.time < clock.late_before or main.features.has_event_between(event.entity, event.time, clock.now)

    def catch_up(self) -> None:
        """Do what no answer waits for: move the clock, and let any shadow model score. Its errors reach no caller."""
        with self._lock:
            while self._answered:
                batch, replaced = self._answered.pop(0)
                self._clock.observe(batch.time)
                if SHADOW in self.models:
                    with self._surviving_errors("shadow scores"):
                        self._score_shadow(self.models[SHADOW], batch, replaced)

    def _score_shadow(self, shadow: ServedModel, batch: EventBatch, replaced: list[int]) -> None:
        rows, columns = shadow.add(batch, replaced)
        answers = shadow.answers(rows, columns, [0] * len(rows))
        patches = ({"shadow_score": answer["score"], "shadow_model": shadow.version} for answer in answers)
        with self._state.transaction():
            self._state.patch_answers(zip(batch.number, patches, strict=True))

    def label(self, labels: Sequence[Any], target: str | None = None) -> Answer:
        with self._lock:
            self.catch_up()
            main = self.models[MAIN]
            reports, patches = main.parser.labels(labels, target)
            with self._state.transaction():
                for index, (id, revision) in enumerate(reports):
                    stored = self._state.find(id)
                    if stored and is_too_early(revision.known_at, stored.time):
                        raise DataError(
                            f'labels[{index}]: "known_at" is before the event {quoted(id)}, which is at '
                            f"{show_time(stored.time, main.config.data.time_unit)}. Correct it, or leave it out."
                        )
                relabelled = store_labels(self._state, reports, main.label_delay, self.now)
                of_targets = store_target_labels(self._state, patches, self.now)
            if of_targets:
                latest = list({event.number: event for event in of_targets}.values())
                for served in self.models.values():
                    served.relabel_targets(latest)
                if self._backlog is not None:
                    self._backlog.append(lambda served: served.relabel_targets(latest))
            if relabelled:
                batch = EventBatch.of({event.number: event for event in relabelled}.values())
                for served in self.models.values():
                    served.features.relabel(batch)
                if self._backlog is not None:
                    self._backlog.append(lambda served: served.features.relabel(batch))
            accepted = len(relabelled) + len(of_targets)
            self.counts.update(labels=accepted, unknown_labels=len(labels) - accepted)
        return {"accepted": accepted, "unknown": len(labels) - accepted}

    def target(self, name: str, entities: Sequence[Any], at: TimeArgument | None, force: bool) -> Answer:
        """This takes a good part of a second, during which events go on being scored."""
        with self._lock:
            self.catch_up()
            main = self.models[MAIN]
            now = self.now
            query = parse_entities(main, name, entities)
        if at is None and now is None:
            raise DataError('No event is kept yet, so there is no time to ask at. Give one in "at".')
        scores, findings = score_entities(main, self.folder, query, at, now or 0) if entities else ([], [])
        refuse_errors(findings, force, how_to_force='set "force" to true in the request.')
        warnings = [finding.message for finding in [*findings, *main.findings]]
        return {"model_key": main.key, "scores": scores, "warnings": warnings}

    def upkeep(self) -> None:
        """Expire old events, and reload a model whose alias has moved or whose side tables have changed."""
        with self._upkeep_lock:
            with self._surviving_errors("state"):
                self._expire()
                self._checkpoint()
            known_errors = self.messages("error")
            for role, reloader in self._reloaders.items():
                for follow in (reloader.follow_alias, reloader.follow_side_tables, reloader.follow_clock):
                    with self._surviving_errors(f"{role} {follow.__name__}"):
                        follow(self.models[role])
            for message in self.messages("error"):
                if message not in known_errors:
                    self._warn(message)
                    with self._surviving_errors("state"), self._lock, self._state.transaction():
                        self._state.set("troubled", True)

    def _checkpoint(self) -> None:
        """It slows the writes beside it, so it waits for many changes, or for a pause.

        The write-ahead log starts again only if all of it has been copied, and syncing it is quicker than if it grew.
        """
        changes = self._state.changes
        is_idle = changes == self._changes_at_upkeep
        self._changes_at_upkeep = changes
        if is_idle or changes - self._changes_at_checkpoint >= _CHANGES_PER_CHECKPOINT:
            self._upkeep_state.checkpoint()
            with self._lock:  # Requests wait only for what was written meanwhile.
                self._upkeep_state.checkpoint()
            self._changes_at_checkpoint = changes

    def _expire(self) -> None:
        retention = max(self._upkeep_state.setting("reach"), self._upkeep_state.setting("archive", DEFAULT_ARCHIVE))
        count = _EXPIRY_BATCH
        while count == _EXPIRY_BATCH:
            with self._lock, self._state.transaction():
                count = self._state.expire(self._clock.watermark, retention, _EXPIRY_BATCH)

    def _replace_model(self, role: str, new: ServedModel) -> None:
        """The new model warms up while the old one serves, and then catches up with what it missed."""
        old = self.models[role]
        backlog: list[Callable[[ServedModel], object]] = []
        try:
            with self._upkeep_state.snapshot():
                with self._lock:
                    new.check_compatible(self._upkeep_state)  # The first read fixes what the snapshot holds.
                    self._backlog = backlog
                    watermark = self._clock.watermark
                new.warm_up(self._upkeep_state, watermark)
            while len(backlog) > 10:  # Requests wait only for the last few.
                backlog.pop(0)(new)
            with self._lock:
                self.catch_up()
                for change in backlog:
                    change(new)
                with self._state.transaction():
                    self._record_model(role, new)
                self.models[role] = new
                self.models[MAIN].parser.keep(self._kept_columns())
        finally:
            with self._lock:
                self._backlog = None
            unused = old if self.models[role] is new else new
            unused.close()
        if role == MAIN:
            self._save_side_tables()
        if old.version != new.version:
            self._inform(f"{new.version} has taken over from {old.version}.")
        for warning in new.warnings:
            self._warn(warning)

    @contextmanager
    def _surviving_errors(self, activity: str) -> Iterator[None]:
        """An error is reported once, and stays in `troubles` until the activity succeeds."""
        try:
            yield
        except Exception as error:
            message = f"{error} Scoring goes on with {self.models[MAIN].version}."
            if self._problems.get(activity) != message:
                self._warn(message)
            self._problems[activity] = message
        else:
            self._problems.pop(activity, None)
