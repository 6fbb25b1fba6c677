"""Ingest is the only stage that reads the source, and what one stage needs of it does not disturb the others."""

import json
import shutil

import pyarrow.parquet as pq
import pytest

from support.reading import write
from support.shop import CHURN, LOAN, SPEND, shop_config, shop_tables
from support.stages import run_here
from support.tables import small_config
from txnflow.config.loading import parse_config
from txnflow.config.targets import data_for
from txnflow.data.database import connect
from txnflow.data.events import load_events
from txnflow.data.formats import file_groups
from txnflow.data.ingested import load_view
from txnflow.errors import ConfigError
from txnflow.ops.retraining import current_inputs_digest, run_inputs_digest
from txnflow.pipeline.plan import execute, plan_stage
from txnflow.pipeline.runner import run_stages, run_standalone
from txnflow.store.home import Home
from txnflow.store.runs import Run

POINTS = {"aggregate": "sum", "column": "points", "horizon": "14d"}


def test_prepare_and_label_work_once_every_source_is_gone(tmp_path):
    config = shop_config(tmp_path / "shop", targets={"loan": LOAN})
    home = Home(tmp_path / "home")
    folders = {"ingest": run_here(home, config, "ingest")["ingest"].path}
    shutil.rmtree(tmp_path / "shop")
    for name in ("prepare", "label.loan"):
        folders[name] = execute(plan_stage(home, config, name, folders)).path
    assert (folders["label.loan"] / "cutoffs.arrow").exists()


def test_a_target_with_a_new_column_or_file_leaves_the_other_stages_alone(tmp_path):
    tables = shop_tables()
    tables["sales.parquet"]["points"] = tables["sales.parquet"]["amount"].round()
    home = Home(tmp_path / "home")
    first = run_here(home, shop_config(tmp_path, tables=tables, targets={"spend": SPEND}), "label")
    second = run_here(home, shop_config(tmp_path, targets={"spend": SPEND, "points": POINTS, "loan": LOAN}), "label")
    computed = [name for name, result in second.items() if result.status == "computed"]
    assert computed == ["ingest", "label.points", "label.loan"]

    third = run_here(home, shop_config(tmp_path, targets={"spend": SPEND, "churn": CHURN}), "ingest")
    [shard] = (first["ingest"].path / "shards").iterdir()
    assert shard.samefile(third["ingest"].path / "shards" / shard.name)


def test_each_target_skips_only_the_rows_that_are_bad_for_it_and_the_text_is_split_once(tmp_path, monkeypatch):
    write(
        tmp_path / "sales.csv",
        "card,time,amount,points,shop,fraud",
        "a,2024-01-01,1,10,x,0",
        "a,2024-01-02,2,lots,x,0",
        "a,2024-01-03,3,30,x,perhaps",
        "a,2024-01-04,much,40,x,1",
        "b,2024-01-05,5,50,y,1",
    )
    write(tmp_path / "shops.csv", "shop,town,rating", "x,Ulm,4", "y,Kiel,good")
    data = {"path": "sales.csv", "entity": "card", "time": "time", "amount": "amount", "categorical": "town"}
    data |= {"label": "fraud", "on_bad_rows": "skip", "joins": [{"path": "shops.csv", "key": "shop"}]}
    targets = {"churn": CHURN, "points": POINTS, "rating": POINTS | {"column": "rating"}}
    config = parse_config({"data": data, "targets": targets}, folder=tmp_path)
    splits = []
    keep = file_groups._FileGroup.write_values
    monkeypatch.setattr(file_groups._FileGroup, "write_values", lambda *arguments: splits.append(keep(*arguments)))

    folder = run_here(Home(tmp_path / "home"), config, "ingest")["ingest"].path
    assert len(splits) == 1
    assert json.loads((folder / "events.json").read_text())["table"]["skipped"] == 2
    for name, positions in (("churn", [0, 1, 2, 4]), ("points", [0, 2, 4]), ("rating", [0, 1, 2, 4])):
        reading = data_for(config.data, name, config.targets[name])
        query = f"SELECT position, id, entity, time, {', '.join(reading.field_columns)} FROM {{}} ORDER BY position"
        with connect(tmp_path, 10**9, 1) as con:
            load_view(con, folder, f"label.{name}", config.data)
            load_events(con, reading, None, table="alone")
            rows = con.sql(query.format("events")).fetchall()
            assert rows == con.sql(query.format("alone")).fetchall()
        assert [row[0] for row in rows] == positions


def test_prepare_on_its_own_ingests_first_and_training_names_it_as_the_cure(tmp_path):
    home = Home(tmp_path / "home")
    config = small_config(tmp_path)
    with pytest.raises(ConfigError, match="First: txnflow stage prepare CONFIG"):
        run_standalone(home, config, "pretrain")
    assert run_standalone(home, config, "prepare").status == "computed"


def test_a_run_from_before_ingest_goes_on_without_its_source(finished_run, tmp_path):
    shutil.copytree(finished_run.home.path, tmp_path / "home", ignore=shutil.ignore_patterns("ingest"))
    run = Run(Home(tmp_path / "home"), finished_run.id)
    stored = run.folder / "config.yaml"
    stored.write_text(stored.read_text().replace("payments.", "gone."))
    with run.editing() as record:
        del record.stages["ingest"]
    run_stages(run)
    assert [stage.status for stage in run.record().stages.values()] == ["skipped"] + ["reused"] * 6


def test_retraining_sees_nothing_new_until_the_table_changes(finished_run, tmp_path):
    home = Home(tmp_path / "home")
    config = small_config(tmp_path, f"pretrain.from={finished_run.folder / 'model'}")
    run_here(home, config, "prepare")
    run = Run.create(home, config, until="prepare")
    run_stages(run)
    assert current_inputs_digest(home, config) == run_inputs_digest(run)
    pq.write_table(pq.read_table(config.data.path).slice(1), config.data.path)
    assert current_inputs_digest(home, config) != run_inputs_digest(run)
