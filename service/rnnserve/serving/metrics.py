"""Prometheus metrics. A label is only ever a served model's name or one of our own codes."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from copy import copy
from itertools import accumulate, chain
from types import SimpleNamespace
from typing import cast

from prometheus_client import (
    CollectorRegistry,
    Gauge,
    Metric,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample
from prometheus_client.utils import floatToGoString

_SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256, 1024, 4096)
_OF_THE_PARENT = ("process_start_time_seconds", "process_max_fds")


class Distribution:
    __slots__ = ("_bounds", "_counts", "total")

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self.total += value

    def observe_all(self, values: list[float]) -> None:
        """Of many values, which fall into few buckets."""
        values.sort()
        self.total += sum(values)
        start = 0
        while start < len(values):
            bucket = bisect_left(self._bounds, values[start])
            end = bisect_right(values, self._bounds[bucket]) if bucket < len(self._bounds) else len(values)
            self._counts[bucket] += end - start
            start = end

    def buckets(self) -> list[tuple[str, float]]:
        names = map(floatToGoString, (*self._bounds, float("inf")))
        return list(zip(names, accumulate(self._counts), strict=True))


class Traffic:
    """One model's counts. Only the event loop touches them, so they can skip the locks of the library's metrics."""

    def __init__(self) -> None:
        self.requests: defaultdict[str, int] = defaultdict(int)  # by code
        self.request_seconds = Distribution(_SECONDS)
        self.queue_seconds = Distribution(_SECONDS)
        self.batch_sequences = Distribution(_SIZES)
        self.batches = self.sequences = self.steps = 0


_COUNTS = {"batches": "Batches run.", "sequences": "Sequences run to their end.", "steps": "Steps run."}
_DISTRIBUTIONS = {
    "request_seconds": "From a request's last byte to its reply.",
    "queue_seconds": "From joining the queue to the first batch.",
    "batch_sequences": "Sequences in each batch.",
}


class Metrics(Collector):
    def __init__(self) -> None:
        self.traffic: defaultdict[str, Traffic] = defaultdict(Traffic)  # by model
        registry = self._registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            return Gauge(f"rnnserve_{name}", meaning, labels, registry=registry)

        self.queued = gauge("queued_requests", "Requests waiting or running.", "model")
        self.held_bytes = gauge("held_bytes", "Bytes held across all requests.")
        self.stream_bytes = gauge("stream_bytes", "Bytes counted for streams in memory.")
        self.connections = gauge("connections", "Open connections.")
        self.open_streams = gauge("open_streams", "Open streams.", "kind")
        self.reloads = {"ok": 0, "failed": 0}  # a series that appears at 1 shows no increase

    def count_request(self, model: str, code: str, seconds: float) -> None:
        """`model` is empty unless the request was for one that is served."""
        traffic = self.traffic[model]
        traffic.requests[code] += 1
        traffic.request_seconds.observe(seconds)

    def collect(self) -> Iterator[Metric]:
        models = list(self.traffic.items())  # a load adds to it from another thread
        requests = CounterMetricFamily("rnnserve_requests", "Requests, by error code or ok.", labels=["model", "code"])
        for model, traffic in models:
            for code, count in traffic.requests.items():
                requests.add_metric([model, code], count)
        yield requests
        reloads = CounterMetricFamily("rnnserve_reloads", "Reloads of a model: ok or failed.", labels=["outcome"])
        for outcome, count in self.reloads.items():
            reloads.add_metric([outcome], count)
        yield reloads
        for name, meaning in _COUNTS.items():
            counter = CounterMetricFamily(f"rnnserve_{name}", meaning, labels=["model"])
            for model, traffic in models:
                if model:
                    counter.add_metric([model], getattr(traffic, name))
            yield counter
        for name, meaning in _DISTRIBUTIONS.items():
            histogram = HistogramMetricFamily(f"rnnserve_{name}", meaning, labels=["model"])
            for model, traffic in models:
                if model or name == "request_seconds":
                    distribution = getattr(traffic, name)
                    histogram.add_metric([model], distribution.buckets(), distribution.total)
            yield histogram

    def families(self) -> list[Metric]:
        return list(self._registry.collect())


def summed(*parts: list[Metric]) -> list[Metric]:
    """Of several processes, the parent first."""
    families: dict[str, tuple[Metric, dict[object, Sample]]] = {}
    for family in chain(*parts):
        samples = families.setdefault(family.name, (copy(family), {}))[1]
        for sample in family.samples:
            key = (sample.name, *sample.labels.values())
            if key not in samples:
                samples[key] = sample
            elif family.name not in _OF_THE_PARENT:
                samples[key] = sample._replace(value=samples[key].value + sample.value)
    for family, samples in families.values():
        family.samples = list(samples.values())
    return [family for family, _ in families.values()]


def render(families: list[Metric]) -> bytes:
    return generate_latest(cast(CollectorRegistry, SimpleNamespace(collect=lambda: families)))
