"""Values as text. An id or a category has one spelling, however its file stored it."""

import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from txnflow.data.database import literal
from txnflow.data.table import INTEGER_TYPES, Batch, RowParser, SourceColumn, Table, is_numeric

MAX_VALUE_BYTES = 65_536
MISSING = ("", "-", "--", "?", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "nat", "null", "(null)", "none", "\\n")
FOLDED_SPACES = {"spaces": "folded"}
"""Among the formats of a model that reads every kind of space as an ordinary one. Older models tell them apart."""

_LONGEST = max(map(len, MISSING))
_FIRST_LETTERS = tuple(sorted({ord(letter) for word in MISSING for letter in word[:1] + word[:1].upper()}))
_SPECIAL_WORDS = "|".join(re.escape(word) for word in (*MISSING, "true", "false") if word)
_NEEDS_CLEANING = rf"[^ -~]|^[ =]| $|^(?i:{_SPECIAL_WORDS})$|^-?\d+[.,eE][-\d.,+eE]*$"
"""It must match every text that `read_text` changes or refuses, but for an empty one and one that is too long."""
_SPACE = r"[\s\pZ\x00\x{200B}\x{FEFF}]"
# The whole numbers that a float holds exactly.
_EXACT_BELOW = {"FLOAT": 2**24, "DOUBLE": 2**53}
LOST_DIGITS = "has lost digits by being stored as a floating-point number"
_LOST = LOST_DIGITS, "Export the column as text"


def trimmed(parser: RowParser, name: str) -> str:
    """Any column as text, without the spaces around it or Excel's `="007"`."""
    column = parser.column(name)
    value = column.sql
    if column.type == "BLOB":
        value = parser.let(f"coalesce(try(decode({value})), lower(hex({value})))")
    elif column.type != "VARCHAR":
        return parser.let(f"{value}::VARCHAR")
    parser.refuse(
        f"strlen({value}) > {MAX_VALUE_BYTES}",
        name,
        f"is longer than the limit of {MAX_VALUE_BYTES:,} bytes",
        "Leave the column out of the config",
    )
    bare = f"""regexp_replace(regexp_replace({value}, '^{_SPACE}+|{_SPACE}+$', '', 'g'), '^="(.*)"$', '\\1')"""
    return parser.let(
        f"""CASE WHEN regexp_full_match({value}, '[!-<>-~]([ -~]*[!-~])?|') THEN {value}
            ELSE nfc_normalize(regexp_replace({bare}, '\\r\\n?', chr(10), 'g')) END"""
    )


def present(parser: RowParser, name: str) -> str:
    """Trimmed text, or NULL for any spelling of missing."""
    column = parser.column(name)
    if column.is_clean:
        return parser.let(f"nullif({column.sql}, '')")
    text = trimmed(parser, name)
    missing = ", ".join(map(literal, MISSING))
    kept = "".join(f" OR {text} = {literal(word)}" for word in column.words)
    return parser.let(
        f"CASE WHEN strlen({text}) > {_LONGEST}{kept} THEN {text} WHEN lower({text}) NOT IN ({missing}) THEN {text} END"
    )


def mark_clean_columns(table: Table, names: Collection[str]) -> Table:
    """The table, with `is_clean` set wherever it holds for one of these columns in a batch."""

    def texts(batch: Batch) -> dict[str, SourceColumn]:
        return {name: column for name, column in batch.columns.items() if name in names and column.type == "VARCHAR"}

    def query(batch: Batch) -> str:
        findings = (
            f"bool_or(regexp_matches({value}, '{_NEEDS_CLEANING}')) OR max(strlen({value})) > {MAX_VALUE_BYTES}"
            for value in (column.sql for column in texts(batch).values())
        )
        return f"SELECT [{', '.join(findings)}] FROM ({batch.query})"

    results = iter(table.query_batches([query(batch) for batch in table.batches if texts(batch)]))
    batches = []
    for batch in table.batches:
        columns = dict(batch.columns)
        [(findings,)] = next(results) if texts(batch) else [([],)]
        for name, needs_cleaning in zip(texts(batch), findings, strict=True):
            columns[name] = replace(columns[name], is_clean=not needs_cleaning)
        batches.append(replace(batch, columns=columns))
    return replace(table, batches=batches)


def find_words(table: Table, names: Sequence[str]) -> dict[str, list[str]]:
    """The spellings of missing that each column has as text, though its files could have stored a null."""
    words: dict[str, set[str]] = {name: set() for name in names}
    missing = ", ".join(map(literal, filter(None, MISSING)))
    text_columns = []
    queries = []
    for batch in table.batches:
        texts = [name for name in words if batch.has_nulls and batch.columns[name].type == "VARCHAR"]
        if texts := [name for name in texts if not batch.columns[name].is_clean]:
            aggregates = (
                f"list(DISTINCT {value}) FILTER (ascii({value}) IN {_FIRST_LETTERS} AND lower({value}) IN ({missing}))"
                for value in (batch.columns[name].sql for name in texts)
            )
            text_columns.append(texts)
            queries.append(f"SELECT {', '.join(aggregates)} FROM ({batch.query})")
    for texts, [row] in zip(text_columns, table.query_batches(queries), strict=True):
        for name, batch_words in zip(texts, row, strict=True):
            words[name].update(batch_words or ())
    return {name: sorted(words[name]) for name in words}


