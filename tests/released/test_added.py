"""A setting can be added, and a default changed, without touching what a release stored."""

import json
import os
import shutil
import subprocess
import sys
from datetime import timedelta
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel

import txnflow
from support.fields import IN_NO_HASH, stored_fields
from txnflow.training.config.added import Added, completed, stable_dump
from txnflow.training.config.values import Duration
from txnflow.training.store.files import Document

# A later txnflow: settings and stored fields are new, with defaults that are not the old behaviour.
LATER = {
    "    lookback: Duration": "    rope_base: Annotated[float | None, Added(was=None)] = 1e4\n",
    "    label_delay: Duration": "    fold_case: Annotated[bool, Added(was=False)] = True\n",
    "    promotion: PromotionConfig": "    targets: Annotated[dict[str, str], Added(was={})] = {}\n",
    "    centre: float": "    clip: Annotated[float, Added(was=20.0)] = 10.0\n",
    "    head_width: int = 0": "    layers: Annotated[int, Added(was=2)] = 3\n",
}
IN_THE_LATER_ONE = """
import json, sys
from pathlib import Path
from txnflow.training.bundle.folder import ModelCard
from txnflow.training.config import load_config, parse_config
from txnflow.training.features.tokenizer import Tokenizer
from txnflow.training.model.spec import NetworkSpec, fingerprints
from txnflow.training.pipeline.plan import plan_stage
from txnflow.training.production.retraining import inputs_digest
from txnflow.training.store.home import Home
from txnflow.training.store.runs import Run

run = Run(Home.find(), sys.argv[1])
model = run.folder / "model"
config, folders = parse_config(run.config.model_dump(mode="json"), ["data.path=payments.csv"]), {}
for stage in run.record().stages:
    folders[stage] = plan_stage(run.home, config, stage, folders).folder
tokenizer, spec = Tokenizer.read(model / "tokenizer.json"), NetworkSpec.read(model / "network.json")
tokenizer.write(Path("tokenizer.json"))
spec.write(Path("network.json"))
ModelCard.of(config, folders["prepare"], folders["pretrain"]).write(Path("model.json"))
card, fresh = ModelCard.read(model / "model.json").config(), load_config("cards.yaml")
print(json.dumps({
    "keys": [folder.name for folder in folders.values()],
    "inputs": inputs_digest(run.config, folders["prepare"].name),
    "fingerprints": {name: found.model_dump() for name, found in fingerprints(config.model, tokenizer).items()},
    "old": [card.model.rope_base, card.data.fold_case, spec.model.rope_base, spec.layers, tokenizer.numbers[0].clip],
    "new": [fresh.model.rope_base, fresh.data.fold_case, fresh.features.bins],
    "new key": plan_stage(run.home, load_config("cards.yaml", ["features.bins=32"]), "prepare", {}).key,
}))
"""


def test_every_field_since_a_release_says_what_it_was(released):
    then, now = set((released / "fields.txt").read_text().split()), stored_fields()
    assert then - now.keys() == set(), "a released field is gone"
    # A field inside a new one is covered by that one's `was`.
    new = [path for path in now.keys() - then if path.rpartition(".")[0] in then or path.count(".") == 1]
    lacking = [path for path in new if not Added.of(now[path]) and not path.startswith(IN_NO_HASH)]
    assert lacking == [], "without Added(was=...), these would change the keys of stored runs"


def test_a_txnflow_with_more_settings_and_other_defaults_finds_the_home_as_it_was(made, tmp_path):
    later, edited = tmp_path / "later" / "txnflow", []
    shutil.copytree(Path(txnflow.__file__).parent, later)
    shutil.copytree(Path(txnflow.training.__file__).parent, later / "training", dirs_exist_ok=True)
    for file in later.rglob("*.py"):
        text = file.read_text().replace("bins: int = Field(32,", "bins: int = Field(64,")
        for line in filter(text.__contains__, [f"\n{line}" for line in LATER]):
            imports = "from typing import Annotated\nfrom txnflow.training.config.added import Added\n"
            text = imports + text.replace(line, f"\n{LATER[line[1:]]}{line}")
            edited.append(line[1:])
        file.write_text(text)
    assert set(edited) == set(LATER)

    run = made.run("champion")
    command, environment = [sys.executable, "-c", IN_THE_LATER_ONE, run.id], {"PYTHONPATH": str(later.parent)}
    found = json.loads(subprocess.check_output(command, env=os.environ | environment))
    assert (found["old"], found["new"]) == ([None, False, None, 2, 20.0], [1e4, True, 64])
    assert found["keys"] == [stage.key for stage in run.record().stages.values()]
    assert found["new key"] != found["keys"][0], "a new run uses the new default, and that shapes its result"
    [tick] = made.home.path.glob("retraining/*.json")
    assert found["inputs"] == json.loads(tick.read_text())["inputs"]
    assert found["fingerprints"] == json.loads((run.folder / "model" / "manifest.json").read_text())["fingerprints"]
    for name in ("tokenizer.json", "network.json", "model.json"):
        assert Path(name).read_bytes() == (run.folder / "model" / name).read_bytes(), name


class Part(BaseModel):
    name: str
    span: Annotated[Duration, Added(was=timedelta(days=1))] = timedelta(days=2)


class Whole(Document):
    listed: list[Part]
    named: dict[str, Part | None]


def test_an_added_field_is_stored_only_where_it_is_used_at_any_depth(tmp_path):
    old, new = Part(name="old", span="1d"), Part(name="new")
    whole = Whole(format=1, listed=[old, new], named={"a": old, "b": new, "c": None})
    stored = {"name": "old"}, {"name": "new", "span": "2d"}
    expected = {"format": 1, "listed": list(stored), "named": {"a": stored[0], "b": stored[1], "c": None}}
    whole.write(tmp_path / "whole.json")
    assert stable_dump(whole) == json.loads((tmp_path / "whole.json").read_text()) == expected
    assert Whole.read(tmp_path / "whole.json") == Whole.model_validate(completed(Whole, expected)) == whole
