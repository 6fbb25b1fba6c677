"""Secrets in URIs: finding them, so that they are not stored, and masking them in text that is shown."""

import os
import re
from collections.abc import Iterable
from urllib.parse import quote

# These search running text. A URI that has been through `Path` has one slash. A password is anything but a port.
_USER = re.compile(
    r"(\w://|\w:/(?=[^\s/:]{1,200}:))(?!/)(\S{1,4000}|[^\s/:@]{1,200}:(?!\d+\b)[^\n@\]]{1,200})@",
)
_QUERY = re.compile(r"(\w:/[^\s?]{0,4000}\?)(?=[^\s=]{1,200}=)([^\s\"]*[^\s'\".,:;)\]])")
# A connection string in a query has spaces, at which the query seems to end.
_ODBC = re.compile(r"(?i)(;\s?(?:pwd|password)=)(\{[^}]{0,200}\}|[^\s;]+)")

# These search a single URI. A bucket has no port, so digits after its colon begin a secret key.
_PASSWORD = re.compile(r"(?i)^(?:(?=s3:|gs:|abfss?:)|(?![^:]*://[^:/@]*:\d+[/?]))[^:]*://[^:/]*:(.*)@")
_TRUNCATED_PASSWORD = re.compile(r"^[^:]*://[^:/@\[]*:(?!\d+(?:[/?,]|$)|\$\{)([^@]*)$")
"""A password with a # in it, where a database's query seems to begin."""
_SECRET_OPTION = re.compile(
    r"(?i)[?&;][^=&;]*(?:password|pwd|token|secret|sig|credential|account_?key)[^=&;]*=([^&;]*)"
)
# A database's user, or an option such as sslmode, is no secret.
_POSSIBLE_SECRET = re.compile(
    r"(?i)^\s*https?://[^/]*@|://[^/]*:.*@|[?&][^=&]*(pass|pwd|token|secret|key|sig|cred|auth|odbc)"
)


def secrets_in(uri: str) -> list[str]:
    """The passwords and tokens that a URI certainly holds."""
    return [secret for pattern in (_PASSWORD, _TRUNCATED_PASSWORD, _SECRET_OPTION) for secret in pattern.findall(uri)]


def may_hold_a_secret(uri: str) -> bool:
    """This matches more than `secrets_in`, and is for a URI that can be masked instead of refused."""
    return bool(_POSSIBLE_SECRET.search(uri)) and without_secrets(uri) != uri


def without_secrets(text: str) -> str:
    """Text with the user, password and query of every URI in it hidden."""
    return _QUERY.sub(r"\1***", _USER.sub(r"\1***@", _ODBC.sub(r"\1***", text)))


def without_values_of(variables: Iterable[str], text: str) -> str:
    """Text with `${NAME}` for the value of each environment variable, and for any secret within that value."""
    for name in variables:
        value = os.environ.get(name, "")
        for spelling in filter(None, (value, quote(value, safe=""), *secrets_in(value))):
            text = text.replace(spelling, f"${{{name}}}")
    return text
