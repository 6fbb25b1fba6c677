"""Delta tables, at their latest version."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa

from txnflow.config.addresses import scheme_of
from txnflow.data.sources.buckets import parts_of
from txnflow.data.sources.snapshots import LocalCopy, Snapshot, import_extra
from txnflow.data.sources.spool import batches_of, spool
from txnflow.errors import DataError, TransientError
from txnflow.store.files import no_space_errno


def snapshot_of(uri: str) -> Snapshot:
    deltalake = import_extra("deltalake", "'txnflow[delta]'", f"The Delta table {uri}")
    location = uri
    options = {}
    if scheme_of(uri) == "s3":
        user, bucket, path = parts_of(uri)
        location = f"s3://{bucket}/{path}"
        key, _, secret = map(unquote, user.partition(":"))
        if key:
            options = {"aws_access_key_id": key, "aws_secret_access_key": secret}
        if os.environ.get("AWS_ENDPOINT_URL", "").startswith("http://"):
            options["aws_allow_http"] = "true"
    with _reading(uri):
        table = deltalake.DeltaTable(location, storage_options=options)
        version = f"delta {table.metadata().id} version {table.version()}"

    def write(folder: Path, last: LocalCopy | None) -> LocalCopy:
        with _reading(uri):
            # Of deltalake's readers, this one applies deletion vectors. With one partition its order is fixed.
            query = deltalake.QueryBuilder().register("rows", table)
            query.execute("SET datafusion.execution.target_partitions = 1").read_all()
            reader = pa.RecordBatchReader.from_stream(query.execute("SELECT * FROM rows"))
            spool(batches_of(reader), folder, Path(location).name.lstrip("._"))
        return LocalCopy(path=".", version=version)

    return Snapshot(version, write)


@contextmanager
def _reading(uri: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # its errors share no class
        if no_space_errno(error):
            raise
        reason = " ".join(str(error).split()).rstrip(".")
        message = f"Cannot read the Delta table {uri}: {reason}. Check that it is whole, and can be reached."
        is_transient = scheme_of(uri) and isinstance(error, OSError)
        raise (TransientError if is_transient else DataError)(message) from None
