"""An earlier commit's code beside this checkout's, so that a benchmark can give their ratio in one run."""

import argparse
import compileall
import io
import shutil
import subprocess
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

CURRENT = "current"
_SUBPACKAGES = ("cli", "configs", "deployments", "flows", "tasks", "training")


def add_against_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--against", metavar="COMMIT", help="also measure this commit, and give the ratio")


@contextmanager
def versions(against: str | None) -> Iterator[dict[str, dict[str, str]]]:
    """For each version to measure, the environment variables that make a new process import it."""
    if against is None:
        yield {CURRENT: {}}
        return
    archive = subprocess.check_output(["git", "archive", against], cwd=Path(__file__).parent.parent)
    with tempfile.TemporaryDirectory() as name:
        checkout = Path(name) / "checkout"
        package = Path(name) / "lib" / "txnflow"
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(checkout, filter="data")
        shutil.copytree(checkout / "txnflow", package)
        for subpackage in _SUBPACKAGES:
            shutil.copytree(checkout / subpackage, package / subpackage)
        compileall.compile_dir(package, quiet=1)  # as pip does
        # Without the safe path, `python -m txnflow` in the checkout would import the checkout.
        yield {CURRENT: {}, against: {"PYTHONPATH": str(package.parent), "PYTHONSAFEPATH": "1"}}
