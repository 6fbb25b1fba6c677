"""The `txnflow` command. A command's module imports what is slow only inside its function."""

import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Annotated

import typer

from txnflow import __version__
from txnflow.cli import output
from txnflow.cli.exit_handling import describe_failure, raising_on_signals
from txnflow.cli.home import clean, inspect, ui
from txnflow.cli.models import embed, models, monitor, promote, score
from txnflow.cli.onboarding import check, init
from txnflow.cli.retraining import retrain, schedule
from txnflow.cli.serving import log, serve
from txnflow.cli.stages import compare, stage
from txnflow.cli.status import status
from txnflow.cli.training import resume, run, study
from txnflow.errors import on_command_line
from txnflow.telemetry import turn_off_telemetry

# In the order of --help.
COMMANDS: list[Callable[..., None]] = [
    init,
    check,
    run,
    resume,
    status,
    score,
    serve,
    log,
    embed,
    monitor,
    models,
    promote,
    study,
    compare,
    retrain,
    schedule,
    inspect,
    stage,
    ui,
    clean,
]

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
for command in COMMANDS:
    app.command()(command)


@app.callback(invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]})
def _txnflow(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Show the version and exit.")] = False,
) -> None:
    """From a table of transactions to evaluated models. To see it work: txnflow run"""
    if version or context.invoked_subcommand is None:
        output.echo(f"txnflow {__version__}" if version else context.get_help())
        raise typer.Exit


def execute(arguments: Sequence[str]) -> int:
    """Run one command line and give its exit code."""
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
    sys.exit(execute(sys.argv[1:]))
