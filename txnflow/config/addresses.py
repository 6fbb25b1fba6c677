"""Every path or address that a user gives: a local path, a place in a bucket, or a database's URI, `#` and a query."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar
from urllib.parse import quote

from pydantic import BaseModel, Field, ValidationError, model_validator

from txnflow.config.added_fields import Added
from txnflow.config.values import Section
from txnflow.errors import ConfigError, shortened
from txnflow.masking import secrets_in, without_secrets, without_values_of

BUCKETS = ("s3", "gs", "abfs", "abfss")
_VARIABLE = re.compile(r"\$\{(\w+)\}")
_SCHEME = re.compile(r"([A-Za-z][\w+.-]+)://")
# `pathlib`, and so any option that is a `Path`, turns s3://bucket into s3:/bucket.
_BUCKET_SCHEME = re.compile(rf"(?i)^({'|'.join(BUCKETS)})://?(?=[^/])")
_MEANT_AS_ADDRESS = re.compile(rf"(?i)\s*([a-z][\w+.-]+:/|({'|'.join(BUCKETS)}):)")
_SECRET_VARIABLES = re.compile(r"PGPASSWORD|(AWS|AZURE)_\w*(SECRET|SECRET_ACCESS_KEY|TOKEN)|AZURE_\w*_KEY")


def resolve(given: str | os.PathLike[str], name: str = "", *, buckets: bool = True, queries: bool = False) -> str:
    """An address, or else a local path with `~` expanded. `is_address` tells which it is.

    Whatever looks like an address is used as one or refused, and is never taken for a local folder such as `s3:`.
    `name` is the setting or argument that gave it. A `${NAME}` is left as it is, so the result may be stored.
    """
    text = _BUCKET_SCHEME.sub(lambda match: f"{match[1].lower()}://", os.fspath(given))
    if not (_MEANT_AS_ADDRESS.match(text) or is_query(text)):
        return os.path.expanduser(text)  # noqa: PTH111 (Path's raises for ~t.csv, which is a file's name)
    subject = f'{name} "{shortened(text.rstrip("#"))}"'.lstrip()
    if not buckets:
        raise ConfigError(f"{subject} cannot be a URL. Give a path on this machine.")
    if not (_BUCKET_SCHEME.match(text) or (queries and is_query(text))):
        query = ", or a database's URI followed by # and a table or a query" if queries else ""
        raise ConfigError(
            f"{subject} is no address that txnflow can use. Give a local path or one in s3://, gs:// or abfs://{query}."
        )
    uri = text.partition("#")[0] if is_query(text) else text
    if not all(map(_VARIABLE.fullmatch, secrets_in(uri))):
        raise ConfigError(
            f"{subject} holds a secret, which would be stored. "
            f"Put it in the environment, and write ${{NAME}} in its place."
        )
    return text


def local_path(given: str | os.PathLike[str], name: str = "") -> Path:
    """As `resolve`, for what can only be on this machine."""
    return Path(resolve(given, name, buckets=False))


def scheme_of(path: str) -> str:
    match = _SCHEME.match(path)
    return match[1].lower() if match else ""


def is_query(path: str) -> bool:
    uri, mark, _ = path.partition("#")
    return bool(mark) and bool(_VARIABLE.fullmatch(uri) or scheme_of(path) not in ("", "http", "https", *BUCKETS))


def is_address(path: str) -> bool:
    return scheme_of(path) in BUCKETS or is_query(path)


def with_variables(uri: str) -> str:
    """With each `${NAME}` filled in from the environment. The result is neither stored nor shown."""
    if missing := [name for name in _VARIABLE.findall(uri) if not os.environ.get(name)]:
        raise ConfigError(f'"{shortened(uri)}" needs {missing[0]} in the environment. Set it.')
    before_options = uri.partition("?")[0]
    credentials = before_options.rpartition("@")[0]

    def value(match: re.Match[str]) -> str:
        """Credentials and options are percent-encoded."""
        text = os.environ[match[1]]
        return text if len(credentials) <= match.start() <= len(before_options) else quote(text, safe="")

    return _VARIABLE.sub(value, uri)


def without_secrets_of(address: str, message: str) -> str:
    """A client's message without the values of the address's variables, or the credentials in the environment."""
    variables = [*_VARIABLE.findall(address), *filter(_SECRET_VARIABLES.fullmatch, os.environ)]
    return without_secrets(without_values_of(variables, message))


@dataclass(frozen=True, repr=False)
class BucketAddress:
    """SCHEME://USER@HOST/KEY, with its variables filled in. The key is taken as it is written."""

    scheme: str
    user: str
    """KEY:SECRET for S3, and the container for Azure. Usually it is empty."""
    host: str
    key: str

    @classmethod
    def parse(cls, address: str) -> "BucketAddress":
        authority, _, key = with_variables(address).partition("://")[2].partition("/")
        user, _, host = authority.rpartition("@")
        return cls(scheme_of(address), user, host, key.strip("/"))

    @property
    def cloud(self) -> str:
        return "abfs" if self.scheme == "abfss" else self.scheme

    @property
    def bucket(self) -> str:
        return self.user if self.user and self.cloud == "abfs" else self.host

    @property
    def root(self) -> str:
        """The address of the whole bucket."""
        return f"{self.scheme}://{self.user}@{self.host}" if self.user else f"{self.scheme}://{self.host}"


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
