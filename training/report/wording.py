"""How arms, metrics, numbers and times are written for people."""

from txnflow.training.evaluation.results import Estimate
from txnflow.training.features.periods import show_time

NOTHING = "–"
ARM_NAMES = {"finetuned": "the network", "gbdt": "the LightGBM baseline", "fused": "the fused model"}


def number(value: float | None, digits: int = 3) -> str:
    return NOTHING if value is None else f"{value:z,.{digits}f}".replace("-", "−")


def signed(value: float | None, digits: int = 3) -> str:
    return NOTHING if value is None else f"{value:+z.{digits}f}".replace("-", "−")


def percent(share: float | None) -> str:
    if share is None:
        return NOTHING
    return f"{share:.1%}" if share >= 0.01 or share == 0 else f"{100 * share:#.2g}%"


def count(value: float, one: str = "", many: str = "") -> str:
    """`count(2, "fraud")` is "2 frauds"."""
    return f"{value:,.15g} {one if value == 1 else many or (one and one + 's')}".strip()


def difference(found: Estimate) -> str:
    interval = f" (95% interval {signed(found.low)} to {signed(found.high)})" if found.interval else ""
    return signed(found.value) + interval


def moment(time: int, unit: int | None) -> str:
    shown = show_time(time, unit)
    if isinstance(shown, str):
        return shown[:16].replace("T", " ").removesuffix(" 00:00")
    return str(round(shown, 2))


def metric_row(metric: str) -> tuple[str, str]:
    """A metric's title, and how it is written: `percent`, `small` or `number`."""
    kind, _, setting = metric.rpartition("_")
    if kind in ("recall_at_fpr", "money_at_fpr"):
        what = "Frauds" if kind == "recall_at_fpr" else "Money"
        return f"{what} caught at {100 * float(setting):g}% false positives", "percent"
    if kind == "entity_precision_at":
        return f"Entity precision at {setting} a day", "percent"
    return {
        "average_precision": ("Average precision", "number"),
        "roc_auc": ("ROC AUC", "number"),
        "precision": ("Precision at the threshold", "percent"),
        "recall": ("Recall at the threshold", "percent"),
        "alert_rate": ("Events flagged at the threshold", "percent"),
        "brier": ("Brier score (lower is better)", "small"),
        "expected_per_fraud": ("Frauds expected per fraud seen", "number"),
    }[metric]


def figure(value: float | None, style: str) -> str:
    return percent(value) if style == "percent" else number(value, 5 if style == "small" else 3)
