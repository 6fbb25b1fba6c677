"""Whole runs, made in the test's process, and models that ship a chosen arm."""

import shutil

from support.stages import run_here
from txnflow.evaluation.candidates import SELECTION_FILE, ModelSelection
from txnflow.pipeline.runner import run_stages
from txnflow.store.manifest import files_under, read_manifest, seal
from txnflow.store.runs import Run


def trained(home, config, until="evaluate"):
    """The report takes as long as all the other stages, so it is made only when asked for."""
    run_here(home, config, until)
    run = Run.create(home, config, None if until == "report" else until)
    run_stages(run)
    return run


def train_trial(run):
    """Carries out a study's trial, without the report of its own that no figure of the study comes from."""
    with run.editing() as record:
        record.until = "evaluate"
    run_here(run.home, run.config, "evaluate")
    run_stages(run)


def shipping(run, arm, folder):
    """A copy of the run's model in which validation has chosen this arm."""
    shutil.copytree(run.folder / "model", folder)
    ModelSelection.read(folder / SELECTION_FILE).model_copy(update={"shipped": arm}).write(folder / SELECTION_FILE)
    seal(folder, read_manifest(folder), files_under(folder))
    return folder
