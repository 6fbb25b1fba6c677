"""Tables in a database, a bucket or a Delta table read as the same file does."""

import json
import sqlite3
import struct
import subprocess
import sys
import time
from contextlib import closing
from datetime import UTC, datetime
from urllib.parse import quote

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from adbc_driver_postgresql import dbapi
from deltalake import DeltaTable, write_deltalake

import txnflow
from support.commands import ask
from support.models import trained
from support.stages import run_here
from support.stores import KEYS, PASSWORD, free_ports
from support.tables import small_config, small_config_file
from txnflow.data.database import connect
from txnflow.data.events import load_events
from txnflow.data.sources import buckets
from txnflow.data.sources import postgresql as postgresql_source
from txnflow.data.sources import sql as sql_source
from txnflow.data.sources import sqlite as sqlite_source
from txnflow.data.sources.local_copies import copying_into
from txnflow.data.sources.source import Files
from txnflow.errors import ConfigError, DataError, TransientError
from txnflow.features.prepared import PreparedSummary
from txnflow.pipeline.plan import execute, plan_stage
from txnflow.store.home import Home

networked = pytest.mark.networked
SHARED = ("tokenizer.json", "periods.json", "sequences.arrow", "labels.arrow", "events.parquet", "context.json")


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    """The small table, and the folder that prepare makes of its file."""
    folder = tmp_path_factory.mktemp("local")
    prepared = run_here(Home(folder / "home"), small_config(folder), "prepare")["prepare"].path
    return pq.read_table(folder / "payments.parquet"), prepared


@pytest.fixture
def sql(postgresql, monkeypatch):
    monkeypatch.setenv("PGPASSWORD", PASSWORD)
    with dbapi.connect(postgresql, autocommit=True) as connection, connection.cursor() as cursor:
        cursor.execute("DROP TABLE IF EXISTS payments")
        yield cursor


def assert_prepares_alike(local, folder, *settings):
    found = run_here(Home(folder / "home"), small_config(folder, *settings), "prepare")["prepare"]
    for name in SHARED:
        assert (found.path / name).read_bytes() == (local[1] / name).read_bytes(), name
    return found


def events_of(folder, *settings):
    with connect(folder, 10**9, 1) as con:
        load_events(con, small_config(folder, *settings).data, None)
        return con.sql("FROM events ORDER BY position").to_arrow_table().to_pydict()


def test_sqlite_reads_as_the_file_does_whatever_its_first_rows_hold(local, tmp_path):
    table = local[0]
    with closing(sqlite3.connect(tmp_path / "my cards.db")) as database, database:
        database.execute(f"CREATE TABLE payments ({', '.join(table.column_names)})")
        rows = [[str(v) if isinstance(v, datetime) else v for v in row.values()] for row in table.to_pylist()[::-1]]
        database.executemany(f"INSERT INTO payments VALUES ({', '.join('?' * table.num_columns)})", rows)
        database.execute("CREATE TABLE odd (id, sparse, mixed)")
        odd = [(2**62 + n, None, 1) for n in range(70_000)] + [(7, "late", 1.5)]
        database.executemany("INSERT INTO odd VALUES (?, ?, ?)", odd)
    uri = f"sqlite:///{tmp_path}/my cards.db"
    assert_prepares_alike(local, tmp_path, f"data.sql.uri={uri}", "data.sql.query=select * from payments; ")
    source = Files(f"{uri}#odd")
    assert [tuple(row.values()) for row in pq.read_table(source.files()[0]).to_pylist()] == odd
    for query, message in [("select * from absent", "no such table"), ("delete from odd", "syntax")]:
        with pytest.raises(DataError, match=message):
            Files(f"{uri}#{query}").files()


def rows_of(address, home):
    with copying_into(home):
        return pq.read_table(Files(str(address)).files()[0]).to_pylist()


