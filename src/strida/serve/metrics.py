"""What Prometheus sees of a server."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from strida.serve.service import Service

_SECONDS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100)


class Metrics(Collector):
    def __init__(self, services: Mapping[str, Service]) -> None:
        self.services, self.registry = services, CollectorRegistry()
        about = "From a request's arrival to the end of its answer. The status 499 is for one that was abandoned"
        self.latency = Histogram(
            "strida_request_seconds", about, ["model", "status"], registry=self.registry, buckets=_SECONDS
        )
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def collect(self) -> Iterator[Metric]:
        queue = GaugeMetricFamily("strida_queued_requests", "Running or waiting", labels=["model"])
        tokens = CounterMetricFamily("strida_tokens", "Read in prompts, and generated", labels=["model", "kind"])
        for name, service in list(self.services.items()):
            queue.add_metric([name], service.queued)
            tokens.add_metric([name, "prompt"], service.prompt_tokens)
            tokens.add_metric([name, "generated"], service.generated_tokens)
        yield from (queue, tokens)
