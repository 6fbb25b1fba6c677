"""In a real Jupyter kernel, which has no ipywidgets."""

import pytest
from jupyter_client.manager import start_new_kernel

CELL = """
import pandas as pd, txnflow, yaml

config, table = yaml.safe_load(open("config.yaml")), pd.read_parquet("payments.parquet")
del config["data"]["path"]
run = txnflow.train(config, table, overrides=["evaluate.gbdt.max_trees=5", "evaluate.resamples=20"])
assert run.model.score(table).num_rows == len(table) and run.metrics["shipped"]
again = txnflow.train(txnflow.load_config(run.folder / "config.yaml"), table)
assert again.model.key == run.model.key

from txnflow.flows.scoring import monitor
overrides = ["evaluate.threshold=0.123"]
report = monitor("payments.parquet", run.id, "{3 days ago}.html", since="2025-04-01", overrides=overrides)
assert "healthy" in report and "0.123" in report["policy"]
run
"""


@pytest.mark.slow
def test_a_run_is_trained_from_a_data_frame_and_shows_its_report(project, monkeypatch):
    for name in ("JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(project.folder))
    manager, client = start_new_kernel(cwd=project.folder, startup_timeout=240)
    shown = []
    try:
        reply = client.execute_interactive(CELL, output_hook=shown.append, timeout=900)["content"]
    finally:
        client.stop_channels()
        manager.shutdown_kernel()
    assert reply["status"] == "ok", "\n".join(reply.get("traceback", []))
    [result] = [each["content"]["data"] for each in shown if each["msg_type"] == "execute_result"]
    assert result["text/html"].startswith("<iframe") and "Model card" in result["text/html"]
    assert len(list(project.folder.glob("20??-??-??.html"))) == 1
