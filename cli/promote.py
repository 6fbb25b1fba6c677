"""`txnflow promote`."""

from typing import Annotated

import typer

from txnflow.cli import output
from txnflow.cli.options import HomeOption, JsonOption
from txnflow.training.store.home import Home


def promote(
    model: Annotated[
        str,
        typer.Argument(metavar="MODEL", help="A RUN, a model's folder, NAME@ALIAS or NAME@v3. With --rollback: NAME."),
    ],
    alias: Annotated[
        str | None, typer.Option("--alias", metavar="ALIAS", help="The alias to move. By default champion.")
    ] = None,
    rollback: Annotated[
        bool, typer.Option("--rollback", help="Return the alias to the version that had it before.")
    ] = False,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="Register it under this name. A folder needs one.")
    ] = None,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Give a model an alias by hand, or roll an alias back."""
    from txnflow.training.tracking.aliases import roll_back, set_alias

    where = Home.find(home)
    move = roll_back(where, name or model, alias) if rollback else set_alias(where, model, alias, name)
    now, before = move.version, move.previous
    output.emit(
        {
            "name": now.name,
            "alias": move.alias,
            "version": now.number,
            "run": now.run,
            "previous_version": before and before.number,
        }
    )
    described = f"version {now.number}" + (f" (run {now.run})" if now.run else "")
    if before and before.number == now.number:
        output.say(f"{now.name}@{move.alias} is already {described}.")
        return
    output.say(f"{now.name}@{move.alias} is now {described}." + (f" It was version {before.number}." if before else ""))
    if before:
        other = [] if move.alias == "champion" else ["--alias", move.alias]
        output.say(f"To undo: {output.command_line(where, 'promote', before, *other)}")
