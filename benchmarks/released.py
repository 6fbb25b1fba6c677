"""An earlier release, from git's history, to measure against."""

import subprocess
from pathlib import Path

FIRST = "f105a2a"


def environment_of(commit: str, folder: Path) -> dict[str, str]:
    """Unpacks the commit in `folder`. With these variables, `python -m txnflow` runs it, outside the checkout."""
    (tree := folder / commit).mkdir()
    archive = subprocess.run(
        ["git", "archive", commit], cwd=Path(__file__).parent.parent, capture_output=True, check=True
    )
    subprocess.run(["tar", "-x", "-C", tree], input=archive.stdout, check=True)
    for package in ("cli", "configs", "deployments", "flows", "tasks", "training"):
        (tree / package).rename(tree / "txnflow" / package)
    return {"PYTHONPATH": str(tree)}
