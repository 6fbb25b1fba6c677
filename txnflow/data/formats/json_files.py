"""JSON, whose values have types. A nested key is the column `outer.inner`."""

import json
from collections.abc import Iterable, Iterator, Sequence
from functools import partial, reduce
from operator import getitem
from typing import Any

from txnflow.data.formats.detection import PlainFile
from txnflow.data.headers import (
    MAX_COLUMNS,
    Row,
    RowFile,
    TypedText,
    loose,
    quoted,
)
from txnflow.errors import DataError

MAX_LIST_BYTES = 100_000_000
_JSON_HEAD_ROWS = 1000

# Numbers keep their spelling, so no digit of a long id is lost.
_decode = json.JSONDecoder(parse_float=TypedText, parse_int=TypedText, parse_constant=TypedText, strict=False).decode


def open_json(file: PlainFile, wanted: Sequence[str]) -> RowFile:
    unseen = {loose(name) for name in wanted}
    path = _path_to_rows(file, unseen)
    objects = partial(_objects_of_lines, file) if path is None else partial(_objects_of_list, file, path)

    # Writers leave out keys whose value is null, so a wanted key may first appear anywhere.
    keys: dict[str, None] = {}
    for count, (_, values) in enumerate(objects()):
        for key in values if isinstance(values, dict) else ():
            if key not in keys:
                keys[key] = None
                unseen.discard(loose(key))
        if (wanted and count >= _JSON_HEAD_ROWS and not unseen) or len(keys) > MAX_COLUMNS:
            break
    names = list(keys)

    def rows() -> Iterator[Row]:
        for line, values in objects():
            if isinstance(values, dict):
                yield Row(line, [values.get(name) for name in names])
            else:
                yield Row(line, [values], "is not a whole JSON object, as when one is cut off or spans several lines")

    return RowFile(names, rows, "line" if path is None else "row")


def _path_to_rows(file: PlainFile, wanted: set[str]) -> tuple[str, ...] | None:
    """The keys that lead to the list of rows in a file that is one JSON value. None for JSON Lines."""
    with file.path.open(encoding="utf-8-sig", errors="replace") as opened:
        if opened.read(4096).lstrip().startswith("["):
            return ()
        opened.seek(0)
        text = opened.read(MAX_LIST_BYTES).strip()
    try:
        document = _decode(text)
        top_level = _flat(document)
        lists = dict(_lists_in(document))
    except (ValueError, RecursionError, AttributeError):
        return None

    def matches(keys: Iterable[str]) -> int:
        return len(wanted & set(map(loose, keys)))

    # An API's answer has its rows under a key, perhaps beside a list of links or errors.
    fit = {path: (matches(_flat(rows[0])) if rows else 0, len(rows)) for path, rows in lists.items()}
    best = max(fit, key=fit.__getitem__, default=None)
    if best is not None and (not matches(top_level) or fit[best][0] > matches(top_level)):
        keys = {path: rows[0].keys() for path, rows in lists.items() if rows}
        alike = [".".join(path) for path in keys if keys[path] == keys.get(best)]
        if len(alike) > 1:
            raise DataError(
                f"{file.name} has rows under each of {', '.join(map(quoted, alike[:3]))}. "
                "Export them as one list, or as JSON Lines."
            )
        return best
    if "\n" in text or (not matches(top_level) and any(isinstance(value, dict | list) for value in document.values())):
        raise DataError(
            f"{file.name} is one JSON object, with keys such as {', '.join(map(quoted, list(document)[:5]))}, and no "
            'list of rows. Write one object a line; in pandas, to_json(orient="records", lines=True).'
        )
    return None


def _lists_in(value: dict[str, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], list[Any]]]:
    for key, inner in value.items():
        if isinstance(inner, dict):
            yield from _lists_in(inner, (*path, key))
        elif isinstance(inner, list) and all(isinstance(row, dict) for row in inner[:1]):
            yield (*path, key), inner


def _objects_of_lines(file: PlainFile) -> Iterator[tuple[int, dict[str, str | None] | str]]:
    for number, line in enumerate(file.lines(), 1):
        if text := line.strip().lstrip("\ufeff"):
            try:
                value = _decode(text)
                yield number, _flat(value) if isinstance(value, dict) else text
            except (ValueError, RecursionError):
                yield number, text


def _objects_of_list(file: PlainFile, path: tuple[str, ...]) -> Iterator[tuple[int, dict[str, str | None] | str]]:
    if file.path.stat().st_size > MAX_LIST_BYTES:
        raise DataError(
            f"{file.name} is one JSON list of more than {MAX_LIST_BYTES:,} bytes, the limit for one. "
            "Export it as JSON Lines, one object a line."
        )
    try:
        for number, value in enumerate(reduce(getitem, path, _decode(file.path.read_text(encoding="utf-8-sig"))), 1):
            yield number, _flat(value) if isinstance(value, dict) else str(value)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{file.name} is not a JSON list of objects ({error}). Export it again.") from None


def _flat(values: dict[str, Any], prefix: str = "") -> dict[str, str | None]:
    flat: dict[str, str | None] = {}
    for key, value in values.items():
        if value is None or isinstance(value, str):
            flat[prefix + key] = value
        elif isinstance(value, dict):
            flat |= _flat(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = json.dumps(value)
    return flat
