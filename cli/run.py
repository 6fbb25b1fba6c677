"""`txnflow run`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from txnflow.cli import output
from txnflow.cli.options import HomeOption, JsonOption, SetOption, StageName
from txnflow.training.config import load_config
from txnflow.training.errors import ConfigError, DataError, DivergedError, MismatchError
from txnflow.training.onboarding.demo import demo_config
from txnflow.training.store.home import Home
from txnflow.training.store.outline import outline
from txnflow.training.store.runs import Run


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
    from txnflow.training.sources.files import source_files

    place = Home.find(home)
    settings = load_config(config, overrides or ()) if config else demo_config(place, overrides or ())
    source_files(settings.data.path)  # a wrong path is answered before a server starts
    carry_out(Run.create(place, settings, until.value if until and until.value != "report" else None))


def carry_out(this: Run) -> None:
    """Take a run through the training flow, and show how it went."""
    from txnflow.cli.attending import attend
    from txnflow.cli.results import run_answer, say_results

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
