"""Label, for a target with an `event_label`: choose the labelled events, and add what earlier labels say of each."""

from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from txnflow.data.database import Connection, connect, one
from txnflow.data.encoding.example_builder import TargetExampleBuilder
from txnflow.data.event_labels import read_keyed_events, read_known_labels
from txnflow.data.ingested import copy_side_tables_and_bad_rows, load_view, view_folder
from txnflow.errors import DataError
from txnflow.evaluation.events import read_rows
from txnflow.features import prepared
from txnflow.features.cutoffs import EXAMPLES, TARGET_SPEC
from txnflow.features.event_targets import EventTargetEncoder, EventTargetSpec, LabelledEvents
from txnflow.features.feature_groups import feature_specs, prepared_groups
from txnflow.features.linear_model import fit_over_time
from txnflow.features.metadata import FEATURE_METADATA, TYPICAL_SAMPLE_SIZE, FeatureMetadata
from txnflow.features.ngrams import distinct_texts
from txnflow.features.periods import Periods
from txnflow.features.short_list import ShortList
from txnflow.features.spec import formula_versions
from txnflow.features.token_bags import token_bags
from txnflow.features.tokenizer import Tokenizer
from txnflow.prediction.anchors import EventInputs, EventTargetInputs
from txnflow.store.graph import INGEST
from txnflow.store.job import Job, Outcome
from txnflow.store.task_cache import link


def run(job: Job) -> Outcome:
    assert job.target
    config = job.config
    folder = job.inputs["prepare"]
    tokenizer = Tokenizer.read(folder / prepared.TOKENIZER)
    periods = Periods.read(folder / prepared.PERIODS_FILE)
    inputs = EventInputs.open(folder)
    job.reporter.progress(0, 1, "reading")
    with connect(job.output / ".scratch", config.runtime.memory_bytes, config.runtime.threads) as con:
        view = load_view(con, job.inputs[INGEST], job.stage, config.data)
        copy_side_tables_and_bad_rows(view_folder(job.inputs[INGEST], job.stage), job.output)
        builder = TargetExampleBuilder(con, config, job.target, periods, view.event_labels)
        if builder.problems:
            raise DataError(builder.problems[0])
        every_row = np.arange(len(inputs.sequences))
        con.register("prepared", read_rows(folder, every_row, ["id"]).append_column("row", pa.array(every_row)))
        con.execute("CREATE TABLE labelled AS FROM examples JOIN prepared USING (id)")
        examples = con.sql("SELECT row, part, label FROM labelled ORDER BY row").fetchnumpy()
        spec = _new_spec(con, builder, view.formats, examples["label"][examples["part"] == 0])
        as_read = con.sql("SELECT id, entity, cutoff, answer FROM labelled ORDER BY row").to_arrow_table()
        in_order = "SELECT events.* FROM events JOIN labelled USING (id) ORDER BY row"
        events = read_keyed_events(con, in_order, config, tokenizer)
        labels = read_known_labels(con, "events", config, tokenizer, spec.target, spec.classes)
    if prepared.PreparedSummary.read(folder / prepared.SUMMARY).integer_ids:
        as_read = as_read.set_column(0, "id", as_read["id"].cast(pa.int64()))
    pq.write_table(as_read.combine_chunks(), job.output / EXAMPLES)

    encoder = EventTargetEncoder(spec, config.data, tokenizer, feature_specs(prepared_groups(config, folder)))
    if spec.classes:
        spec.short_list = ShortList.of(np.array(spec.typical), len(encoder.statistics))
    features = [feature for feature in encoder.available if not feature.reads_frauds]
    spec.context = [feature.name for feature in features]
    spec.formula_versions = formula_versions(features)
    spec.write(job.output / TARGET_SPEC)

    rows = examples["row"]
    bags = partial(token_bags, tokenizer, inputs.sequences)
    label = spec.scaled(examples["label"])
    typical = spec.scaled(np.array(spec.typical))
    ngrams = inputs.sequences.ngrams
    texts = rows if ngrams is None else distinct_texts(ngrams[rows])[1]
    blocks = fit_over_time(
        lambda chosen: bags(rows[chosen]), label, typical, events.time, examples["part"], spec.delay, texts
    )
    labelled = LabelledEvents.create(job.output, inputs.sequences, inputs.examples, examples, len(features))
    histories = encoder.histories(labels)
    done = 0
    for block, linear_model in blocks:
        for chosen in encoder.chunks(block):
            shared = inputs.examples.context[rows[chosen]]
            predicted = linear_model.predict(bags(rows[chosen]))
            labelled.context[chosen] = encoder.encode(shared, histories, events[chosen], predicted)
            done += len(chosen)
            job.reporter.progress(done, len(rows), "summarising")
    linear_model.write(job.output)
    link(folder / prepared.SEQUENCES, job.output / prepared.SEQUENCES)

    train = labelled.of_part("train")
    sample = EventTargetInputs.open(job.output).features(train[:: 1 + len(train) // TYPICAL_SAMPLE_SIZE])
    metadata = FeatureMetadata.of(encoder.table, spec.short_list.levelled(sample) if spec.short_list else sample)
    metadata.write(job.output / FEATURE_METADATA)
    return Outcome(fingerprints={"tokenizer": tokenizer.fingerprint()}, warnings=builder.warnings)


def _new_spec(
    con: Connection, builder: TargetExampleBuilder, formats: dict[str, str], train_label: np.ndarray
) -> EventTargetSpec:
    """As yet without its features."""
    output = builder.output
    settled = {"kind": output.kind, "label_delay": builder.label_delay}
    (labelled_share,) = one(
        con, "SELECT count(value) / count(*) FROM events WHERE time < ?", [builder.periods.validation_start]
    )
    return EventTargetSpec(
        name=builder.name,
        target=builder.target.before_deciding().model_copy(update=settled),
        kind=output.kind,
        classes=output.classes,
        metric=output.metric,
        one_signed_mean=output.one_signed_mean,
        counts=builder.counts,
        test_start=builder.periods.test_start,
        formats=formats,
        warnings=builder.warnings,
        typical=np.atleast_1d(output.typical(train_label)).tolist(),
        unit=np.abs(train_label).mean() or 1,
        labelled_share=labelled_share,
    )
