"""Programs written against a release keep working: its options, settings, parameters, exit codes and JSON keys."""

import shlex
from pathlib import Path
from typing import get_args

import pytest
import yaml
from pydantic import BaseModel

import txnflow
from released.comparison import assert_unchanged
from released.surface import outcome_of, public_interface, run_command
from support.commands import started
from support.released import FORMATS

# These only let the first release's settings train again. Stored configs and models may still contain them.
REMOVED_SETTINGS = {"features.version"}
REMOVED_VALUES = {"finetune.members": 0}


def assert_outcome_as_recorded(line, recorded, exit_code, answer):
    outcome = outcome_of(exit_code, answer)
    assert (outcome["exit_code"], outcome["kind"]) == (recorded["exit_code"], recorded["kind"]), (line, answer)
    lost_keys = set(recorded["keys"]) - set(outcome["keys"])
    if answer.get("stages", {}).get("ingest", {}).get("status") == "failed":  # a bad row used to stop prepare
        lost_keys = {key.replace(".stages.prepare.", ".stages.ingest.") for key in lost_keys} - set(outcome["keys"])
    # With other defaults, a key that was null may have a value.
    filled_keys = {
        key
        for key in lost_keys
        if key.endswith(": NoneType")
        and any(
            new.startswith((key.replace(": NoneType", "."), key.removesuffix("NoneType"))) for new in outcome["keys"]
        )
    }
    assert lost_keys - filled_keys == set(), line


def config_keys(annotation, prefix=""):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            key = prefix + (field.alias or name)
            yield key
            yield from config_keys(field.annotation, f"{key}.")
    for argument in get_args(annotation):
        yield from config_keys(argument, prefix)


def test_options_and_parameters_are_all_there(project):
    assert set(project.recorded["interface"]) - set(public_interface()) == set()


def test_config_keys_are_all_there(format_folder):
    fields = (format_folder / "fields.txt").read_text().split()
    released_keys = {field.removeprefix("config.") for field in fields if field.startswith("config.")}
    assert "finetune.lr" in released_keys
    assert released_keys - set(config_keys(txnflow.Config)) <= REMOVED_SETTINGS


def test_a_config_that_spells_out_every_setting_keeps_its_values(project):
    stored_configs = list(Path(".txnflow/runs").glob("*/config.yaml"))
    assert len(stored_configs) >= 5
    for stored_config in stored_configs:
        settings = yaml.safe_load(stored_config.read_text())
        for setting in (*REMOVED_SETTINGS, *REMOVED_VALUES):
            section, key = setting.split(".")
            if setting in REMOVED_SETTINGS or settings[section].get(key) == REMOVED_VALUES[setting]:
                settings[section].pop(key, None)
        Path("spelt_out.yaml").write_text(yaml.safe_dump(settings, sort_keys=False))
        assert_unchanged(txnflow.load_config("spelt_out.yaml").model_dump(mode="json", by_alias=True), settings)


@pytest.mark.parametrize(
    "format_folder",
    [*(pytest.param(folder, marks=pytest.mark.slow) for folder in FORMATS[:-1]), FORMATS[-1]],
    ids=lambda folder: folder.name,
)
def test_commands_keep_their_exit_codes_and_json_keys(own_project):
    for line, recorded in own_project.recorded["commands"].items():
        assert_outcome_as_recorded(line, recorded, *run_command(line))


@pytest.mark.slow
def test_commands_that_run_flows_keep_their_exit_codes_and_json_keys(own_project, own_server):
    for line, recorded in own_project.recorded["long"].items():
        assert_outcome_as_recorded(line, recorded, *run_command(line))


@pytest.mark.slow
def test_commands_that_serve_keep_their_json_keys(own_project, own_server):
    for line, recorded in own_project.recorded["servers"].items():
        with started(own_project.folder, *shlex.split(line), "--json") as command:
            assert_outcome_as_recorded(line, recorded, 0, command.wait_for_answer())
            command.process.terminate()
            command.finish()
