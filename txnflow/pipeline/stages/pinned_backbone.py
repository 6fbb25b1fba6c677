"""`pretrain.from`: taking another model's tokenizer and pretrained backbone instead of making new ones.

Prepare checks and copies them, so that a run keeps its backbone when an alias moves or the model is deleted.
"""

import shutil
from pathlib import Path

from txnflow.config import Config
from txnflow.errors import MismatchError
from txnflow.features.periods import Periods, show_time
from txnflow.features.prepared import TOKENIZER, WithheldEvents
from txnflow.features.tokenizer import Tokenizer
from txnflow.inference.bundle.writing import BACKBONE_FILES, copy_backbone
from txnflow.store.graph import PINNED
from txnflow.store.job import Job, Outcome
from txnflow.store.manifest import check_fingerprints, read_manifest, verify
from txnflow.training.model.spec import NETWORK, NetworkSpec, fingerprints


def adopt_pinned(pinned: Path, config: Config, periods: Periods, prepared: Path) -> Tokenizer:
    manifest = verify(pinned, BACKBONE_FILES)
    tokenizer, data = Tokenizer.read(pinned / TOKENIZER), config.data
    numbers = [field.name for field in tokenizer.number_columns]
    has_amount = tokenizer.amount_unit is not None
    for setting, theirs, ours in (
        ("data.amount", numbers[:has_amount], [data.amount] if data.amount else []),
        ("data.numeric", numbers[has_amount:], data.numeric),
        ("data.categorical", [field.name for field in tokenizer.categories], data.categorical),
    ):
        if [name.strip().casefold() for name in theirs] != [name.strip().casefold() for name in ours]:
            raise MismatchError(
                f"pretrain.from: {setting} is {ours} here, but the backbone was pretrained on {theirs}. "
                "Name the same columns in the same order and any new ones under data.attributes, or pretrain anew "
                "without pretrain.from."
            )
    check_fingerprints(pinned, manifest.fingerprints, fingerprints(config.model, tokenizer))
    spec, withheld = NetworkSpec.read(pinned / NETWORK), WithheldEvents.of(prepared)
    seen_until = spec.seen_until
    if seen_until > periods.test_start:
        raise MismatchError(
            f"pretrain.from: the backbone saw events up to {show_time(seen_until, data.time_unit)}, which is in the "
            f"test period: split.test_start is {show_time(periods.test_start, data.time_unit)}. "
            "Move the test later, or pin an older backbone."
        )
    if (first := min(withheld.since, default=seen_until)) < seen_until and withheld.digest != spec.withheld:
        raise MismatchError(
            f"pretrain.from: the backbone saw events up to {show_time(seen_until, data.time_unit)}, and a label file "
            f"has a test example whose future begins at {show_time(first, data.time_unit)}. Pin an older backbone, "
            "or pretrain anew, which passes over those events."
        )
    copy_backbone(pinned, prepared / PINNED)
    return tokenizer


def run(job: Job) -> Outcome:
    """The pretrain stage of a run with a pinned backbone."""
    pinned = job.inputs["prepare"] / PINNED
    for name in BACKBONE_FILES:
        shutil.copyfile(pinned / name, job.output / name)
    manifest = read_manifest(pinned)
    return Outcome("reused", manifest.step, manifest.fingerprints)
