"""`txnflow inspect`."""

from typing import Annotated

import typer

from txnflow.cli import output
from txnflow.cli.options import HomeOption, JsonOption
from txnflow.training.store.home import Home
from txnflow.training.store.lineage import describe


def inspect(
    target: Annotated[str, typer.Argument(metavar="TARGET", help="A checkpoint or stage folder, or a RUN.")],
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show a checkpoint's step, fingerprints and parents."""
    found = describe(Home.find(home), target)
    output.emit(found)
    rows = [
        ("folder", found["path"]),
        ("stage", f"{found['stage']}, key {found['key']}"),
        ("step", "" if found["step"] is None else found["step"]),
        ("tags", ", ".join(found["tags"])),
        *(
            ("parent", f"{parent['stage']}, key {parent['key']}{_at_step(parent['step'])}")
            for parent in found["parents"]
        ),
        ("checkpoints", ", ".join(f"step {step}" for step in found["checkpoints"])),
        ("files", f"{len(found['files'])}, all whole" if found["whole"] else f"damaged: {found['damage']}"),
        ("written by", f"txnflow {found['version']}, format {found['format']}"),
    ]
    output.say_table([], [row for row in rows if row[1] != ""])
    for name, fingerprint in found["fingerprints"].items():
        output.say(f"\n{name} fingerprint {fingerprint['digest']}", "bold")
        output.say_table([], [(f"  {field}", value) for field, value in fingerprint["fields"].items()])


def _at_step(step: int | None) -> str:
    return "" if step is None else f", step {step}"
