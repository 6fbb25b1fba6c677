import math

import numpy as np
import pytest

from txnflow.features.drift import field_drift
from txnflow.features.tokenizer import CategoryField, GapField, NumberField, Tokenizer


def drift(field, then, now):
    tokenizer = Tokenizer(numbers=[], categories=[], calendar=[], amount_unit=None)
    (tokenizer.categories if field.kind == "category" else tokenizer.numbers).append(field)
    [found] = field_drift(tokenizer, {"x": then}, {"x": now})
    return found


def test_the_index_is_the_textbook_one():
    found = drift(NumberField(name="x", edges=[10, 20]), [0, 400, 300, 300], [0, 10, 40, 50])
    assert found.psi == pytest.approx(0.3 * math.log(4) + 0.1 * math.log(4 / 3) + 0.2 * math.log(5 / 3))
    assert (found.level, found.values, found.share_then, found.share_now) == ("large", "[-inf, 10)", 0.4, 0.1)


def test_a_small_sample_of_many_categories_has_not_drifted():
    field, shares = CategoryField(name="x", values=list(map(str, range(1000))), buckets=8), 1 / np.arange(1, 1009)
    then, now = ([0, *np.random.default_rng(n).multinomial(n, shares / shares.sum())] for n in (100_000, 500))
    assert drift(field, then, now).level == "small"


@pytest.mark.parametrize(("now", "values"), [([40, 30, 30, 0], "missing"), ([0, 30, 30, 40], "rare or new values")])
def test_values_that_training_never_had_are_named(now, values):
    found = drift(CategoryField(name="x", values=["a", "b"], buckets=1), [0, 500, 500, 0], now)
    assert (found.level, found.values) == ("large", values)


def test_the_first_events_of_the_training_table_are_no_drift_of_the_gap():
    assert drift(GapField(name="x", edges=[60]), [100, 450, 450], [0, 50, 50]).psi == 0
