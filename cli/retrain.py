"""`txnflow retrain`."""

from pathlib import Path
from typing import Any

from txnflow.cli import output
from txnflow.cli.options import ConfigArgument, HomeOption, JsonOption, SetOption
from txnflow.training.config import Config, load_config
from txnflow.training.errors import ConfigError, TxnflowError
from txnflow.training.production.retraining import check_that_it_rolls
from txnflow.training.store.home import Home
from txnflow.training.store.runs import Run
from txnflow.training.tracking.location import without_secrets


def retrain(
    config: ConfigArgument, overrides: SetOption = None, home: HomeOption = None, as_json: JsonOption = False
) -> None:
    """Train if anything changed, and challenge the champion.

    It is one tick of `txnflow schedule`. The alias moves only if promotion.enabled is set.
    """
    from txnflow.cli.attending import attend
    from txnflow.cli.results import run_answer, say_results

    place = Home.find(home)
    load_for_retraining(config, overrides or [])

    def call_flow(_: object) -> dict[str, Any]:
        from txnflow.flows.retraining import retrain as retraining_flow

        return retraining_flow(str(config.absolute()), overrides or [], str(place.path))

    try:
        answer = attend(place, call_flow)
    except TxnflowError as error:
        if error.retryable or error.exit_code > 128:
            error.add_note("To continue, run the same command again.")
        raise
    if answer["run"]:
        run = Run(place, answer["run"])
        answer |= run_answer(run)
        say_results(run)
        output.say()
    output.emit(answer)
    output.say(answer["message"])


def load_for_retraining(config: Path, overrides: list[str]) -> Config:
    """Refuse now what would otherwise fail at the first tick."""
    from txnflow.training.sources.files import source_files

    for override in overrides:
        if without_secrets(override) != override:
            raise ConfigError(
                f"--set {without_secrets(override)}: Prefect would store this secret with the flow's parameters. "
                "Put it in MLFLOW_TRACKING_URI, or in the config."
            )
    settings = load_config(config, overrides)
    check_that_it_rolls(settings)
    source_files(settings.data.path)
    return settings
