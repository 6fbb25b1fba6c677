"""Whether a target's labels are a yes or no, classes or amounts, where the target does not say."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from txnflow.config.targets import METRICS, Target
from txnflow.data.database import Connection
from txnflow.data.fraud_labels import NEGATIVE, POSITIVE
from txnflow.data.headers import quoted
from txnflow.data.parsing.text import read_text
from txnflow.data.table import BadRows, Table, parse_into
from txnflow.errors import DataError

if TYPE_CHECKING:
    from txnflow.prediction.outputs import OutputType

_FEW_VALUES = 10
_MOST_SURVEYED = 20_000
_LIKE_A_NUMBER = re.compile(
    r"(?i)[-+(\s]*([^\w\s]|[a-z]{3})?\s*[-+]?[\d.,]*\d[\d.,'\s]*(e[-+]?\d+)?\s*([^\w+]|[a-z]{3})?\)?"
)
_LIKE_A_CODE = re.compile(r"(?i)([a-z]{3}[- ]?|#)?\d+( ?[a-z]{3})?")
_PLAIN_NUMBER = re.compile(r"0|[1-9]\d{0,14}")
_CODE_WORDS = "code id sku mcc ean upc zip postcode product item category class type segment"
_AMOUNT_WORDS = "amount amt spend revenue sales value ltv price cost loss income total sum count days months years age"


def infer_output_type(
    table: Table, column: str, name: str, target: Target, read_answers: Callable[[], str] | None = None
) -> tuple[type["OutputType"], list[str]]:
    """From the target's settings, or else from its labels. Also returns a warning if that was a guess.

    `read_answers` gives SQL for a table with the labels as text in `answer`. By default they are read from `table`.
    """
    from txnflow.prediction.outputs import OUTPUT_TYPES, Binary, Multiclass, Regression  # scipy is slow to import

    if kind := target.kind or target.implied_kind:
        return OUTPUT_TYPES[kind], []
    if target.metric in METRICS["regression"]:
        return Regression, []
    counts = _value_counts(table.con, read_answers() if read_answers else _parsed_answers(table, column))
    values = list(counts)
    if target.metric in ("roc_auc", "average_precision") or set(map(str.lower, values)) <= {*POSITIVE, *NEGATIVE}:
        return (Multiclass if target.metric == "accuracy" else Binary), []
    examples = ", ".join(map(quoted, sorted(values[:_FEW_VALUES])))
    numbers = sum(bool(_LIKE_A_NUMBER.fullmatch(value)) for value in values)
    are_few_integers = len(values) <= _FEW_VALUES and all(value.lstrip("-").isdigit() for value in values)
    if numbers > 0.9 * len(values) and not are_few_integers and not target.metric:
        if _may_be_codes(column, counts):
            raise DataError(
                f"Column {quoted(column)} of {table.name} has values such as {examples}, which could be codes or "
                f"amounts. Say which: set targets.{name}.kind to multiclass or to regression."
            )
        return Regression, []
    guess = f"Column {quoted(column)} of {table.name} has the values {examples}, which are taken as classes."
    if len(values) == 2:
        return Multiclass, [f"{guess} For a yes or no, set targets.{name}.label_values."]
    if are_few_integers:
        return Multiclass, [f"{guess} If they are amounts, set targets.{name}.kind: regression."]
    return Multiclass, []


def _parsed_answers(table: Table, column: str) -> str:
    parse_into(table, "answers", lambda parser: [f"{read_text(parser, column)} AS answer"], BadRows(True, None))
    return "answers"


def _value_counts(con: Connection, answers: str) -> dict[str, int]:
    """The most common first. Of very many, those that are equally common are sampled."""
    query = f"SELECT answer, count(*) FROM {answers} WHERE answer IS NOT NULL GROUP BY 1 ORDER BY 2 DESC, md5(answer)"
    counts = dict(con.sql(query).limit(_MOST_SURVEYED).fetchall())
    con.execute("DROP TABLE IF EXISTS answers")
    return counts


def _may_be_codes(column: str, counts: dict[str, int]) -> bool:
    """Whether labels that read as numbers may name things. Fractions, signs and currency symbols rule that out."""
    if sum(bool(_LIKE_A_CODE.fullmatch(value)) for value in counts) <= 0.9 * len(counts):
        return False
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", column)]
    # The last word says what a column holds: `product_count` is an amount, and `price_class` is not.
    for word in reversed(words):
        if word in _CODE_WORDS.split() or word in _AMOUNT_WORDS.split():
            return word in _CODE_WORDS.split()
    plain = {int(value): count for value, count in counts.items() if _PLAIN_NUMBER.fullmatch(value)}
    if len(plain) <= max(0.9 * len(counts), 1):
        return True
    return not _spread_like_amounts(np.array(list(plain)), np.array(list(plain.values())))


def _spread_like_amounts(values: np.ndarray, counts: np.ndarray) -> bool:
    """Amounts thin out toward the largest, and those that recur lie side by side. Codes need do neither."""
    gaps = np.diff(np.sort(values))
    is_large = values > values.max() - np.ptp(values) / 4
    if np.median(gaps) == np.gcd.reduce(gaps):
        return bool(np.average(is_large, weights=counts) < 0.1)
    return bool(is_large.mean() < 0.1 and np.median(counts) < 3)
