"""Prometheus metrics. A label is only ever a served model's name or one of our own codes."""

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)

_SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256, 1024, 4096)


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        registry = self._registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"rnnserve_{name}", meaning, labels, registry=registry)

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            return Gauge(f"rnnserve_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(f"rnnserve_{name}", meaning, ["model"], buckets=buckets, registry=registry)

        self.requests = counter("requests", "Requests answered, by error code or ok.", "model", "code")
        self.latency = histogram("request_seconds", "From a request's last byte to its reply.", _SECONDS)
        self.queue_wait = histogram("queue_seconds", "From joining the queue to the first batch.", _SECONDS)
        self.batch_size = histogram("batch_sequences", "Sequences in each batch.", _SIZES)
        self.batches = counter("batches", "Batches run.", "model")
        self.sequences = counter("sequences", "Sequences run to their end.", "model")
        self.steps = counter("steps", "Steps run.", "model")
        self.queued = gauge("queued_requests", "Requests waiting or running.", "model")
        self.held_bytes = gauge("held_bytes", "Bytes held across all requests.")
        self.connections = gauge("connections", "Open connections.")
        self.open_streams = gauge("open_streams", "Open streams.", "kind")
        self.reloads = counter("reloads", "Reloads of a model, by outcome: ok or failed.", "outcome")
        self._by_outcome: dict[tuple[str, str], tuple[Counter, Histogram]] = {}

    def count_request(self, model: str, code: str, seconds: float) -> None:
        """`model` is empty unless the request was for one that is served."""
        children = self._by_outcome.get((model, code))
        if children is None:  # labels() costs more than the rest together
            children = self._by_outcome[model, code] = self.requests.labels(model, code), self.latency.labels(model)
        children[0].inc()
        children[1].observe(seconds)

    def render(self) -> bytes:
        return generate_latest(self._registry)
