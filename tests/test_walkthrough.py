"""The walk-through's commands print what it shows, but for figures, ids, paths, reasons and who wins."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[1] / "docs"


def steps():
    blocks = re.findall(r"```console\n(.*?)```", (DOCS / "walkthrough.md").read_text(), re.DOTALL)
    return [step.split("\n", 1) for step in re.split(r"^\$ ", "".join(blocks), flags=re.MULTILINE)[1:]]


def words(text):
    text = re.sub(r'^(\d+),"\d+".*', r"\1", text, flags=re.MULTILINE)  # a queue's events and their reasons
    text = re.sub(r"(is the new|stays the) champion.*", "champion", text)  # so few frauds may tip it either way
    text = re.sub(r"shipped, by validation|\(\w+ arm\)|(?<!\S)(/|http:)\S+", "", text)
    return re.sub(r"[-+−]?\d[\w.,:-]*", "0", text).split()


@pytest.mark.slow
def test_the_walkthrough_prints_what_it_shows(tmp_path):
    shutil.copy(DOCS / "export.py", tmp_path)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    assert len(steps()) > 5
    for command, shown in steps():
        done = subprocess.run(command, shell=True, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert words(done.stdout) == words(shown), f"{command}\n{done.stdout}"
