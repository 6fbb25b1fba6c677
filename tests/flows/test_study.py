import json
import signal
from pathlib import Path

import pytest

from support.commands import api, ask, read, started
from support.stages import run_here
from txnflow.config import load_config
from txnflow.store.runs import Run

pytestmark = pytest.mark.usefixtures("own_server")


@pytest.mark.slow
def test_a_stopped_study_resumes_without_repeating_a_trial(project, prefect_url, capfd):
    # The store already has the first trial and gets the second; the third has too few labels to run.
    run_here(project.home, load_config(project.config, ["split.label_share=0.5"]))
    settings = "study={seeds: 1, label_shares: [0.001, 0.5, 1], controls: []}"
    with started(project.folder, "study", project.config, "--set", settings, "--json") as command:
        command.wait_for(lambda: len(Run.all(project.home)) == 2, "the second trial")
        command.process.send_signal(signal.SIGTERM)
        assert command.finish() == 143
        stopped = command.answer()
    assert stopped["state"] == "stopped"
    assert f"txnflow resume {stopped['run']}" in stopped["error"]["message"]
    assert f"txnflow resume {stopped['run']}" in read(capfd, "status", stopped["run"])[1]

    code, answer = ask(capfd, "resume")

    assert (code, answer["run"], answer["state"]) == (0, stopped["run"], "completed")
    first, second, _ = Run.all(project.home)
    assert len(first.record().flow_runs) == 1
    assert api(prefect_url, f"flow_runs/{first.record().flow_runs[0]}")["parent_task_run_id"]
    results = json.loads(Path(answer["results"]).read_text())
    assert [trial["run"] for trial in results["trials"]] == [first.id, second.id]
    assert [budget["label_share"] for budget in results["budgets"]] == [0.5, 1]
    assert list(results["left_out"]) == ["fold 1, seed 0, 0.1% of labels"]
    assert answer["run"] in Path(answer["report"]).read_text()

    code, text = read(capfd, "resume", answer["run"])
    mean = results["budgets"][0]["arms"]["gbdt"]["average_precision"]["mean"]
    assert code == 0 and "Nothing to resume" in text and f"{mean:.3f}" in text
    assert ask(capfd, "status")[1]["studies"] == [{"run": answer["run"], "name": "small", "state": "completed"}]
