"""Prometheus metrics. Requests only add to plain numbers; a scrape turns those into text."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from tokenlane.chat.renderer import store_of
from tokenlane.pool.pool import pending_jobs
from tokenlane.service.service import Service

_BUCKETS = (0.00025, 0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 60.0)


class Metrics(Collector):
    """Only the event loop's thread touches it."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self.in_flight = 0
        self.prompt_tokens = 0
        self._requests: Counter[tuple[str, int, int]] = Counter()
        self._seconds: dict[str, float] = {}

    def observe(self, path: str, status: int, seconds: float) -> None:
        self._requests[path, status, bisect_left(_BUCKETS, seconds)] += 1
        self._seconds[path] = self._seconds.get(path, 0.0) + seconds

    def text(self) -> bytes:
        registry = CollectorRegistry()
        registry.register(self)
        return generate_latest(registry)

    def collect(self) -> Iterator[Metric]:
        yield from self._of_requests()
        for name, meaning, value in self._counters():
            yield CounterMetricFamily(f"tokenlane_{name}", meaning, value)
        for name, meaning, value in self._gauges():
            yield GaugeMetricFamily(f"tokenlane_{name}", meaning, value)

    def _counters(self) -> Iterator[tuple[str, str, int]]:
        service = self._service
        yield "prompt_tokens", "Ids in all prompts.", self.prompt_tokens
        if service.engine:
            yield "generated_tokens", "Ids in all replies.", service.counts.generated_tokens
            yield (
                "engine_failures",
                "Replies that the engine failed.",
                service.counts.engine_failures,
            )
        if service.tokenizer:
            store = store_of(service.renderer)
            yield "segment_cache_hits", "Segments found in the cache.", store.hits
            yield "segment_cache_misses", "Segments that had to be encoded.", store.misses

    def _gauges(self) -> Iterator[tuple[str, str, int]]:
        service = self._service
        yield "requests_in_flight", "Requests being served, this one aside.", self.in_flight - 1
        if service.engine:
            yield "generations_in_flight", "Replies being generated.", service.counts.generating
        if service.tokenizer:
            cache = store_of(service.renderer).cache
            yield "pool_pending", "Jobs running or waiting.", pending_jobs(service.pool)
            yield "segment_cache_bytes", "Size of the cache.", cache.bytes if cache else 0
            yield "segment_cache_max_bytes", "Its bound; 0 if off.", cache.max_bytes if cache else 0

    def _of_requests(self) -> Iterator[Metric]:
        totals: Counter[tuple[str, str]] = Counter()
        buckets = {path: [0] * (len(_BUCKETS) + 1) for path in self._seconds}
        for (path, status, bucket), count in self._requests.items():
            totals[path, str(status)] += count
            buckets[path][bucket] += count
        requests = CounterMetricFamily("tokenlane_requests", "Requests.", labels=["path", "status"])
        for labels, count in totals.items():
            requests.add_metric(labels, count)
        yield requests
        times = HistogramMetricFamily("tokenlane_request_seconds", "Latency.", labels=["path"])
        for path, counts in buckets.items():
            bounds = [*map(str, _BUCKETS), "+Inf"]
            times.add_metric(
                [path], list(zip(bounds, accumulate(counts), strict=True)), self._seconds[path]
            )
        yield times
