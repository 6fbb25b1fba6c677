"""Text from users: detecting its encoding, normalising ids, and escaping it for spreadsheets and Markdown."""

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pyarrow as pa

_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
ID_NORMALIZATIONS = ((r"(\d)\.0+($|\|)", r"\1\2"), (r"(^|\|)([^\d|]*)0+(\d)", r"\1\2\3"))
"""What `normalized_ids` replaces. An entity of several columns has a `|` between its parts."""
# Both `re` and Arrow read these. A spreadsheet may skip white space, control and invisible characters before a formula.
_SKIPPED = "[\\x00-\\x20\\x7f-\\xa0\xad\u1680\u180e\u2000-\u200f\u2028-\u202f\u205f-\u206f\u3000\ufeff]*"
_SIGNED = f"^{_SKIPPED}[-+\uff0d\uff0b]"
_ALWAYS_ESCAPED = f"^{_SKIPPED}[=@\uff1d\uff20\t\r\n]"
FORMULA_THAT_CAN_CALL = f"{_ALWAYS_ESCAPED}|{_SIGNED}.*[^0-9A-Za-z_.-]"
"""It spares ids such as -xY_3 and +4917, for files whose ids must still join."""


def encoding_of(sample: bytes, fallback: str = "utf-8") -> str:
    """Python's name for the documented encoding that fits. By default UTF-8 if none does, so that decoding says why."""
    if re.fullmatch(rb"[\t\n\r -~]+", sample):  # chardet takes a tenth of a second to load
        return "ascii"
    import chardet  # which a bare GPU node may not have

    detection = chardet.detect(sample, include_encodings=_ENCODINGS, compat_names=False, no_match_encoding=None)
    return detection["encoding"] or fallback


def normalized_ids(ids: "pa.Array") -> "pa.Array":
    """Ids without what exports change (letter case, leading zeros, a trailing `.0`). Use them only for comparing."""
    import pyarrow.compute as pc  # slow to import, and a config is read without it

    ids = pc.utf8_lower(ids.cast("string"))
    for pattern, replacement in ID_NORMALIZATIONS:
        ids = pc.replace_substring_regex(ids, pattern, replacement)
    return ids


def escape_formula(value: object) -> object:
    """A spreadsheet runs a cell that starts like a formula, so such text gets an apostrophe. Numbers stay."""
    return f"'{value}" if isinstance(value, str) and re.match(f"{_ALWAYS_ESCAPED}|{_SIGNED}", value) else value


def escape_markdown(text: str) -> str:
    """Text that Markdown shows as it is."""
    return re.sub(r"[\\`*_\[\]<>|&~$!#@:]", lambda match: f"\\{match[0]}", " ".join(text.split()))
