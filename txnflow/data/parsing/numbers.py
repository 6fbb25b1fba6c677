"""Numbers as people write them, and the decimal mark of a column."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from babel.core import get_global

from txnflow.data.database import literal
from txnflow.data.headers import quoted
from txnflow.data.parsing.text import present
from txnflow.data.table import Batch, RowParser, Table, is_numeric
from txnflow.errors import DataError

LARGEST = 1e20

_CURRENT_CODES = {
    code
    for currencies in get_global("territory_currencies").values()
    for code, _, until, is_tender in currencies
    if is_tender and (until is None or until >= (2020,))
}
_CODES = "|".join(sorted({"RMB", *_CURRENT_CODES}))
CURRENCY_SIGN = rf"(?:[a-z]{{0,2}}\p{{Sc}}|{_CODES}|(?:kr|fr|rs|rp|руб)\.?|rm|zł|kč|ft|lei|tl|円|元|원)"
_LOOK_ALIKES = "０１２３４５６７８９．，－＋（）−–‒\xa0\u202f\u2009’'", "0123456789.,-+()---     "


def _pattern(mark: str, group: str) -> str:
    integer = (
        rf"\d+|[1-9]\d{{0,2}}({group}\d{{3}})+|[1-9]\d{{0,2}}( \d{{3}})+"
        rf"|[1-9]\d?({group}\d\d)+{group}\d{{3}}"  # lakhs and crores
    )
    return rf"[-+]?(({integer})({mark}\d*)?|{mark}\d+)([eE][-+]?\d+)?"


_PLAIN = r"-?\d{1,20}(\.\d{1,20})?([eE][-+]?\d\d?)?"
_PROVES_POINT = r"\.\d\d?$|\.\d{4}|\d{4}\.|^-?0\."
_COLUMNS_AT_ONCE = 32
_VALID = {"point": _pattern(r"\.", ","), "comma": _pattern(",", r"\.")}
_WAYS = (*_VALID, "1.234", "1,234")


class AmbiguousNumber(DataError):
    """A column's mark could set off thousands or decimals."""

    kind = "ambiguousnumber"

    def __init__(self, message: str, likely: str = "point") -> None:
        super().__init__(message)
        self.likely = likely


@dataclass
class NumberSurvey:
    """What a column's text shows about the format of its numbers."""

    first: dict[str, int] = field(default_factory=dict)
    """For each of `_WAYS` that a value is written in, the position of the first such value."""
    currencies: set[str] = field(default_factory=set)
    plain: bool = True
    """Whether all are written like -12.5 or missing, so that a cast is enough, which is much faster."""

    @property
    def proven(self) -> list[str]:
        """The decimal marks that some value can only be read with."""
        return [mark for mark in _VALID if mark in self.first]

    def note(self, way: str, position: int | None) -> None:
        if position is not None:
            self.first[way] = min(position, self.first.get(way, position))


