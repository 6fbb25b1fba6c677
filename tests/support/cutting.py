"""Small tables cut as large ones are."""

from txnflow.training.encoding import segments
from txnflow.training.sources import portions


def cut_small(monkeypatch, piece_rows, segment_rows=None):
    """Every file that is not Parquet becomes a portion of its own."""
    monkeypatch.setattr(portions, "PIECE_ROWS", piece_rows)
    monkeypatch.setattr(portions, "_BYTES_IN_A_PORTION", 1)
    if segment_rows:
        monkeypatch.setattr(segments, "_FEWEST_ROWS", segment_rows)
