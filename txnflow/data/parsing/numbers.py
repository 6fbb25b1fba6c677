"""Numbers as people write them, and the decimal mark of a column."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import product

from babel.core import get_global

from txnflow.data.database import literal
from txnflow.data.headers import quoted
from txnflow.data.parsing.text import present
from txnflow.data.table import Batch, RowParser, Table, is_numeric
from txnflow.errors import DataError

LARGEST = 1e20

_CODES = "|".join(
    sorted(
        {"RMB"}
        | {
            code
            for used in get_global("territory_currencies").values()
            for code, _, until, is_tender in used
            if is_tender and (until is None or until >= (2020,))
        }
    )
)
_CURRENCY = rf"(?:[a-z]{{0,2}}\p{{Sc}}|{_CODES}|(?:kr|fr|rs|rp|руб)\.?|rm|zł|kč|ft|lei|tl|円|元|원)"
_LOOK_ALIKES = "０１２３４５６７８９．，－＋（）−–‒\xa0\u202f\u2009’'", "0123456789.,-+()---     "


def _pattern(mark: str, group: str) -> str:
    whole = (
        rf"\d+|[1-9]\d{{0,2}}({group}\d{{3}})+|[1-9]\d{{0,2}}( \d{{3}})+"
        rf"|[1-9]\d?({group}\d\d)+{group}\d{{3}}"  # lakhs and crores
    )
    return rf"[-+]?(({whole})({mark}\d*)?|{mark}\d+)([eE][-+]?\d+)?"


_PLAIN = r"-?\d{1,20}(\.\d{1,20})?([eE][-+]?\d\d?)?"
_PROVES_POINT = r"\.\d\d?$|\.\d{4}|\d{4}\.|^-?0\."
_COLUMNS_AT_ONCE = 32
_VALID = {"point": _pattern(r"\.", ","), "comma": _pattern(",", r"\.")}
_WAYS = (*_VALID, "1.234", "1,234")
_Part = tuple[Batch, list[str]]
"""Some columns of a batch."""


class AmbiguousNumber(DataError):
    """A column's mark could set off thousands or decimals."""

    kind = "ambiguousnumber"

    def __init__(self, message: str, likely: str = "point") -> None:
        super().__init__(message)
        self.likely = likely


@dataclass
class NumberSurvey:
    """For each way in which a column's text can be read, the position of the first value that shows it."""

    first: dict[str, int] = field(default_factory=dict)
    currencies: set[str] = field(default_factory=set)
    plain: bool = True
    """Whether all are written like -12.5 or missing, so that a cast is enough, which is much faster."""

    @property
    def proven(self) -> list[str]:
        return [mark for mark in _VALID if mark in self.first]


def read_number(reading: RowParser, name: str, mark: str, plain: bool) -> str:
    """A finite DOUBLE or NULL. `mark` is `point` or `comma`; `plain` is from the column's `NumberSurvey`."""
    column = reading.column(name)
    value, kind = column.sql, column.type
    if is_numeric(kind) or kind == "BOOLEAN":
        # The float32 nearest to 0.1 means 0.1, and a wide decimal is rounded twice by a direct cast.
        by_spelling = kind == "FLOAT" or (kind.startswith("DECIMAL") and int(kind[8:].split(",")[0]) > 15)
        number = reading.let(f"{value}{'::VARCHAR' * by_spelling}::DOUBLE")
        # Not a comparison with NaN: DuckDB answers that from a Parquet file's statistics, which leave NaN out.
        number = reading.let(f"CASE WHEN NOT isnan({number}) THEN {number} END")
    elif plain and mark == "point":
        number = reading.let(f"nullif(try_cast({value} AS DOUBLE), 'nan'::DOUBLE)")
    else:
        text, bare = present(reading, name), _bare(reading, name)
        digits = f"replace(replace({bare}, ' ', ''), ',', '')"
        if mark == "comma":
            digits = f"replace(replace(replace({bare}, ' ', ''), '.', ''), ',', '.')"
        as_it_stands = f"{column.typed} OR {_plain(reading, name)}" if mark == "point" else column.typed
        number = reading.let(
            f"""CASE WHEN {as_it_stands} THEN try_cast({text} AS DOUBLE)
                WHEN regexp_full_match({bare}, '{_VALID[mark]}') THEN try_cast({digits} AS DOUBLE)
                WHEN lower({text}) IN ('true', 'false') THEN (lower({text}) = 'true')::DOUBLE
                WHEN regexp_full_match({text}, '(?i)[-+]?(inf|infinity|∞)') THEN 'inf'::DOUBLE END"""
        )
        reason = "is not a number" if mark == "point" else "is not a number with a decimal comma"
        reading.refuse(f"{number} IS NULL AND {text} IS NOT NULL", name, reason)
    reading.refuse(f"isinf({number})", name, "is infinite")
    reading.refuse(f"abs({number}) >= {LARGEST}", name, f"is beyond the limit of {LARGEST:g}")
    return f"({number} + 0.0)"  # turns -0 into 0


def survey_numbers(table: Table, names: list[str]) -> dict[str, NumberSurvey]:
    """What each column's text says about its decimal mark."""
    found = {name: NumberSurvey() for name in names}
    groups = [names[start : start + _COLUMNS_AT_ONCE] for start in range(0, len(names), _COLUMNS_AT_ONCE)]
    doubtful = _survey_plain(table, list(product(table.batches, groups)), found)
    for (_, group), [answers] in zip(
        doubtful, table.query_batches([_closer_look(*own) for own in doubtful]), strict=True
    ):
        for name, firsts, signs in zip(group, answers[::2], answers[1::2], strict=True):
            marks = found[name]
            marks.currencies |= set(filter(None, signs))
            for way, first in zip(_WAYS, firsts, strict=True):
                if first is not None:
                    marks.first[way] = min(first, marks.first.get(way, first))
    return found