def space_format(formats: Mapping[str, str] | None) -> dict[str, str]:
    """What a model's formats say of spaces. Without a model, they are folded."""
    return FOLDED_SPACES if formats is None or FOLDED_SPACES.keys() <= formats.keys() else {}


def with_spellings(table: Table, words: Mapping[str, Sequence[str]], folds_spaces: bool) -> Table:
    """The table, with these spellings of missing as values of their columns."""

    def spelt(name: str, column: SourceColumn) -> SourceColumn:
        return replace(column, words=tuple(words.get(name, ())), folds_spaces=folds_spaces)

    batches = [
        replace(batch, columns={name: spelt(name, column) for name, column in batch.columns.items()})
        for batch in table.batches
    ]
    return replace(table, batches=batches)


def fold_spaces(text: str) -> str:
    """What `read_text` makes of the spaces in a text, for a value in the config that is compared with it."""
    return "".join(" " if unicodedata.category(character) == "Zs" else character for character in text)


def read_text(parser: RowParser, name: str) -> str:
    """`_read_spelling`, with a no-break space or the like as an ordinary one."""
    text = _read_spelling(parser, name)
    column = parser.column(name)
    if column.is_clean or not column.folds_spaces or is_numeric(column.type):
        return text
    return parser.let(rf"if(strlen({text}) = length({text}), {text}, regexp_replace({text}, '\p{{Zs}}', ' ', 'g'))")


def _read_spelling(parser: RowParser, name: str) -> str:
    """17850, "17850", 17850.0 and 1.785E+04 are all `17850`. Zeros in front stay."""
    column = parser.column(name)
    value = column.sql
    if column.type in INTEGER_TYPES or column.type in ("BOOLEAN", "DATE", "TIME", "UUID"):
        return parser.let(f"{value}::VARCHAR")
    if column.type in _EXACT_BELOW:
        exact = f"abs({value}) < {_EXACT_BELOW[column.type]}"
        parser.refuse(f"isfinite({value}) AND NOT {exact}", name, *_LOST)
        return parser.let(
            f"""CASE WHEN {exact} AND {value} = floor({value}) THEN {value}::BIGINT::VARCHAR
                WHEN NOT isnan({value}) THEN {value}::VARCHAR END"""
        )
    if column.type.startswith("DECIMAL"):
        return parser.let(rf"regexp_replace({value}::VARCHAR, '\.0+$', '')")

    text = present(parser, name)
    if column.is_clean:
        return text
    marked = parser.let(f"contains({text}, '.') OR contains({text}, ',') OR contains({text}, '+')")
    exponent = parser.let(rf"CASE WHEN {marked} THEN regexp_full_match({text}, '-?\d([.,]\d+)?[eE]\+\d+') END")
    number = parser.let(f"CASE WHEN {exponent} THEN try_cast(replace({text}, ',', '.') AS DOUBLE) END")
    # From twelve digits on, a spreadsheet shows and saves a number rounded, with an exponent.
    digits = rf"strlen(regexp_replace({text}, '[eE].*|\D', '', 'g'))"
    is_exact = f"(abs({number}) < 1e11 OR (abs({number}) < 1e15 AND abs({number}) < pow(10, {digits})))"
    parser.refuse(f"CASE WHEN {exponent} THEN NOT {is_exact} END", name, *_LOST)
    return parser.let(
        rf"""CASE WHEN NOT {marked} THEN
                CASE WHEN strlen({text}) IN (4, 5) AND lower({text}) IN ('true', 'false') THEN lower({text})
                ELSE {text} END
            WHEN {number} = floor({number}) AND abs({number}) < 1e15 THEN {number}::BIGINT::VARCHAR
            WHEN NOT {column.typed} AND regexp_full_match({text}, '-?[1-9]\d?\d?[.,]000') THEN {text}
            ELSE regexp_replace({text}, '^(-?\d+)[.,]0+$', '\1') END"""
    )


def read_key(parser: RowParser, names: list[str], role: str) -> str:
    """An id or an entity, which no row may lack. Several columns are joined by `|`."""
    read = _read_spelling if role == "id" else read_text  # Other systems look an event up by its id as it is.
    parts = [read(parser, name) for name in names]
    for name, part in zip(names, parts, strict=True):
        parser.refuse(f"{part} IS NULL", name, f"leaves the event without an {role}")
    if len(parts) == 1:
        return parts[0]
    return " || '|' || ".join(rf"replace(replace({part}, '\', '\\'), '|', '\|')" for part in parts)