def test_a_copy_of_sqlite_is_reused_only_while_it_is_current(tmp_path):
    (tmp_path / "volume").mkdir()
    (tmp_path / "link.db").symlink_to("volume/real.db")
    addresses = [tmp_path / "link.db", f"sqlite:///{tmp_path}/link.db#t"]
    with closing(sqlite3.connect(tmp_path / "volume/real.db", isolation_level=None)) as writer:
        writer.executescript("PRAGMA journal_mode = wal; CREATE TABLE t (n); INSERT INTO t VALUES (1)")
        assert [rows_of(address, tmp_path) for address in addresses] == [[{"n": 1}]] * 2
        assert rows_of(addresses[1], tmp_path) and len(list(tmp_path.glob("sources/*/*/table t"))) == 2
        writer.execute("INSERT INTO t VALUES (2)")
        assert [rows_of(address, tmp_path) for address in addresses] == [[{"n": 1}, {"n": 2}]] * 2
        writer.executescript("CREATE VIEW clock AS SELECT strftime('%J'); CREATE VIEW so_far AS SELECT * FROM clock")
        earlier = rows_of(f"sqlite:///{tmp_path}/link.db#so_far", tmp_path)
        time.sleep(0.01)
        assert rows_of(f"sqlite:///{tmp_path}/link.db#so_far", tmp_path) != earlier
        writer.execute("CREATE TABLE u (n)")
        with pytest.raises(DataError, match=r"has the tables t, u.*sqlite:///.*link.db#t"):
            rows_of(addresses[0], tmp_path)


def test_a_locked_sqlite_is_worth_another_attempt_and_a_damaged_one_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite_source, "_LOCK_WAIT_MS", 10)
    hold = "import sqlite3; held = sqlite3.connect('a.db').executescript('CREATE TABLE t (n); BEGIN EXCLUSIVE')"
    with subprocess.Popen([sys.executable, "-c", f"{hold}; input('!')"], cwd=tmp_path, stdin=-1, stdout=-1) as writer:
        writer.stdout.read(1)
        with pytest.raises(TransientError, match="locked"):
            rows_of(f"sqlite:///{tmp_path}/a.db#t", tmp_path)
        writer.communicate(b"\n")
    (tmp_path / "a.db").write_bytes((tmp_path / "a.db").read_bytes()[:4096] + b"junk" * 1024)
    with pytest.raises(DataError, match="malformed"):
        rows_of(f"sqlite:///{tmp_path}/a.db#t", tmp_path)


def test_a_delta_table_is_read_at_a_recorded_version_without_its_deleted_and_replaced_rows(local, tmp_path):
    table, place = local[0], tmp_path / "lake"
    wrong = table.set_column(table.schema.get_field_index("amount"), "amount", pa.array([1.0] * len(table)))
    write_deltalake(place, pa.concat_tables([table[100:], wrong[:100]]), partition_by=["channel"])
    DeltaTable(place).delete("amount = 1.0")
    write_deltalake(
        place, pa.concat_tables([table[:100], table.filter(pa.compute.field("amount") == 1.0)]), mode="append"
    )
    found = assert_prepares_alike(local, tmp_path, f"data.path={place}")
    assert PreparedSummary.read(found.path / "summary.json").sources["data"][-1].endswith("version 2")


def test_a_deletion_vector_hides_its_rows(tmp_path):
    write_deltalake(tmp_path, pa.table({"id": range(6)}))
    first = (tmp_path / "_delta_log" / f"{0:020}.json").read_text()
    [add] = [action["add"] for action in map(json.loads, first.splitlines()) if "add" in action]
    # The Delta protocol's inline form: a magic number, then a roaring bitmap of the rows 1 and 4, in Z85.
    bitmap = struct.pack("<IQIIIHHIHH", 1681511377, 1, 0, 12346, 1, 0, 1, 16, 1, 4)
    digits = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"
    text = "".join(
        digits[word // 85**power % 85] for (word,) in struct.iter_unpack(">I", bitmap) for power in range(4, -1, -1)
    )
    features = dict.fromkeys(["readerFeatures", "writerFeatures"], ("deletionVectors",))
    vector = {"storageType": "i", "pathOrInlineDv": text, "sizeInBytes": len(bitmap), "cardinality": 2}
    actions = [
        {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}},
        {"remove": {"path": add["path"], "dataChange": True, "deletionTimestamp": 1}},
        {"add": add | {"deletionVector": vector}},
    ]
    (tmp_path / "_delta_log" / f"{1:020}.json").write_text("\n".join(map(json.dumps, actions)))
    source = Files(str(tmp_path))
    assert pq.read_table(source.files()[0])["id"].to_pylist() == [0, 2, 3, 5]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["data.sql.uri=postgresql://me:hunter2@db/cards", "data.sql.query=t"], "holds a secret"),
        (["data.sql.uri=postgresql://db/cards?password=hunter2", "data.sql.query=t"], "holds a secret"),
        (["data.path=s3://key:hunter2@bucket/x"], "holds a secret"),
        (["data.path=s3://key:123/hunter2@bucket/x"], "holds a secret"),
        (["data.path=postgresql://me:hunter2#x@db/cards#t"], "holds a secret"),
        (["data.path=snowflake://me@corp.com:hunter2@account/db#t"], "holds a secret"),
        (["data.path=https://me:hunter2@127.0.0.1/x.csv"], "is no address"),
        (["data.sql.uri=cards.db", "data.sql.query=t"], "is no URI"),
        (["data.sql.uri=sqlite:///cards.db"], "data.sql.query"),
        (["data.path=sqlite:///cards.db#t", "data.id=null"], "set data.id"),
        (["data.path=postgresql://me:${NO_SUCH_VARIABLE}@127.0.0.1/db#t"], "needs NO_SUCH_VARIABLE"),
        (["data.path=nosuchdb://127.0.0.1/db#t"], "pip install adbc-driver-nosuchdb"),
    ],
)
def test_an_address_that_cannot_be_used_is_refused_without_its_secret(tmp_path, settings, message):
    with pytest.raises(ConfigError, match=message) as failure:
        events_of(tmp_path, *settings)
    assert "hunter2" not in str(failure.value)


