"""Where a table is, if not in local files: in a bucket, or as a database's URI and `#` and a query."""

import re
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, Field, ValidationError, model_validator

from txnflow.config.added_fields import Added
from txnflow.config.values import Section
from txnflow.masking import secrets_in

BUCKETS = ("s3", "gs", "abfs", "abfss")
VARIABLE = re.compile(r"\$\{(\w+)\}")
_SCHEME = re.compile(r"([A-Za-z][\w+.-]+)://")


def scheme_of(path: str) -> str:
    match = _SCHEME.match(path)
    return match[1].lower() if match else ""


def is_query(path: str) -> bool:
    uri, mark, _ = path.partition("#")
    return bool(mark) and bool(VARIABLE.fullmatch(uri) or scheme_of(path) not in ("", "http", "https", *BUCKETS))


def is_address(path: str) -> bool:
    return scheme_of(path) in BUCKETS or is_query(path)


def address_problem(path: str) -> str | None:
    """Why a path that looks like an address cannot be used, which completes "PATH ..."."""
    if not (_SCHEME.match(path.lstrip()) or is_query(path)):
        return None
    uri = path.partition("#")[0] if is_query(path) else path
    if not is_address(path):
        return (
            "is no address that txnflow reads. Give a local path, one in s3://, gs:// or abfs://, or a database's "
            "URI followed by # and a table or a query"
        )
    if not all(map(VARIABLE.fullmatch, secrets_in(uri))):
        return "holds a secret, which would be stored. Put it in the environment, and write ${NAME} in its place"
    return None


class Sql(Section):
    """A query of a database."""

    uri: str = Field(min_length=1, pattern="^[^#]*$")
    """Such as `postgresql://reader@db/cards` or `sqlite:///cards.db`. `${NAME}` is taken from the environment."""
    query: str = Field(min_length=1)
    """A `select`, or the name of a table."""


class TableLocation(Section):
    """Where a table is. A query that is given as `sql` is rewritten as a `path` of the form URI#QUERY."""

    alternatives: ClassVar[tuple[tuple[str, str], ...]] = (("path", "sql"),)

    path: str = Field(min_length=1)
    """A file, folder or glob."""
    sql: Annotated[Sql | None, Added(was=None)] = Field(None, exclude=True)
    """A query, instead of `path`."""

    @model_validator(mode="before")
    @classmethod
    def _query_as_path(cls, given: Any) -> Any:
        sql = given.get("sql") if isinstance(given, dict) and not given.get("path") else None
        sql = sql.model_dump() if isinstance(sql, BaseModel) else sql
        if not isinstance(sql, dict):
            return given
        try:
            parsed = Sql.model_validate(sql)
        except ValidationError:  # the field's own check says what is wrong
            return given
        return given | {"path": f"{parsed.uri}#{parsed.query}", "sql": None}
