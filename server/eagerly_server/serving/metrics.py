"""A worker's Prometheus metrics. All but the histogram are computed at each scrape from counts kept anyway."""

from collections.abc import Iterator, Mapping

from prometheus_client import Histogram
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric

from eagerly_core.files import access
from eagerly_core.network.web import family, histogram
from eagerly_core.transport import io_loop
from eagerly_server.serving.service import WorkerServicer


def batch_histogram() -> Histogram:
    """Return a new histogram for the durations of one worker's batches."""
    return histogram("eagerly_worker_batch_seconds", "How long batches of ops took.")


def collect(service: WorkerServicer, batch_seconds: Histogram) -> Iterator[Metric]:
    """Yield the current value of each of the worker's metrics."""

    def gauge(name: str, help_text: str, value: float | Mapping[str, float], label: str = "") -> Metric:
        return family(GaugeMetricFamily, f"eagerly_worker_{name}", help_text, value, label)

    figures, now = io_loop.run(service.figures), service.description()
    moved, cached = ({name: figures[name] for name in it} for it in [("sent", "received"), ("kernels", "functions")])
    held = {
        "tensors": sum(it.bytes for it in now.contexts),
        "variables": now.variable_bytes,
        "file_blocks": access.cached_bytes(),
    }
    yield family(CounterMetricFamily, "eagerly_worker_ops", "Kernels that have run.", figures["ops"])
    yield family(CounterMetricFamily, "eagerly_worker_transferred_bytes", "Tensors' bytes.", moved, "direction")
    yield gauge("contexts", "Clients' contexts.", len(now.contexts))
    yield gauge("tensors", "Tensors in all contexts.", sum(it.tensors for it in now.contexts))
    yield gauge("memory_bytes", "What contexts, named variables and the block cache hold.", held, "use")
    yield gauge("memory_limit_bytes", "The limit on tensors, or 0.", now.memory_limit)
    yield gauge("cache_entries", "What clients have registered.", cached, "cache")
    yield gauge(
        "longest_op_seconds",
        "The age of the oldest op that runs or waits.",
        max((it.op_age for it in now.contexts), default=0),
    )
    yield from batch_seconds.collect()
