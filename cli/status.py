"""`txnflow status`."""

from datetime import datetime
from typing import Annotated, Any

import typer

from txnflow.cli import output
from txnflow.cli.options import HomeOption, JsonOption
from txnflow.cli.progress import describe, describe_stage
from txnflow.cli.results import figure, run_answer, say_results
from txnflow.cli.study import show_study
from txnflow.training.errors import DamagedError, FormatError
from txnflow.training.store.home import Home
from txnflow.training.store.live import Live, read_live
from txnflow.training.store.outline import outline
from txnflow.training.store.runs import Run
from txnflow.training.study.state import Study, all_studies, is_study

_LISTED = 20


def status(
    run: Annotated[str | None, typer.Argument(metavar="[RUN]", help="Without one, a list of runs.")] = None,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show runs, their stages, and why one failed."""
    place = Home.find(home)
    if run and is_study(run):
        show_study(Study.open(place, run))
        return
    if run:
        this = Run.open(place, run)
        output.emit(run_answer(this))
        _say_run(this)
        say_results(this)
        return
    runs = Run.all(place)
    outlines = [_outline_if_readable(each) for each in runs]
    studies = [
        {"run": each.id, "name": each.record().name, "state": each.record().state} for each in all_studies(place)
    ]
    output.emit({"home": place.path, "runs": outlines[::-1], "studies": studies[::-1]})
    if studies:
        output.say_table(["study", "name", "state"], (list(each.values()) for each in studies[-_LISTED:]))
        output.say()
    if not runs:
        output.say(f"There are no runs in {place.path}. Start one: txnflow run CONFIG, or for the demo: txnflow run")
        return
    if len(runs) > _LISTED:
        output.say(f"The newest {_LISTED} of {len(runs)} runs; --json lists them all.")
    header = ["run", "name", "state", "shipped", "average precision"]
    output.say_table(header, map(_row, outlines[-_LISTED:]), right=[4])
    output.say()
    if outlines[-1]["state"] == "unreadable":
        output.say(outlines[-1]["reason"])
    else:
        _say_run(runs[-1])


def _outline_if_readable(run: Run) -> dict[str, Any]:
    try:
        return outline(run)
    except (DamagedError, FormatError) as error:
        return {
            "run": run.id,
            "run_dir": run.folder,
            "state": "unreadable",
            "reason": str(error),
            "stages": {},
        }


def _row(run: dict[str, Any]) -> list[str]:
    unfinished = (name for name, stage in run["stages"].items() if stage["status"] in ("running", "failed", "stopped"))
    stage, shipped = next(unfinished, None), run.get("shipped")
    score = figure(run["test"][shipped]["average_precision"]) if shipped else ""
    state = f"{run['state']} in {stage}" if stage else run["state"]
    return [run["run"], run.get("name", ""), state, shipped or "", score]


def _say_run(run: Run) -> None:
    record = run.record()
    output.say(f"Run {run.id} of {record.name}: {record.state} (started {_local(record.created)})")
    for stage, found in record.stages.items():
        live = _live(run, stage) if found.status == "running" else None
        output.say(f"  {stage:<9} {f'running {describe(live)}' if live else describe_stage(found)}")
        for warning in found.warnings:
            output.say(f"  {'':<9} warning: {warning}")
    if record.error and all(found.reason != record.error for found in record.stages.values()):
        output.say(record.error)
    if record.state not in ("completed", "running"):
        output.say(f"To continue: {output.command_line(run.home, 'resume', run.id)}")


def _live(run: Run, stage: str) -> Live | None:
    folder = run.stage_folder(stage)
    return read_live(folder) if folder else None


def _local(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M %Z}"
