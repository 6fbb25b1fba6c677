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
    tokenizer = Tokenizer.read(pinned / TOKENIZER)
    data = config.data
    numbers = [field.name for field in tokenizer.number_columns]
    amount_columns = 0 if tokenizer.amount_unit is None else 1
    for setting, pinned_names, configured in (
        ("data.amount", numbers[:amount_columns], [data.amount] if data.amount else []),
        ("data.quantity with data.exchange_rate", tokenizer.numbers[0].factors, data.amount_multipliers),
        ("data.numeric", numbers[amount_columns:], data.numeric),
        ("data.categorical", [field.name for field in tokenizer.categories], data.categorical),
        ("data.text", [field.name for field in tokenizer.texts], data.text),
    ):
        if [name.strip().casefold() for name in pinned_names] != [name.strip().casefold() for name in configured]:
            raise MismatchError(
                f"pretrain.from: {setting} is {configured} here, but the backbone was pretrained on {pinned_names}. "
                "Name the same columns in the same order and any new ones under data.attributes, or pretrain anew "
                "without pretrain.from."
            )
    check_fingerprints(pinned, manifest.fingerprints, fingerprints(config.model, tokenizer))
    spec = NetworkSpec.read(pinned / NETWORK)
    if config.model.position == "visit" and not spec.visits:
        raise MismatchError(
            "pretrain.from: model.position is visit here, but the backbone was pretrained on events. Set it to auto, "
            "or pretrain anew without pretrain.from."
        )
    # A backbone that has seen the future of a test example would leak it.
    problem = f"pretrain.from: the backbone saw events up to {show_time(spec.seen_until, data.time_unit)}"
    if spec.seen_until > periods.test_start:
        raise MismatchError(
            f"{problem}, which is in the test period: split.test_start is "
            f"{show_time(periods.test_start, data.time_unit)}. Move the test later, or pin an older backbone."
        )
    withheld = WithheldEvents.of(prepared)
    first = min(withheld.since, default=spec.seen_until)
    if first < spec.seen_until and withheld.digest != spec.withheld:
        raise MismatchError(
            f"{problem}, and a label file has a test example whose future begins at "
            f"{show_time(first, data.time_unit)}. Pin an older backbone, or pretrain anew, which skips those events."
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
