"""A table in segments gives the results of one in a single shard, and one more day costs little more than that day."""

import shutil
from datetime import datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from support.cutting import cut_small
from support.stages import run_here
from support.tables import small_config
from support.transfers import transfers, transfers_config
from txnflow.data.encoding import segments
from txnflow.data.formats import file_groups
from txnflow.errors import DataError
from txnflow.evaluation.events import read_rows
from txnflow.features import event_aggregates
from txnflow.features.prepared import Examples, Segments
from txnflow.store.home import Home
from txnflow.store.manifest import read_manifest, verify

EVENTS, ALL_REPORTS = transfers()
# Only some of the late reports are kept. With all of them, the test period would be refused as immature.
REPORTS = {
    id: when
    for id, when in ALL_REPORTS.items()
    if id % 8 == 0 or when - datetime.fromisoformat(EVENTS[id]["time"]) <= timedelta(days=3)
}
FEATURES = "compare_with_recent_events"


def assert_the_same(found, expected):
    for name in ("tokenizer.json", "sequences.arrow", "usual.json", "attributes.json", "context.json"):
        assert (found / name).read_bytes() == (expected / name).read_bytes(), name
    ours, theirs = Examples.open(found), Examples.open(expected)
    rows = np.random.default_rng(0).permutation(len(theirs.time))
    for name in ("label", "target", "known_at", "entity_hash", "context"):
        assert getattr(ours, name)[rows].tobytes() == getattr(theirs, name)[rows].tobytes(), name
    assert read_rows(found, rows, ["id", "n0", "p1"]).equals(read_rows(expected, rows, ["id", "n0", "p1"]))


@pytest.fixture(scope="module")
def whole(tmp_path_factory, shared_home):
    folder = tmp_path_factory.mktemp("whole")
    return run_here(shared_home, transfers_config(folder), "evaluate")


def test_segments_of_a_shuffled_table_give_the_same_predictions(whole, tmp_path, monkeypatch):
    cut_small(monkeypatch, 700, 500)
    config = transfers_config(tmp_path, "runtime.partitions=5")
    shuffled = pq.read_table(config.data.path).take(np.random.default_rng(0).permutation(len(EVENTS)))
    pq.write_table(shuffled, config.data.path, row_group_size=350)
    found = run_here(Home(tmp_path / "home"), config, "evaluate")
    assert len(Segments.read(found["prepare"].path / "segments.json").rows) > 5
    assert_the_same(found["prepare"].path, whole["prepare"].path)
    for name in ("predictions.parquet", "metrics.json", "details.json"):
        assert (found["evaluate"].path / name).read_bytes() == (whole["evaluate"].path / name).read_bytes(), name


class Nightly:
    """A folder of exports and a label file, which are prepared on a pinned backbone."""

    def __init__(self, folder, backbone, monkeypatch):
        self.folder, self.home, self.done = folder, Home(folder / "home"), {}
        (folder / "days").mkdir()
        own = [f"data.path={folder / 'days'}", f"pretrain.from={backbone}", "data.label=null", "split.test=14d"]
        self.config = transfers_config(
            folder, *own, "runtime.partitions=3", f"data.label_file.path={folder / 'frauds.parquet'}"
        )
        cut_small(monkeypatch, 700, 500)
        for owner, name in (
            (file_groups._FileGroup, "write_values"),
            (segments, "_sort"),
            (event_aggregates, FEATURES),
        ):
            monkeypatch.setattr(owner, name, self.counting(name, getattr(owner, name)))
        for start in range(0, 3900, 975):
            self.export(start, start + 975)

    def counting(self, name, function):
        def counted(*arguments):
            self.done[name] += len(arguments[1]) if name == FEATURES else 1
            return function(*arguments)

        return counted

    def export(self, start, end, events=EVENTS, reports=REPORTS):
        pyarrow.csv.write_csv(pa.Table.from_pylist(events[start:end]), self.folder / "days" / f"{start:04}.csv")
        self.report(reports, end)

    def report(self, reports, end):
        known = {id: when for id, when in reports.items() if when < datetime.fromisoformat(EVENTS[end - 1]["time"])}
        pq.write_table(pa.table({"id": list(known), "known_at": list(known.values())}), self.folder / "frauds.parquet")

    def prepare(self):
        self.done = dict.fromkeys(["write_values", "_sort", FEATURES], 0)
        return run_here(self.home, self.config, "prepare")["prepare"].path

    def assert_as_from_nothing(self, prepared):
        fresh = run_here(Home(self.folder / "fresh"), self.config, "prepare")["prepare"].path
        assert verify(prepared).files == read_manifest(fresh).files


