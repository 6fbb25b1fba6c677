"""Small tables cut as large ones are."""

from txnflow.data.encoding import segments
from txnflow.data.formats import file_groups


def cut_small(monkeypatch, shard_rows, segment_rows=None):
    """Every file that is not Parquet becomes a group of its own."""
    monkeypatch.setattr(file_groups, "SHARD_ROWS", shard_rows)
    monkeypatch.setattr(file_groups, "_BYTES_IN_A_GROUP", 1)
    if segment_rows:
        monkeypatch.setattr(segments, "_FEWEST_ROWS", segment_rows)
