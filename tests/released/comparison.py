"""Comparing today's answers with a release's. Keys may be added and messages reworded; values may not change."""

import json

import pytest

from support.released import FORMATS

# Lists of messages must keep their length, and a single message must still be there.
MESSAGE_KEYS = {"warnings", "findings", "notes", "policy", "reason"}
# The last bits of a float32 network depend on the CPU.
TOLERANCE = 2e-5


def recorded_outputs(format_folder):
    return json.loads((format_folder / "outputs.json").read_text())


def recorded_cases(section, prefix="", slow=()):
    """Parameters for `format_folder` and for each entry of a section of its outputs.json."""
    return [
        pytest.param(folder, name, id=f"{folder.name}-{name}", marks=pytest.mark.slow if folder in slow else ())
        for folder in FORMATS
        for name in recorded_outputs(folder)[section]
        if name.startswith(prefix)
    ]


def differences(actual, expected, path=""):
    """Yields a line for each recorded value that is gone or has changed."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        for key, value in expected.items():
            if key not in actual:
                yield f"{path}.{key} is gone"
            elif key in MESSAGE_KEYS:
                yield from differences(_without_wording(actual[key]), _without_wording(value), f"{path}.{key}")
            else:
                yield from differences(actual[key], value, f"{path}.{key}")
    elif isinstance(expected, list) and isinstance(actual, list) and len(actual) == len(expected):
        for index, value in enumerate(expected):
            yield from differences(actual[index], value, f"{path}[{index}]")
    elif actual != (pytest.approx(expected, rel=TOLERANCE, abs=TOLERANCE) if isinstance(expected, float) else expected):
        yield f"{path} was {expected!r:.200} and is {actual!r:.200}"


def _without_wording(value):
    if isinstance(value, list):
        return [_without_wording(message) for message in value]
    return "a message" if value and isinstance(value, str) else value


def assert_unchanged(actual, expected):
    changes = list(differences(actual, expected))
    assert not changes, f"{len(changes)} changes:\n" + "\n".join(changes[:20])
