"""`txnflow clean`."""

from dataclasses import asdict
from typing import Annotated

import typer

from txnflow.cli import output
from txnflow.cli.options import HomeOption, JsonOption
from txnflow.training.production.cleaning import free, unneeded
from txnflow.training.store.home import Home

_KEEP = 5


def clean(
    keep: Annotated[
        int, typer.Option(min=0, metavar="N", help="How many finished, and unfinished, runs of each name to keep.")
    ] = _KEEP,
    yes: Annotated[bool, typer.Option("--yes", help="Delete it. Without this, nothing is changed.")] = False,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show, and with --yes free, what nothing needs any more.

    The newest runs stay, as does whatever an alias, a pretrain.from, a study or a live process needs.
    """
    from txnflow.training.tracking.holders import runs_with_aliases

    place = Home.find(home)
    items = unneeded(place, keep, set())
    if any(item.kind == "run" for item in items):  # asking MLflow takes seconds
        items = unneeded(place, keep, runs_with_aliases(place))
    if yes:
        items = free(place, items)
    total = sum(item.bytes for item in items)
    output.emit({"deleted": yes, "bytes": total, "items": [asdict(item) for item in items]})
    if not items:
        output.say(f"Nothing to free in {place.path}." + (" To keep fewer runs: --keep N" if keep > 1 else ""))
        return
    rows = [(item.kind, item.path.relative_to(place.path), output.size(item.bytes)) for item in items]
    output.say_table([], rows, right=[2])
    command = output.command_line(place, "clean", *([] if keep == _KEEP else ["--keep", keep]), "--yes")
    output.say(f"Freed {output.size(total)}." if yes else f"To free these {output.size(total)}: {command}")
