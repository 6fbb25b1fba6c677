"""`txnflow study`."""

from txnflow.cli import output
from txnflow.cli.options import ConfigArgument, HomeOption, JsonOption, SetOption
from txnflow.cli.results import figure
from txnflow.training.config import load_config
from txnflow.training.errors import ConfigError, DataError, MismatchError
from txnflow.training.store.home import Home
from txnflow.training.study.design import check_design
from txnflow.training.study.results import Budget, StudyResults
from txnflow.training.study.state import RESULTS, Study, study_outline


def study(
    config: ConfigArgument, overrides: SetOption = None, home: HomeOption = None, as_json: JsonOption = False
) -> None:
    """Measure a config over folds, seeds and label budgets.

    The config's study section says which, and adds control arms and a grid of settings.
    """
    from txnflow.training.sources.files import source_files

    settings = load_config(config, overrides or ())
    check_design(settings)
    source_files(settings.data.path)  # a wrong path is answered before a server starts
    _carry_out(Study.create(Home.find(home), settings))


def resume_study(this: Study, overrides: list[str]) -> None:
    if this.record().state == "completed" and study_outline(this)["report"]:
        output.say("Nothing to resume.")
        show_study(this)
    else:
        _carry_out(this.reopen(overrides))


def _carry_out(this: Study) -> None:
    from txnflow.cli.attending import attend

    def call_flow(_: object) -> None:
        from txnflow.flows.study import study as study_flow

        study_flow(run=this.id, home=str(this.home.path))

    try:
        attend(this.home, call_flow)
    except BaseException as error:
        if not isinstance(error, ConfigError | DataError | MismatchError):
            error.add_note(f"To continue: {output.command_line(this.home, 'resume', this.id)}")
        output.emit_on_failure(study_outline(this))
        raise
    output.say()
    show_study(this)


def show_study(this: Study) -> None:
    found = study_outline(this)
    output.emit(found)
    output.say(f"{this.id} of {found['name']}: {found['state']}")
    if found["state"] != "completed" or not found["results"]:
        output.say_table([], [(trial["run"], trial["state"], title) for title, trial in found["trials"].items()])
        if found["reason"]:
            output.say(found["reason"])
        if found["state"] != "running":
            output.say(f"To continue: {output.command_line(this.home, 'resume', this.id)}")
        return
    results = StudyResults.read(this.folder / RESULTS)
    for candidate in results.grid:
        if candidate.chosen:
            output.say(f"Chosen on validation: {' '.join(candidate.settings)}")
    output.say("Test average precision: the mean (and standard deviation) over folds and seeds")
    budgets = results.budgets[::-1]
    rows = [[arm, *(_cell(budget, arm) for budget in budgets)] for arm in budgets[0].arms]
    header = ["arm", *(f"{100 * budget.label_share:g}% of labels" for budget in budgets)]
    output.say_table(header, rows, right=range(1, len(header)))
    output.say()
    output.say_table([], [("Report", found["report"])])


def _cell(budget: Budget, arm: str) -> str:
    if arm not in budget.arms:
        return "-"
    spread = budget.arms[arm]["average_precision"]
    return figure(spread.mean) + ("" if spread.deviation is None else f" ({spread.deviation:.3f})")
