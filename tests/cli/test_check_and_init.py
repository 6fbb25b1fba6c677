import json
import subprocess
import sys
from pathlib import Path

import pytest

from support.reading import write
from txnflow.cli.main import execute


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = (f"{i % 3},2024-01-{i + 1:02},1.10,[red]\x1b{i % 2},{int(i % 4 == 0)}" for i in range(30))
    return write(tmp_path / "cards.csv", "card,date,amount,[bold]kind,fraud", *rows)


def answer(capfd, *arguments):
    code = execute([*arguments, "--json"])
    return code, json.loads(capfd.readouterr().out)


def test_init_writes_a_config_that_check_understands(table, capfd):
    assert execute(["init", "cards.csv"]) == 0
    assert "Next: txnflow run cards.yaml" in capfd.readouterr().out
    code, found = answer(capfd, "check", "cards.yaml")
    expected = {"rows": 30, "skipped": 0, "entities": 3, "positives": 8, "unlabelled": 0, "amount_sum": 33}
    expected |= {"first_time": "2024-01-01T00:00:00Z", "last_time": "2024-01-30T00:00:00Z"}
    assert (code, {key: found[key] for key in expected}) == (0, expected)

    assert execute(["check", "cards.yaml"]) == 0
    shown = capfd.readouterr().out
    assert "[bold]kind" in shown
    assert "[red]\\x1b0" in shown


def test_init_replaces_a_config_only_when_forced_and_data_never(table, capfd):
    config = write(table.with_name("cards.yaml"), "# mine")
    code, found = answer(capfd, "init", "cards.csv")
    assert (code, config.read_text()) == (2, "# mine\n")
    assert "--force" in found["error"]["message"]
    assert answer(capfd, "init", "cards.csv", "-o", "cards.csv", "--force")[0] == 2
    assert answer(capfd, "init", "cards.csv", "--force")[1]["data"]["entity"] == "card"
    assert "entity: card" in config.read_text()


def test_check_refuses_a_bad_row_or_lists_it(table, capfd):
    table.write_text(table.read_text() + "1,2024-02-30,1,x,0\n")
    write(table.with_name("c.yaml"), "data: {path: cards.csv, entity: card, time: date}")
    code, found = answer(capfd, "check", "c.yaml")
    assert code == 2
    assert found["error"]["message"].startswith('cards.csv line 32: "2024-02-30" in column "date" is not a date.')
    _, found = answer(capfd, "check", "c.yaml", "--set", "data.on_bad_rows=skip")
    assert found["skipped"] == 1
    assert "2024-02-30" in Path(found["bad_rows_file"]).read_text()


def test_check_and_init_load_no_slow_library(table):
    script = """
import sys
from txnflow.cli.main import execute
assert execute(["init", "cards.csv"]) == execute(["check", "cards.yaml"]) == 0
assert not {"torch", "sklearn", "prefect", "mlflow", "lightgbm"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
