"""txnflow as users install it: from a wheel, and from a git URL."""

import json
import os
import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCE = ["txnflow", "cli", "configs", "deployments", "flows", "tasks", "training"]
BRIEF = ["pretrain.steps=2", "finetune.steps=2", "finetune.eval_batches=2", "evaluate.gbdt.max_trees=5"]


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A copy, since building leaves files behind."""
    folder = tmp_path_factory.mktemp("repository")
    for name in SOURCE:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    git = [
        "git",
        "-C",
        folder,
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.com",
        "-c",
        "commit.gpgsign=false",
    ]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
        call(*git, *arguments)
    return folder


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """Passed from the first installation to the second, which trains nothing twice."""
    return tmp_path_factory.mktemp("store")


@pytest.mark.parametrize("way", ["wheel", "git"])
@pytest.mark.slow
def test_an_installation_runs_the_demo_in_a_folder_with_a_tasks_package_of_its_own(
    way, repository, store, tracked_home, own_server, tmp_path
):
    pip = ["-m", "pip", "--isolated"]
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    venv.create(tmp_path / "venv")
    python, [packages] = tmp_path / "venv" / "bin" / "python", (tmp_path / "venv").glob("lib/*/site-packages")
    # The dependencies are borrowed. The editable txnflow among them is not: its own .pth file is never read.
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    origin = f"git+{repository.as_uri()}"
    if way == "wheel":
        call(python, *pip, "wheel", *offline, "--wheel-dir", tmp_path, repository)
        [origin] = tmp_path.glob("*.whl")
    call(python, *pip, "install", "--ignore-installed", *offline, origin)
    installed = {path.relative_to(packages / "txnflow") for path in (packages / "txnflow").rglob("*.*")}
    for name in SOURCE:
        base = repository / "txnflow" if name == "txnflow" else repository
        assert {path.relative_to(base) for path in (repository / name).rglob("*.*")} <= installed
    assert {path.name.partition("-")[0] for path in packages.iterdir()} == {"txnflow", "borrowed.pth"}

    project = tmp_path / "project"
    for name in ("tasks", "flows", "training"):
        (project / name).mkdir(parents=True)
        (project / name / "__init__.py").write_text("raise SystemExit('the user\\'s own package was imported')")
    shutil.copytree(store, tracked_home.store)
    arguments = [f"--set={setting}" for setting in BRIEF]
    environment = os.environ | {"TXNFLOW_HOME": str(tracked_home.path)}
    answer = json.loads(call(python.with_name("txnflow"), "run", "--json", *arguments, cwd=project, env=environment))
    assert "<svg" in Path(answer["run_dir"], "report.html").read_text()
    assert json.loads(Path(answer["run_dir"], "metrics.json").read_text())["test"]["gbdt"]["roc_auc"] > 0.7
    for stage in ("prepare", "pretrain", "finetune", "evaluate"):
        shutil.copytree(tracked_home.store / stage, store / stage, dirs_exist_ok=True)
