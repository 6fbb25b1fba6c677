"""`txnflow run`, `study`, `tune` and `resume`: the commands that start or continue a training flow."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from txnflow.cli import output
from txnflow.cli.options import ConfigArgument, SetOption, StageName, TargetOption
from txnflow.cli.progress import run_flow
from txnflow.cli.status import open_study, resume_hint, run_json, show_results, show_study, study_json
from txnflow.config import load_config
from txnflow.data.sources.source import local_files
from txnflow.errors import ConfigError, DataError, DivergedError, MismatchError, TransientError
from txnflow.onboarding.demo import demo_config
from txnflow.ops.tracking.launcher import mirroring, publish_receipts, run_assignments, start_early, unsent
from txnflow.ops.tracking.run_summary import outline
from txnflow.pipeline.study.state import Study, describe_study, study_to_resume
from txnflow.pipeline.tuning.state import DEFAULT_TRIALS, Search, start_search
from txnflow.store.graph import INGEST, REPORT, node_of
from txnflow.store.home import Home
from txnflow.store.runs import Run, is_finished, newest_unfinished, reopen

# Resuming cannot help with these, since a run keeps its config.
_PERMANENT_ERRORS = (ConfigError, DataError, MismatchError, DivergedError)


def run(
    home: Home,
    config: Annotated[
        Path | None, typer.Argument(metavar="[CONFIG]", help="A YAML config, or none for the demo.")
    ] = None,
    overrides: SetOption = None,
    until: Annotated[StageName | None, typer.Option(help="Stop after this stage.")] = None,
) -> None:
    """Train and evaluate a model. Without CONFIG, run the demo.

    Stages whose settings and inputs have not changed are reused.
    """
    output.announce("a run" if config else "the demo", home)
    settings = load_config(config, overrides or ()) if config else demo_config(home, overrides or ())
    local_files(settings.data.path)  # reports a wrong path before a server starts
    _train(Run.create(home, settings, until.value if until and until.value != "report" else None))


def study(home: Home, config: ConfigArgument, overrides: SetOption = None) -> None:
    """Evaluate a config over folds, seeds and label budgets.

    The config's study section lists them, with any control models and a grid of settings to search.
    """
    output.announce("a study", home)
    from txnflow.pipeline.study.trials import check_study

    settings = load_config(config, overrides or ())
    check_study(settings)
    local_files(settings.data.path)  # reports a wrong path before a server starts
    _run_study(Study.create(home, settings))


def tune(
    home: Home,
    config: ConfigArgument,
    best: Annotated[
        str, typer.Option("--output", "-o", metavar="FILE", help="Where to write the best config, as YAML.")
    ],
    target: TargetOption = None,
    trials: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help=f"The most trials. Without this or --budget, {DEFAULT_TRIALS}."),
    ] = None,
    budget: Annotated[str | None, typer.Option(metavar="DURATION", help="The most time, such as 30min.")] = None,
    overrides: SetOption = None,
) -> None:
    """Search for better settings on validation, and write the best config.

    The first trial is the config as it is. Its tune.space lists the settings to vary, or else fine-tuning's main ones
    are varied. No trial looks at the test.
    """
    output.announce("a search", home)
    settings = load_config(config, overrides or ())
    local_files(settings.data.path)  # reports a wrong path before a server starts
    _run_study(start_search(home, settings, str(config), target, trials, budget, best))


def resume(
    home: Home,
    run: Annotated[str | None, typer.Argument(metavar="[RUN]", help="By default the newest unfinished run.")] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Change a runtime.* or tracking.* setting. Repeatable."),
    ] = None,
) -> None:
    """Continue a run, a study or a search from its last checkpoint.

    It keeps its id, its config and its prepared data.
    """
    if home.uri:
        output.note(f"Looking into {home}. A run whose worker was lost is taken over when its lease has expired.")
    if study := study_to_resume(home, run):
        _resume_study(open_study(home, study.id), overrides or [])
    elif run:
        _resume_run(Run.open(home, run), overrides or [])
    elif unfinished := newest_unfinished(home):
        _resume_run(unfinished, overrides or [])
    else:
        output.emit({"run": None, "run_dir": None, "stages": {}})
        output.echo(f"Nothing to resume: no run in {home} was left unfinished.")


def _resume_run(run: Run, overrides: list[str]) -> None:
    if not is_finished(run):
        _train(reopen(run, overrides))
        return
    run = reopen(run, overrides)
    run.home.storage.fetch_file(run.folder / REPORT)
    assignments = run_assignments(run)
    with mirroring(assignments if overrides else unsent(assignments), output.warn):
        output.echo(f"Nothing to resume: run {run.id} is complete.")
    publish_receipts(run)
    output.emit(run_json(run))
    show_results(run)


def _resume_study(study: Study, overrides: list[str]) -> None:
    if study.record().state == "completed" and describe_study(study)["report"]:
        assignments = unsent(run_assignments(study, register=False)) if isinstance(study, Search) else []
        with mirroring(assignments, output.warn):
            output.echo("Nothing to resume.")
        show_study(study)
    else:
        _run_study(study.reopen(overrides))


def _train(run: Run) -> None:
    _run_resumable_flow("txnflow.flows.training:train", run, partial(_start_what_is_needed_first, run))
    output.emit(run_json(run))
    show_results(run)


def _start_what_is_needed_first(run: Run) -> None:
    """In an empty home, that is the stages' code. In another, a run may well wait for nothing but its trackers."""
    from txnflow.pipeline.runner import preload_stages

    if run.home.uri or run.home.store.exists():
        start_early(run_assignments(run))
    else:
        preload_stages(run, node_of(run.config, INGEST))


def _run_study(study: Study) -> None:
    _run_resumable_flow(
        "txnflow.flows.tuning:tune" if isinstance(study, Search) else "txnflow.flows.study:study", study
    )
    output.echo()
    show_study(study)


def _run_resumable_flow(flow: str, run: Run, meanwhile: Callable[[], object] = lambda: None) -> None:
    try:
        # Only the id is a parameter, because Prefect stores parameters and a config may hold a secret.
        run_flow(run.home, flow, meanwhile, run=run.id)
    except BaseException as error:
        with suppress(TransientError):  # the home's bucket is away
            if not isinstance(error, _PERMANENT_ERRORS) and not run.lock.may_be_held():
                error.add_note(resume_hint(run))
            output.emit_on_failure(study_json(run) if isinstance(run, Study) else outline(run))
        raise
