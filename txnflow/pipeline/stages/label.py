"""Label: build a target's examples, with their labels and their point-in-time features.

It reads the ingested events, since a label may depend on later events than those that prepare keeps.
"""

import pyarrow.parquet as pq

from txnflow.config.targets import data_for
from txnflow.data.database import Connection, connect, one
from txnflow.data.encoding.example_builder import TargetExampleBuilder
from txnflow.data.encoding.fitted_encoders import fit_attributes
from txnflow.data.encoding.histories import available_features, encode_cutoffs, encode_histories
from txnflow.data.ingested import copy_side_tables_and_bad_rows, load_view, view_folder
from txnflow.data.label_files import label_file_columns
from txnflow.data.parsing.text import space_format
from txnflow.data.shards import Shards
from txnflow.errors import DataError
from txnflow.features import prepared
from txnflow.features.attributes import AttributeEncoder
from txnflow.features.cutoff_aggregates import (
    LONGEST_HISTORY,
    CutoffFeaturePlan,
    Transition,
    significant_transitions,
)
from txnflow.features.cutoff_candidates import MOST_CLASSES_WITH_OWN_TREES, fit_candidates
from txnflow.features.cutoff_histories import Histories
from txnflow.features.cutoffs import EXAMPLES, TARGET_SPEC, TargetSpec
from txnflow.features.item_factors import fit_item_factors, write_item_factors
from txnflow.features.lifetime import LifetimeModel
from txnflow.features.periods import DAY, Periods, microseconds
from txnflow.features.spec import formula_versions
from txnflow.features.tokenizer import Tokenizer
from txnflow.prediction.outputs import OutputType
from txnflow.store.graph import INGEST
from txnflow.store.job import Job, Outcome

_MAX_TRANSITION_EXAMPLES = 50_000
"""Transition features are selected on at most this many training examples."""
_MAX_FITTED_ENTITIES = 20_000
_USUAL_HORIZON = 30 * DAY
"""For the expected activity of a target that has no horizon of its own."""


def run(job: Job) -> Outcome:
    assert job.target
    config = job.config
    target = config.targets[job.target].before_deciding()
    data = data_for(config.data, job.target, target)
    tokenizer = Tokenizer.read(job.inputs["prepare"] / prepared.TOKENIZER)
    periods = Periods.read(job.inputs["prepare"] / prepared.PERIODS_FILE)
    job.reporter.progress(0, 1, "reading")
    with connect(job.output / ".scratch", config.runtime.memory_bytes, config.runtime.threads) as con:
        view = load_view(con, job.inputs[INGEST], job.stage, config.data)
        copy_side_tables_and_bad_rows(view_folder(job.inputs[INGEST], job.stage), job.output)
        job.reporter.progress(0.2, 1, "labelling")
        builder = TargetExampleBuilder(con, config, job.target, periods, view.examples)
        if builder.problems:
            raise DataError(builder.problems[0])
        histories = encode_histories(con, data, tokenizer, LONGEST_HISTORY, job.output)
        entities = _latest_training_examples(con, histories)
        horizon = microseconds(target.horizon) if target.horizon else _USUAL_HORIZON
        median_cutoff, last_cutoff, first_test_cutoff = one(
            con,
            """SELECT quantile_disc(cutoff, 0.5) FILTER (part = 0), max(cutoff) FILTER (part < 2),
                min(cutoff) FILTER (part = 2) FROM examples""",
        )
        plan = CutoffFeaturePlan(
            reach=LONGEST_HISTORY,
            fitted_history=max(last_cutoff - periods.start, DAY),
            typical_history=max(median_cutoff - periods.start, DAY),
            transitions=_transitions(con, tokenizer, histories, builder.output),
            lifetime=LifetimeModel.fit(entities, horizon / DAY),
        )
        factors = fit_item_factors(tokenizer, entities)
        write_item_factors(factors, job.output)
        training = Shards.of_table(con, "examples").select("FROM events WHERE part = 0")
        label_file = target.labels.model_copy(update={"path": "-"}) if target.labels else None
        spec = TargetSpec(
            name=job.target,
            target=target.model_copy(update={"labels": label_file}),
            kind=builder.output.kind,
            classes=builder.output.classes,
            metric=builder.output.metric,
            one_signed_mean=builder.output.one_signed_mean,
            counts=builder.counts,
            plan=plan,
            columns=fit_attributes(training, label_file_columns(job.target, target), config.features),
            quiet=_longest_silence(con),
            test_start=periods.test_start,
            tested_history=max(first_test_cutoff - periods.start, plan.longest_window),
            formats=view.formats,
            file_formats=view.examples.formats if view.examples else space_format(view.formats),
            file=view.checksums.get("examples", []),
            warnings=builder.warnings,
        )

        def on_progress(share: float) -> None:
            job.reporter.progress(0.5 + share / 2, 1, "summarising")

        attributes = AttributeEncoder.of(job.inputs["prepare"])
        features = available_features(data, tokenizer, attributes, spec, factors)
        spec.context = [feature.name for feature in features]
        spec.formula_versions = formula_versions(features)
        encode_cutoffs(con, data, tokenizer, attributes, spec, factors, histories, job.output, on_progress)
        if builder.output.width > MOST_CLASSES_WITH_OWN_TREES:
            prior = builder.output.typical(builder.training_labels())
            spec.short_list = fit_candidates(job.output, tokenizer, prior)
        examples = con.sql("SELECT * EXCLUDE (number, who, part, label) FROM examples ORDER BY number").to_arrow_table()
        pq.write_table(examples.combine_chunks(), job.output / EXAMPLES)
    spec.write(job.output / TARGET_SPEC)
    return Outcome(fingerprints={"tokenizer": tokenizer.fingerprint()}, warnings=builder.warnings)


def _longest_silence(con: Connection) -> int:
    query = """SELECT coalesce(max(cutoff - time), 0) FROM (SELECT DISTINCT cutoff FROM examples WHERE part < 2)
        ASOF LEFT JOIN (SELECT DISTINCT time FROM events) ON cutoff > time"""
    return int(one(con, query)[0])


def _latest_training_examples(con: Connection, histories: Histories) -> Histories:
    """One for each of a sample of the entities."""
    latest = con.sql("SELECT max(number) AS number FROM examples WHERE part = 0 GROUP BY who ORDER BY who")
    numbers = latest.fetchnumpy()["number"]
    return histories[numbers[:: 1 + len(numbers) // _MAX_FITTED_ENTITIES]]


def _transitions(con: Connection, tokenizer: Tokenizer, histories: Histories, output: OutputType) -> list[Transition]:
    train = con.sql("SELECT number, label FROM examples WHERE part = 0 ORDER BY number").fetchnumpy()
    stride = 1 + len(train["number"]) // _MAX_TRANSITION_EXAMPLES
    correlates = output.correlates(train["label"][::stride])
    return significant_transitions(tokenizer, histories[train["number"][::stride]], correlates)
