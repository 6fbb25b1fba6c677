"""The docs' links resolve, and the tutorial's commands print what it shows."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [*ROOT.glob("*.md"), ROOT / "benchmarks" / "README.md", *DOCS.rglob("*.md")]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page):
    """The anchors that GitHub makes of a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_relative_link_and_anchor_resolves():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!https?:)(.*?)\)", prose(page))]
    assert len(links) > 50
    broken = []
    for page, link in links:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{page.relative_to(ROOT)}: {link}")
    assert broken == []


def steps():
    blocks = re.findall(r"```console\n(.*?)```", (DOCS / "tutorial.md").read_text(), re.DOTALL)
    return [step.split("\n", 1) for step in re.split(r"^\$ ", "".join(blocks), flags=re.MULTILINE)[1:]]


def words(text):
    """Without what varies between machines: figures, ids, paths, reasons and who wins."""
    text = re.sub(r'^(\d+),"\d+".*', r"\1", text, flags=re.MULTILINE)  # a queue's events and their reasons
    text = re.sub(r"(is the new|stays the) champion.*", "champion", text)  # so few frauds may tip it either way
    text = re.sub(r"^The fraud model .*", "headline", text, flags=re.MULTILINE)
    text = re.sub(r", selected|\(\w+ arm\)|(?<!\S)(/|http:)\S+", "", text)
    return re.sub(r"[-+−]?\d[\w.,:-]*", "0", text).split()


@pytest.mark.slow
def test_the_tutorial_prints_what_it_shows(tmp_path):
    shutil.copy(DOCS / "export.py", tmp_path)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    assert len(steps()) > 5
    for command, shown in steps():
        done = subprocess.run(command, shell=True, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert words(done.stdout) == words(shown), f"{command}\n{done.stdout}"
