"""Users' text on its way in, as bytes, and on its way out, into a spreadsheet."""

import chardet

_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")


def encoding_of(sample: bytes) -> str:
    """Python's name for the documented encoding that fits. UTF-8 if none does, so that decoding says why."""
    found = chardet.detect(sample, include_encodings=_ENCODINGS, compat_names=False, no_match_encoding=None)
    return found["encoding"] or "utf-8"


def as_text(value: object) -> object:
    """A spreadsheet runs a cell that starts like a formula, so such text gets an apostrophe. Numbers stay."""
    runs = isinstance(value, str) and (value.lstrip()[:1] in tuple("=+-@") or value.lstrip(" ")[:1] in tuple("\t\r"))
    return f"'{value}" if runs else value
