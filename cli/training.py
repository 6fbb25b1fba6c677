"""`txnflow run`, `study` and `resume`: the commands that start a flow, or carry one on."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from txnflow.cli import output
from txnflow.cli.options import ConfigArgument, HomeOption, JsonOption, SetOption, StageName
from txnflow.cli.status import show_study
from txnflow.config import load_config
from txnflow.errors import ConfigError, DataError, DivergedError, MismatchError
from txnflow.onboarding.demo import demo_config
from txnflow.ops.tracking.run_summary import outline
from txnflow.pipeline.study.state import Study, describe_study, study_to_resume
from txnflow.store.home import Home
from txnflow.store.runs import Run, is_finished, newest_unfinished, reopen


def run(
    config: Annotated[
        Path | None, typer.Argument(metavar="[CONFIG]", help="A YAML config. Without one, the demo.")
    ] = None,
    overrides: SetOption = None,
    until: Annotated[StageName | None, typer.Option(help="Stop after this stage.")] = None,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Train and evaluate a model; with no CONFIG, the demo.

    Stages whose settings and inputs have not changed are reused.
    """
    place = Home.find(home)
    output.announce("a run" if config else "the demo", place)
    from txnflow.data.sources.source import local_files

    settings = load_config(config, overrides or ()) if config else demo_config(place, overrides or ())
    local_files(settings.data.path)  # a wrong path is answered before a server starts
    carry_out(Run.create(place, settings, until.value if until and until.value != "report" else None))


def carry_out(this: Run) -> None:
    """Take a run through the training flow, and show how it went."""
    from txnflow.cli.progress import attend
    from txnflow.cli.status import run_answer, say_results

    def call_flow(_: object) -> None:
        from txnflow.flows.training import train

        # Only the id is a parameter: Prefect stores parameters, and a config may hold a secret.
        train(run=this.id, home=str(this.home.path))

    with telling_how_to_resume(this):
        attend(this.home, call_flow)
    output.emit(run_answer(this))
    say_results(this)


@contextmanager
def telling_how_to_resume(this: Run) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        # These would recur, or need another config: a run keeps its own.
        if not isinstance(error, ConfigError | DataError | MismatchError | DivergedError) and not this.lock.is_held():
            error.add_note(f"To continue: {output.command_line(this.home, 'resume', this.id)}")
        output.emit_on_failure(outline(this))
        raise


def study(
    config: ConfigArgument, overrides: SetOption = None, home: HomeOption = None, as_json: JsonOption = False
) -> None:
    """Measure a config over folds, seeds and label budgets.

    The config's study section says which, and adds control arms and a grid of settings.
    """
    place = Home.find(home)
    output.announce("a study", place)
    from txnflow.data.sources.source import local_files
    from txnflow.pipeline.study.trials import check_study

    settings = load_config(config, overrides or ())
    check_study(settings)
    local_files(settings.data.path)  # a wrong path is answered before a server starts
    _carry_out(Study.create(place, settings))


def resume_study(this: Study, overrides: list[str]) -> None:
    if this.record().state == "completed" and describe_study(this)["report"]:
        output.echo("Nothing to resume.")
        show_study(this)
    else:
        _carry_out(this.reopen(overrides))


def _carry_out(this: Study) -> None:
    from txnflow.cli.progress import attend

    def call_flow(_: object) -> None:
        from txnflow.flows.study import study as study_flow

        study_flow(run=this.id, home=str(this.home.path))

    try:
        attend(this.home, call_flow)
    except BaseException as error:
        if not isinstance(error, ConfigError | DataError | MismatchError):
            error.add_note(f"To continue: {output.command_line(this.home, 'resume', this.id)}")
        output.emit_on_failure(describe_study(this))
        raise
    output.echo()
    show_study(this)


def resume(
    run: Annotated[
        str | None, typer.Argument(metavar="[RUN]", help="By default the newest run left unfinished.")
    ] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Change a runtime.* or tracking.* setting. Repeatable."),
    ] = None,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Continue a run from its last checkpoint.

    It keeps its id, its config and its prepared data.
    """
    from txnflow.cli.status import run_answer, say_results
    from txnflow.ops.tracking.launcher import mirroring, run_assignments, unsent

    place = Home.find(home)
    if study := study_to_resume(place, run):
        resume_study(study, overrides or [])
        return
    found = Run.open(place, run) if run else newest_unfinished(place)
    if found is None:
        output.emit({"run": None, "run_dir": None, "stages": {}})
        output.echo(f"Nothing to resume: no run in {place.path} was left unfinished.")
        return
    was_finished = is_finished(found)
    this = reopen(found, overrides or ())
    if not was_finished:
        carry_out(this)
        return
    assignments = run_assignments(this)
    with mirroring(assignments if overrides else unsent(assignments), output.warn):
        output.echo(f"Nothing to resume: run {this.id} is complete.")
    output.emit(run_answer(this))
    say_results(this)
