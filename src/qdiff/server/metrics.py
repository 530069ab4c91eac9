"""What /metrics shows, in Prometheus's format."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from qdiff.engine.scheduler import Scheduler
from qdiff.server.admission import Admission

SECONDS = [mantissa * 10.0**power for power in range(-2, 3) for mantissa in (1, 2.5, 5)]


class Metrics(Collector):
    def __init__(self, scheduler: Scheduler, admission: Admission) -> None:
        self._scheduler, self._admission = scheduler, admission
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(self)
        self.requests = Counter(
            "qdiff_requests", "Requests that ended", ["route", "status"], registry=registry
        )
        self.tokens = Counter("qdiff_tokens", "Tokens of those", ["kind"], registry=registry)
        self.first_token = Histogram(
            "qdiff_first_token_seconds",
            "From a request's start",
            buckets=SECONDS,
            registry=registry,
        )

    def count_tokens(self, counts: tuple[int, int, int]) -> None:
        for kind, count in zip(("prompt", "cached", "generated"), counts, strict=True):
            self.tokens.labels(kind).inc(count)

    def collect(self) -> Iterator[Metric]:
        scheduler, pages = self._scheduler, self._scheduler.cache.pages
        yield GaugeMetricFamily("qdiff_queue", "Choices that run or wait", self._admission.places)
        yield GaugeMetricFamily("qdiff_pages_held", "Pages of running sequences", pages.held)
        yield GaugeMetricFamily("qdiff_pages_cached", "Pages kept as prefixes", len(pages.cached))
        yield GaugeMetricFamily(
            "qdiff_pages_limit", "Pages that the KV cache may have", pages.limit
        )
        yield CounterMetricFamily("qdiff_steps", "Steps of the scheduler", scheduler.steps)
        yield CounterMetricFamily(
            "qdiff_preemptions", "Sequences that gave up their pages", scheduler.preemptions
        )
