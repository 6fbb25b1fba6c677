"""How each task of a model did on its test, and when that was. The registry keeps this in a version's tags."""

from pathlib import Path

from pydantic import BaseModel

from txnflow.features.periods import show_time
from txnflow.inference.bundle.model import StoredModel


class Period(BaseModel):
    start: int | float | str
    end: int | float | str


class TaskTest(BaseModel):
    target: str | None
    figure: dict[str, float | None]
    """By the task's metric. It is empty for a model that does not store it."""
    period: Period | None
    """None if a label file says which examples are the test's, or has no cutoffs."""


def task_tests(folder: Path) -> list[TaskTest]:
    model = StoredModel(folder)
    time_unit = model.info.config().data.time_unit
    start, end = (show_time(time, time_unit) for time in model.info.periods.bounds("test"))
    tests = []
    for target, task in model.tasks.items():
        profile = model.reference.tests.get(target)
        labels = task.spec.target.labels if target else None
        is_split_by_time = labels is None or (labels.cutoff and not labels.part)
        figure = {profile.metric: profile.figures[profile.metric].value} if profile and profile.metric else {}
        period = Period(start=start, end=end) if is_split_by_time else None
        tests.append(TaskTest(target=target, figure=figure, period=period))
    return tests
