"""Values as text. An id or a category has one spelling, however its file stored it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from txnflow.data.database import literal
from txnflow.data.table import INTEGER_TYPES, RowParser, Table

MAX_VALUE_BYTES = 65_536
MISSING = (
    "",
    "-",
    "--",
    "?",
    "na",
    "n/a",
    "n.a.",
    "#n/a",
    "<na>",
    "nan",
    "nat",
    "null",
    "(null)",
    "none",
    "\\n",
)

_LONGEST = max(map(len, MISSING))
_FIRST_LETTERS = tuple(sorted({ord(spelt[0]) for word in MISSING if word for spelt in (word, word.upper())}))
_SPACE = r"[\s\pZ\x00\x{200B}\x{FEFF}]"
# The whole numbers that a float holds exactly.
_EXACT_BELOW = {"FLOAT": 2**24, "DOUBLE": 2**53}
LOST_DIGITS = "has lost digits by being stored as a floating-point number"
_LOST = LOST_DIGITS, "Export the column as text"


def trimmed(reading: RowParser, name: str) -> str:
    """Any column as text, without the spaces around it or Excel's `="007"`."""
    column = reading.column(name)
    value = column.sql
    if column.type == "BLOB":
        value = reading.let(f"coalesce(try(decode({value})), lower(hex({value})))")
    elif column.type != "VARCHAR":
        return reading.let(f"{value}::VARCHAR")
    reading.refuse(
        f"strlen({value}) > {MAX_VALUE_BYTES}",
        name,
        f"is longer than the limit of {MAX_VALUE_BYTES:,} bytes",
        "Leave the column out of the config",
    )
    bare = f"""regexp_replace(regexp_replace({value}, '^{_SPACE}+|{_SPACE}+$', '', 'g'), '^="(.*)"$', '\\1')"""
    return reading.let(
        f"""CASE WHEN regexp_full_match({value}, '[!-<>-~]([ -~]*[!-~])?|') THEN {value}
            ELSE nfc_normalize(regexp_replace({bare}, '\\r\\n?', chr(10), 'g')) END"""
    )


def present(reading: RowParser, name: str) -> str:
    """Trimmed text, or NULL for any spelling of missing."""
    text = trimmed(reading, name)
    missing = ", ".join(map(literal, MISSING))
    kept = "".join(f" OR {text} = {literal(word)}" for word in reading.column(name).words)
    return reading.let(
        f"CASE WHEN strlen({text}) > {_LONGEST}{kept} THEN {text} WHEN lower({text}) NOT IN ({missing}) THEN {text} END"
    )


def find_words(table: Table, names: Sequence[str]) -> dict[str, list[str]]:
    """The spellings of missing that each column has as text, though its files could have stored a null."""
    found: dict[str, set[str]] = {name: set() for name in names}
    missing = ", ".join(map(literal, filter(None, MISSING)))
    asked, queries = [], []
    for batch in table.batches:
        if texts := [name for name in found if batch.has_nulls and batch.columns[name].type == "VARCHAR"]:
            questions = (
                f"list(DISTINCT {value}) FILTER (ascii({value}) IN {_FIRST_LETTERS} AND lower({value}) IN ({missing}))"
                for value in (batch.columns[name].sql for name in texts)
            )
            asked.append(texts)
            queries.append(f"SELECT {', '.join(questions)} FROM ({batch.query})")
    for texts, [answers] in zip(asked, table.query_batches(queries), strict=True):
        for name, words in zip(texts, answers, strict=True):
            found[name].update(words or ())
    return {name: sorted(words) for name, words in found.items()}


def with_words(table: Table, words: Mapping[str, Sequence[str]]) -> Table:
    """The table, with these spellings of missing as values of their columns."""
    batches = [
        replace(batch, columns={n: replace(c, words=tuple(words.get(n, ()))) for n, c in batch.columns.items()})
        for batch in table.batches
    ]
    return replace(table, batches=batches)


def read_text(reading: RowParser, name: str) -> str:
    """17850, "17850", 17850.0 and 1.785E+04 are all `17850`. Zeros in front stay."""
    column = reading.column(name)
    value, kind = column.sql, column.type
    if kind in INTEGER_TYPES or kind in ("BOOLEAN", "DATE", "TIME", "UUID"):
        return reading.let(f"{value}::VARCHAR")
    if kind in _EXACT_BELOW:
        exact = f"abs({value}) < {_EXACT_BELOW[kind]}"
        reading.refuse(f"isfinite({value}) AND NOT {exact}", name, *_LOST)
        return reading.let(
            f"""CASE WHEN {exact} AND {value} = floor({value}) THEN {value}::BIGINT::VARCHAR
                WHEN NOT isnan({value}) THEN {value}::VARCHAR END"""
        )
    if kind.startswith("DECIMAL"):
        return reading.let(rf"regexp_replace({value}::VARCHAR, '\.0+$', '')")

    text = present(reading, name)
    marked = reading.let(f"contains({text}, '.') OR contains({text}, ',') OR contains({text}, '+')")
    exponent = reading.let(rf"CASE WHEN {marked} THEN regexp_full_match({text}, '-?\d([.,]\d+)?[eE]\+\d+') END")
    number = reading.let(f"CASE WHEN {exponent} THEN try_cast(replace({text}, ',', '.') AS DOUBLE) END")
    # From twelve digits on, a spreadsheet shows and saves a number rounded, with an exponent.
    digits = rf"strlen(regexp_replace({text}, '[eE].*|\D', '', 'g'))"
    is_exact = f"(abs({number}) < 1e11 OR (abs({number}) < 1e15 AND abs({number}) < pow(10, {digits})))"
    reading.refuse(f"CASE WHEN {exponent} THEN NOT {is_exact} END", name, *_LOST)
    return reading.let(
        rf"""CASE WHEN NOT {marked} THEN
                CASE WHEN strlen({text}) IN (4, 5) AND lower({text}) IN ('true', 'false') THEN lower({text})
                ELSE {text} END
            WHEN {number} = floor({number}) AND abs({number}) < 1e15 THEN {number}::BIGINT::VARCHAR
            WHEN NOT {column.typed} AND regexp_full_match({text}, '-?[1-9]\d?\d?[.,]000') THEN {text}
            ELSE regexp_replace({text}, '^(-?\d+)[.,]0+$', '\1') END"""
    )


def read_key(reading: RowParser, names: list[str], role: str) -> str:
    """An id or an entity, which no row may lack. Several columns are joined by `|`."""
    parts = [read_text(reading, name) for name in names]
    for name, part in zip(names, parts, strict=True):
        reading.refuse(f"{part} IS NULL", name, f"leaves the event without an {role}")
    if len(parts) == 1:
        return parts[0]
    return " || '|' || ".join(rf"replace(replace({part}, '\', '\\'), '|', '\|')" for part in parts)
