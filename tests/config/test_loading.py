from datetime import timedelta
from pathlib import Path

import pytest
import yaml

from txnflow.config import load_config
from txnflow.config.loading import dump_config, parse_config
from txnflow.config.reference import render
from txnflow.errors import ConfigError

DATA = "data: {path: cards.csv, entity: card, time: at}\n"


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides, encoding="utf-8"):
        (tmp_path / "config.yaml").write_text(text, encoding)
        return load_config(tmp_path / "config.yaml", overrides)

    return load


def test_a_value_is_read_as_the_type_of_its_setting(load):
    config = load("""
name: no
data:
  path: cards.csv
  entity: 010
  time: 2024-01-01
  categorical: [on, 1.50, 12:30]
  label: y
  label_values: {positive: yes, negative: [no, 00]}
split: {test_start: 2024-03-01 02:00:00+02:00, validation_start: 2024-02-01}
pretrain: {steps: 010, lr: 1e-3}
runtime: {deterministic: off, checkpoint_every: 5m}
""")
    assert (config.name, config.data.entity, config.data.time) == ("no", ["010"], ["2024-01-01"])
    assert config.data.categorical == ["on", "1.50", "12:30"]
    assert (config.data.label_values.positive, config.data.label_values.negative) == (["yes"], ["no", "00"])
    assert (config.split.validation_start, config.split.test_start) == ("2024-02-01", "2024-03-01")
    assert (config.pretrain.steps, config.pretrain.lr) == (10, 0.001)
    assert (config.runtime.deterministic, config.runtime.checkpoint_every) == ("off", timedelta(minutes=5))
    assert load(dump_config(config)) == config
    assert parse_config(yaml.safe_load(dump_config(config))) == config


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_config_saved_on_windows_loads(load, encoding):
    assert load(DATA + "name: café\r\n", encoding=encoding).name == "café"


def test_paths_start_at_the_file_but_overrides_at_the_shell(load, tmp_path, monkeypatch):
    (tmp_path / "shell").mkdir()
    monkeypatch.chdir(tmp_path / "shell")
    assert load(DATA).data.path == str(tmp_path / "cards.csv")
    assert load(DATA, "data.path=*.csv").data.path == str(tmp_path / "shell" / "*.csv")


def test_an_override_replaces_the_setting_that_it_rivals(load):
    config = load(DATA + "pretrain: {steps: 5}", "pretrain.epochs=2", "data.time_format=%d/%m/%Y")
    assert (config.pretrain.steps, config.pretrain.epochs, config.data.time_format) == (None, 2, "%d/%m/%Y")


def test_overriding_the_size_of_a_filled_in_config_changes_its_dimensions(load):
    model = load(dump_config(load(DATA)), "model.window=32", "model.size=small").model
    assert (model.width, len(model.blocks), model.window) == (256, 8, 32)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (DATA + "finetune: {stepz: 3}", "finetune.stepz is not a setting. Did you mean finetune.steps?"),
        (DATA + "label_delay: 3d", "Did you mean data.label_delay?"),
        (DATA + "seed: 1\nseed: 2", 'line 3: "seed" is set twice'),
        (DATA + "pretrain: {steps: 3, epochs: 1}", "steps and epochs are both set"),
        (DATA + "pretrain: {lr: .nan}", "pretrain.lr"),
        (DATA + "pretrain: {freeze: '('}", "not a regular expression"),
        (DATA + "model: {width: 30}", "multiple of twice the 4 heads"),
        (DATA + "split: {test: 7}", "a number and a unit"),
        (DATA + "split: {test: 2M}", "minutes or months"),
        (DATA + "split: {test_start: 03/04/2024}", "write a time as 2024-03-31"),
        (DATA + "runtime: {memory_limit: 2}", "such as 2GB"),
        ("data: {path: a, entity: e, time: t, label: y, numeric: [Y]}", "would reach the model as an input"),
        ("data: {path: a, entity: e, time: t, categorical: [e]}", "is never an input"),
        ("data: {path: a, entity: e, time: t, label_file: {path: b}}", "set data.id"),
        ("data: {path: a, entity: e}", "data.time is required"),
        ("a,b\n1,2", "txnflow init"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(load, text, message):
    with pytest.raises(ConfigError) as refusal:
        load(text)
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("text", "cure"),
    [
        ("Seed: 1", "Did you mean seed?"),
        ("fine_tune: {lr: 1}", "Did you mean finetune?"),
        ("finetune: {batch: 1}", "Did you mean finetune.batch_size?"),
        ("model: {threads: 1}", "Did you mean runtime.threads?"),
        ("finetune.lr: 1", "In a file, nest it: finetune: {lr: ...}"),
        ("banana: 1", "docs/config.md lists them."),
        ("finetune: {colour: 1}", "docs/config.md lists them."),
        ("runtime: {x: 1}", "docs/config.md lists them."),
    ],
)
def test_a_setting_is_suggested_only_when_it_is_near(load, text, cure):
    with pytest.raises(ConfigError) as refusal:
        load(DATA + text)
    assert str(refusal.value).endswith(f"is not a setting. {cure}")


def test_the_reference_in_the_docs_is_current():
    page = Path(__file__).parents[2] / "docs" / "config.md"
    assert page.read_text() == render(), "run: make docs"
    assert "| None" not in render(), "a setting has no docstring"
