"""`txnflow status`."""

from txnflow.cli.options import HomeOption, JsonOption


def status(home: HomeOption = None, as_json: JsonOption = False) -> None:
    """Show runs, their stages, and why one failed."""
