"""Delta tables, at their latest version."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa

from txnflow.config.addresses import scheme_of
from txnflow.data.sources.buckets import parts_of
from txnflow.data.sources.snapshots import LocalCopy, Snapshot, import_extra
from txnflow.data.sources.spool import spool
from txnflow.errors import DataError, TransientError
from txnflow.store.files import no_space_errno


def state_of(uri: str) -> Snapshot:
    deltalake, place, options = import_extra("deltalake", "'txnflow[delta]'", f"The Delta table {uri}"), uri, {}
    if scheme_of(uri) == "s3":
        user, bucket, path = parts_of(uri)
        key, _, secret = map(unquote, user.partition(":"))
        place, options = (
            f"s3://{bucket}/{path}",
            {"aws_access_key_id": key, "aws_secret_access_key": secret} if key else {},
        )
        if os.environ.get("AWS_ENDPOINT_URL", "").startswith("http://"):
            options["aws_allow_http"] = "true"
    with _reading(uri):
        table = deltalake.DeltaTable(place, storage_options=options)
        version = f"delta {table.metadata().id} version {table.version()}"

    def write(folder: Path, last: LocalCopy | None) -> LocalCopy:
        with _reading(uri):
            # Of deltalake's readers, this one applies deletion vectors. With one partition its order is fixed.
            query = deltalake.QueryBuilder().register("rows", table)
            query.execute("SET datafusion.execution.target_partitions = 1").read_all()
            reader = pa.RecordBatchReader.from_stream(query.execute("SELECT * FROM rows"))
            spool(chain([pa.RecordBatch.from_pylist([], reader.schema)], reader), folder, Path(place).name.lstrip("._"))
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
        kind = TransientError if scheme_of(uri) and isinstance(error, OSError) else DataError
        raise kind(
            f"Cannot read the Delta table {uri}: {reason}. Check that it is whole, and can be reached."
        ) from None