def read_number(parser: RowParser, name: str, mark: str, plain: bool) -> str:
    """A finite DOUBLE or NULL. `mark` is `point` or `comma`; `plain` is from the column's `NumberSurvey`."""
    column = parser.column(name)
    value = column.sql
    kind = column.type
    if is_numeric(kind) or kind == "BOOLEAN":
        # The float32 nearest to 0.1 means 0.1, and a wide decimal is rounded twice by a direct cast.
        by_spelling = kind == "FLOAT" or (kind.startswith("DECIMAL") and int(kind[8:].split(",")[0]) > 15)
        number = parser.let(f"{value}::VARCHAR::DOUBLE" if by_spelling else f"{value}::DOUBLE")
        # Not a comparison with NaN: DuckDB answers that from a Parquet file's statistics, which leave NaN out.
        number = parser.let(f"CASE WHEN NOT isnan({number}) THEN {number} END")
    elif plain and mark == "point":
        number = parser.let(f"nullif(try_cast({value} AS DOUBLE), 'nan'::DOUBLE)")
    else:
        text = present(parser, name)
        bare = _bare(parser, name)
        digits = f"replace(replace({bare}, ' ', ''), ',', '')"
        if mark == "comma":
            digits = f"replace(replace(replace({bare}, ' ', ''), '.', ''), ',', '.')"
        as_it_stands = f"{column.typed} OR {_plain(parser, name)}" if mark == "point" else column.typed
        number = parser.let(
            f"""CASE WHEN {as_it_stands} THEN try_cast({text} AS DOUBLE)
                WHEN regexp_full_match({bare}, '{_VALID[mark]}') THEN try_cast({digits} AS DOUBLE)
                WHEN lower({text}) IN ('true', 'false') THEN (lower({text}) = 'true')::DOUBLE
                WHEN regexp_full_match({text}, '(?i)[-+]?(inf|infinity|∞)') THEN 'inf'::DOUBLE END"""
        )
        reason = "is not a number" if mark == "point" else "is not a number with a decimal comma"
        parser.refuse(f"{number} IS NULL AND {text} IS NOT NULL", name, reason)
    parser.refuse(f"isinf({number})", name, "is infinite")
    parser.refuse(f"abs({number}) >= {LARGEST}", name, f"is beyond the limit of {LARGEST:g}")
    return f"({number} + 0.0)"  # turns -0 into 0


def survey_numbers(table: Table, names: list[str]) -> dict[str, NumberSurvey]:
    """What each column's text says about its decimal mark."""
    surveys = {name: NumberSurvey() for name in names}
    for start in range(0, len(names), _COLUMNS_AT_ONCE):
        unclear = _survey_plain(table, names[start : start + _COLUMNS_AT_ONCE], surveys)
        results = table.query_batches([_detailed_query(batch, group) for batch, group in unclear])
        for (_, group), [row] in zip(unclear, results, strict=True):
            for name, positions, signs in zip(group, row[::2], row[1::2], strict=True):
                surveys[name].currencies.update(filter(None, signs))
                for way, position in zip(_WAYS, positions, strict=True):
                    surveys[name].note(way, position)
    return surveys


def _detailed_query(batch: Batch, names: list[str]) -> str:
    """For each column, the first position of each of `_WAYS`, and two of its currencies."""
    parser = RowParser(batch)
    aggregates = []
    for name in names:
        text = present(parser, name)
        bare = _bare(parser, name)
        point, comma = (f"regexp_full_match({bare}, '{valid}')" for valid in _VALID.values())
        shows = parser.let(
            f"""CASE WHEN {batch.columns[name].typed} OR {bare} IS NULL THEN NULL
                WHEN NOT (contains({bare}, '.') OR contains({bare}, ',')) THEN NULL
                WHEN NOT {comma} THEN CASE WHEN {point} THEN 'point' END
                WHEN NOT {point} THEN 'comma'
                WHEN contains({bare}, '.') THEN '1.234' ELSE '1,234' END"""
        )
        sign = parser.let(
            f"""CASE WHEN NOT {_plain(parser, name)}
                THEN nullif(upper(regexp_extract({text}, '(?i){CURRENCY_SIGN}')), '') END"""
        )
        firsts = (f"min(CASE {shows} WHEN '{way}' THEN position END)" for way in _WAYS)
        aggregates.append(f"[{', '.join(firsts)}], [min({sign}), max({sign})]")
    return parser.select(*aggregates)


