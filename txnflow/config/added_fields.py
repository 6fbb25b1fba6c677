"""Fields that came after a release, and what keeps them out of that release's keys and files.

    rope_base: Annotated[float, Added(was=1e6)] = 1e4

While such a field equals `was` it is left out of hashes and stored documents, and where a stored file lacks it, it
reads as `was`. So its default may change at any time. `was` may not.
"""

from dataclasses import dataclass
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo


@dataclass(frozen=True)
class Added:
    was: Any
    """The value that gives the behaviour from before the field, as the model holds it: a duration is a timedelta."""
    always_written: bool = False
    """For a result that programs read. A setting must not have this, or it would change the keys of stored stages."""

    @staticmethod
    def of(field: FieldInfo | None) -> "Added | None":
        return next((mark for mark in field.metadata if isinstance(mark, Added)), None) if field else None


def unused_added_fields(value: Any) -> dict[Any, Any]:
    """The nested `exclude=` of a model's added fields that equal their `was`."""
    if isinstance(value, float | int | str):  # most of a large document
        return {}
    fields = type(value).model_fields if isinstance(value, BaseModel) else {}
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    excluded_fields = {}
    for key, inner in dict(value).items() if isinstance(value, BaseModel | dict) else ():
        added = Added.of(fields.get(key))
        is_unused = added is not None and not added.always_written and inner == added.was
        if excluded := is_unused or unused_added_fields(inner):
            excluded_fields[key] = excluded
    return excluded_fields


def stable_dump(model: BaseModel) -> dict[str, Any]:
    """JSON data to hash or to store, which an added field changes only when it is used."""
    return model.model_dump(mode="json", exclude=unused_added_fields(model))


def with_added_fields(kind: Any, stored: Any) -> Any:
    """Stored data of a type, with `was` for each added field that it lacks."""
    if not isinstance(stored, list | dict):
        return stored
    origin = get_origin(kind)
    arguments = get_args(kind)
    if origin in (Union, UnionType, Annotated):
        for argument in arguments:
            stored = with_added_fields(argument, stored)
    elif origin is list and isinstance(stored, list):
        stored = [with_added_fields(arguments[0], inner) for inner in stored]
    elif origin is dict and isinstance(stored, dict):
        stored = {key: with_added_fields(arguments[1], inner) for key, inner in stored.items()}
    elif isinstance(kind, type) and issubclass(kind, BaseModel) and isinstance(stored, dict):
        stored = dict(stored)
        for name, field in kind.model_fields.items():
            if (key := field.alias or name) in stored:
                stored[key] = with_added_fields(field.annotation, stored[key])
            elif added := Added.of(field):
                stored[key] = added.was
    return stored
