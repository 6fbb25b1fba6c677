"""Delta tables, at their latest version."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa

from txnflow.config.addresses import BucketAddress, scheme_of, with_variables
from txnflow.data.sources.snapshots import LocalCopy, Snapshot, import_extra
from txnflow.data.sources.spool import batches_of, spool, table_title
from txnflow.errors import DataError, TransientError
from txnflow.store.buckets import s3_settings
from txnflow.store.files import no_space_errno

_MAY_PASS = re.compile(r"status code: (408|429|5\d\d)|HTTP error|error sending request|timed out")


def snapshot_of(uri: str) -> Snapshot:
    deltalake = import_extra("deltalake", "'txnflow[delta]'", f"The Delta table {uri}")
    location = uri
    options = {"max_retries": "5"}
    if scheme_of(uri):
        location = with_variables(uri)
    if scheme_of(uri) == "s3":
        place = BucketAddress.parse(uri)
        location = f"s3://{place.bucket}/{place.key}"
        options |= {f"aws_{name}": value for name, value in s3_settings(place).items()}
    with _reading(uri):
        table = deltalake.DeltaTable(location, storage_options=options)
        version = f"delta {table.metadata().id} version {table.version()}"

    def write(folder: Path, last: LocalCopy | None) -> LocalCopy:
        with _reading(uri):
            # Of deltalake's readers, this one applies deletion vectors. With one partition its order is fixed.
            query = deltalake.QueryBuilder().register("rows", table)
            query.execute("SET datafusion.execution.target_partitions = 1").read_all()
            reader = pa.RecordBatchReader.from_stream(query.execute("SELECT * FROM rows"))
            spool(batches_of(reader), folder, table_title(Path(location).name))
        return LocalCopy(path=".", version=version)

    return Snapshot(version, write)


@contextmanager
def _reading(uri: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # its errors share no class
        if no_space_errno(error):
            raise
        uncoloured = re.sub(r"\s*\x1b\[31m↳\x1b\[0m", ":", str(error))  # it breaks a line at each colon
        reason = " ".join(uncoloured.split()).rstrip(".")
        message = f"Cannot read the Delta table {uri}: {reason}. Check that it is whole, and can be reached."
        raise (TransientError if _MAY_PASS.search(reason) else DataError)(message) from None
