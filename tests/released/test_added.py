"""A field that a stored file lacks reads as `Added(was=...)` says, whatever its default is today.

Unlike the other tests of this folder, these look at txnflow's internal types.
"""

import json
from datetime import timedelta
from typing import Annotated

from pydantic import AliasChoices, BaseModel

from support.fields import IN_NO_HASH, stored_fields
from txnflow.config.added_fields import Added, stable_dump, with_added_fields
from txnflow.config.values import Duration
from txnflow.store.files import Document


def test_every_field_since_a_release_says_what_it_was(format_folder):
    released_paths = set((format_folder / "fields.txt").read_text().split())
    fields = stored_fields()
    documents = {path.partition(".")[0] for path in released_paths}
    lost_paths = released_paths - fields.keys()
    assert {path for path in lost_paths if not path.endswith(".features.version")} == set(), "a released field is gone"
    # A field inside a new one is covered by that one's `was`.
    new_paths = [
        path for path in fields.keys() - released_paths if path.rpartition(".")[0] in released_paths | documents
    ]
    # These are read from a released key of another name, or were released in a target's metrics.json.
    new_paths = [path for path in new_paths if not isinstance(fields[path].validation_alias, AliasChoices)]
    new_paths = [path for path in new_paths if path not in ("metrics.counts.examples", "metrics.counts.mean")]
    unmarked = [path for path in new_paths if not Added.of(fields[path]) and not path.startswith(IN_NO_HASH)]
    assert unmarked == [], "without Added(was=...), a stored file that lacks these would read as today's default"


class Part(BaseModel):
    name: str
    span: Annotated[Duration, Added(was=timedelta(days=1))] = timedelta(days=2)


class Whole(Document):
    listed: list[Part]
    named: dict[str, Part | None]


def test_an_added_field_is_stored_only_where_it_is_used_at_any_depth(tmp_path):
    old = Part(name="old", span="1d")
    new = Part(name="new")
    whole = Whole(format=1, listed=[old, new], named={"a": old, "b": new, "c": None})
    stored_old = {"name": "old"}
    stored_new = {"name": "new", "span": "2d"}
    expected = {"format": 1, "listed": [stored_old, stored_new], "named": {"a": stored_old, "b": stored_new, "c": None}}
    whole.write(tmp_path / "whole.json")
    assert stable_dump(whole) == json.loads((tmp_path / "whole.json").read_text()) == expected
    assert Whole.read(tmp_path / "whole.json") == Whole.model_validate(with_added_fields(Whole, expected)) == whole