@pytest.fixture
def nightly(whole, tmp_path, monkeypatch):
    return Nightly(tmp_path, whole["pretrain"].path, monkeypatch)


def test_another_export_with_new_reports_of_old_frauds_leaves_earlier_segments_alone(nightly):
    first = nightly.prepare()
    assert nightly.done["write_values"] == 4 and nightly.done[FEATURES] > 3500
    nightly.export(3900, 4000)
    second = nightly.prepare()
    assert nightly.done["write_values"] == 1 and nightly.done["_sort"] <= 2 and 0 < nightly.done[FEATURES] < 700
    assert (first / "context/0000.arrow").samefile(second / "context/0000.arrow")
    shutil.rmtree(first)
    nightly.assert_as_from_nothing(second)


@pytest.mark.slow
@pytest.mark.parametrize("change", ["an amount", "a backdated report", "damage"])
def test_a_change_in_the_past_is_never_hidden_by_what_was_kept(nightly, change):
    first = nightly.prepare()
    nightly.export(3900, 4000)
    if change == "an amount":
        nightly.export(1950, 2925, [own | {"amount": 9999.0} if own["id"] == 2400 else own for own in EVENTS])
        nightly.report(REPORTS, 4000)
    elif change == "a backdated report":
        genuine = next(own for own in EVENTS[2400:] if not own["fraud"])
        nightly.report(REPORTS | {genuine["id"]: datetime.fromisoformat(genuine["time"]) + timedelta(days=1)}, 4000)
    else:
        for file in [first / "context/0004.arrow", *sorted(first.glob(".shelf/*/*.parquet"))[::3]]:
            file.write_bytes(file.read_bytes()[:-99] + bytes(99))
    second = nightly.prepare()
    assert 1500 < nightly.done[FEATURES] < 2500
    nightly.assert_as_from_nothing(second)


def amounts(folder, *settings):
    prepared = run_here(Home(folder / "home"), small_config(folder, *settings), "prepare")["prepare"].path
    return pq.read_table(prepared / "events.parquet")["n0"].to_numpy()


def test_another_field_of_a_struct_is_read_anew(tmp_path):
    table = pq.read_table(small_config(tmp_path).data.path)
    pay = pa.StructArray.from_arrays([np.full(len(table), 3.0), np.full(len(table), 2.0)], ["gross", "net"])
    pq.write_table(table.append_column("pay", pay), path := tmp_path / "nested.parquet")
    found = [set(amounts(tmp_path, f"data.path={path}", f"data.amount=pay.{name}")) for name in ("gross", "net")]
    assert found == [{3}, {2}]


def test_what_was_read_of_a_file_in_mid_rewrite_is_not_used_once_it_is_whole_again(tmp_path, monkeypatch):
    pyarrow.csv.write_csv(pq.read_table(small_config(tmp_path).data.path), path := tmp_path / "export.csv")
    lines, keep = path.read_text().splitlines(keepends=True), file_groups._FileGroup.write_values

    def while_it_is_rewritten(*arguments):
        path.write_text("".join(lines[:-500]))
        keep(*arguments)
        path.write_text("".join(lines))

    with monkeypatch.context() as patched, pytest.raises(DataError, match="changed while"):
        patched.setattr(file_groups._FileGroup, "write_values", while_it_is_rewritten)
        amounts(tmp_path, f"data.path={path}")
    assert np.array_equal(amounts(tmp_path, f"data.path={path}"), amounts(tmp_path))
