import csv

import pyarrow as pa
import pytest

from txnflow.inference.output_file import write_results
from txnflow.text import escape_formula

LEADS = ["", "\t", " ", "\r", "\n", " \t\n", "\x01", "\x0b", "\x85", "\xa0", "\u200b", "\u3000", "\ufeff"]
FORMULAS = [lead + formula for lead in LEADS for formula in ("=1+1", "@SUM(1)", "+cmd|x", "-2+3", "\uff1d1+1")]
PLAIN = ["shop", " shop", "a=b", "é", "007"]


def test_a_cell_that_looks_like_a_formula_stays_text():
    assert [escape_formula(cell) for cell in [*FORMULAS, "-2"]] == [f"'{cell}" for cell in [*FORMULAS, "-2"]]
    assert [escape_formula(cell) for cell in [*PLAIN, "", -2]] == [*PLAIN, "", -2]


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string(), pa.dictionary(pa.int32(), pa.string())], ids=str)
def test_results_have_no_formula_in_a_cell_or_the_header_and_ids_still_join(tmp_path, kind):
    kept = [*PLAIN, "-xY_3", "+4917"]
    table = pa.table({"\t=name": pa.array([*FORMULAS, *kept], kind)})
    write_results(str(tmp_path / "queue.csv"), table.to_reader())
    with (tmp_path / "queue.csv").open(newline="", encoding="utf-8") as file:
        assert [cell for (cell,) in csv.reader(file)] == [f"'{cell}" for cell in ["\t=name", *FORMULAS]] + kept
