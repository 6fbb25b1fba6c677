"""Small files that unpack to far more than any table does."""

import bz2
import gzip
import lzma
import zipfile

import pytest

from support.reading import read
from txnflow.errors import DataError

HEADER, ROW = b"card,time\n", b"1,2024-01-01\n"
REFUSAL = "unpacks to more than 200 times its size, which is the limit beyond 100 MB"


@pytest.mark.parametrize("packer", [gzip, bz2, lzma], ids=lambda packer: packer.__name__)
def test_a_small_file_of_33_gb_is_refused_and_leaves_nothing(tmp_path, packer):
    (tmp_path / "t.csv.z").write_bytes(packer.compress(HEADER) + packer.compress(b"0" * 10_000_000) * 3300)
    with pytest.raises(DataError, match=REFUSAL):
        read(tmp_path / "t.csv.z")
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["t.csv.z"]


@pytest.mark.parametrize("member", ["t.csv", "[Content_Types].xml"], ids=["zip", "workbook"])
def test_archives_and_workbooks_have_the_same_limit(tmp_path, member):
    with zipfile.ZipFile(tmp_path / "t.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(member, HEADER + ROW * 9_000_000)
    with pytest.raises(DataError, match=REFUSAL):
        read(tmp_path / "t.zip")


def test_a_small_table_may_shrink_as_far_as_it_likes(tmp_path):
    table = HEADER + ROW * 20_000
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(table))
    assert len(table) > 200 * (tmp_path / "t.csv.gz").stat().st_size
    assert len(read(tmp_path / "t.csv.gz")[1]) == 20_000
