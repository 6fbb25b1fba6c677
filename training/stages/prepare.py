"""Prepare: read the table, split it in time, and encode it for training."""

from txnflow.training.cluster.executors import executor
from txnflow.training.encoding.events import Selection, fit_attributes, fit_tokenizer, plan_context
from txnflow.training.encoding.labelling import count_periods, keeps_labels, label_columns, shortfalls
from txnflow.training.encoding.partitions import encode_events
from txnflow.training.encoding.ripeness import label_doubts, stray_events
from txnflow.training.encoding.tally import remember, with_signs
from txnflow.training.encoding.withholding import withhold
from txnflow.training.errors import DataError
from txnflow.training.features import prepared
from txnflow.training.features.attributes import ATTRIBUTES
from txnflow.training.features.passes import context_names, passes
from txnflow.training.features.periods import labels_as_of, plan_periods
from txnflow.training.features.standing import CONTEXT
from txnflow.training.features.usual import USUAL
from txnflow.training.sources.database import connect, one
from txnflow.training.sources.events import load_events
from txnflow.training.stages.pinning import adopt_pinned
from txnflow.training.store.job import Job, Outcome

_READING, _FITTING = 0.2, 0.3


def run(job: Job) -> Outcome:
    config, data, folder = job.config, job.config.data, job.output
    job.watcher.progress(0, 1, "reading")
    with connect(folder / ".scratch", config.runtime.memory_bytes, config.runtime.threads) as con:
        source = load_events(con, data, folder / "bad_rows.csv", copies=folder / prepared.JOINS)
        strays = stray_events(con, data)
        try:
            periods = plan_periods(data, config.split, source.first_time, source.last_time)
        except DataError as error:
            raise DataError(" ".join([*strays, str(error)])) from None
        as_of = labels_as_of(data, source.last_time)
        counts = count_periods(con, config, periods, as_of)
        if problems := shortfalls(counts, data.labelled):
            raise DataError(" ".join([*strays, *problems]))

        job.watcher.progress(_READING, 1, "fitting the tokenizer")
        if (withheld := withhold(con, config, periods)).entities:
            withheld.write(folder / prepared.WITHHELD)
        if "pinned" in job.inputs:
            tokenizer = adopt_pinned(job.inputs["pinned"], config, periods, folder)
        else:
            tokenizer = fit_tokenizer(con, data, config.features, periods.validation_start, "fittable")
        training = f"(FROM fittable WHERE time < {periods.validation_start})"
        if (attributes := fit_attributes(con, data.attribute_columns, config.features, training)).names:
            attributes.write(folder / ATTRIBUTES)
        if plan := plan_context(con, data, periods, training) if config.features.version > 1 else None:
            plan.write(folder / CONTEXT)
        context = passes(config, tokenizer, attributes, plan)
        entities = one(con, "SELECT count(*) FROM (SELECT DISTINCT entity FROM events)")[0]
        warnings = [*source.warnings, *strays, *label_doubts(con, data, source)]

        def on_progress(share: float) -> None:
            job.watcher.progress(_FITTING + (1 - _FITTING) * share, 1, "encoding", int(share * source.rows))

        labels = label_columns(config, periods, as_of)
        selection = Selection(periods.test_end, as_of, labels, keeps_labels(config), also_kept=())
        usual = remember(con, config, tokenizer, context, periods, as_of)
        with executor(config.runtime) as tasks:
            encode_events(con, config, tokenizer, context, folder, selection, tasks, on_progress, resumes=True)

    with_signs(usual, tokenizer, context, periods, folder).write(folder / USUAL)
    tokenizer.write(folder / prepared.TOKENIZER)
    periods.write(folder / prepared.PERIODS_FILE)
    prepared.PreparedSummary(
        rows=source.rows,
        skipped=source.skipped,
        entities=entities,
        integer_ids=source.integer_ids,
        as_of=as_of,
        periods=counts,
        context=context_names(context),
        sources=source.checksums,
        formats=source.formats,
        warnings=warnings,
    ).write(folder / prepared.SUMMARY)
    return Outcome(fingerprints={"tokenizer": tokenizer.fingerprint()}, warnings=warnings, sources=source.checksums)
