"""One task per stage: reuse it from the store or run it, then publish its artifacts."""

from txnflow.tasks.artifacts import publish_stage
from txnflow.tasks.attempts import reporter, run_task, warner
from txnflow.tasks.watching import observer, stop_signal
from txnflow.training.pipeline.runner import ensure_stage
from txnflow.training.store.runs import Run, StageRecord


def prepare(run: Run) -> StageRecord:
    return _stage(run, "prepare", "Read the table, split it by time, and encode events and their context.")


def pretrain(run: Run) -> StageRecord:
    return _stage(run, "pretrain", "Train the backbone to predict each entity's next event, with no labels.")


def finetune(run: Run) -> StageRecord:
    return _stage(run, "finetune", "Train the fraud head and the backbone on the labels.")


def evaluate(run: Run) -> StageRecord:
    return _stage(run, "evaluate", "Fit LightGBM, choose an arm on validation, and score the test period.")


def report(run: Run) -> StageRecord:
    return _stage(run, "report", "Write the HTML report.")


def _stage(run: Run, stage: str, description: str) -> StageRecord:
    def work() -> StageRecord:
        record = ensure_stage(run, stage, on_live=reporter(stage), stop_signal=stop_signal)
        warn = warner()
        for warning in record.warnings:
            warn(warning)
        observer().ended(stage, record)
        publish_stage(run, stage, record)
        return record

    def state_name(record: StageRecord) -> str | None:
        return None if record.status == "computed" else record.status.capitalize()

    return run_task(stage, description, work, run.config.runtime.retries, state_name)
