"""The `txnflow` command. To start quickly, each command imports the heavy libraries inside its function."""

import gc
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from inspect import Signature, signature
from typing import Annotated

import typer

from txnflow import __version__
from txnflow.cli import output
from txnflow.cli.deploy import deploy
from txnflow.cli.exit_handling import describe_failure, raising_on_signals
from txnflow.cli.home import clean, inspect, ui
from txnflow.cli.models import embed, models, monitor, promote, score
from txnflow.cli.onboarding import check, init
from txnflow.cli.retraining import retrain, schedule
from txnflow.cli.serving import log, serve
from txnflow.cli.stages import compare, stage
from txnflow.cli.status import status
from txnflow.cli.training import resume, run, study, tune
from txnflow.errors import on_command_line
from txnflow.imports import speed_up_imports
from txnflow.store.home import Home
from txnflow.telemetry import turn_off_telemetry

HomeOption = Annotated[
    str | None,
    typer.Option(
        metavar="DIR", help="A folder or s3://, gs:// or abfs:// prefix. By default TXNFLOW_HOME, else ./.txnflow."
    ),
]
# `execute` acts on this flag before the arguments are parsed, so that a usage error is JSON too.
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)


def _add_command(command: Callable[..., None]) -> None:
    """Every command has --home and --json. Its function gets the `Home` first, and then its own options."""

    def invoke(home: HomeOption = None, as_json: JsonOption = False, **options: object) -> None:
        command(Home.find(home), **options)

    _, *command_parameters = signature(command).parameters.values()
    *shared_parameters, _ = signature(invoke).parameters.values()
    invoke.__signature__ = Signature([*command_parameters, *shared_parameters])  # type: ignore[attr-defined]
    app.command(command.__name__, help=command.__doc__)(invoke)


# In the order of --help.
_GETTING_STARTED = (init, check, run, resume, status)
_USING_MODELS = (score, serve, log, embed, monitor, models, promote)
_ADVANCED = (tune, study, compare, retrain, schedule, deploy, inspect, stage, ui, clean)
for function in (*_GETTING_STARTED, *_USING_MODELS, *_ADVANCED):
    _add_command(function)


@app.callback(invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]})
def _txnflow(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Show the version and exit.")] = False,
) -> None:
    """Train fraud, churn and spend models from a table of transactions. To try the demo: txnflow run"""
    if version or context.invoked_subcommand is None:
        output.echo(f"txnflow {__version__}" if version else context.get_help())
        raise typer.Exit


def execute(arguments: Sequence[str]) -> int:
    """Run one command line and return its exit code."""
    turn_off_telemetry()
    wants_json = "--json" in arguments and not {"--help", "-h"} & set(arguments)
    with output.json_only() if wants_json else nullcontext(), on_command_line(), raising_on_signals() as signals:
        try:
            return app(list(arguments), prog_name="txnflow", standalone_mode=False) or 0
        except SystemExit:
            raise
        except BaseException as error:
            failure = describe_failure(error, signals[0] if signals else None)
            output.fail(failure.message, failure.kind, failure.exit_code)
            return failure.exit_code


def main() -> None:
    speed_up_imports()
    exit_code = execute(sys.argv[1:])
    gc.freeze()  # or the exit would search every object for cycles
    sys.exit(exit_code)
