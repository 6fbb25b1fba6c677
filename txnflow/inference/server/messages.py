"""The bodies of the server's requests and answers, and their limits."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from txnflow.config.targets import MOST_TARGETS
from txnflow.errors import DataError, shortened
from txnflow.inference.request import MAX_REASONS

MAX_HEADER_BYTES = 65_536
HEADER_SECONDS = 10
MAX_BODY_BYTES = 2_000_000
BODY_SECONDS = 30
MAX_EVENTS = 1_000
MAX_LABELS = 10_000


class TooLargeError(DataError):
    kind = "toolarge"


class RequestBody(BaseModel):
    # The docstring of a subclass is shown to a caller whose request is invalid.
    model_config = ConfigDict(extra="forbid", strict=True)

    @classmethod
    def parse(cls, body: bytes) -> Any:
        try:
            return cls.model_validate_json(body)
        except ValidationError as error:
            problem = error.errors(include_url=False)[0]
        place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in problem["loc"][:2]).lstrip(".")
        if problem["type"] == "too_long":
            limit = problem["ctx"]["max_length"]
            raise TooLargeError(f"{place} has more than the limit of {limit:,}. Send fewer at a time.")
        raise DataError(f"{shortened(place) or 'The body'}: {problem['msg']}. Send {cls.__doc__}")


class EventsRequest(RequestBody):
    """{"events": [{COLUMN: VALUE, ...}], "reasons": 3, "targets": [NAME]}, where only events is required."""

    model_config = ConfigDict(title="ScoreRequest")

    events: list[dict[str, Any]] = Field(max_length=MAX_EVENTS)
    reasons: int | None = Field(None, ge=0, le=MAX_REASONS)
    targets: list[str] | None = Field(None, max_length=MOST_TARGETS)


class LabelsRequest(RequestBody):
    """{"labels": [{"id": ID, "label": 1, "known_at": TIME}], "target": NAME}, where the last two are optional."""

    labels: list[dict[str, Any]] = Field(max_length=MAX_LABELS)
    target: str | None = None


class TargetRequest(RequestBody):
    """{"entities": [ENTITY, ...], "at": TIME, "force": false}, where at and force are optional."""

    entities: list[str | int | float | dict[str, Any]] = Field(max_length=MAX_EVENTS)
    at: str | int | float | None = None
    force: bool = False


class Reason(BaseModel):
    text: str
    contribution: float


class TargetScore(BaseModel):
    """It has a `score`, or for classes a `prediction` and its `probability`."""

    score: float | None = None
    prediction: str | None = None
    probability: float | None = None
    reasons: list[Reason] = []


class EventScore(BaseModel):
    id: str | int
    score: float | None
    alert: bool
    late: bool
    filtered: bool
    reasons: list[Reason]
    model_key: str
    targets: dict[str, TargetScore | None] = {}


class ScoreAnswer(BaseModel):
    model_key: str
    scores: list[EventScore]


class LabelsAnswer(BaseModel):
    accepted: int
    unknown: int


class EntityScore(BaseModel):
    entity: str
    score: float | list[float]


class TargetAnswer(BaseModel):
    model_key: str
    scores: list[EntityScore]
    warnings: list[str]


class Problem(BaseModel):
    message: str
    kind: str


class ErrorAnswer(BaseModel):
    error: Problem
