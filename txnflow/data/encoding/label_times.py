"""When each label becomes known, as SQL over the `events` table.

An event gets up to two labels: cleared, and fraud. Each is known strictly after its time. A fraud that a
label file reports late is first cleared, like any unlisted event, and only then a fraud.
"""

from txnflow.config import Config
from txnflow.data.shards import Shards
from txnflow.features.periods import DAY, PERIODS, Periods, microseconds, time_of
from txnflow.features.prepared import PeriodCounts
from txnflow.features.tokenizer import text_hash

DAY_OF_TIME = f"(time - (time % {DAY} + {DAY}) % {DAY}) // {DAY}"


def hash_sql(text: str) -> str:
    """The first 32 bits of the MD5 of a text. DuckDB's own `hash` may change between its releases."""
    return f"('0x' || substr(md5({text}), 1, 8))::UINTEGER"


def fraud_at(delay: int) -> str:
    return f"CASE WHEN label = 1 THEN greatest(time, coalesce(known_at, time + {delay})) END"


def cleared_at(delay: int) -> str:
    return f"CASE WHEN label = 0 OR known_at > time + {delay} THEN time + {delay} END"


def keeps_labels(config: Config) -> str:
    """Whether the event's entity is within `split.label_share`. A smaller share is a subset of a larger one."""
    if config.split.label_share == 1:
        return "true"
    entity_hash = hash_sql(f"'{config.seed}:' || entity")
    return f"{entity_hash} < {int(config.split.label_share * 2**32)}"


def is_keeping_labels(config: Config, entity: str) -> bool:
    """`keeps_labels`, for one entity."""
    return text_hash(f"{config.seed}:{entity}") < int(config.split.label_share * 2**32)


def label_known_at(config: Config, time: int) -> str:
    delay = microseconds(config.data.label_delay)
    return f"CASE WHEN {fraud_at(delay)} < {time} THEN 1 WHEN {cleared_at(delay)} < {time} THEN 0 END::TINYINT"


def label_columns(config: Config, periods: Periods, as_of: int) -> str:
    """A select list of `label`, as known at `as_of`, and `target`, which is what may be fitted on."""
    first = config.split.labels_from
    start = periods.start if first is None else time_of(first, config.data.time_unit, "split.labels_from")
    fitted = f"time >= {start} AND time < {periods.validation_end} AND {keeps_labels(config)}"
    target = f"CASE WHEN {fitted} THEN {label_known_at(config, min(as_of, periods.test_start))} END"
    return f"{label_known_at(config, as_of)} AS label, {target} AS target"


def count_periods(events: Shards, config: Config, periods: Periods, as_of: int) -> dict[str, PeriodCounts]:
    counts = {}
    for period in PERIODS:
        column = "label" if period == "test" else "target"
        by_shard = events.between(*periods.bounds(period)).map(
            f"""SELECT count(*) AS events, count(*) FILTER ({column} = 1) AS positives, count({column}) AS labelled
            FROM (SELECT {label_columns(config, periods, as_of)} FROM events)"""
        )
        [(total, positives, labelled)] = events.con.sql(f"SELECT sum(COLUMNS(*)) FROM {by_shard}").fetchall()
        counts[period] = PeriodCounts(events=total, positives=positives, unlabelled=total - labelled)
    return counts


def period_problems(counts: dict[str, PeriodCounts], labelled: bool = True) -> list[str]:
    """Why nothing can be trained on these periods: an error for `run`, a warning for `check`."""
    problems = []
    for period, word in (("train", "training"), ("validation", "validation")):
        count = counts[period]
        if count.events < 2:
            problems.append(f"The {word} period has too few events ({count.events}). Move split or bring more data.")
        elif labelled and count.positives in (0, count.events - count.unlabelled):
            lacking = "negatives" if count.positives else "positives"
            problems.append(
                f"The {word} period has no {lacking} among its {count.events:,} events "
                f"({count.unlabelled:,} of them unlabelled). Move split so that it has some, check "
                "data.label_values, or leave out the labels to pretrain only."
            )
    return problems
