"""Prometheus metrics. Requests only add to plain numbers; a scrape turns those into text."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator
from itertools import accumulate, chain

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from tokenlane.generation.counts import Histogram
from tokenlane.generation.model import ServedModel
from tokenlane.pool.pool import status_of

_BUCKETS = (0.00025, 0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 60.0)


class Metrics:
    """Only the event loop's thread touches it."""

    def __init__(self, model: ServedModel) -> None:
        self._model = model
        self.in_flight = 0
        self._requests: Counter[tuple[str, int, int]] = Counter()
        self._seconds: dict[str, float] = {}
        # With several server processes, this fetches the sum of them all.
        self.of_all: Callable[[], Awaitable[list[Metric]]] | None = None

    def observe(self, path: str, status: int, seconds: float) -> None:
        self._requests[path, status, bisect_left(_BUCKETS, seconds)] += 1
        self._seconds[path] = self._seconds.get(path, 0.0) + seconds

    async def text(self) -> bytes:
        metrics = await self.of_all() if self.of_all else self.own(is_scraped=True)
        label = {"model_name": self._model.name}
        for metric in metrics:
            metric.samples = [each._replace(labels=each.labels | label) for each in metric.samples]
        registry = CollectorRegistry()
        registry.register(_Fixed(metrics))
        return generate_latest(registry)

    def own(self, *, is_scraped: bool) -> list[Metric]:
        """This process's. The request that scrapes them does not count as in flight."""
        in_flight = self.in_flight - is_scraped
        return [
            *self._of_requests(),
            *(_histogram(*row) for row in self._histograms()),
            *(_counter(*row) for row in self._counters()),
            gauge("requests_in_flight", "Requests being served, this one aside.", in_flight),
            *(gauge(*row) for row in self._gauges()),
        ]

    def _histograms(self) -> Iterator[tuple[str, str, Histogram]]:
        counts = self._model.counts
        yield "prompt_length_tokens", "Ids in the prompts of a request.", counts.prompt_tokens
        if self._model.link:
            first = counts.seconds_to_first_token
            yield "time_to_first_token_seconds", "From asking the engine to its first id.", first
            between = counts.seconds_between_tokens
            yield "time_between_tokens_seconds", "From one id of a reply to the next.", between

    def _counters(self) -> Iterator[tuple[str, str, int]]:
        model = self._model
        yield "prompt_tokens", "Ids in all prompts.", int(model.counts.prompt_tokens.total)
        if model.link:
            yield "episodes_expired", "Episodes that were idle too long.", model.episodes.expired
            yield "generated_tokens", "Ids in all replies.", model.counts.generated_tokens
            yield (
                "engine_failures",
                "Replies that the engine failed.",
                model.counts.engine_failures,
            )
        if model.tokenizer:
            pool = status_of(model.pool)
            yield "pool_workers_lost", "Workers that died or hung.", pool.losses
            yield "pool_retries", "Jobs that were run again after that.", pool.retries
            yield "segment_cache_hits", "Segments found in the cache.", pool.cache["hits"]
            yield "segment_cache_misses", "Segments that had to be encoded.", pool.cache["misses"]

    def _gauges(self) -> Iterator[tuple[str, str, int]]:
        model = self._model
        if model.link:
            yield "generations_in_flight", "Replies being generated.", len(model.deadlines)
            count, size = model.episodes.measure()
            yield "episodes_open", "Episodes in memory.", count
            yield "episodes_bytes", "Their size.", size
            yield (
                "episodes_max_bytes",
                "The size at which new work is refused.",
                model.episodes.max_bytes,
            )
        if model.tokenizer:
            pool = status_of(model.pool)
            yield "pool_size", "Workers that the pool should have.", pool.size
            yield "pool_workers", "Workers that are ready.", pool.workers
            yield "pool_pending", "Jobs running or waiting.", pool.pending
            yield "segment_cache_bytes", "Size of all caches.", pool.cache["bytes"]
            yield "segment_cache_max_bytes", "Their bound; 0 if off.", pool.cache["max_bytes"]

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


class _Fixed(Collector):
    def __init__(self, metrics: list[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> list[Metric]:
        return self._metrics


def gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"tokenlane_{name}", meaning, value)


def _histogram(name: str, meaning: str, values: Histogram) -> Metric:
    bounds = [*map(str, values.bounds), "+Inf"]
    buckets = list(zip(bounds, accumulate(values.counts), strict=True))
    return HistogramMetricFamily(f"tokenlane_{name}", meaning, buckets, values.total)


def _counter(name: str, meaning: str, value: float) -> Metric:
    return CounterMetricFamily(f"tokenlane_{name}", meaning, value)


def summed(parts: Iterable[list[Metric]]) -> list[Metric]:
    """Samples of the same name and labels become one."""
    families: dict[str, Metric] = {}
    totals: dict[tuple[str, str, tuple[tuple[str, str], ...]], float] = {}
    for metric in chain.from_iterable(parts):
        families.setdefault(metric.name, Metric(metric.name, metric.documentation, metric.type))
        for sample in metric.samples:
            key = metric.name, sample.name, tuple(sample.labels.items())
            totals[key] = totals.get(key, 0) + sample.value
    for (family, name, labels), value in totals.items():
        families[family].add_sample(name, dict(labels), value)
    return list(families.values())
