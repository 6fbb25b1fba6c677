import subprocess
import sys

import pytest

# DuckDB takes a process for a Jupyter kernel when it has no script, and IPython's config names the kernel's app.
CELL = """
import sys, types

shell = types.SimpleNamespace(config={"IPKernelApp": {}})
sys.modules.update(IPython=types.ModuleType("IPython"), ipywidgets=None)
sys.modules["IPython"].get_ipython = lambda: shell

import duckdb, pytest
with pytest.raises(duckdb.InvalidInputException, match="ipywidgets"):
    duckdb.connect().execute("SET enable_progress_bar = false")

import txnflow
print(txnflow.load_model(sys.argv[1]).score(sys.argv[2]).num_rows)
"""


@pytest.mark.slow
def test_a_model_scores_in_a_notebook_without_ipywidgets(finished_run):
    arguments = [finished_run.folder / "model", finished_run.config.data.path]
    done = subprocess.run([sys.executable, "-c", CELL, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout == "3000\n"
