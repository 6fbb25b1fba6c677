"""What commands print. A command calls both `say` and `emit`; `--json` decides which of them is heard."""

import json
import math
import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field
from datetime import date
from typing import Any, TextIO

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from txnflow.store.home import Home

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@dataclass
class _JsonAnswer:
    stream: TextIO
    sent: bool = False
    on_failure: dict[str, Any] = field(default_factory=dict)


_answer: _JsonAnswer | None = None


@contextmanager
def json_only() -> Iterator[None]:
    """Keep standard output for `emit`. Whatever a library or a child prints goes to standard error."""
    global _answer
    sys.stdout.flush()
    with os.fdopen(os.dup(1), "w") as stream, redirect_stdout(sys.stderr):
        os.dup2(2, 1)
        _answer = _JsonAnswer(stream)
        try:
            yield
        finally:
            _answer = None
            os.dup2(stream.fileno(), 1)


def emit(answer: Mapping[str, Any]) -> None:
    """The command's JSON object. Paths and times become text, NaN becomes null."""
    if _answer and not _answer.sent:
        _answer.sent = True
        print(json.dumps(_plain(answer), indent=2), file=_answer.stream, flush=True)


def emit_on_failure(fields: Mapping[str, Any]) -> None:
    """Fields that stand beside `error` if the command fails from here on."""
    if _answer:
        _answer.on_failure = dict(fields)


def fail(message: str, kind: str, exit_code: int) -> None:
    stopped = exit_code > 128
    _print(Text.assemble(("" if stopped else "error: ", "bold red"), printable(message)), stderr=True)
    if _answer:
        emit(_answer.on_failure | {"error": {"message": message, "kind": kind, "exit_code": exit_code}})


def echo(text: str | Text = "", style: str = "") -> None:
    """A line for a person. Text is never read as markup."""
    if not _answer:
        _print(text if isinstance(text, Text) else Text(printable(text), style))


def note(text: str) -> None:
    """A line about work in progress, on standard error."""
    _print(Text(printable(text)), stderr=True)


def announce(what: str, home: Home) -> None:
    """A long command's first line, before it imports anything slow."""
    first = "" if home.runs.exists() else " The first start sets up its databases, which can take a minute."
    note(f"Starting {what} in {home.path}.{first}")


def warn(message: str) -> None:
    _print(warning_text(message), stderr=True)


def warning_text(message: str) -> Text:
    return Text.assemble(("warning: ", "yellow"), printable(message))


def echo_table(header: Sequence[str], rows: Iterable[Sequence[object]], right: Iterable[int] = ()) -> None:
    """Aligned columns that are never cut or wrapped. `right` lists those that hold numbers."""
    lines = [
        [printable(str(cell)).replace("\n", " ") for cell in row] for row in ([header] if header else []) + list(rows)
    ]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    numeric = set(right)
    for number, line in enumerate(lines):
        gaps = (" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True))
        cells = (
            gap + cell if column in numeric else cell + gap
            for column, (cell, gap) in enumerate(zip(line, gaps, strict=True))
        )
        echo("  ".join(cells).rstrip(), "bold" if header and number == 0 else "")


def printable(text: str) -> str:
    """A value from a user's file must not drive their terminal."""
    text = text.encode("utf-8", "backslashreplace").decode()
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def command_line(home: Home, *words: object) -> str:
    """A command to paste, with `--home` if it needs one."""
    where = [] if home == Home.find() else ["--home", home.path]
    return shlex.join(["txnflow", *map(str, [*words, *where])])


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h {minutes:02}m" if hours else f"{minutes}m {seconds:02}s" if minutes else f"{seconds}s"


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def _print(text: Text, stderr: bool = False) -> None:
    Console(stderr=stderr, highlight=False, soft_wrap=True).print(text)


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(inner) for inner in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, date):
        return value.isoformat()
    return value if value is None or isinstance(value, str | int) else str(value)
