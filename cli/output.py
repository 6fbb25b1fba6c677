"""What commands print. A command calls `echo` for people and `emit` for programs, and `--json` chooses one."""

import json
import math
import os
import re
import shlex
import sys
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import Any, TextIO

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from txnflow.store.home import Home

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@dataclass
class _JsonOutput:
    stream: TextIO
    sent: bool = False
    on_failure: dict[str, Any] = field(default_factory=dict)


_json_output: _JsonOutput | None = None


@contextmanager
def json_only() -> Iterator[None]:
    """Keep standard output for `emit`. Whatever a library or a child prints goes to standard error."""
    global _json_output
    sys.stdout.flush()
    with os.fdopen(os.dup(1), "w") as stream, redirect_stdout(sys.stderr):
        os.dup2(2, 1)
        _json_output = _JsonOutput(stream)
        try:
            yield
        finally:
            _json_output = None
            os.dup2(stream.fileno(), 1)


def emit(result: Mapping[str, Any], home: Home | None = None) -> None:
    """Print the command's JSON object. Times become text, paths text or the home's addresses, and NaN null."""
    if _json_output and not _json_output.sent:
        _json_output.sent = True
        print(json.dumps(_json_value(result, home), indent=2), file=_json_output.stream, flush=True)


def emit_on_failure(fields: Mapping[str, Any]) -> None:
    """Add these fields to the JSON object, beside `error`, if the command fails from here on."""
    if _json_output:
        _json_output.on_failure = dict(fields)


def fail(message: str, kind: str, exit_code: int) -> None:
    prefix = "" if exit_code > 128 else "error: "  # a stop by a signal is not an error
    _print(Text.assemble((prefix, "bold red"), printable(message)), stderr=True)
    if _json_output:
        emit(_json_output.on_failure | {"error": {"message": message, "kind": kind, "exit_code": exit_code}})


def echo(text: str = "", style: str = "") -> None:
    """Print a line for a person. Text is never read as markup."""
    if not _json_output:
        _print(Text(printable(text), style))


def note(text: str) -> None:
    """Print a line about work in progress on standard error."""
    _print(Text(printable(text)), stderr=True)


def announce(what: str, home: Home) -> None:
    """Print a long command's first line, before it imports anything slow."""
    hint = "" if home.uri or home.runs.exists() else " The first start sets up its databases, which can take a minute."
    note(f"Starting {what} in {home}.{hint}")


def warn(*messages: str) -> None:
    for message in messages:
        _print(warning_text(message), stderr=True)


def warning_text(message: str) -> Text:
    return Text.assemble(("warning: ", "yellow"), printable(message))


def echo_table(rows: Iterable[Sequence[object]], header: Sequence[str] = (), right: Container[int] = ()) -> None:
    """Print aligned columns, which are never cut or wrapped. `right` has the indexes of the right-aligned ones."""
    rows = [header, *rows] if header else rows
    lines = [[printable(str(cell)).replace("\n", " ") for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line_number, line in enumerate(lines):
        cells = []
        for column, cell in enumerate(line):
            padding = " " * (widths[column] - cell_len(cell))
            cells.append(padding + cell if column in right else cell + padding)
        echo("  ".join(cells).rstrip(), "bold" if header and line_number == 0 else "")


def printable(text: str) -> str:
    """Escape control characters, so that a value from a user's file cannot control their terminal."""
    text = text.encode("utf-8", "backslashreplace").decode()
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def command_line(home: Home, *words: object) -> str:
    """A command to paste, with `--home` if it needs one."""
    home_option = [] if home == Home.find() else ["--home", home]
    return shlex.join(["txnflow", *map(str, [*words, *home_option])])


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h {minutes:02}m"
    return f"{minutes}m {seconds:02}s" if minutes else f"{seconds}s"


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def _print(text: Text, stderr: bool = False) -> None:
    Console(stderr=stderr, highlight=False, soft_wrap=True).print(text)


def _json_value(value: Any, home: Home | None) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _json_value(inner, home) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_json_value(inner, home) for inner in value]
    if isinstance(value, Path) and home:
        return home.address(value)
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, date):
        return value.isoformat()
    return value if value is None or isinstance(value, str | int) else str(value)
