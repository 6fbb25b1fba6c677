"""`txnflow init`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from txnflow.cli import output
from txnflow.cli.options import HomeOption, JsonOption
from txnflow.training.errors import ConfigError


def init(
    data: Annotated[str, typer.Argument(metavar="DATA", help="A file, a folder or a quoted glob.")],
    target: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="CONFIG", help="Where to write. By default DATA's name, .yaml."),
    ] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="A setting not to guess, such as data.entity=card."),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace CONFIG if it exists.")] = False,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write a config for a table."""
    from txnflow.training.onboarding.draft import show
    from txnflow.training.onboarding.drafting import draft_config, table_name
    from txnflow.training.store.files import write_text

    target = target or Path(f"{table_name(data)}.yaml")
    _refuse_to_replace(target, force)
    draft = draft_config(data, target.parent, overrides or ())
    _refuse_to_replace(target, force)  # profiling a large table takes a while
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        write_text(target, draft.text())
    except OSError as error:
        raise ConfigError(f"Cannot write {target}: {error.strerror}. Choose another place with -o.") from None

    output.emit(
        {
            "config": target.absolute(),
            "data": draft.ordered(),
            "split": draft.split,
            "guesses": draft.guesses,
            "left_out": draft.left_out,
            "warnings": draft.warnings,
        }
    )
    output.say_table([], [(key, show(value)) for key, value in (draft.ordered() | draft.split).items()])
    for title, reasons in (("Guessed; please check", draft.guesses), ("Left out", draft.left_out)):
        if reasons:
            output.say(f"\n{title}:", "bold")
            output.say_table([], [(f"  {name}", reason) for name, reason in reasons.items()])
    output.say()
    for note in draft.split_notes:
        if note not in draft.warnings:
            output.say(note)
    for warning in draft.warnings:
        output.warn(warning)
    output.say(f"Wrote {target}. Next: {shlex.join(['txnflow', 'run', str(target)])}")


def _refuse_to_replace(target: Path, force: bool) -> None:
    if target.is_dir():
        raise ConfigError(f"{target} is a folder. Give -o the name of a file, such as {target / 'config.yaml'}.")
    if target.exists() and target.suffix.lower() not in (".yaml", ".yml"):
        raise ConfigError(f"{target} exists and is not a config. Choose another name with -o.")
    if target.exists() and not force:
        raise ConfigError(f"{target} exists. Choose another name with -o, or replace it with --force.")
