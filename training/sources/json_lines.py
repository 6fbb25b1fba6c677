"""JSON Lines, and a JSON list of objects. A nested key is the column `outer.inner`."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from txnflow.training.errors import DataError
from txnflow.training.sources.headers import MAX_COLUMNS, loose
from txnflow.training.sources.rows import Row, RowFile, Typed
from txnflow.training.sources.unpack import PlainFile

MAX_LIST_BYTES = 100_000_000
_HEAD_ROWS = 1000

# Numbers keep their spelling, so no digit of a long id is lost.
_decode = json.JSONDecoder(parse_float=Typed, parse_int=Typed, parse_constant=Typed, strict=False).decode


def open_json(file: PlainFile, wanted: Sequence[str]) -> RowFile:
    with file.path.open(encoding="utf-8-sig", errors="replace") as text:
        is_list = text.read(4096).lstrip().startswith("[")
    objects = _listed if is_list else _lined

    # Writers leave out keys whose value is null, so a wanted key may first appear anywhere.
    keys: dict[str, None] = {}
    awaited = {loose(name) for name in wanted}
    for count, (_, values) in enumerate(objects(file)):
        for key in values if isinstance(values, dict) else ():
            if key not in keys:
                keys[key] = None
                awaited.discard(loose(key))
        if (count >= _HEAD_ROWS and not awaited) or len(keys) > MAX_COLUMNS:
            break
    names = list(keys)

    def rows() -> Iterator[Row]:
        for line, values in objects(file):
            if isinstance(values, dict):
                yield Row(line, [values.get(name) for name in names])
            else:
                yield Row(line, [values], "is not a whole JSON object, as when a file is cut off")

    return RowFile(names, rows, "row" if is_list else "line")


def _lined(file: PlainFile) -> Iterator[tuple[int, dict[str, str | None] | str]]:
    for number, line in enumerate(file.lines(), 1):
        if text := line.strip().lstrip("\ufeff"):
            try:
                value = _decode(text)
                yield number, _flat(value) if isinstance(value, dict) else text
            except (ValueError, RecursionError):
                yield number, text


def _listed(file: PlainFile) -> Iterator[tuple[int, dict[str, str | None] | str]]:
    if file.path.stat().st_size > MAX_LIST_BYTES:
        raise DataError(
            f"{file.name} is one JSON list of more than {MAX_LIST_BYTES:,} bytes, the limit for one. "
            "Export it as JSON Lines, one object a line."
        )
    try:
        for number, value in enumerate(_decode(file.path.read_text(encoding="utf-8-sig")), 1):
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
