"""Long lists of like cases, of which `make test` runs the first few."""

import pytest


def slow_after(count, cases):
    """The cases for `parametrize`, with all but the first `count` marked as slow. A tuple is several arguments."""
    cases = list(cases)
    arguments = [case if isinstance(case, tuple) else (case,) for case in cases[count:]]
    return [*cases[:count], *(pytest.param(*values, marks=pytest.mark.slow) for values in arguments)]