@networked
def test_postgresql_reads_as_the_file_does_and_unchanged_rows_do_not_travel(
    local, sql, postgresql, tmp_path, monkeypatch
):
    sql.adbc_ingest("payments", local[0].take(list(range(len(local[0])))[::-1]))
    sql.execute("ALTER TABLE payments ALTER amount TYPE numeric")
    settings = (f"data.sql.uri={postgresql}", "data.sql.query=select * from payments -- all of them")
    assert_prepares_alike(local, tmp_path, *settings)
    home, config = Home(tmp_path / "home"), small_config(tmp_path, *settings)
    [key] = (folder.name for folder in home.store.glob("ingest/[!.]*"))
    with monkeypatch.context() as patched:
        patched.setattr(sql_source, "spool", None)
        assert plan_stage(home, config, "ingest", {}).key == key

    sql.execute("UPDATE payments SET amount = amount + 1 WHERE transaction_id = 5")
    plan = plan_stage(home, config, "ingest", {})
    sql.execute("DROP TABLE payments")  # the stage reads the state that its key was made of
    assert execute(plan).key != key


@networked
def test_postgresqls_types_keep_their_values(sql, postgresql, tmp_path):
    sql.execute(
        """CREATE TABLE payments AS SELECT 9999999999999999999::numeric(19) AS transaction_id,
        'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11'::uuid AS customer, '2024-03-31 14:00+02'::timestamptz AS time,
        1.234::numeric(12, 3) AS amount, 9223372036854775807 AS category, 'DE'::char(5) AS country,
        'NaN'::numeric AS channel, '007' AS merchant, true AS is_fraud"""
    )
    found = events_of(tmp_path, f"data.path={postgresql}#payments", "data.decimal=comma")
    assert [found[name][0] for name in ("id", "entity", "time", "n0", "c0", "c1", "c2", "p0", "label")] == [
        *("9999999999999999999", "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"),
        *(datetime(2024, 3, 31, 12, tzinfo=UTC).timestamp() * 10**6, 1.234),
        *("9223372036854775807", None, "DE", "007", 1),
    ]


@networked
def test_postgresqls_other_types_read_as_it_shows_them(sql, postgresql, tmp_path):
    sql.execute("CREATE TYPE fee AS (kind text, price money)")
    sql.execute(
        """CREATE TABLE payments AS SELECT 1234.56::money AS money, '10.0.0.7'::inet AS ip, NULL::inet AS no_ip,
        '08:00:2b:01:02:03'::macaddr AS mac, B'101' AS bits, '10:00+02'::timetz AS clock, '33 min'::interval AS ride,
        ARRAY[1.5, NULL] AS prices, ARRAY['1 day'::interval] AS waits, ('late', 2.5)::fee AS fee,
        '-infinity'::date AS since, NULL::timestamptz AS until"""
    )
    [row] = rows_of(f"{postgresql}#payments", tmp_path)
    assert {name: str(value) for name, value in row.items()} == {
        **{"money": "1234.56", "ip": "10.0.0.7", "no_ip": "None", "mac": "08:00:2b:01:02:03", "bits": "101"},
        **{"clock": "10:00:00+02", "ride": "1980.0", "prices": "['1.5', None]", "waits": "['1 day']"},
        **{"fee.kind": "late", "fee.price": "2.50", "since": "0001-01-01", "until": "None"},
    }


