"""A folder is read as its writer committed it."""

import json

import pytest

from txnflow.data.file_listing import source_files
from txnflow.data.sources.source import Files
from txnflow.errors import DataError


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def names(path):
    return [file.name for file in source_files(str(path))]


def batch(*written):
    return "\n".join(["v1", *(json.dumps({"path": f"file:///lake/day=1/{name}", "action": "add"}) for name in written)])


def test_a_stream_is_read_without_the_files_that_spark_never_committed(tmp_path):
    write(tmp_path, {f"day=1/{name}.csv": name for name in ("a b", "c", "failed")})
    logs = {"9.compact": batch("a%20b.csv"), "10": batch("c.csv"), ".11.tmp": batch("failed.csv")}
    write(tmp_path / "_spark_metadata", logs)
    for path in (tmp_path, tmp_path / "day=1", tmp_path / "*/*.csv"):
        assert names(path) == ["a b.csv", "c.csv"]
    assert "failed.csv is not read" in Files(str(tmp_path)).identity().warnings[0]
    assert names(tmp_path / "day=1/failed.csv") == ["failed.csv"]
    write(tmp_path, {"_spark_metadata/11": 'v1\n{"pa'})
    with pytest.raises(DataError, match="11 says which files"):
        names(tmp_path)


def test_databricks_markers_hide_unfinished_and_overwritten_files(tmp_path):
    old, new, retried, unfinished, unmarked = (f"part-{n}-tid-{write}-x.csv" for n, write in enumerate((1, 2, 2, 3, 4)))
    write(tmp_path, dict.fromkeys([old, new, retried, unfinished, unmarked, "_started_2", "_started_3"], ""))
    write(tmp_path, {"_committed_2": json.dumps({"added": [new], "removed": [old]})})
    assert names(tmp_path) == [new, unmarked]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("pay_manifest", '{"entries": [{"url": "s3://b/out/pay_000.gz"}]}'),
        ("pay-Manifest.json", '{"reportKeys": ["out/pay_000.gz"]}'),
        ("pay-manifest.csv", "s3://b/out/pay_000.gz\n"),
    ],
)
def test_a_manifest_is_no_part_of_the_table(tmp_path, name, text):
    write(tmp_path, {"pay_000.gz": "", name: text})
    assert names(tmp_path) == names(tmp_path / "pay*") == ["pay_000.gz"]


def test_a_table_that_is_only_called_a_manifest_is_read(tmp_path):
    write(tmp_path, {"manifest_1.csv": "ship,time\n", "manifest_2.csv": "ship,time\n"})
    assert names(tmp_path) == ["manifest_1.csv", "manifest_2.csv"]
