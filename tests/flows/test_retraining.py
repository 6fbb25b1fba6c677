import pyarrow.parquet as pq
import pytest

from support.commands import api, ask
from support.stages import run_here
from txnflow.config import load_config
from txnflow.ops.retraining import Retraining
from txnflow.store.runs import Run

pytestmark = pytest.mark.usefixtures("own_server")


@pytest.mark.slow
def test_a_tick_trains_only_when_something_changed_and_keeps_a_champion_that_is_as_good(project, prefect_url, capfd):
    def tick(*settings):
        code, answer = ask(capfd, "retrain", project.config, "--set=promotion.enabled=true", *settings)
        assert code == 0, answer
        return answer

    first = tick()
    assert (first["outcome"], first["model"]) == ("promoted", "small@v1")
    assert (tick("--set=runtime.retries=1")["outcome"], len(Run.all(project.home))) == ("unchanged", 1)

    lock = Retraining(project.home, "small").tick_lock
    assert lock.acquire()
    assert tick("--set=seed=1")["outcome"] == "busy"
    lock.release()

    table = project.folder / "payments.parquet"
    pq.write_table(pq.read_table(table).slice(1), table)
    run_here(project.home, load_config(project.config))
    second = tick("--set=promotion.margin=0.5")
    assert (second["outcome"], second["model"]) == ("trained", "small@v2")
    assert second["stages"]["prepare"]["key"] != first["stages"]["prepare"]["key"]
    assert second["promotion"]["champion"]["run"] == first["run"] and second["promotion"]["comparison"]["frauds"] > 0
    (flow_run,) = Run(project.home, second["run"]).record().flow_runs
    found = api(prefect_url, "artifacts/filter", {"artifacts": {"flow_run_id": {"any_": [flow_run]}}})
    assert "stays the champion" in {artifact["key"]: artifact["data"] for artifact in found}["small-promotion"]

    code, answer = ask(capfd, "clean", "--keep", "0", "--yes")
    assert (code, answer["items"]) == (0, []), "one run holds the alias and the other is the last tick's"
