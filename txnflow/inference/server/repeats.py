"""An id that arrives again: a retry, which gets its first answer, or another event, which is refused."""

import math

from txnflow.data.headers import quoted
from txnflow.errors import DataError
from txnflow.inference.server.request_parser import RequestParser
from txnflow.inference.server.state import Event, StoredEvent

_AMOUNT_TOLERANCE = 1e-7
"""A file or a caller may hold an amount as a float32."""


class ConflictError(DataError):
    kind = "conflict"


def refuse_conflict(parser: RequestParser, index: int, event: Event, known: Event | StoredEvent) -> None:
    """Raise unless `event` has the entity, the time and the amount of the `known` event with its id."""
    differences = _differences(parser, event, known)
    as_sent = known.as_sent if isinstance(known, StoredEvent) else None
    if differences and (as_sent is None or _differences(parser, event, as_sent)):
        raise ConflictError(
            f"events[{index}]: the id {quoted(event.id)} already belongs to an event with another "
            f"{' and '.join(differences)}. Give each event an id of its own, and send a retry unchanged."
        )


def _differences(parser: RequestParser, event: Event, known: Event | StoredEvent) -> list[str]:
    amount = parser.amount(event.row)
    known_amount = parser.amount(event.row | known.row)  # An earlier model may not have kept this column.
    if amount is None or known_amount is None:
        is_same_amount = amount == known_amount
    else:
        is_same_amount = math.isclose(amount, known_amount, rel_tol=_AMOUNT_TOLERANCE)
    is_same = {"entity": event.entity == known.entity, "time": event.time == known.time, "amount": is_same_amount}
    return [name for name, same in is_same.items() if not same]
