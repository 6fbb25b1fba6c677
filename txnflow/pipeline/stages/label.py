"""Label: make a target's examples, with their answers and their context.

It reads the ingested events, since answers lie beyond the events that prepare keeps.
"""

import pyarrow.parquet as pq

from txnflow.config.targets import data_for
from txnflow.data.database import Connection, connect, one
from txnflow.data.encoding.example_builder import TargetExampleBuilder
from txnflow.data.encoding.fitted_encoders import fit_attributes
from txnflow.data.encoding.histories import available_features, encode_cutoffs, encode_histories
from txnflow.data.ingested import copy_side_tables_and_bad_rows, load_view, view_folder
from txnflow.data.label_files import label_file_columns
from txnflow.data.shards import Shards
from txnflow.errors import DataError
from txnflow.features import prepared
from txnflow.features.attributes import AttributeEncoder
from txnflow.features.cutoff_aggregates import CutoffFeaturePlan, Histories, Transition, significant_transitions
from txnflow.features.cutoffs import EXAMPLES, TARGET_SPEC, TargetSpec
from txnflow.features.periods import DAY, Periods
from txnflow.features.spec import formula_versions
from txnflow.features.tokenizer import Tokenizer
from txnflow.prediction.outputs import OutputType
from txnflow.store.graph import INGEST
from txnflow.store.job import Job, Outcome

_CHOSEN_ON = 50_000
"""The most training examples that transitions are chosen on."""


def run(job: Job) -> Outcome:
    assert job.target
    config, name, folder, prepare = job.config, job.target, job.output, job.inputs["prepare"]
    target, tokenizer = config.targets[name].before_deciding(), Tokenizer.read(prepare / prepared.TOKENIZER)
    data, periods = data_for(config.data, name, target), Periods.read(prepare / prepared.PERIODS_FILE)
    job.reporter.progress(0, 1, "reading")
    with connect(folder / ".scratch", config.runtime.memory_bytes, config.runtime.threads) as con:
        view = load_view(con, job.inputs[INGEST], job.stage, config.data)
        copy_side_tables_and_bad_rows(view_folder(job.inputs[INGEST], job.stage), folder)
        job.reporter.progress(0.2, 1, "labelling")
        builder = TargetExampleBuilder(con, config, name, periods, view.examples)
        if builder.problems:
            raise DataError(builder.problems[0])
        latest, quiet = one(
            con,
            """SELECT max(cutoff), coalesce(max(cutoff - time), 0)
            FROM (SELECT DISTINCT cutoff FROM examples WHERE part < 2)
            ASOF LEFT JOIN (SELECT DISTINCT time FROM events) ON cutoff > time""",
        )
        plan = CutoffFeaturePlan(reach=max(latest - periods.start, DAY))
        histories = encode_histories(con, data, tokenizer, plan.reach, folder)
        plan.transitions = _transitions(con, tokenizer, histories, builder.output)
        training = Shards.of_table(con, "examples").select("FROM events WHERE part = 0")
        question = TargetSpec(
            name=name,
            target=target.model_copy(
                update={"labels": target.labels and target.labels.model_copy(update={"path": "-"})}
            ),
            kind=builder.output.kind,
            classes=builder.output.classes,
            metric=builder.output.metric,
            counts=builder.counts,
            plan=plan,
            columns=fit_attributes(training, label_file_columns(name, target), config.features),
            quiet=quiet,
            test_start=periods.test_start,
            formats=view.formats,
            file_formats=view.examples.formats if view.examples else {},
            file=view.checksums.get("examples", []),
            warnings=builder.warnings,
        )

        def on_progress(share: float) -> None:
            job.reporter.progress(0.5 + share / 2, 1, "summarising")

        attributes = AttributeEncoder.of(prepare)
        features = available_features(data, tokenizer, attributes, question)
        question.context = [feature.name for feature in features]
        question.formula_versions = formula_versions(features)
        encode_cutoffs(con, data, tokenizer, attributes, question, histories, folder, on_progress)
        as_read = con.sql("SELECT * EXCLUDE (number, who, part, label) FROM examples ORDER BY number").to_arrow_table()
        pq.write_table(as_read.combine_chunks(), folder / EXAMPLES)
    question.write(folder / TARGET_SPEC)
    return Outcome(fingerprints={"tokenizer": tokenizer.fingerprint()}, warnings=builder.warnings)


def _transitions(con: Connection, tokenizer: Tokenizer, histories: Histories, output: OutputType) -> list[Transition]:
    train = con.sql("SELECT number, label FROM examples WHERE part = 0 ORDER BY number").fetchnumpy()
    chosen, label = (values[:: 1 + len(values) // _CHOSEN_ON] for values in train.values())
    return significant_transitions(tokenizer, histories[chosen], output.correlates(label))
