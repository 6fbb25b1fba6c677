"""The Prometheus metrics of `/metrics`."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from txnflow.inference.server.engine import MAIN
from txnflow.inference.server.micro_batcher import MicroBatcher

_BUCKETS = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)
_ENGINE_COUNTERS = {
    "events": "Events scored, not counting repeats.",
    "alerts": "Events that were alerts.",
    "late_events": "Events that came late.",
    "repeated_events": "Events that got their first answer again.",
    "filtered_events": "Events that data.where left out.",
    "labels": "Labels whose event was known.",
    "unknown_labels": "Labels whose event was unknown.",
}


class ServerMetrics:
    def __init__(self, current_batcher: Callable[[], MicroBatcher | None]) -> None:
        self._current_batcher = current_batcher
        self.registry = registry = CollectorRegistry()
        self._requests = Counter("txnflow_requests", "Requests answered.", ["route", "status"], registry=registry)
        self._latency = Histogram(
            "txnflow_request_seconds", "From a request to its answer.", ["route"], registry=registry, buckets=_BUCKETS
        )
        ProcessCollector(registry=registry)
        registry.register(self)

    def record_request(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._latency.labels(route).observe(seconds)

    def collect(self) -> Iterator[Metric]:
        batcher = self._current_batcher()
        if not batcher:
            return
        engine = batcher.engine
        for name, description in _ENGINE_COUNTERS.items():
            yield CounterMetricFamily(f"txnflow_{name}", description, engine.counts[name])
        yield GaugeMetricFamily("txnflow_waiting_events", "Events in the queue.", batcher.queued_events)
        yield GaugeMetricFamily("txnflow_events_in_memory", "Events of history.", len(engine.models[MAIN].features))
        yield GaugeMetricFamily("txnflow_troubles", "Problems that /ready lists.", len(engine.troubles))
        models = GaugeMetricFamily("txnflow_model", "The models that serve.", labels=["role", "version", "key"])
        for role, served in list(engine.models.items()):
            models.add_metric([role, served.version, served.key], 1)
        yield models