@networked
def test_only_postgresqls_passing_failures_are_worth_another_attempt(sql, postgresql, tmp_path):
    impatient = f"{postgresql}?options=-c%20statement_timeout%3D200"
    for address in (f"{impatient}#select pg_sleep(5)::text", f"postgresql://127.0.0.1:{free_ports(1)[0]}/db#t"):
        with pytest.raises(TransientError):
            rows_of(address, tmp_path)
    for address in (f"{postgresql}#select 1 / 0", f"{postgresql}#timeout", f"{postgresql}?sslmode=require#t"):
        with pytest.raises(DataError):
            rows_of(address, tmp_path)


@networked
def test_a_connection_that_drops_in_mid_read_is_a_retry_and_leaves_no_copy(sql, postgresql, tmp_path, monkeypatch):
    def dropping(batches, scales):
        yield next(batches)
        yield next(batches)
        sql.execute("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE query LIKE 'COPY%generate_series%'")
        sql.fetchall()
        yield from batches

    monkeypatch.setattr(postgresql_source, "_typed", dropping)
    config = small_config(tmp_path, f"data.path={postgresql}#select repeat('x', 100), generate_series(1, 600000)")
    with pytest.raises(TransientError):
        plan_stage(Home(tmp_path / "home"), config, "ingest", {})
    assert not list((tmp_path / "home").rglob("the query*"))


@networked
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::txnflow.ScoringWarning")
def test_a_password_from_the_environment_is_kept_nowhere(local, sql, postgresql, tmp_path, monkeypatch, capfd):
    sql.adbc_ingest("payments", local[0])
    monkeypatch.delenv("PGPASSWORD")
    monkeypatch.setenv("DB_SECRET", PASSWORD)
    address = postgresql.replace("reader@", "reader:${DB_SECRET}@") + "#payments"
    assert ask(capfd, "init", address, "-o", tmp_path / "drafted.yaml")[1]["data"]["path"] == address
    assert ask(capfd, "check", tmp_path / "drafted.yaml", "--home", tmp_path / "home")[1]["rows"] == len(local[0])
    run = trained(Home(tmp_path / "home"), small_config(tmp_path, f"data.path={address}"), "report")
    model = txnflow.load_model(run.folder)
    assert model.score(address).equals(model.score(local[0]))
    with txnflow.Scorer(run.folder, history=address, state=tmp_path / "state") as scorer:
        assert not scorer.score(local[0][-1:])["scores"][0]["late"]
    for file in filter(lambda file: file.is_file(), tmp_path.rglob("*")):
        assert not any(own.encode() in file.read_bytes() for own in (PASSWORD, quote(PASSWORD, safe=""))), file
    monkeypatch.setenv("DB_SECRET", "wrong%zz")
    code, answer = ask(capfd, "check", tmp_path / "drafted.yaml")
    assert (code, "wrong" in answer["error"]["message"]) == (2, False)


def put(s3, path, table):
    with s3.open_output_stream(path) as file:
        pyarrow.csv.write_csv(table, file) if ".csv" in path else pq.write_table(table, file)


@networked
def test_a_bucket_reads_as_a_folder_does_and_only_new_objects_are_fetched(local, s3, tmp_path):
    table = local[0]
    put(s3, "cards/days/a b/1.parquet", table[:1000])
    put(s3, "cards/days/2.csv.gz", table[1000:2000])
    put(s3, "cards/days/_temporary/3.parquet", table)
    plan = plan_stage(Home(tmp_path / "home"), small_config(tmp_path, "data.path=s3://cards/days/"), "ingest", {})
    put(s3, "cards/days/3.parquet", table[2000:])
    assert_prepares_alike(local, tmp_path, "data.path=s3://cards/days/")
    [earlier] = plan.copies.values()
    assert (earlier.folder / "cards/days/a b/1.parquet").stat().st_nlink == 2
    assert len(events_of(tmp_path, "data.path=s3://cards/days/[23].*")["id"]) == len(table) - 1000


def during_downloads(monkeypatch, action):
    download = buckets.BucketTable._download
    monkeypatch.setattr(buckets.BucketTable, "_download", lambda *arguments: (download(*arguments), action()))


@networked
def test_a_prefix_that_is_being_appended_to_is_copied_as_it_was_listed(local, s3, monkeypatch):
    put(s3, "cards/growing/a #1 100%+é.parquet", local[0])
    s3.create_dir("cards/growing/empty")
    during_downloads(monkeypatch, lambda: put(s3, "cards/growing/2.parquet", local[0]))
    assert [file.name for file in Files("s3://cards/growing").files()] == ["a #1 100%+é.parquet"]


