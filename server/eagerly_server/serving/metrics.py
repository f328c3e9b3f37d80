"""A worker's Prometheus metrics. All but the histogram are computed at each scrape, so they add no cost to ops.

A *context* is what the worker holds for one client.
"""

from collections.abc import Iterator, Mapping

from prometheus_client import Histogram
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric

from eagerly_core.files import access
from eagerly_core.network.web import histogram, metric_family
from eagerly_core.transport import io_loop
from eagerly_server.serving.service import WorkerServicer


def batch_histogram() -> Histogram:
    """Return a new histogram for the durations of one worker's batches."""
    return histogram("eagerly_worker_batch_seconds", "How long batches of ops took.")


def collect(service: WorkerServicer, batch_seconds: Histogram) -> Iterator[Metric]:
    """Yield the current value of each of the worker's metrics."""

    def gauge(name: str, help_text: str, value: float | Mapping[str, float], label: str = "") -> Metric:
        return metric_family(GaugeMetricFamily, f"eagerly_worker_{name}", help_text, value, label)

    counters, description = io_loop.run(service.counters), service.description()
    transferred = {direction: counters[direction] for direction in ("sent", "received")}
    cached = {cache: counters[cache] for cache in ("kernels", "functions")}
    memory_bytes = {
        "tensors": sum(context.bytes for context in description.contexts),
        "variables": description.variable_bytes,
        "file_blocks": access.cached_bytes(),
    }
    yield metric_family(CounterMetricFamily, "eagerly_worker_ops", "Kernels that have run.", counters["ops"])
    yield metric_family(
        CounterMetricFamily,
        "eagerly_worker_transferred_bytes",
        "Bytes of tensors sent and received.",
        transferred,
        "direction",
    )
    yield gauge("contexts", "Open client contexts.", len(description.contexts))
    yield gauge("tensors", "Tensors in all contexts.", sum(context.tensors for context in description.contexts))
    yield gauge("memory_bytes", "Bytes held by contexts, named variables and the block cache.", memory_bytes, "use")
    yield gauge("memory_limit_bytes", "The memory limit for tensors, or 0 if there is none.", description.memory_limit)
    yield gauge("cache_entries", "Kernels and functions that clients have registered.", cached, "cache")
    yield gauge(
        "longest_op_seconds",
        "The age of the oldest op that runs or waits.",
        max((context.op_age for context in description.contexts), default=0),
    )
    yield from batch_seconds.collect()
