"""A stored run opens whole, has its report, and resumes if it is unfinished. Later releases may add stages."""

import json
import re
from pathlib import Path

import pytest

from released.comparison import assert_unchanged, recorded_outputs
from released.surface import command_output, run_command, stored_predictions
from support.released import FORMATS

STOPPED_RUNS = [
    pytest.param(folder, name, id=f"{folder.name}-{name}")
    for folder in FORMATS
    for name in json.loads((folder / "recorded.json").read_text())["runs"]
    if name.startswith("stopped")
]
# How `resume` may say that it could not use the stored stages.
SAYS_A_STAGE_CHANGED = re.compile(r"changed|(earlier|older|another) (release|version|txnflow)|upgrade", re.IGNORECASE)


def stored_files(folder):
    """Without locks, progress and temporary files, which no run needs."""
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path for path in files if not path.name.startswith(".") and path.name != "live.json"}


def weights_and_trees(model_folder):
    """A model's key will not do here: it covers the paths of side tables, which differ in each copy of the project."""
    return {file: file.read_bytes() for name in ("model.safetensors", "gbdt.txt") for file in model_folder.rglob(name)}


def test_status_shows_each_run_and_study_as_it_did(project, format_folder):
    for run_id in project.recorded["runs"].values():
        expected = recorded_outputs(format_folder)["commands"][f"status {run_id}"]
        for stage in expected["json"].get("stages", {}).values():
            del stage["key"], stage["path"]
        assert_unchanged(command_output(project, f"status {run_id}"), expected)


def test_status_lists_every_run_and_study(project):
    exit_code, answer = run_command("status")
    assert exit_code == 0, answer
    assert {run["run"] for run in answer["runs"]} == {folder.name for folder in Path(".txnflow/runs").iterdir()}
    assert [study["run"] for study in answer["studies"]] == [project.recorded["runs"]["study"]]


def test_every_stored_checkpoint_stage_and_model_is_whole(project):
    patterns = ("store/*/*/checkpoints/*/manifest.json", "store/*/*/manifest.json", "runs/*/model/manifest.json")
    for pattern in patterns:
        manifests = list(Path(".txnflow").glob(pattern))
        assert len(manifests) >= 4, pattern
        for manifest in manifests:
            exit_code, answer = run_command(f"inspect {manifest.parent}")
            assert exit_code == 0, answer
            assert (answer["whole"], answer["step"]) == (True, json.loads(manifest.read_text()).get("step")), manifest


def test_the_first_releases_checkpoint_opens_on_its_own(tmp_path):
    exit_code, answer = run_command(f"inspect '{FORMATS[0] / 'checkpoint'}' --home '{tmp_path}'")
    assert exit_code == 0, answer
    assert (answer["whole"], answer["step"]) == (True, 60)


def test_resuming_a_finished_run_trains_nothing(own_project):
    files_before = stored_files(Path(".txnflow/store"))
    exit_code, answer = run_command(f"resume {own_project.recorded['runs']['champion']}")
    assert exit_code == 0, answer
    assert answer["state"] == "completed"
    assert Path(answer["report"]).samefile(own_project.run_folder("champion") / "report.html")
    assert stored_files(Path(".txnflow/store")) == files_before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format_folder", "name"),
    [(FORMATS[0], "champion"), (FORMATS[1], "champion"), (FORMATS[1], "targets")],
    ids=lambda value: getattr(value, "name", value),
)
def test_a_lost_report_is_rebuilt_for_the_stored_model(own_project, own_server, name):
    run_folder = own_project.run_folder(name)
    weights = weights_and_trees(run_folder / "model")
    predictions = stored_predictions(run_folder)
    (run_folder / "report.html").unlink()
    for report in Path(".txnflow/store").glob("report/*/report.html"):
        report.unlink()

    exit_code, answer = run_command(f"resume {run_folder.name}")
    assert exit_code == 0, answer
    report = Path(answer["report"]).read_text()
    assert [word for word in (answer["name"], *answer["targets"], "<svg") if word not in report] == []
    assert weights_and_trees(run_folder / "model") == weights != {}
    assert stored_predictions(run_folder) == predictions


@pytest.mark.slow
@pytest.mark.parametrize(("format_folder", "name"), STOPPED_RUNS)
def test_a_stopped_run_resumes_from_its_checkpoint_or_says_which_stage_changed(own_project, own_server, capfd, name):
    run_folder = own_project.run_folder(name)
    stored_stages = json.loads((run_folder / "run.json").read_text())["stages"]
    [stopped_stage] = [stage for stage, record in stored_stages.items() if record["status"] == "stopped"]
    stopped_key = stored_stages[stopped_stage]["key"]
    files_before = stored_files(Path(".txnflow/store"))

    exit_code, answer = run_command(f"resume {run_folder.name}")
    assert exit_code == 0, answer
    assert (answer["run"], answer["state"]) == (run_folder.name, "completed")
    predictions = stored_predictions(run_folder)
    resumed_runs = own_project.recorded.get("resumed_runs") or {
        name: {"predictions.parquet": own_project.recorded["resumed"]}
    }
    assert predictions.keys() == resumed_runs[name].keys()

    deleted_files = files_before - stored_files(Path(".txnflow/store"))
    stage = answer["stages"][stopped_stage]
    if stage["status"] != "resumed":
        assert stage["key"] != stopped_key, "the stage is unchanged, but its checkpoint was not used"
        warnings = [warning for record in answer["stages"].values() for warning in record["warnings"]]
        assert SAYS_A_STAGE_CHANGED.search("\n".join([*warnings, capfd.readouterr().err]))
        assert deleted_files == set()
        return

    # Training replaces its own older checkpoints.
    assert {file for file in deleted_files if stopped_key not in file.parts} == set()
    if stopped_stage != "pretrain":  # else the result also depends on today's fine-tuning
        for path, expected in resumed_runs[name].items():
            scores = predictions[path]["score_finetuned"]
            assert scores == pytest.approx(expected["score_finetuned"], abs=2e-3, rel=2e-3)
