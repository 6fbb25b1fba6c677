import json
import shutil
import subprocess
import sys

from support.commands import ask, read
from support.stages import own_signal_handlers
from txnflow.ops.tracking.client import open_client


def test_a_stage_on_its_own_is_tracked_and_can_be_inspected(project, capfd):
    shutil.rmtree(project.home.store / "pretrain")
    code, answer = ask(capfd, "stage", "finetune", project.config)
    assert code == 2 and "txnflow stage pretrain" in answer["error"]["message"]

    with own_signal_handlers():
        code, answer = ask(capfd, "stage", "pretrain", project.config)
    assert (code, answer["status"]) == (0, "computed")
    client, run_id = open_client(project.home), answer["links"]["mlflow"].rpartition("/")[2]
    assert client.get_run(run_id).info.status == "FINISHED"
    assert [point.step for point in client.get_metric_history(run_id, "validation/loss/amount")][-2:] == [10, 20]
    assert {"steps.csv", "architecture.txt", "summary.json"} <= {file.path for file in client.list_artifacts(run_id)}

    code, text = read(capfd, "inspect", f"{answer['path']}/checkpoints/step-20")
    assert code == 0 and "tokenizer fingerprint" in text and "all intact" in text and answer["key"] in text


def test_a_bare_node_trains_on_prepared_data(project):
    shutil.rmtree(project.home.store / "pretrain")
    (project.folder / "payments.parquet").unlink()
    (prepared,) = (project.home.store / "prepare").glob("[!.]*")
    script = """
import sys
sys.modules.update(dict.fromkeys(["prefect", "mlflow", "duckdb", "lightgbm"]))
from txnflow.cli.main import main
main()
"""
    arguments = ["stage", "pretrain", project.config, "--prepared", prepared, "--json"]
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert (json.loads(done.stdout)["status"], json.loads(done.stdout)["links"]) == ("computed", {})
