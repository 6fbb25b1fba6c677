"""Commands on a real disk that is too small: a tmpfs that only they see."""

import subprocess
import sys

import pandas as pd
import pytest

OWN_MOUNTS = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("txnflow embed $DATA --model $MODEL -o full/vectors.parquet", "full/vectors.parquet"),
        ("TMPDIR=$PWD/full txnflow score $DATA --model $MODEL -o scores.csv", "full/txnflow-"),
        ("TMPDIR=$PWD/full txnflow init events.csv.gz", "full/"),
        ("TMPDIR=$PWD/full txnflow check $CONFIG --set data.path=events.csv.gz", "full/"),
        ("txnflow run --home full/home", "full/home/demo-1/payments.parquet"),
        ("txnflow run $CONFIG --home full/home", "full/home/prefect"),
        ("txnflow stage prepare $CONFIG --home full/home", "full/home/store/ingest/"),
    ],
)
def test_a_full_disk_is_named(finished_run, tmp_path, monkeypatch, line, named):
    mount = "mount -t tmpfs -o size=64k tmpfs full"
    (tmp_path / "full").mkdir()
    monkeypatch.chdir(tmp_path)
    if sys.platform != "linux" or subprocess.run([*OWN_MOUNTS, mount], capture_output=True).returncode:
        pytest.skip("this machine lets no process mount a disk of its own")
    pd.read_parquet(finished_run.config.data.path).to_csv("events.csv.gz", index=False)
    monkeypatch.setenv("DATA", str(finished_run.config.data.path))
    monkeypatch.setenv("MODEL", str(finished_run.folder / "model"))
    monkeypatch.setenv("CONFIG", str(finished_run.folder / "config.yaml"))
    command = line.replace("txnflow", f"{sys.executable} -m txnflow")
    done = subprocess.run([*OWN_MOUNTS, f"{mount} && {command}"], capture_output=True, text=True)
    message = done.stderr.partition("error: ")[2]
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert named in message and "The disk is full" in message