@networked
def test_logs_and_manifests_in_a_bucket_say_which_objects_count(local, s3):
    for name in ("stream/day=1/part-a.parquet", "stream/day=1/part-b.parquet", "unload/pay_000"):
        put(s3, f"cards/{name}", local[0][:5])
    logs = {
        "stream/_spark_metadata/0": 'v1\n{"path": "s3a://cards/stream/day=1/part-a.parquet"}',
        "unload/pay_manifest": '{"entries": [{"url": "s3://cards/unload/pay_000"}]}',
    }
    for name, text in logs.items():
        with s3.open_output_stream(f"cards/{name}") as file:
            file.write(text.encode())
    for address in ("stream", "stream/day=1/", "stream/*/*.parquet"):
        assert [file.name for file in Files(f"s3://cards/{address}").files()] == ["part-a.parquet"]
    assert [file.name for file in Files("s3://cards/unload/pay_*").files()] == ["pay_000"]


@networked
def test_what_goes_wrong_with_a_bucket_is_said(local, s3, tmp_path, monkeypatch):
    put(s3, "cards/moving/1.parquet", local[0])
    with pytest.raises(DataError, match="s3://cards/nothing does not exist"):
        events_of(tmp_path, "data.path=s3://cards/nothing")
    with monkeypatch.context() as patched, pytest.raises(TransientError, match="changed while"):
        during_downloads(patched, lambda: put(s3, "cards/moving/1.parquet", local[0][:9]))
        events_of(tmp_path, "data.path=s3://cards/moving")
    put(s3, "cards/iceberg/data/1.parquet", local[0])
    put(s3, "cards/iceberg/metadata/v1.metadata.json", local[0][:1])
    with pytest.raises(DataError, match="is an Iceberg table"):
        events_of(tmp_path, "data.path=s3://cards/iceberg/data")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another-key")
    with pytest.raises(DataError, match="credentials"):
        events_of(tmp_path, "data.path=s3://cards/moving")


@networked
def test_a_delta_table_in_a_bucket_is_recognised(local, s3, s3_server, tmp_path):
    options = KEYS | {"AWS_ENDPOINT_URL": s3_server[0], "AWS_ALLOW_HTTP": "true"}
    write_deltalake("s3://cards/lake", local[0], partition_by=["channel"], storage_options=options)
    assert_prepares_alike(local, tmp_path, "data.path=s3://cards/lake")
    with pytest.raises(DataError, match="Name the whole table"):
        events_of(tmp_path, "data.path=s3://cards/lake/channel=*")


@networked
def test_scores_are_read_from_a_bucket_and_written_to_one(finished_run, s3, tmp_path, capfd):
    small_config_file(tmp_path)
    put(s3, "cards/today.parquet", pq.read_table(tmp_path / "payments.parquet"))
    for data, output in (
        ("s3://cards/today.parquet", "s3://cards/out/scores.parquet"),
        ("payments.parquet", "own.parquet"),
    ):
        where = [own if own.startswith("s3") else tmp_path / own for own in (data, output)]
        code, answer = ask(capfd, "score", where[0], "--model", finished_run.folder, "-o", where[1])
        assert (code, answer["output"]) == (0, str(where[1]))
    assert pq.read_table("cards/out/scores.parquet", filesystem=s3).equals(pq.read_table(tmp_path / "own.parquet"))


@networked
def test_an_output_in_a_bucket_never_replaces_an_input(local, finished_run, s3, tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    put(s3, "cards/kept/x.csv", local[0])
    model = ("--model", finished_run.folder)
    for data in ("s3://cards/kept/x.csv", "s3://cards/kept/", "S3://cards/k*/*.csv", "s3:/cards/kept"):
        code, answer = ask(capfd, "score", data, *model, "-o", "s3://cards/kept/x.csv")
        assert (code, "would be lost" in answer["error"]["message"]) == (2, True)
    assert pyarrow.csv.read_csv(s3.open_input_stream("cards/kept/x.csv")).column_names == local[0].column_names
    _, answer = ask(capfd, "monitor", "s3://cards/kept/", *model, "-o", "s3://cards/kept/page.html")
    assert answer["output"] == "s3://cards/kept/page.html"
    assert b"<html" in s3.open_input_stream("cards/kept/page.html").read()
    assert not (tmp_path / "s3:").exists()
