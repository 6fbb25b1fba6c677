"""Prepare: split the ingested events in time, and encode them for training."""

from txnflow.data.database import connect
from txnflow.data.distributed_query import DistributedQuery, distributed_queries
from txnflow.data.encoding.fitted_encoders import fit_aggregate_plan, fit_attributes, fit_tokenizer
from txnflow.data.encoding.label_maturity import label_warnings, stray_event_warnings
from txnflow.data.encoding.label_times import count_periods, keeps_labels, label_columns, period_problems
from txnflow.data.encoding.partition_tasks import EncodingSpec
from txnflow.data.encoding.partitions import encode_events
from txnflow.data.encoding.profiling import profile_inputs
from txnflow.data.encoding.segments import EventSelection, as_shards, sort_into_segments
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
from txnflow.pipeline.stages.pinned_backbone import adopt_pinned
from txnflow.store.executors import executor
from txnflow.store.graph import INGEST
from txnflow.store.job import Job, Outcome

_READING, _FITTING, _SORTING = 0.2, 0.25, 0.4


def run(job: Job) -> Outcome:
    runtime, folder = job.config.runtime, job.output
    shards = job.inputs[INGEST].absolute() / SHARDS
    job.reporter.progress(0, 1, "reading")
    with (
        connect(folder / ".scratch", runtime.memory_bytes, runtime.threads) as con,
        executor(runtime) as tasks,
        distributed_queries(con, tasks, folder, others=folder.parent, inputs=[shards]) as runner,
    ):
        return _prepare(job, runner)


def _prepare(job: Job, runner: DistributedQuery) -> Outcome:
    config, data, folder = job.config, job.config.data, job.output
    ingested = job.inputs[INGEST]
    source = open_events(runner.con, runner, ingested, data)
    copy_side_tables_and_bad_rows(ingested, folder)
    events, unlabelled = source.events, source.events.unlabelled()
    strays = stray_event_warnings(unlabelled, data)
    try:
        periods = plan_periods(data, config.split, source.first_time, source.last_time)
    except DataError as error:
        raise DataError(" ".join([*strays, str(error)])) from None
    as_of = labels_as_of(data, source.last_time)
    counts = count_periods(events, config, periods, as_of)
    if problems := period_problems(counts, data.labelled):
        raise DataError(" ".join([*strays, *problems]))
    warnings, entities = [*source.warnings, *strays, *label_warnings(data, source)], unlabelled.count_distinct("entity")

    job.reporter.progress(_READING, 1, "fitting the tokenizer")
    withheld, fittable = withhold(unlabelled, EarlyTests.of(ingested).cutoffs, periods)
    if withheld.entities:
        withheld.write(folder / prepared.WITHHELD)
    training = fittable.between(end=periods.validation_start)
    if "pinned" in job.inputs:
        tokenizer = adopt_pinned(job.inputs["pinned"], config, periods, folder)
    else:
        tokenizer = fit_tokenizer(training, data, config.features)
    if (attributes := fit_attributes(training, data.attribute_columns, config.features)).names:
        attributes.write(folder / ATTRIBUTES)
    plan = fit_aggregate_plan(training, config, periods)
    plan.write(folder / AGGREGATE_PLAN)
    context = feature_groups(config, tokenizer, attributes, plan)

    def on_progress(share: float) -> None:
        job.reporter.progress(_SORTING + (1 - _SORTING) * share, 1, "encoding", int(share * source.rows))

    job.reporter.progress(_FITTING, 1, "sorting")
    labels = label_columns(config, periods, as_of)
    selection = EventSelection(periods.test_end, as_of, labels, keeps_labels(config), also_kept=())
    segments = sort_into_segments(events, data, tokenizer, selection)
    encoding = EncodingSpec(config, tokenizer, context, selection, plan)
    checksums = encode_events(encoding, events, segments, folder, on_progress, resumes=True)
    profile = profile_inputs(events, as_shards(events, segments), config, tokenizer, context, periods, as_of, folder)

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
        context=feature_names(context),
        formula_versions=formula_versions(feature_specs(context)),
        sources=source.checksums,
        formats=source.formats,
        warnings=warnings,
    ).write(folder / prepared.SUMMARY)
    fingerprints = {"tokenizer": tokenizer.fingerprint()}
    return Outcome(fingerprints=fingerprints, warnings=warnings, checksums=checksums)
