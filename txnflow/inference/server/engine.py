"""The server without its HTTP: it answers, keeps what it answered, and changes models while it does."""

import json
import shutil
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from txnflow.config.added_fields import stable_dump
from txnflow.data.headers import quoted
from txnflow.data.sources.source import Files, Source
from txnflow.errors import ConfigError, DataError, TxnflowError, argument
from txnflow.features.periods import NEVER, show_time
from txnflow.inference.request import TimeArgument
from txnflow.inference.server import targets
from txnflow.inference.server.clock import REMEMBERED, Clock
from txnflow.inference.server.label_revisions import WHEN_DUE, Verdict, is_too_early, revised
from txnflow.inference.server.model_watcher import Followed, side_table_marks
from txnflow.inference.server.request_parser import Label
from txnflow.inference.server.served_model import Served
from txnflow.inference.server.state import Event, Events, State
from txnflow.inference.server.warm_up import listed_frauds, take_history
from txnflow.ops.tracking.model_references import Reference
from txnflow.store.files import Lock
from txnflow.store.home import Home

MAIN, SHADOW = "main", "shadow"
Answer = dict[str, Any]
Asked = tuple[Sequence[Any], int]
"""Events as they were sent, and how many reasons an alert gets."""
_SHOWN = ("score", "alert", "late", "reasons")
_EXPIRED_AT_ONCE = 200
_STALE_SHARE = 0.25
UPKEEP_SECONDS = 1.0


def by_role(home: Home, model: Reference, shadow: Reference | None) -> dict[str, Followed]:
    return {MAIN: Followed(home, model)} | ({} if shadow is None else {SHADOW: Followed(home, shadow)})


