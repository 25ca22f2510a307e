"""Declares Prometheus metrics under the router's prefix."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, disable_created_metrics
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample

NO_VALUE = "none"  # the label's value for a request that has no API key, model or reason

ValuesByLabels = Mapping[tuple[str, ...], float]
ReadMetric = Callable[[], float | ValuesByLabels]
ListSeries = Callable[[], Iterable[tuple[str, ...]]]


class _WatchedMetric(NamedTuple):
    name: str
    help: str
    read: ReadMetric
    labels: tuple[str, ...]
    zeros: ListSeries


class MetricRegistry(Collector):
    """Holds one router's metrics. No label may take a value that a client chose, or clients could add series at will.

    `counter` and `histogram` return a function from label values to a series, as in `retries("hung").inc()`. The
    function is cached, because the library's own `labels()` costs more than the increment.
    """

    def __init__(self, on_error: Callable[[str, Exception], None]) -> None:
        """`on_error` is told when a watched metric cannot be read. The scrape goes on without that metric."""
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        self._on_error = on_error
        self._counted: dict[str, Collector] = {}  # by name without the prefix, as is `_watched`
        self._watched: dict[str, _WatchedMetric] = {}
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def counter(self, name: str, help: str, *labels: str, values: Sequence[str] = ()) -> Callable[..., Counter]:
        """Declare `router_NAME_total`.

        For a counter with one label, `values` lists the series that start at zero. Prometheus's `rate` misses the
        first event of a series that starts at one.
        """
        metric = Counter(f"router_{name}", help, labels, registry=self.registry)
        self._counted[f"{name}_total"] = metric
        for value in values:
            metric.labels(value)
        return cache(metric.labels) if labels else lambda: metric

    def histogram(self, name: str, help: str, buckets: Sequence[float], *labels: str) -> Callable[..., Histogram]:
        """Declare `router_NAME_seconds`."""
        metric = Histogram(f"router_{name}_seconds", help, labels, registry=self.registry, buckets=buckets)
        self._counted[f"{name}_seconds"] = metric
        return cache(metric.labels) if labels else lambda: metric

    def watch(self, name: str, help: str, read: ReadMetric, *labels: str, zeros: ListSeries = tuple) -> None:
        """Declare `router_NAME`, whose values `read` returns at each scrape.

        The metric is a counter if its name ends in `_total`, and otherwise a gauge. `zeros` lists the series that a
        scrape shows as zero if `read` leaves them out. The status page skips those, since there can be thousands.
        """
        self._watched[name] = _WatchedMetric(f"router_{name}", help, read, labels, zeros)

    def collect(self) -> Iterator[Metric]:
        """Read the watched metrics. The Prometheus client calls this at each scrape."""
        return (self._read_watched(watched, watched.zeros()) for watched in self._watched.values())

    def read(self, names: Iterable[str]) -> dict[str, list[Sample]]:
        """Return the samples of only these metrics, by name. No name here has the `router_` prefix."""
        samples: dict[str, list[Sample]] = {}
        for name in names:
            if name in self._watched:
                samples[name] = self._read_watched(self._watched[name], zeros=()).samples
                continue
            (metric,) = self._counted[name].collect()
            for sample in metric.samples:  # a histogram's have several names
                samples.setdefault(sample.name.removeprefix("router_"), []).append(sample)
        return samples

    def _read_watched(self, watched: _WatchedMetric, zeros: Iterable[tuple[str, ...]]) -> Metric:
        family = CounterMetricFamily if watched.name.endswith("_total") else GaugeMetricFamily
        metric = family(watched.name, watched.help, labels=watched.labels)
        try:
            values = watched.read()
            if not isinstance(values, Mapping):
                values = {(): values}
            for label_values, value in {**dict.fromkeys(zeros, 0.0), **values}.items():
                metric.add_metric(label_values, value)
        except Exception as error:
            self._on_error("reading of a metric", error)
        return metric
