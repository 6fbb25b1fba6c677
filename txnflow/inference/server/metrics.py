"""What `/metrics` tells Prometheus."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from txnflow.inference.server.engine import MAIN
from txnflow.inference.server.micro_batcher import Desk

_SECONDS = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)


class Metrics:
    def __init__(self, desk: Callable[[], Desk | None]) -> None:
        self.registry, self._desk = CollectorRegistry(), desk
        self._requests = Counter("txnflow_requests", "Requests answered.", ["route", "status"], registry=self.registry)
        self._seconds = Histogram(
            "txnflow_request_seconds",
            "From a request to its answer.",
            ["route"],
            registry=self.registry,
            buckets=_SECONDS,
        )
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def answered(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)

    def collect(self) -> Iterator[Metric]:
        if not (desk := self._desk()):
            return
        engine = desk.engine
        for name, meaning in {
            "events": "Events scored, repeats aside.",
            "alerts": "Events that were alerts.",
            "late_events": "Events that came late.",
            "repeated_events": "Events that got their first answer again.",
            "labels": "Labels that found their event.",
            "unknown_labels": "Labels that did not.",
        }.items():
            yield CounterMetricFamily(f"txnflow_{name}", meaning, engine.counts[name])
        yield GaugeMetricFamily("txnflow_waiting_events", "Events in the queue.", desk.waiting)
        yield GaugeMetricFamily("txnflow_events_in_memory", "Events held as history.", len(engine.served[MAIN].memory))
        yield GaugeMetricFamily("txnflow_troubles", "Troubles that /ready lists.", len(engine.troubles))
        models = GaugeMetricFamily("txnflow_model", "The models that serve.", labels=["role", "version", "key"])
        for role, served in list(engine.served.items()):
            models.add_metric([role, served.version, served.key], 1)
        yield models
