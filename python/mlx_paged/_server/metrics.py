"""What `/metrics` reports. The engine's numbers are read when they are asked for."""

import contextlib
from collections.abc import Iterator

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from .errors import RequestError
from .generation.generator import TOTALS, Generator

_PREFIX = "mlx_paged_"
_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)


class Metrics(Collector):
    def __init__(self, generator: Generator) -> None:
        self._generator = generator
        self.registry = registry = prometheus_client.CollectorRegistry()
        self.responses = prometheus_client.Counter(
            _PREFIX + "responses",
            "Requests to the model that have ended; the status is 499 if the client left",
            ("route", "status"),
            registry=registry,
        )
        self.open_requests = prometheus_client.Gauge(
            _PREFIX + "requests_open",
            "Requests between arrival and their last byte",
            registry=registry,
        )
        self.first_token_seconds, self.request_seconds = (
            prometheus_client.Histogram(_PREFIX + name, text, buckets=_SECONDS, registry=registry)
            for name, text in (
                ("time_to_first_token_seconds", "From a request's arrival to its first token"),
                ("request_seconds", "From a request's arrival to its last token"),
            )
        )
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        model, totals, engine = self._generator.model, self._generator.past_totals, None
        with contextlib.suppress(RequestError):  # the model has just been unloaded
            engine = model.engine if model else None
        for name, text in TOTALS.items():
            total = totals[name] + (getattr(engine.stats, name) if engine else 0)
            yield CounterMetricFamily(_PREFIX + name, text, total)
        for name, text, value in (
            ("requests_running", "Requests in the batch", engine and engine.stats.running),
            ("requests_waiting", "Requests that wait for room", engine and engine.stats.waiting),
            ("cache_used_bytes", "Idle prefixes included", engine and engine.manager.used_bytes),
            ("cache_max_bytes", "The budget of the caches", engine and engine.manager.max_bytes),
        ):
            yield GaugeMetricFamily(_PREFIX + name, text, value or 0)
