"""The baseline stage: what its key covers, and when it runs."""

import shutil
import subprocess
import sys

import pytest

from support.tables import small_config
from txnflow.pipeline.plan import plan_stage
from txnflow.pipeline.runner import run_stages, run_standalone
from txnflow.store.home import Home
from txnflow.store.runs import Run


@pytest.fixture
def run(finished_run, tmp_path):
    """A copy of a finished run, whose store has no baseline."""
    shutil.copytree(finished_run.home.path.parent, tmp_path, dirs_exist_ok=True)
    shutil.rmtree(tmp_path / "home" / "store" / "baseline")
    return Run(Home(tmp_path / "home"), finished_run.id)


@pytest.mark.parametrize(
    ("override", "is_reused"),
    [
        ("model.window=8", True),
        ("pretrain.steps=0", True),
        ("finetune.lr=0.001", True),
        ("evaluate.choice=best", True),
        ("evaluate.metric=roc_auc", True),
        ("evaluate.alert_rate=0.1", True),
        ("evaluate.fresh=true", True),
        ("evaluate.gbdt.max_trees=7", False),
        ("evaluate.gbdt.refit=false", False),
        ("seed=1", False),
    ],
)
def test_only_what_shapes_the_trees_fits_them_again(finished_run, override, is_reused):
    config = small_config(finished_run.home.path.parent, override)
    plan = plan_stage(finished_run.home, config, "baseline", finished_run.outputs())
    assert (plan.folder == finished_run.stage_folder("baseline")) == is_reused


def test_evaluate_on_its_own_fits_the_baseline_that_it_needs(run):
    result = run_standalone(run.home, run.config, "evaluate")
    assert result.path == run.stage_folder("evaluate")
    assert (run.stage_folder("baseline") / "gbdt.txt").exists()


def test_a_run_that_ends_after_training_fits_no_trees(run):
    run_stages(Run.create(run.home, run.config, "finetune"))
    assert not (run.home.store / "baseline").exists()


def test_a_run_whose_evaluate_stage_fitted_its_trees_resumes_without_a_baseline(run):
    with run.locked(), run.editing() as record:
        del record.stages["baseline"]
    run_stages(run)
    assert (run.record().state, run.record().stages["baseline"].status) == ("completed", "skipped")


@pytest.mark.slow
def test_the_baseline_needs_no_torch(run):
    script = """
import atexit, sys
atexit.register(lambda: print("torch" in sys.modules))
from txnflow.cli.main import main
main()
"""
    arguments = ["stage", "baseline", run.folder / "config.yaml", "--home", run.home.path]
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()[-1]) == (0, "False"), done.stderr
    assert (run.stage_folder("baseline") / "gbdt.txt").exists()
