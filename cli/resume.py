"""`txnflow resume`."""

from typing import Annotated

import typer

from txnflow.cli import output
from txnflow.cli.options import HomeOption, JsonOption
from txnflow.cli.run import carry_out
from txnflow.cli.study import resume_study
from txnflow.training.store.home import Home
from txnflow.training.store.resuming import is_finished, newest_unfinished, reopen
from txnflow.training.store.runs import Run
from txnflow.training.study.state import study_to_resume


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
    from txnflow.cli.results import run_answer, say_results
    from txnflow.training.tracking.mirroring import mirroring, run_assignments, unsent

    place = Home.find(home)
    if study := study_to_resume(place, run):
        resume_study(study, overrides or [])
        return
    found = Run.open(place, run) if run else newest_unfinished(place)
    if found is None:
        output.emit({"run": None, "run_dir": None, "stages": {}})
        output.say(f"Nothing to resume: no run in {place.path} was left unfinished.")
        return
    was_finished = is_finished(found)
    this = reopen(found, overrides or ())
    if not was_finished:
        carry_out(this)
        return
    assignments = run_assignments(this)
    with mirroring(assignments if overrides else unsent(assignments), output.warn):
        output.say(f"Nothing to resume: run {this.id} is complete.")
    output.emit(run_answer(this))
    say_results(this)