def _closer_look(batch: Batch, names: list[str]) -> str:
    reading, asked = RowParser(batch), []
    for name in names:
        text, bare = present(reading, name), _bare(reading, name)
        point, comma = (f"regexp_full_match({bare}, '{valid}')" for valid in _VALID.values())
        shows = reading.let(
            f"""CASE WHEN {batch.columns[name].typed} OR {bare} IS NULL THEN NULL
                WHEN NOT (contains({bare}, '.') OR contains({bare}, ',')) THEN NULL
                WHEN NOT {comma} THEN CASE WHEN {point} THEN 'point' END
                WHEN NOT {point} THEN 'comma'
                WHEN contains({bare}, '.') THEN '1.234' ELSE '1,234' END"""
        )
        sign = reading.let(
            f"""CASE WHEN NOT {_plain(reading, name)}
                THEN nullif(upper(regexp_extract({text}, '(?i){_CURRENCY}')), '') END"""
        )
        firsts = (f"min(CASE {shows} WHEN '{way}' THEN position END)" for way in _WAYS)
        asked.append(f"[{', '.join(firsts)}], [min({sign}), max({sign})]")
    return reading.select(*asked)


def _survey_plain(table: Table, parts: list[_Part], found: dict[str, NumberSurvey]) -> list[_Part]:
    """Note what plain columns show, and give those that need a closer look."""
    texts = [[name for name in names if batch.columns[name].type == "VARCHAR"] for batch, names in parts]
    asked = iter(
        table.query_batches([_first_look(batch, own) for (batch, _), own in zip(parts, texts, strict=True) if own])
    )
    doubtful = []
    for (batch, names), own in zip(parts, texts, strict=True):
        others = [name for name in names if name not in own and not is_numeric(batch.columns[name].type)]
        for name in others:
            found[name].plain = False
        answers = next(asked)[0] if own else ()
        for name, plain, has_points, proof in zip(own, answers[::3], answers[1::3], answers[2::3], strict=True):
            marks = found[name]
            marks.plain = marks.plain and plain is not False
            if plain is False or (has_points and proof is None):
                others.append(name)
            elif proof is not None:
                marks.first["point"] = min(proof, marks.first.get("point", proof))
        if others:
            doubtful.append((batch, others))
    return doubtful


def _first_look(batch: Batch, names: list[str]) -> str:
    questions = [
        rf"""bool_and(regexp_full_match({column.sql}, '{_PLAIN}|(?i:na|n/a|nan|null|none|\\N)|')),
            bool_or(contains({column.sql}, '.') AND NOT {column.typed}),
            min(CASE WHEN NOT {column.typed} AND regexp_matches({column.sql}, '{_PROVES_POINT}') THEN position END)"""
        for column in map(batch.columns.__getitem__, names)
    ]
    return f"SELECT {', '.join(questions)} FROM ({batch.query})"


def decimal_mark(table: Table, name: str, found: Mapping[str, NumberSurvey], fallback: str | None) -> str | None:
    """A column's own values decide, then the other columns, then `fallback`. None if it does not matter."""
    first = found[name].first

    def example(way: str) -> str:
        position = first[way]
        return f"{quoted(table.value(name, position))} ({table.place(position)})"

    if len(proven := found[name].proven) == 2:
        raise DataError(
            f"Column {quoted(name)} has numbers with a decimal point, such as {example('point')}, and with a "
            f"decimal comma, such as {example('comma')}. Write them one way, or set data.decimal to point or "
            "comma, which makes the others bad rows."
        )
    if proven or not first:
        return next(iter(proven), None)
    if len(others := {mark for marks in found.values() for mark in marks.proven}) == 1:
        return others.pop()
    if table.points_are_decimal and "1,234" not in first:
        if fallback != "comma":
            return "point"
    elif fallback:
        return fallback
    position = min(first.values())
    raise AmbiguousNumber(
        f"{table.place(position)}: {quoted(table.value(name, position))} in column {quoted(name)} is "
        "ambiguous, since its mark may "
        "set off thousands or decimals and no other number settles it. Set data.decimal to point (1,234.5) "
        "or comma (1.234,5).",
        # Amounts with three decimals are rarer than whole ones with their thousands set off.
        "point" if "1,234" in first else "comma",
    )


def _plain(reading: RowParser, name: str) -> str:
    return reading.let(rf"regexp_full_match({present(reading, name)}, '-?\d+(\.\d+)?')")


def _bare(reading: RowParser, name: str) -> str:
    """The text without its currency, and with its sign in front."""
    text = present(reading, name)
    bare = f"translate({text}, {literal(_LOOK_ALIKES[0])}, {literal(_LOOK_ALIKES[1])})"
    for pattern, replacement in (
        (rf"(?i)^([-+(]?) *{_CURRENCY} *", r"\1"),
        (rf"(?i) *{_CURRENCY} *([-)]?)$", r"\1"),
        (r"^-$", "0"),  # "$ -" is the accountant's zero
        (r"(\d)[.,]--?$", r"\1"),
        (r"^\( *(.*?) *\)$|^(.*\d) ?-$", r"-\1\2"),
        (r"^([-+]) +", r"\1"),
        (r" ?%$", "e-2"),
    ):
        bare = f"regexp_replace({bare}, '{pattern}', '{replacement}')"
    return reading.let(rf"CASE WHEN regexp_full_match({text}, '-?\d[\d.,]*') THEN {text} ELSE {bare} END")
