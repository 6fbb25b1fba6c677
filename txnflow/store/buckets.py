"""The one client for S3, Google Cloud Storage and Azure: obstore, with each cloud's usual credentials.

obstore is imported only when it is used, since a bare GPU node trains without it.
"""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote

from txnflow.config.addresses import BucketAddress, without_secrets_of
from txnflow.errors import DataError, TransientError
from txnflow.store.files import no_space_errno

if TYPE_CHECKING:
    from obstore.store import ClientConfig, ObjectStore, RetryConfig

_RETRY: "RetryConfig" = {"max_retries": 5, "retry_timeout": timedelta(minutes=2)}
# obstore's default is 30 seconds for a whole request, which a large object exceeds. A stalled one still ends soon.
_TIMEOUTS: "ClientConfig" = {"timeout": "12h", "connect_timeout": "10s"}
# obstore has no class of error for a listing that is refused, or for a redirect. 408, 409 and 429 ask for another try.
_REFUSED = re.compile(r"status code: (?!408|409|429)[34]\d\d(?!.*RequestTimeout)|redirect|builder error")


def open_store(address: str, retry: "RetryConfig | None" = None, silent_seconds: float = 60) -> "ObjectStore":
    """A store whose root is the address's prefix. Call it, and use the store, within `translating_errors`.

    `put` takes `mode="create"`, and `mode={"e_tag": ...}` to update. Google's store needs the `version` there too,
    and obstore refuses a `version` of None. A request fails after `silent_seconds` without an answer, and the time
    that it takes to send counts toward that.
    """
    from obstore.store import AzureStore, GCSStore, S3Store

    place = BucketAddress.parse(address)
    options: dict[str, Any] = {"prefix": place.key or None, "retry_config": retry or _RETRY}
    client = _TIMEOUTS.copy()
    client["read_timeout"] = timedelta(seconds=silent_seconds)
    if place.scheme == "gs":
        return GCSStore(place.bucket, client_options=client, credential_provider=_google_credentials(), **options)
    if place.scheme != "s3":
        client["allow_http"] = os.environ.get("AZURE_STORAGE_ENDPOINT", "").startswith("http://")
        return AzureStore(place.bucket, client_options=client, **_azure_settings(place), **options)
    settings: dict[str, Any] = s3_settings(place)
    client["allow_http"] = settings.pop("allow_http") == "true"
    if "access_key_id" not in settings and not os.environ.get("AWS_ACCESS_KEY_ID"):
        settings |= _aws_credentials()
    return S3Store(place.bucket, client_options=client, **settings, **options)


@contextmanager
def translating_errors(address: str) -> Iterator[None]:
    """Turn obstore's errors into a `DataError`, or a `TransientError` if another attempt may pass. Both hide secrets.

    A caller that expects an error, such as a missing object or a conditional write that lost, catches it inside.
    """
    from obstore import exceptions

    may_pass = (exceptions.GenericError, exceptions.JoinError, exceptions.AlreadyExistsError)
    try:
        yield
    except (exceptions.BaseError, OSError, ValueError) as error:
        if no_space_errno(error) or getattr(error, "filename", None):  # the local disk's fault
            raise
        reason = " ".join(str(error).partition("Debug source:")[0].split()).rstrip(".")
        message = without_secrets_of(address, f"Cannot use {address}: {reason}.")
        is_interrupted = isinstance(error, OSError) and not isinstance(error, FileNotFoundError | PermissionError)
        is_fault_of_the_store = (isinstance(error, may_pass) or is_interrupted) and not _REFUSED.search(reason)
        if is_fault_of_the_store or isinstance(error, exceptions.PreconditionError):
            raise TransientError(f"{message} Check the store and the network, then try again.") from None
        raise DataError(f"{message} Check the address, the credentials and their rights.") from None


def s3_settings(place: BucketAddress) -> dict[str, str]:
    """What neither obstore nor deltalake works out from the environment. Both take these names."""
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"
    with suppress(OSError):  # the first real request says what is wrong
        region = _region_of(place.bucket, endpoint or f"https://s3.{region}.amazonaws.com") or region
    settings = {"region": region, "allow_http": str((endpoint or "").startswith("http://")).lower()}
    if endpoint:
        settings["endpoint"] = endpoint
    key, _, secret = map(unquote, place.user.partition(":"))
    if key:
        settings |= {"access_key_id": key, "secret_access_key": secret}
    return settings


@cache
def _region_of(bucket: str, endpoint: str) -> str | None:
    """The user's region need not be the bucket's. S3 names that in its answer, even when it refuses the request."""
    from urllib.error import HTTPError
    from urllib.request import Request, urlopen

    try:
        response = urlopen(Request(f"{endpoint.rstrip('/')}/{quote(bucket)}", method="HEAD"), timeout=10)
    except HTTPError as refusal:
        response = refusal
    with response:
        return response.headers.get("x-amz-bucket-region")


def _aws_credentials() -> dict[str, Any]:
    """obstore reads no profile, so botocore finds them: in ~/.aws, by single sign-on, from a process or a role."""
    import botocore.session
    from botocore.exceptions import BotoCoreError, ClientError

    def provide() -> dict[str, Any]:
        keys = credentials.get_frozen_credentials()
        expiry = datetime.now(UTC) + timedelta(minutes=10)  # botocore renews them 10 to 15 minutes before they end
        return {
            "access_key_id": keys.access_key,
            "secret_access_key": keys.secret_key,
            "token": keys.token,
            "expires_at": expiry,
        }

    try:
        credentials = botocore.session.Session().get_credentials()
        if credentials is None:
            return {"skip_signature": True}  # a public bucket needs none
        provide()
    except (BotoCoreError, ClientError) as error:
        raise PermissionError(error) from None
    return {"credential_provider": provide}


def _google_credentials() -> Any:
    """obstore by itself reads only some kinds of application default credentials, and not a federated identity."""
    import google.auth
    from google.auth.exceptions import DefaultCredentialsError
    from obstore.auth.google import GoogleCredentialProvider

    try:
        credentials, _ = google.auth.default(["https://www.googleapis.com/auth/cloud-platform"])
    except DefaultCredentialsError as error:
        raise PermissionError(error) from None
    return GoogleCredentialProvider(credentials)


def _azure_settings(place: BucketAddress) -> dict[str, Any]:
    account = place.host.partition(".")[0] if place.user else os.environ.get("AZURE_STORAGE_ACCOUNT_NAME")
    if not account:
        raise ValueError("it names no account. Set AZURE_STORAGE_ACCOUNT_NAME, or write CONTAINER@ACCOUNT.dfs....")
    settings: dict[str, Any] = {"account_name": account}
    # `az login` is among Azure's default credentials. obstore must be told of it, and still prefers the environment's.
    profile = Path(os.environ.get("AZURE_CONFIG_DIR") or Path.home() / ".azure", "azureProfile.json")
    if shutil.which("az") and profile.exists():
        settings["use_azure_cli"] = True
    return settings
