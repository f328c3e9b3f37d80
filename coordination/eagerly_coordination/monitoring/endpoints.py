"""The coordinator's HTTP endpoints: the health check, the Prometheus metrics and the status page.

Each request has a thread of its own. It reads the state machine through `on_loop`, because the I/O thread owns the
machine. `site.py` answers the requests for the status page.

An *agent* is a client of the coordinator, a *run* is one namespace of keys and barriers, and a *member* is an agent
that has registered as a task of its run.
"""

from collections import Counter
from collections.abc import Iterable, Mapping

from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric

from eagerly_coordination.machine import status
from eagerly_coordination.machine.effects import Effects
from eagerly_coordination.monitoring.site import Site, on_loop
from eagerly_coordination.serving.service import CoordinatorService
from eagerly_core.cluster.addresses import Address
from eagerly_core.network.security import Credentials
from eagerly_core.network.web import HttpServer, histogram, metric_family


class _Measurements:
    """The service's observer, which accumulates its counter and histograms. Only the I/O thread uses it."""

    def __init__(self) -> None:
        self.requests = Counter[str]()
        self.commits = histogram("eagerly_coordinator_commit_seconds", "How long commits to storage took.")
        self.waits = histogram("eagerly_coordinator_wait_seconds", "How long requests waited.", "command")
        self._waits_by_command = {command: self.waits.labels(command) for command in status.WAITING_COMMANDS}

    def observe_effects(self, effects: Effects) -> None:
        for command in effects.commands:
            self.requests[command] += 1
        for command, seconds in effects.waits:
            if command in self._waits_by_command:
                self._waits_by_command[command].observe(seconds)

    def observe_commit(self, seconds: float) -> None:
        self.commits.observe(seconds)


def serve(
    service: CoordinatorService, address: Address, credentials: Credentials, agent_address: Address
) -> HttpServer:
    """Start measuring the service, and serve its health, metrics and status page. Call it on the I/O thread.

    `address` is where to listen for HTTP, and `agent_address` is the address that agents connect to.
    """
    measurements = service.observer = _Measurements()
    site = Site(service, agent_address, credentials)

    def health() -> str:
        return on_loop(lambda: "leading" if service.is_leading else "standing by")

    return HttpServer(
        address, credentials, health, lambda: on_loop(lambda: list(_metrics(service, measurements))), site.answer
    )


def _metrics(service: CoordinatorService, measurements: _Measurements) -> Iterable[Metric]:
    def gauge(name: str, help_text: str, value: float | Mapping[str, float], label: str = "") -> Metric:
        return metric_family(GaugeMetricFamily, f"eagerly_coordinator_{name}", help_text, value, label)

    totals = status.totals(service.runs().values())
    yield gauge("leading", "Whether this coordinator serves agents.", service.is_leading)
    yield gauge("runs", "Runs that are not empty.", totals.runs)
    yield gauge("agents", "Agents in all runs, including those that are not members.", totals.agents)
    yield gauge("keys", "Keys in all runs.", totals.keys)
    yield gauge("key_bytes", "The size of all keys and values.", totals.key_bytes)
    yield gauge("queue_items", "Items in the work queues of all runs.", totals.queue_items, "state")
    yield gauge("queue_bytes", "The size of all items in work queues.", totals.queue_bytes)
    yield gauge("members", "Members of all runs.", totals.members, "state")
    yield gauge("open_waits", "Requests that are waiting.", totals.waits, "command")
    yield gauge(
        "longest_wait_seconds", "The age of the oldest waiting request.", max(service.now - totals.oldest_wait, 0.0)
    )
    yield metric_family(
        CounterMetricFamily, "eagerly_coordinator_requests", "Requests from agents.", measurements.requests, "command"
    )
    yield from measurements.waits.collect()
    yield from measurements.commits.collect()
