import errno
import json
import os
import re
import shlex
import subprocess
import sys

import pytest
import yaml

from support.commands import ask, read
from support.tables import SMALL
from txnflow.cli import output
from txnflow.cli.exit_handling import describe_failure
from txnflow.config.loading import parse_config
from txnflow.inference.bundle.model import StoredModel
from txnflow.store.executors import cores
from txnflow.store.home import Home
from txnflow.store.runs import Run, StageRecord
from txnflow.telemetry import turn_off_telemetry


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(SMALL))
    return Home.find()


def test_help_status_and_a_config_error_import_nothing_slow(home):
    Run.create(home, parse_config(SMALL))
    script = """
import sys
from txnflow.cli.main import execute
mistakes = [f"{command} --set sead=1" for command in ("run config.yaml", "run", "check config.yaml")]
codes = [execute(line.split()) for line in ("--help", "status", *mistakes)]
print(codes, sorted({"torch", "prefect", "mlflow", "duckdb", "lightgbm", "numpy"} & set(sys.modules)))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1] == "[0, 0, 2, 2, 2] []"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or cores() == 1, reason="the network has no process of its own")
def test_score_leaves_torch_to_a_second_process_and_gives_the_same_scores(finished_run, tmp_path, capfd):
    script = """
import sys
from txnflow.cli.main import main
try:
    main()
except SystemExit as end:
    print(end.code, [name for name in ("prefect", "mlflow", "sklearn", "matplotlib", "torch") if sys.modules.get(name)])
"""
    line = ["score", finished_run.config.data.path, "--model", finished_run.folder / "model", "-o"]
    done = subprocess.run([sys.executable, "-c", script, *line, tmp_path / "two.csv"], capture_output=True, text=True)
    assert done.stdout.splitlines()[-1] == "0 []"
    assert StoredModel(finished_run.folder / "model").fraud().uses_network
    assert ask(capfd, *line, tmp_path / "one.csv")[0] == 0
    assert (tmp_path / "two.csv").read_bytes() == (tmp_path / "one.csv").read_bytes()


@pytest.mark.parametrize("line", ["run", "run config.yaml", "study config.yaml", "schedule config.yaml --cron @"])
def test_a_first_run_speaks_before_it_imports_anything_slow(home, line):
    script = """
import sys
sys.modules.update(dict.fromkeys(["torch", "prefect", "mlflow", "duckdb", "pyarrow", "numpy"]))
from txnflow.cli.main import main
main()
"""
    done = subprocess.run([sys.executable, "-c", script, *line.split()], capture_output=True, text=True)
    assert re.match(f"Starting .* in {re.escape(str(home.path))}. The first start", done.stderr)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("rnu", "No such command"),
        ("run --until never", "never"),
        ("run --hom x", "--home"),
        ("run missing.yaml", "missing.yaml"),
        ("run config.yaml --set sead=1", "Did you mean seed?"),
        ("run config.yaml", "payments.parquet"),
        ("status nothing", 'no run "nothing"'),
        ("resume nothing", 'no run "nothing"'),
        ("inspect nothing", 'no run "nothing"'),
        ("ui", "no home"),
        ("retrain config.yaml --set split.test_start=2025-03-01", "fixes split.test_start"),
        ("retrain config.yaml --set tracking.uri=http://ada:hunter2@127.0.0.1:1", "http://***@127.0.0.1:1"),
        ("schedule config.yaml --cron daily", "five fields"),
        ("schedule config.yaml --cron '0 0 31 2 *'", "0 0 31 2 *"),
        ("schedule config.yaml --cron '0 2 * * *' --timezone Mars", "Europe/Paris"),
        ("schedule config.yaml --cron '0 2 * * *' --set data.as_of=2025-03-01", "fixes data.as_of"),
    ],
)
def test_a_mistake_is_one_json_object_with_exit_code_2_and_leaves_nothing(home, capfd, line, cause):
    code, answer = ask(capfd, *shlex.split(line))
    assert code == 2
    assert cause in answer["error"]["message"]
    assert not home.path.exists()


def test_a_home_that_cannot_be_made_is_explained(home, capfd):
    (home.path.parent / "payments.parquet").touch()
    code, text = read(capfd, "run", "config.yaml", "--home", "config.yaml/home")
    assert code == 1
    assert "config.yaml/home" in text and "--home DIR" in text and "Traceback" not in text


def test_a_full_disk_is_explained(capfd):
    with pytest.raises(OSError) as raised:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), "/h/run.json")
    failure = describe_failure(raised.value, None)
    assert "/h/run.json" in failure.message and "txnflow clean" in failure.message
    assert capfd.readouterr().err == ""


def test_with_json_nothing_else_reaches_standard_output(capfd):
    with output.json_only():
        print("a library")
        subprocess.run(["echo", "a child"], check=True)
        output.echo("for people")
        output.emit({"loss": float("nan")})
    assert json.loads(capfd.readouterr().out) == {"loss": None}


def test_status_says_why_a_run_failed_and_shows_its_name_as_text(home, capfd):
    run = Run.create(home, parse_config(SMALL | {"name": "[red]cards\x1b[2J"}))
    with run.editing() as record:
        record.state = "running"
        record.stages["pretrain"] = StageRecord(status="running", key="abc")
    damaged = Run.create(home, parse_config(SMALL))
    (damaged.folder / "run.json").write_text("{")

    code, text = read(capfd, "status")
    assert code == 0
    assert "crashed in pretrain" in text and "unreadable" in text and "[red]cards\\x1b[2J" in text
    text = read(capfd, "status", run.id)[1]
    assert "pretrain  failed: Its process was killed." in text and f"txnflow resume {run.id}" in text
    assert [found["state"] for found in ask(capfd, "status")[1]["runs"]] == ["unreadable", "crashed"]


def test_resume_changes_no_setting_that_shapes_results_and_takes_no_live_run(home, capfd):
    run = Run.create(home, parse_config(SMALL))
    code, answer = ask(capfd, "resume", "--set", "finetune.lr=1")
    assert code == 2 and "only runtime.* and tracking.*" in answer["error"]["message"]
    with run.working():
        assert ask(capfd, "resume")[1]["run"] is None
        code, answer = ask(capfd, "resume", run.id)
    assert code == 1 and "running in another process" in answer["error"]["message"]


def test_telemetry_is_off_unless_the_user_chose(monkeypatch):
    monkeypatch.delenv("DO_NOT_TRACK")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "the user's")
    turn_off_telemetry()
    assert (os.environ["DO_NOT_TRACK"], os.environ["WANDB_ERROR_REPORTING"]) == ("true", "the user's")
