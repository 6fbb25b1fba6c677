"""Prepare: split the ingested events in time, and encode them for training."""

from txnflow.data.database import connect
from txnflow.data.distributed_query import DistributedQuery, distributed_queries
from txnflow.data.encoding.fitted_encoders import fit_aggregate_plan, fit_attributes, fit_tokenizer
from txnflow.data.encoding.label_maturity import label_warnings, refuse_immature_test, stray_event_warnings
from txnflow.data.encoding.label_times import count_periods, keeps_labels, label_columns, period_problems
from txnflow.data.encoding.partition_tasks import EncodingSpec
from txnflow.data.encoding.partitions import encode_events
from txnflow.data.encoding.profiling import profile_inputs
from txnflow.data.encoding.segments import EventSelection, sort_into_segments
from txnflow.data.encoding.withheld_events import withhold
from txnflow.data.ingested import SHARDS, EarlyTests, copy_side_tables_and_bad_rows, open_events
from txnflow.errors import DataError
from txnflow.features import prepared
from txnflow.features.aggregate_plan import AGGREGATE_PLAN
from txnflow.features.attributes import ATTRIBUTES
from txnflow.features.feature_groups import feature_groups, feature_names, feature_specs
from txnflow.features.input_profile import INPUT_PROFILE
from txnflow.features.periods import labels_as_of, plan_periods
from txnflow.features.spec import formula_versions
from txnflow.store.executors import executor
from txnflow.store.graph import INGEST
from txnflow.store.job import Job, Outcome


def run(job: Job) -> Outcome:
    runtime = job.config.runtime
    shards = job.inputs[INGEST].absolute() / SHARDS
    job.reporter.progress(0, 1, "reading")
    with (
        connect(job.output / ".scratch", runtime.memory_bytes, runtime.threads) as con,
        executor(runtime) as tasks,
        distributed_queries(con, tasks, job.output, others=job.output.parent, inputs=[shards]) as runner,
    ):
        return _prepare(job, runner)


def _prepare(job: Job, runner: DistributedQuery) -> Outcome:
    config = job.config
    data = config.data
    folder = job.output
    ingested = job.inputs[INGEST]
    source = open_events(runner.con, runner, ingested, data)
    copy_side_tables_and_bad_rows(ingested, folder)
    events = source.events
    unlabelled = events.unlabelled()
    stray_warnings = stray_event_warnings(unlabelled, data)
    try:
        periods = plan_periods(config, source.first_time, source.last_time)
    except DataError as error:
        raise DataError(" ".join([*stray_warnings, str(error)])) from None
    as_of = labels_as_of(data, source.last_time)
    refuse_immature_test(events, data, periods, as_of)
    counts = count_periods(events, config, periods, as_of)
    if problems := period_problems(counts, data.labelled):
        raise DataError(" ".join([*stray_warnings, *problems]))
    warnings = [*source.warnings, *stray_warnings, *label_warnings(data, source)]
    entities = unlabelled.count_distinct("entity")

    job.reporter.progress(0.2, 1, "fitting the tokenizer")
    withheld, fittable = withhold(unlabelled, EarlyTests.of(ingested).cutoffs, periods)
    if withheld.entities:
        withheld.write(folder / prepared.WITHHELD)
    training = fittable.between(end=periods.validation_start)
    if "pinned" in job.inputs:
        from txnflow.pipeline.stages.pinned_backbone import adopt_pinned  # it needs scipy, which is slow to import

        tokenizer = adopt_pinned(job.inputs["pinned"], config, periods, folder)
    else:
        tokenizer = fit_tokenizer(training, data, config.features)
    attributes = fit_attributes(training, data.attribute_columns, config.features)
    if attributes.names:
        attributes.write(folder / ATTRIBUTES)
    plan = fit_aggregate_plan(training, config, periods)
    plan.write(folder / AGGREGATE_PLAN)
    groups = feature_groups(config, tokenizer, attributes, plan)

    def on_progress(share: float) -> None:
        job.reporter.progress(0.4 + 0.6 * share, 1, "encoding", int(share * source.rows))

    job.reporter.progress(0.25, 1, "sorting")
    labels = label_columns(config, periods, as_of)
    selection = EventSelection(periods.test_end, as_of, labels, keeps_labels(config), extra_columns=())
    segments = sort_into_segments(events, data, tokenizer, selection)
    encoding = EncodingSpec(config, tokenizer, groups, selection, plan)
    checksums = encode_events(encoding, events, segments, folder, on_progress, resumes=True)
    profile = profile_inputs(encoding, events, segments, periods, folder)

    profile.write(folder / INPUT_PROFILE)
    tokenizer.write(folder / prepared.TOKENIZER)
    periods.write(folder / prepared.PERIODS_FILE)
    prepared.PreparedSummary(
        rows=source.rows,
        skipped=source.skipped,
        entities=entities,
        integer_ids=source.integer_ids,
        as_of=as_of,
        periods=counts,
        context=feature_names(groups),
        formula_versions=formula_versions(feature_specs(groups)),
        sources=source.checksums,
        formats=source.formats,
        warnings=warnings,
    ).write(folder / prepared.SUMMARY)
    return Outcome(fingerprints={"tokenizer": tokenizer.fingerprint()}, warnings=warnings, checksums=checksums)