def _survey_plain(table: Table, names: list[str], surveys: dict[str, NumberSurvey]) -> list[tuple[Batch, list[str]]]:
    """Notes what plainly written columns show. Returns the batches with the columns that need the detailed query."""
    text_columns = [[name for name in names if batch.columns[name].type == "VARCHAR"] for batch in table.batches]
    pairs = list(zip(table.batches, text_columns, strict=True))
    results = iter(table.query_batches([_quick_query(batch, texts) for batch, texts in pairs if texts]))
    unclear = []
    for batch, texts in pairs:
        others = [name for name in names if name not in texts and not is_numeric(batch.columns[name].type)]
        for name in others:
            surveys[name].plain = False
        row = next(results)[0] if texts else ()
        for name, plain, has_points, proof in zip(texts, row[::3], row[1::3], row[2::3], strict=True):
            surveys[name].plain &= plain is not False
            if plain is False or (has_points and proof is None):
                others.append(name)
            else:
                surveys[name].note("point", proof)
        if others:
            unclear.append((batch, others))
    return unclear


def _quick_query(batch: Batch, names: list[str]) -> str:
    aggregates = [
        rf"""bool_and(regexp_full_match({column.sql}, '{_PLAIN}|(?i:na|n/a|nan|null|none|\\N)|')),
            bool_or(contains({column.sql}, '.') AND NOT {column.typed}),
            min(CASE WHEN NOT {column.typed} AND regexp_matches({column.sql}, '{_PROVES_POINT}') THEN position END)"""
        for column in map(batch.columns.__getitem__, names)
    ]
    return f"SELECT {', '.join(aggregates)} FROM ({batch.query})"


def decimal_mark(table: Table, name: str, surveys: Mapping[str, NumberSurvey], fallback: str | None) -> str | None:
    """A column's own values decide, then the other columns, then `fallback`. None if it does not matter."""
    first = surveys[name].first
    proven = surveys[name].proven

    def example(way: str) -> str:
        position = first[way]
        return f"{quoted(table.value(name, position))} ({table.place(position)})"

    if len(proven) == 2:
        raise DataError(
            f"Column {quoted(name)} has numbers with a decimal point, such as {example('point')}, and with a "
            f"decimal comma, such as {example('comma')}. Write them one way, or set data.decimal to point or "
            "comma, which makes the others bad rows."
        )
    if proven or not first:
        return next(iter(proven), None)
    others = {mark for survey in surveys.values() for mark in survey.proven}
    if len(others) == 1:
        return others.pop()
    if table.points_are_decimal and "1,234" not in first:
        if fallback != "comma":
            return "point"
    elif fallback:
        return fallback
    position = min(first.values())
    raise AmbiguousNumber(
        f"{table.place(position)}: {quoted(table.value(name, position))} in column {quoted(name)} is "
        "ambiguous, since its mark may set off thousands or decimals and no other number settles it. "
        "Set data.decimal to point (1,234.5) or comma (1.234,5).",
        # Amounts with three decimals are rarer than whole ones with their thousands set off.
        "point" if "1,234" in first else "comma",
    )


def _plain(parser: RowParser, name: str) -> str:
    return parser.let(rf"regexp_full_match({present(parser, name)}, '-?\d+(\.\d+)?')")


def _bare(parser: RowParser, name: str) -> str:
    """The text without its currency, and with its sign in front."""
    text = present(parser, name)
    bare = f"translate({text}, {literal(_LOOK_ALIKES[0])}, {literal(_LOOK_ALIKES[1])})"
    for pattern, replacement in (
        (rf"(?i)^([-+(]?) *{CURRENCY_SIGN} *", r"\1"),
        (rf"(?i) *{CURRENCY_SIGN} *([-)]?)$", r"\1"),
        (r"^-$", "0"),  # "$ -" is the accountant's zero
        (r"(\d)[.,]--?$", r"\1"),
        (r"^\( *(.*?) *\)$|^(.*\d) ?-$", r"-\1\2"),
        (r"^([-+]) +", r"\1"),
        (r" ?%$", "e-2"),
    ):
        bare = f"regexp_replace({bare}, '{pattern}', '{replacement}')"
    return parser.let(rf"CASE WHEN regexp_full_match({text}, '-?\d[\d.,]*') THEN {text} ELSE {bare} END")
