"""Programs written against a release keep working: its options, parameters, exit codes and JSON keys are all there."""

import shlex

import pytest

from released.record import interface, said
from support.commands import ask, started
from support.stages import own_signal_handlers


def assert_as_recorded(line, recorded, code, answer):
    now = said(code, answer)
    assert (line, now["exit_code"], now["kind"]) == (line, recorded["exit_code"], recorded["kind"])
    # With other defaults a key that was null may have a value.
    lost = set(recorded["keys"]) - set(now["keys"])
    filled = {key for key in lost if any(new.startswith(key.removesuffix(": NoneType") + ".") for new in now["keys"])}
    assert (line, lost - filled) == (line, set())


def test_options_and_parameters(made):
    assert set(made.recorded["interface"]) - set(interface()) == set()


def test_commands_and_their_failures(made, capfd):
    for line, recorded in made.recorded["commands"].items():
        with own_signal_handlers():
            assert_as_recorded(line, recorded, *ask(capfd, *shlex.split(line)))


@pytest.mark.slow
def test_commands_that_run_flows(made, own_server, capfd):
    for line, recorded in made.recorded["long"].items():
        assert_as_recorded(line, recorded, *ask(capfd, *shlex.split(line)))


@pytest.mark.slow
def test_commands_that_serve(made, own_server):
    for line, recorded in made.recorded["servers"].items():
        with started(made.folder, *shlex.split(line), "--json") as command:
            assert_as_recorded(line, recorded, 0, command.wait_for_answer())
            command.process.terminate()
            command.finish()