class Engine:
    """Any thread may call it. `upkeep` wants calling every `UPKEEP_SECONDS`."""

    def __init__(
        self,
        models: dict[str, Followed],
        folder: Path | None,
        overrides: Sequence[str],
        history: str | Source | None,
        labels: str | Source | None,
        warn: Callable[[str], None],
        tell: Callable[[str], None] = lambda news: None,
    ) -> None:
        self.folder = (folder or models[MAIN].usual_state()).absolute()
        self._models, self._overrides, self._warn = models, ["runtime.device=cpu", *overrides], warn
        self._tell, self.counts = tell, Counter[str]()
        self._lock, self._upkeeping = threading.RLock(), threading.Lock()
        self.served: dict[str, Served] = {}
        self.troubles: dict[str, str] = {}
        """By role, why the model that should be serving is not."""
        self._marks: dict[str, object] = {}
        self._missed: list[Callable[[Served], object]] | None = None
        """The changes since a model that is being made ready began to read the state."""
        self._unshadowed: list[tuple[Events, list[int]]] = []
        self._expired = dict.fromkeys(models, 0)
        with ExitStack() as stack:
            stack.callback(self._close_models)
            if not (owner := Lock(self.folder / ".lock")).acquire():
                raise ConfigError(
                    f"Another server keeps its state in {self.folder}. Stop it, or give this one a {argument('state')}."
                )
            stack.callback(owner.release)
            shutil.rmtree(self.folder / "scratch", ignore_errors=True)
            self._state = stack.enter_context(closing(State(self.folder, create=True)))
            self._aside = stack.enter_context(closing(State(self.folder)))
            self._start(history, labels)
            self._stack = stack.pop_all()

    def _start(self, history: str | Source | None, labels: str | Source | None) -> None:
        state = self._state
        with state.transaction():
            for role in self._models:
                self.served[role] = self._open(role, *self._locate_at_start(role))
                self._adopt(role, self.served[role])
            main, data = self.served[MAIN], self.served[MAIN].config.data
            warnings = []
            if history is not None:
                read = sorted({name for served in self.served.values() for name in served.reader.read})
                source = Files.of(data, history) if isinstance(history, str) else history
                warnings += take_history(main, state, source, read)
            self._clock = Clock(state.latest_times(REMEMBERED), data)
            self._relabel([Label(id, *state.take_waiting(id)) for id in state.no_longer_waiting()])  # type: ignore[misc]
            if labels is not None:
                frauds, notes = listed_frauds(main, state, Files(labels) if isinstance(labels, str) else labels)
                self._relabel([own for own in frauds if state.is_news(own.id, own.known_at)])
                warnings += notes
                state.set("unlisted", 0)
            elif data.label_file and history is not None and not state.knows_a_fraud():
                warnings.append(
                    f"No fraud is known, so all of the history counts as genuine. List them with {argument('labels')}."
                )
        self._number = state.last_number()
        for served in self.served.values():
            served.recall(state)
            warnings += served.warnings
        if not self._number:
            warnings.append(
                f"No event is kept yet, so every entity looks new. Give the recent events with {argument('history')}."
            )
        for warning in warnings:
            self._warn(warning)

    def _locate_at_start(self, role: str) -> tuple[Path, str]:
        """A registry that is down does not keep the last model from serving."""
        try:
            return self._models[role].locate()
        except TxnflowError as error:
            reference, folder, version = self._state.setting(role, ["", "", ""])
            if not error.retryable or reference != str(self._models[role].reference):
                raise
            self._warn(f"{error} Until then {version} serves, as it last did.")
            return Path(folder), version

    def _open(self, role: str, folder: Path, version: str) -> Served:
        served = Served(folder, version, self._overrides, self.folder / "scratch")
        self._marks[role] = self._mark(served, version)
        return served

    def _mark(self, served: Served, version: str) -> object:
        return version, side_table_marks([join.path for join in served.own_config.data.joins])

    def _adopt(self, role: str, served: Served) -> None:
        state = self._state
        served.check_fit(state)
        state.set(role, [str(self._models[role].reference), str(served.model.folder), served.version])
        state.set("reach", max(served.reach, state.setting("reach", 0)))  # never less, for the sake of a rollback
        if role == MAIN:
            state.set("data", stable_dump(served.config.data))
        if served.config.data.label_file and role == MAIN:
            state.set("unlisted", 0)

    @property
    def now(self) -> int | None:
        """The time of the latest events, if there are any."""
        return None if self._clock.now == -NEVER else self._clock.now

    def _close_models(self) -> None:
        for served in self.served.values():
            served.close()

    def close(self) -> None:
        with self._upkeeping, self._lock:
            self._stack.close()

    def score(self, requests: Sequence[Asked]) -> list[Answer | TxnflowError]:
        """Several requests in one pass and one write. Call `shadow` once their answers are on their way."""
        with self._lock:
            self.shadow()
            main, read = self.served[MAIN], list[tuple[list[Event], list[str | int]] | TxnflowError]()
            fresh: dict[str, tuple[Event, int]] = {}
            for sent, reasons in requests:
                try:
                    read.append(found := main.reader.events(sent))
                except DataError as error:
                    read.append(error)
                    continue
                for event in found[0]:
                    fresh.setdefault(event.id, (event, reasons))
            answers = self._answer(main, list(fresh.values()))

        def shown(events: list[Event], ids: list[str | int]) -> Answer:
            pairs = zip(ids, (answers[event.id] for event in events), strict=True)
            return {
                "model_key": main.key,
                "scores": [{"id": id} | {key: own[key] for key in _SHOWN} for id, own in pairs],
            }

        return [own if isinstance(own, TxnflowError) else shown(*own) for own in read]

    def _answer(self, main: Served, asked: list[tuple[Event, int]]) -> dict[str, Answer]:
        state, answers, new, reasons, replaced = self._state, {}, list[Event](), [], []
        with ExitStack() as unless_kept:
            with state.transaction():
                for event, count in asked:
                    if (kept := state.find(event.id)) and kept.answer:
                        answers[event.id] = json.loads(kept.answer)
                        self.counts["repeated_events"] += 1
                        continue
                    verdict: Verdict = (event.label, None)
                    if kept and (kept.known_at is not None or event.label is None):
                        verdict = revised(verdict, (kept.label, kept.known_at), event.time, main.delay)
                    if waiting := state.take_waiting(event.id):
                        verdict = revised(verdict, waiting, event.time, main.delay)
                    replaced += [kept.number] if kept else []
                    new.append(
                        event._replace(number=self._number + 1 + len(new), label=verdict[0], known_at=verdict[1])
                    )
                    reasons.append(count)
                if not new:
                    return answers
                events, late = Events.of(new), [self._is_late(main, event) for event in new]
                rows, columns, undo = main.add(events, replaced)
                unless_kept.callback(undo)
                found = main.answers(rows, columns, reasons)
                found = [own | {"late": flag, "model": main.version} for own, flag in zip(found, late, strict=True)]
                state.add(new, found)
            unless_kept.pop_all()
        self._number += len(new)
        self.counts.update(events=len(new), alerts=sum(own["alert"] for own in found), late_events=sum(late))
        self._clock.note(events.time)
        if SHADOW in self.served:
            self._unshadowed.append((events, replaced))
        if self._missed is not None:
            self._missed.append(lambda served: served.add(events, replaced))
        return answers | dict(zip(events.id, found, strict=True))

    def _is_late(self, main: Served, event: Event) -> bool:
        return event.time < self._clock.late_before or main.memory.has_later(event.entity, event.time, self._clock.now)

    def shadow(self) -> None:
        """The second model scores what the first has answered. Nothing that befalls it reaches a caller."""
        with self._lock:
            while self._unshadowed:
                (events, replaced), served = self._unshadowed.pop(0), self.served[SHADOW]
                with self._reporting("shadow scores"):
                    rows, columns, _ = served.add(events, replaced)
                    found = served.answers(rows, columns, [0] * len(rows))
                    more = ({"shadow_score": own["score"], "shadow_model": served.version} for own in found)
                    with self._state.transaction():
                        self._state.add_to_answers(zip(events.number, more, strict=True))

    def label(self, sent: Sequence[Any]) -> Answer:
        with self._lock:
            self.shadow()
            main = self.served[MAIN]
            labels = main.reader.labels(sent)
            with self._state.transaction():
                for at, label in enumerate(labels):
                    if (kept := self._state.find(label.id)) and is_too_early(label.known_at, kept.time):
                        raise DataError(
                            f'labels[{at}]: "known_at" is before the event {quoted(label.id)}, which is at '
                            f"{show_time(kept.time, main.config.data.time_unit)}. Correct it, or leave it out."
                        )
                changed = self._relabel(labels)
            if changed:
                events = Events.of({event.number: event for event in changed}.values())
                for served in self.served.values():
                    served.memory.relabel(events)
                if self._missed is not None:
                    self._missed.append(lambda served: served.memory.relabel(events))
            self.counts.update(labels=len(changed), unknown_labels=len(labels) - len(changed))
        return {"accepted": len(changed), "unknown": len(labels) - len(changed)}

    def _relabel(self, labels: list[Label]) -> list[Event]:
        """Gives the events that they found. The others wait for theirs."""
        state, found, delay = self._state, [], self.served[MAIN].delay
        for label in labels:
            new = label.label, label.known_at
            if kept := state.find(label.id):
                verdict = revised((kept.label, kept.known_at), new, kept.time, delay)
                state.relabel(kept.number, *verdict)
                found.append(Event(kept.number, label.id, kept.entity, kept.time, *verdict, {}))
            else:
                since = max(
                    NEVER if self.now is None else self.now, -NEVER if label.known_at == WHEN_DUE else label.known_at
                )
                state.wait(label.id, *revised(state.take_waiting(label.id) or (None, None), new, None, delay), since)
        return found

    def target(self, name: str, entities: Sequence[Any], at: TimeArgument | None) -> Answer:
        """It takes a good part of a second, in which events go on being scored."""
        with self._lock:
            main, now = self.served[MAIN], self.now
            whom = targets.listed(main, name, entities)
        if at is None and now is None:
            raise DataError('No event is kept yet, so there is no time to ask at. Give one in "at".')
        return {
            "model_key": main.key,
            "scores": targets.ask(main, self.folder, name, whom, at, now or 0) if entities else [],
        }

    def upkeep(self) -> None:
        """Follow aliases and side tables, and forget what is out of reach."""
        with self._upkeeping:
            with self._reporting("state"):
                self._expire()
                self._aside.tidy()
            for role, served in list(self.served.items()):
                with self._reporting(role):
                    folder, version = self._models[role].locate()
                    mark = self._mark(served, version)
                    if mark != self._marks[role] or self._expired[role] > _STALE_SHARE * len(served.memory):
                        self._replace(role, folder, version)

    def _expire(self) -> None:
        count = _EXPIRED_AT_ONCE
        while count == _EXPIRED_AT_ONCE:
            with self._lock, self._state.transaction():
                count = self._state.expire(self._clock.settled, self._state.setting("reach"), _EXPIRED_AT_ONCE)
            self._expired = {role: before + count for role, before in self._expired.items()}

    def _replace(self, role: str, folder: Path, version: str) -> None:
        """The new model reads the state while the old one serves, and then catches up with what it missed."""
        before = self._marks[role]
        with ExitStack() as unless_ready:
            unless_ready.callback(self._marks.__setitem__, role, before)
            unless_ready.callback((served := self._open(role, folder, version)).close)
            try:
                with self._aside.transaction():
                    with self._lock:
                        served.check_fit(self._aside)  # reading fixes what this transaction sees
                        self._missed = missed = list[Callable[[Served], object]]()
                    served.recall(self._aside)
                while len(missed) > 10:
                    missed.pop(0)(served)
                with self._lock:
                    self.shadow()
                    for change in missed:
                        change(served)
                    with self._state.transaction():
                        self._adopt(role, served)
                    old, self.served[role], self._expired[role] = self.served[role], served, 0
            finally:
                with self._lock:
                    self._missed = None
            unless_ready.pop_all()
        old.close()
        if old.version != served.version:
            self._tell(f"{served.version} has taken over from {old.version}.")
        for warning in served.warnings:
            self._warn(warning)

    @contextmanager
    def _reporting(self, what: str) -> Iterator[None]:
        """Serving goes on. A trouble is told once, and stands in `troubles` until it is over."""
        try:
            yield
        except Exception as error:
            message = f"{error} Scoring goes on with {self.served[MAIN].version}."
            if self.troubles.get(what) != message:
                self._warn(message)
            self.troubles[what] = message
        else:
            self.troubles.pop(what, None)
